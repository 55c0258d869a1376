"""The status line that a terminal or notebook shows while a kernel compiles."""

import io
from types import SimpleNamespace

import pytest
from rich.console import Console

from bagwood import compile_status
from bagwood.compile_status import STATUS_TEXT, report_compilation
from bagwood.estimators.base import progress

SAVE_CURSOR = "\x1b7"
RESTORE_CURSOR = "\x1b8"
ERASE_FROM_CURSOR = "\x1b[K"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def use_console(monkeypatch, file, **options):
    monkeypatch.setattr("sys.stderr", file)
    console = Console(stderr=True, width=120, _environ={}, **options)
    for module in (compile_status, progress):
        monkeypatch.setattr(module, "get_stderr_console", lambda: console)
    return file


def test_terminal_shows_status_and_then_erases_it(monkeypatch):
    output = use_console(monkeypatch, Terminal())
    with report_compilation():
        status = output.getvalue()
    assert status.startswith(SAVE_CURSOR) and status.endswith(RESTORE_CURSOR)
    assert STATUS_TEXT in status
    assert not {"\r", "\n"} & set(status)  # The user's unfinished line stays.
    assert output.getvalue() == status + ERASE_FROM_CURSOR


def test_closed_or_minimal_stderr_does_not_fail_compilation(monkeypatch):
    closed = io.StringIO()
    closed.close()
    writes = []
    for stream in (closed, SimpleNamespace(write=writes.append, flush=lambda: None)):
        use_console(monkeypatch, stream)
        with report_compilation():
            pass
    assert writes == []


def test_status_nests_under_progress_bar(monkeypatch):
    output = use_console(monkeypatch, Terminal())
    with progress.show_progress_bar("Trees", 2, True), report_compilation():
        assert STATUS_TEXT in output.getvalue().rpartition("Trees")[2]
    assert STATUS_TEXT not in output.getvalue().rpartition("Trees")[2]


@pytest.mark.parametrize("force_terminal", [None, True])
def test_redirected_output_gets_no_status(monkeypatch, force_terminal):
    output = use_console(monkeypatch, io.StringIO(), force_terminal=force_terminal)
    with report_compilation():
        pass
    assert output.getvalue() == ""


def test_notebook_shows_status_and_then_clears_it(monkeypatch):
    use_console(monkeypatch, io.StringIO(), force_jupyter=True)
    bundles = []

    def display(bundle, **options):
        bundles.append(bundle)
        return SimpleNamespace(update=display)

    monkeypatch.setitem(vars(compile_status), "display", display)
    with pytest.raises(KeyboardInterrupt), report_compilation():
        raise KeyboardInterrupt
    assert bundles == [{"text/plain": STATUS_TEXT}, {}]
