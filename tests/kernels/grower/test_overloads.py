"""Importing the grower registers every overload. A missing one would fall back silently."""

import subprocess
import sys
from pathlib import Path

from bagwood import kernels


def test_importing_grower_imports_every_module_with_its_overloads():
    root = Path(kernels.__file__).parent
    expected = {
        f"bagwood.kernels.{package}.{path.stem}"
        for package in ("criteria", "splitter")
        for path in (root / package).glob("*.py")
        if ".register(" in path.read_text()
    }
    script = "import sys, bagwood.kernels.grower.depth_first; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert expected
    assert expected <= set(imported)
