"""Create the benchmark environments and re-run in the main one. Standard library only."""

import compileall
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import NamedTuple

BENCHMARKS = Path(__file__).resolve().parents[1]
CHECKOUT = BENCHMARKS.parent


class Environment(NamedTuple):
    """A virtual environment's directory, Python version and requirements."""

    directory: Path
    version: str
    requirements: Path
    has_bagwood: bool

    @property
    def python(self) -> Path:
        return _get_interpreter_path(self.directory)


MAIN = Environment(CHECKOUT / ".venv-bench", "3.15", BENCHMARKS / "requirements.txt", True)
OLDER = Environment(
    CHECKOUT / ".venv-bench-older", "3.13", BENCHMARKS / "requirements-older.txt", False
)


def activate_environment() -> None:
    """Return if in the main environment; otherwise install both and re-run the script in it."""
    if Path(sys.prefix).resolve() == MAIN.directory.resolve():
        compileall.compile_dir(CHECKOUT / "src", quiet=1)  # An editable install has no bytecode.
        return
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]
    for environment in (MAIN, OLDER):
        requirements = (
            project["version"],
            project["dependencies"],
            environment.requirements.read_text(),
        )
        fingerprint, stamp = (
            ascii([environment, *requirements]),
            environment.directory / "recipe.txt",
        )
        if not (
            environment.python.exists() and stamp.exists() and stamp.read_text() == fingerprint
        ):
            stamp.unlink(missing_ok=True)
            _install_environment(environment)
            stamp.write_text(fingerprint)  # Last, so that an interrupted install starts again.
    sys.exit(subprocess.run([MAIN.python, *sys.argv], check=False).returncode)


def _get_interpreter_path(venv: Path) -> Path:
    return venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def _install_environment(target: Environment) -> None:
    """Install `target` with a temporary uv, which finds or downloads the interpreter."""
    print(f"Setting up {target.directory}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as directory:
        bootstrap_python = _get_interpreter_path(Path(directory))
        _run_setup_command(
            [sys.executable, "-m", "venv", directory], "Install Python's venv module."
        )
        _run_setup_command(
            [bootstrap_python, "-m", "pip", "install", "--quiet", "uv"],
            "Check pip's index settings.",
        )
        uv = [bootstrap_python, "-m", "uv", "--quiet"]
        _run_setup_command(
            [*uv, "venv", "--no-project", "--clear", "--python", target.version, target.directory],
            f"Put Python {target.version} on the PATH.",
            PYENV_VERSION=target.version,  # pyenv's refuses to run unless it is selected.
        )
        # Bytecode, as pip would leave it, so that import times are a user's.
        packages = ["--compile-bytecode", "--requirement", target.requirements]
        if target.has_bagwood:
            packages += ["--editable", CHECKOUT]
        _run_setup_command(
            [*uv, "pip", "install", "--python", target.python, *packages],
            "Run the command again to retry.",
        )


def _run_setup_command(command: list[str | Path], remedy: str, **variables: str) -> None:
    process = subprocess.run(command, env=os.environ | variables, stdout=sys.stderr, check=False)
    if process.returncode:
        sys.exit(f"Could not set up the environment. {remedy}")
