"""The wheels that hatch_build.py produces, from a package that declares only two kernels."""

import shutil
import zipfile
from pathlib import Path

import pytest

from package_copy import PRECOMPILED_KERNELS

PROJECT_ROOT = Path(__file__).parents[1]


@pytest.fixture
def project(package_copy):
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE"):
        shutil.copy(PROJECT_ROOT / name, package_copy.root)
    return package_copy


def build_wheel(project, function="build_wheel", **options):
    """Return the wheel's path, or None if there is none, and the builder's standard error."""
    script = f"import hatchling.build; hatchling.build.{function}('dist')"
    options = {"PYTHONPATH": None, "BAGWOOD_PRECOMPILE": None} | options
    process = project.run_python("-c", script, **options)
    return next(project.root.glob("dist/*.whl"), None), process.stderr


def list_shipped_kernels(wheel_path):
    with zipfile.ZipFile(wheel_path) as wheel:
        names = [Path(name).name for name in wheel.namelist() if "/precompiled/" in name]
    return sorted(name.partition("-")[0] for name in names)


def break_compiler(project):
    (project.package_directory / "kernels" / "broken.py").write_text("raise ImportError")


def test_wheel_has_platform_tag_and_loads_without_compiling(project, tmp_path):
    wheel_path, _ = build_wheel(project, NUMBA_BOUNDSCHECK=1)
    assert list_shipped_kernels(wheel_path) == PRECOMPILED_KERNELS
    assert not wheel_path.name.endswith("-none-any.whl")
    shutil.unpack_archive(wheel_path, tmp_path / "site", "zip")
    _, has_compiled = project.run_sample(PYTHONPATH=tmp_path / "site")
    assert not has_compiled


def test_editable_wheel_skips_compiling(project):
    break_compiler(project)
    wheel_path, errors = build_wheel(project, "build_editable")
    assert (list_shipped_kernels(wheel_path), errors) == ([], "")


def test_failed_compile_gives_pure_wheel(project):
    break_compiler(project)
    wheel_path, errors = build_wheel(project)
    assert wheel_path.name.endswith("-none-any.whl")
    assert list_shipped_kernels(wheel_path) == []
    assert "Precompiling failed" in errors


def test_failed_compile_is_an_error_if_scope_was_requested(project):
    break_compiler(project)
    wheel_path, _ = build_wheel(project, BAGWOOD_PRECOMPILE="all", expected_exit_code=1)
    assert wheel_path is None


def test_scope_none_gives_pure_wheel(project):
    wheel_path, _ = build_wheel(project, BAGWOOD_PRECOMPILE="none")
    assert wheel_path.name.endswith("-none-any.whl")


def test_unknown_scope_is_rejected(project):
    _, errors = build_wheel(project, BAGWOOD_PRECOMPILE="some", expected_exit_code=1)
    assert "BAGWOOD_PRECOMPILE must be one of common, all, none, not 'some'" in errors
