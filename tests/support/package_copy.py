"""A copy of the package that tests may edit, and run in processes of its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import bagwood

# Calls one kernel that compiles quickly. Prints its result, and whether it was compiled.
SAMPLE_SCRIPT = """
import json
import numpy as np
from bagwood.compile_status import get_compile_seconds
from bagwood.kernels.common.sampling import add_sample_counts

counts = np.zeros((1, 50), np.int32)
add_sample_counts(np.ones(1, np.uint64), 0, 50, np.empty(0), np.empty(0, np.int32), counts)
print(json.dumps([counts[0].tolist(), get_compile_seconds() > 0]))
"""
PRECOMPILED_KERNELS = ["add_sample_counts", "sample_with_replacement"]
_RESTRICTION = f"""
_list_all_kernels = _list_kernels
_list_kernels = lambda: [k for k in _list_all_kernels() if k.__name__ in {PRECOMPILED_KERNELS}]
"""


class PackageCopy:
    """`root/src/bagwood`, in which precompiling covers only PRECOMPILED_KERNELS."""

    def __init__(self, root):
        self.root = root
        self.package_directory = root / "src" / "bagwood"
        self.cache_directory = root / "cache"
        ignored = shutil.ignore_patterns("__pycache__", "precompiled")
        shutil.copytree(Path(bagwood.__file__).parent, self.package_directory, ignore=ignored)
        with (self.package_directory / "kernels" / "specializations.py").open("a") as file:
            file.write(_RESTRICTION)

    def make_environment(self, **variables):
        """A variable that is None is unset."""
        inherited = {key: value for key, value in os.environ.items() if "NUMBA_" not in key}
        inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # Later processes start faster.
        defaults = {"PYTHONPATH": self.root / "src", "NUMBA_CACHE_DIR": self.cache_directory}
        merged = inherited | defaults | variables
        return {key: str(value) for key, value in merged.items() if value is not None}

    def run_python(self, *arguments, expected_exit_code=0, **variables):
        process = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=self.make_environment(**variables),
            cwd=self.root,
            capture_output=True,
            text=True,
        )
        assert process.returncode == expected_exit_code, process.stderr
        return process

    def run_sample(self, preamble="", **variables):
        """Return the result of SAMPLE_SCRIPT, and whether it compiled. It must print no error."""
        process = self.run_python("-c", preamble + SAMPLE_SCRIPT, **variables)
        assert process.stderr == ""
        return tuple(json.loads(process.stdout))

    def ship_kernels(self, **variables):
        """Add machine code as the build hook does."""
        output_directory = self.package_directory / "precompiled"
        self.run_python("-m", "bagwood.precompile", output_directory, "all", **variables)

    def upgrade_sources(self):
        """Edit a routine that the sample's kernel inlines from another file."""
        path = self.package_directory / "kernels" / "common" / "rng.py"
        source = path.read_text()
        assert "np.uint64(counter + 1" in source
        path.write_text(source.replace("np.uint64(counter + 1", "np.uint64(counter + 19"))

    def list_cache_files(self):
        return sorted(path for path in self.cache_directory.rglob("*") if path.is_file())
