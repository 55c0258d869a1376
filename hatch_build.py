"""The build hook that compiles kernels into the wheel.

BAGWOOD_PRECOMPILE selects `common`, `all` or `none`. If it is unset, the hook compiles the common
kernels, and falls back to a pure wheel if that fails.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_VARIABLE = "BAGWOOD_PRECOMPILE"
_SCOPES = ("common", "all", "none")
_COMPILER_PACKAGES = ("joblib", "numba", "numpy")
# Not PYTHONPATH: pip's build isolation removes from it the path of an editable install.
_COMPILE_SCRIPT = """
import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
runpy.run_module("bagwood.precompile", run_name="__main__", alter_sys=True)
"""


def _get_scope() -> str:
    scope = os.environ.get(_VARIABLE) or "common"
    if scope not in _SCOPES:
        raise ValueError(f"{_VARIABLE} must be one of {', '.join(_SCOPES)}, not {scope!r}.")
    return scope


class PrecompileHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        """Return the project's own requirements, so that both resolve to the same Numba."""
        if _get_scope() == "none":
            return []
        requirements = self.metadata.core.dependencies_complex
        return [text for text, parsed in requirements.items() if parsed.name in _COMPILER_PACKAGES]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable" or _get_scope() == "none":
            return
        self._output_directory = tempfile.TemporaryDirectory()
        try:
            self._compile_kernels(self._output_directory.name)
        except subprocess.CalledProcessError:
            if os.environ.get(_VARIABLE):
                raise
            self.app.display_warning("Precompiling failed. Kernels will compile on first use.")
            return
        build_data["force_include"][self._output_directory.name] = "bagwood/precompiled"
        build_data["pure_python"] = False
        build_data["infer_tag"] = True

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if hasattr(self, "_output_directory"):
            self._output_directory.cleanup()

    def _compile_kernels(self, output_directory: str) -> None:
        # The builder's Numba settings, such as bounds checks, must not reach the wheel.
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")
        }
        source_directory = str(Path(self.root, "src"))
        arguments = [source_directory, output_directory, _get_scope()]
        command = [sys.executable, "-B", "-c", _COMPILE_SCRIPT, *arguments]
        subprocess.run(command, env=environment, check=True)
