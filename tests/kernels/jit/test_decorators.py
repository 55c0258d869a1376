"""Check the JIT layer's assumptions about Numba. Each test runs in a subprocess."""

import os
import subprocess
import sys

import pytest

from bagwood.kernels.jit.targets import BASELINE, X86_64_V3, get_portable_target

FIT_SCRIPT = """
import hashlib
import numpy as np
from bagwood import RandomForestRegressor
from bagwood.compile_status import get_compile_seconds

rng = np.random.default_rng(0)
X, y = rng.random((3000, 20)), rng.random(3000)
X[::7, ::3], X[:, 1] = np.nan, rng.integers(50, size=3000)
model = RandomForestRegressor(6, max_features=5, categorical_features=[1], random_state=0)
model.fit(X, y, rng.random(3000))
print(hashlib.sha256(model.predict(X[::-1]).tobytes()).hexdigest())
print(get_compile_seconds() > 0)
"""


def run_script(code, **environment):
    process = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


@pytest.fixture(scope="module")
def first_run():
    return run_script(FIT_SCRIPT)


def test_second_process_loads_kernels_from_cache(first_run):
    assert run_script(FIT_SCRIPT) == [first_run[0], "False"]


@pytest.mark.parametrize("target", [BASELINE, X86_64_V3], ids=lambda target: target.name)
def test_portable_targets_match_host_predictions(first_run, tmp_path, target):
    if target not in (BASELINE, get_portable_target()):
        pytest.skip("This CPU can't run it.")
    cpu = {"NUMBA_CPU_NAME": target.name, "NUMBA_CPU_FEATURES": target.features}
    cpu["NUMBA_BOUNDSCHECK"] = "0"  # As in a wheel. It also compiles in a third of the time.
    assert run_script(FIT_SCRIPT, NUMBA_CACHE_DIR=str(tmp_path), **cpu) == [first_run[0], "True"]


def test_array_layout_does_not_trigger_recompilation():
    code = """
import pickle
from bagwood.kernels.specializations import list_specializations

def count_loaded():
    return [len(entry.kernel.list_loaded_signatures()) for entry in list_specializations()]

model = RandomForestRegressor(20).fit(X, y)
model.predict(X), model.predict(X[:1])  # Many rows and few have a kernel each.
before = count_loaded()
frozen = X.copy()
frozen.flags.writeable = False
for other in (frozen, np.asfortranarray(X), X[:, ::2], X[:, :1], X[:1], X[:1].T[2:]):
    model = RandomForestRegressor(2).fit(other, y[: len(other)])
    pickle.loads(pickle.dumps(model, 5)).predict(other)
print(before == count_loaded())
"""
    assert run_script(FIT_SCRIPT + code)[-1] == "True"


def test_bounds_checks_cover_pointers_and_vectors():
    code = """
import numpy as np
from bagwood.kernels.jit.decorators import kernel
from bagwood.kernels.jit.signatures import Array1D
from bagwood.kernels.jit.simd import load, sum_lanes
from bagwood.kernels.jit.pointer import to_pointers

@kernel
def read(array: Array1D[np.float64], start: int, vector: bool):
    pointer = to_pointers(array) + start
    return sum_lanes(load(pointer, 0)) if vector else pointer[0]

for start, vector in [(19, False), (20, False), (-1, False), (4, True), (5, True)]:
    try:
        print(read(np.ones(20), start, vector))
    except IndexError:
        print("refused")
"""
    assert run_script(code, NUMBA_BOUNDSCHECK="1") == [
        "1.0",
        "refused",
        "refused",
        "16.0",
        "refused",
    ]
