"""The Python examples in the README and the docs run as written."""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PYTHON_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_examples_run_without_error(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # An example may write files.
    text = page.read_text(encoding="utf-8")
    namespace = {"__name__": "__main__"}  # Later blocks build on earlier ones.
    for block in PYTHON_BLOCK.finditer(text):
        # Leading newlines make traceback line numbers match the page.
        code = "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        exec(compile(code, page, "exec"), namespace)
