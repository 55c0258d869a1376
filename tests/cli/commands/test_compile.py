"""`bagwood compile`, and what other commands report about compiling."""

import json
from types import SimpleNamespace

import pytest

from bagwood import RandomForestClassifier, compile_status
from bagwood.cli.common.options import TreeOptions
from bagwood.cli.common.reporter import Reporter
from bagwood.cli.modeling import training
from bagwood.kernels.jit.targets import get_portable_target


def run_compile(package_copy, *options):
    process = package_copy.run_python("-m", "bagwood", "compile", "--json", *options)
    return json.loads(process.stdout)


@pytest.mark.parametrize("options", [(), ("--portable", "--common", "--jobs", "1")])
def test_compile_fills_cache_once(package_copy, options):
    report = run_compile(package_copy, *options)
    assert (report["compiled"], report["present"]) == (2, 0)
    assert report["directories"] == [str(package_copy.cache_directory / "bagwood-kernels")]
    _, has_compiled = package_copy.run_sample()
    assert not has_compiled
    report = run_compile(package_copy, *options)
    assert (report["compiled"], report["present"]) == (0, 2)


def test_portable_compile_skips_shipped_kernels_and_host_compile_does_not(package_copy):
    package_copy.ship_kernels()
    report = run_compile(package_copy, "--portable")
    assert (report["target"], report["compiled"]) == (get_portable_target().name, 0)
    assert run_compile(package_copy)["compiled"] == 2


def test_unwritable_cache_is_an_error(package_copy):
    package_copy.cache_directory.touch()
    process = package_copy.run_python("-m", "bagwood", "compile", expected_exit_code=1)
    assert process.stderr.startswith("Error: Can't write the compiled kernels")
    assert str(package_copy.cache_directory) in process.stderr


@pytest.mark.parametrize("command", ["compile", "demo"])
def test_disabled_jit_is_one_error_line(package_copy, command):
    process = package_copy.run_python(
        "-m", "bagwood", command, expected_exit_code=1, NUMBA_DISABLE_JIT=1
    )
    (line,) = process.stderr.splitlines()
    assert "NUMBA_DISABLE_JIT" in line


def test_reported_fit_time_excludes_local_and_worker_compiling(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    fake_time = SimpleNamespace(perf_counter=lambda: clock.now)
    monkeypatch.setattr(training, "time", fake_time)
    monkeypatch.setattr(compile_status, "time", fake_time)
    monkeypatch.setattr(compile_status, "_durations", [5.0])
    worker_seconds = {"first": 1.0, "second": 0.0}
    client = SimpleNamespace(run=lambda function: dict(worker_seconds))
    reporter = Reporter(is_quiet=True, to_stderr=False)
    model = RandomForestClassifier(2).fit([[0], [1]], [0, 1])
    with training.configure_and_time_fit(model, "forest", TreeOptions(), reporter, client):
        with compile_status.report_compilation():
            clock.now += 100
        worker_seconds |= {"first": 21.0, "second": 10.0}
        clock.now += 20 + 3
    assert reporter.json_fields["seconds"] == pytest.approx(3)
