"""Cached and shipped machine code is loaded only if it is intact and fits the process."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from bagwood.kernels.common.sampling import add_sample_counts
from bagwood.kernels.jit import cache
from bagwood.kernels.jit.targets import X86_64_V3, get_host_target, get_portable_target
from package_copy import SAMPLE_SCRIPT

LIMIT_FILE_SIZE = """
import resource, sys
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
"""
needs_x86_64_v3 = pytest.mark.skipif(
    get_portable_target() != X86_64_V3, reason="The CPU lacks x86-64-v3."
)


@pytest.fixture(scope="module")
def expected():
    counts = np.zeros((1, 50), np.int32)
    add_sample_counts(np.ones(1, np.uint64), 0, 50, np.empty(0), np.empty(0, np.int32), counts)
    assert counts.sum() == 50
    return counts[0].tolist()


def test_second_process_loads_cached_code(package_copy, expected):
    assert package_copy.run_sample() == (expected, True)
    assert package_copy.run_sample() == (expected, False)


def test_editing_inlined_routine_invalidates_cached_and_shipped_code(package_copy, expected):
    package_copy.run_sample()
    package_copy.ship_kernels()
    package_copy.upgrade_sources()
    counts, has_compiled = package_copy.run_sample()
    assert has_compiled
    assert counts != expected


def test_new_file_in_subpackage_invalidates_cache(package_copy, expected):
    package_copy.run_sample()
    (package_copy.package_directory / "kernels" / "jit" / "empty.py").touch()
    assert package_copy.run_sample() == (expected, True)


def test_failed_write_after_upgrade_never_revives_old_code(package_copy, expected):
    assert package_copy.run_sample(LIMIT_FILE_SIZE) == (expected, True)
    assert package_copy.list_cache_files() == []
    package_copy.run_sample()
    package_copy.upgrade_sources()
    upgraded, _ = package_copy.run_sample(LIMIT_FILE_SIZE)
    assert upgraded != expected
    assert package_copy.run_sample() == (upgraded, True)


def test_process_that_outlives_upgrade_writes_nothing(package_copy):
    upgrade_after_import = """
import pathlib, bagwood.kernels.jit.cache as cache
pathlib.Path(cache.__file__).with_name("added.py").touch()
"""
    package_copy.run_sample(upgrade_after_import)
    assert package_copy.list_cache_files() == []


@pytest.mark.parametrize(
    "corrupt",
    [
        pytest.param(lambda content: b"", id="empty"),
        pytest.param(lambda content: content[: len(content) // 2], id="truncated"),
        pytest.param(lambda content: content[:-200] + b"\xff" * 200, id="overwritten"),
    ],
)
def test_corrupt_file_is_recompiled_and_replaced(package_copy, expected, corrupt):
    package_copy.run_sample()
    (path,) = package_copy.list_cache_files()
    path.write_bytes(corrupt(path.read_bytes()))
    assert package_copy.run_sample() == (expected, True)
    assert package_copy.run_sample() == (expected, False)


def test_file_copied_to_another_name_is_a_miss(tmp_path):
    cache.write_entry("first.bin", b"code", [tmp_path])
    (path,) = tmp_path.rglob("first.bin")
    path.copy(path.with_name("second.bin"))
    assert cache.read_entry("first.bin", [tmp_path]) == b"code"
    assert cache.read_entry("second.bin", [tmp_path]) is None


def test_eight_processes_share_one_cache(package_copy):
    script = """
import json, sys
import numpy as np
from bagwood.compile_status import get_compile_seconds
from bagwood.engine.tree.kernel_arguments import to_kernel_matrix
from bagwood.kernels.common.checksum import compute_matrix_checksum
from bagwood.kernels.ranking.dense import copy_columns

results = []
for case in map(int, sys.argv[1:]):
    matrix = to_kernel_matrix(np.arange(6, dtype=["f4", "f8", "u1"][case % 3]).reshape(3, 2))
    columns = np.zeros((2, 19))
    if case < 4:
        copy_columns(matrix, np.arange(3, dtype=np.int32), 0, 2, columns)
        results.append(columns[:, :3].tolist())
    else:
        results.append(compute_matrix_checksum(matrix, 3, 2, 0))
print(json.dumps([results, get_compile_seconds() > 0]))
"""
    environment = package_copy.make_environment()
    processes = [
        subprocess.Popen([sys.executable, "-c", script, str(case)], env=environment, stdout=-1)
        for case in range(8)
    ]
    results = [json.loads(process.communicate()[0])[0][0] for process in processes]
    assert results[:4] == [[[0, 2, 4], [1, 3, 5]]] * 4
    assert len(set(results[4:])) == 1  # A checksum does not depend on the dtype.
    assert json.loads(package_copy.run_python("-c", script, *range(8)).stdout) == [results, False]
    assert len(package_copy.list_cache_files()) == 6


def test_superseded_generations_are_removed(tmp_path):
    old_directories = [tmp_path / f"{index:024x}" for index in range(10)]
    for index, directory in enumerate(old_directories):
        directory.mkdir()
        (directory / "kernel.bin").touch()
        os.utime(directory, (index, index))
    (tmp_path / "unrelated").mkdir()
    cache.write_entry("kernel.bin", b"code", [tmp_path])
    kept = [directory for directory in old_directories if directory.exists()]
    assert kept == old_directories[-(cache.MAX_GENERATIONS - 1) :]
    assert (tmp_path / "unrelated").exists()
    assert cache.read_entry("kernel.bin", [tmp_path]) == b"code"


def test_unwritable_package_falls_back_to_user_cache(package_copy, expected):
    # A file in place of the directory stops the root user too.
    (package_copy.package_directory / "kernels" / "__pycache__").touch()
    home = package_copy.cache_directory
    variables = {"NUMBA_CACHE_DIR": None, "HOME": home, "XDG_CACHE_HOME": None}
    assert package_copy.run_sample(**variables) == (expected, True)
    assert len(package_copy.list_cache_files()) == 1
    assert package_copy.run_sample(**variables) == (expected, False)


def test_shipped_code_loads_without_home_or_writable_directory(package_copy, expected):
    package_copy.ship_kernels()
    (package_copy.package_directory / "kernels" / "__pycache__").touch()
    assert package_copy.run_sample(NUMBA_CACHE_DIR=None, HOME=None) == (expected, False)


@pytest.mark.parametrize("module", ["numba", "llvmlite"])
def test_shipped_code_is_ignored_by_another_compiler_version(package_copy, expected, module):
    package_copy.ship_kernels()
    patch_version = f"import numba, llvmlite; {module}.__version__ += '1'"
    assert package_copy.run_sample(patch_version) == (expected, True)


def test_shipped_code_is_ignored_under_bounds_checks(package_copy, expected):
    package_copy.ship_kernels()
    assert package_copy.run_sample(NUMBA_BOUNDSCHECK=1) == (expected, True)


@needs_x86_64_v3
@pytest.mark.parametrize("feature", ["avx2", "bmi2"])
def test_shipped_code_is_ignored_by_cpu_without_a_feature(package_copy, expected, feature):
    package_copy.ship_kernels()
    features = get_host_target().features.replace(f"+{feature}", f"-{feature}")
    assert package_copy.run_sample(NUMBA_CPU_FEATURES=features) == (expected, True)


@needs_x86_64_v3
def test_baseline_code_is_loaded_only_without_x86_64_v3(package_copy, expected):
    package_copy.ship_kernels(NUMBA_CPU_NAME="nocona", NUMBA_CPU_FEATURES="")
    old_cpu = {"NUMBA_CPU_NAME": "nehalem", "NUMBA_CPU_FEATURES": "+sse4.2"}
    assert package_copy.run_sample(**old_cpu) == (expected, False)
    assert package_copy.run_sample() == (expected, True)


@needs_x86_64_v3
def test_shipped_code_serves_another_cpu_model_with_the_same_features(package_copy, expected):
    package_copy.ship_kernels()
    assert package_copy.run_sample(NUMBA_CPU_NAME="haswell") == (expected, False)


def test_host_code_has_priority_over_shipped_code(package_copy):
    package_copy.run_sample()
    package_copy.ship_kernels()
    log_reads = """
import sys
sys.addaudithook(lambda event, args: event == "open" and print(args[0], file=sys.stderr))
"""
    opened_paths = package_copy.run_python("-c", log_reads + SAMPLE_SCRIPT).stderr.splitlines()
    (host_path,) = package_copy.list_cache_files()
    assert [path for path in opened_paths if path.endswith(".bin")] == [str(host_path)]


def test_disabled_jit_raises_error_that_names_the_variable(package_copy):
    script = "import bagwood; bagwood.RandomForestRegressor().fit([[0], [1]], [0, 1])"
    process = package_copy.run_python("-c", script, expected_exit_code=1, NUMBA_DISABLE_JIT=1)
    assert "NUMBA_DISABLE_JIT" in process.stderr.splitlines()[-1]
