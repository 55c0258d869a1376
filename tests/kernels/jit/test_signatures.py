"""Annotations declare a kernel's signatures, and calls are matched to them."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, NamedTuple

import numba
import numpy as np
import pytest

from bagwood.kernels.common.sampling import add_sample_counts
from bagwood.kernels.jit.decorators import kernel
from bagwood.kernels.jit.dispatcher import UndeclaredSignatureWarning
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D, list_signatures

RECORD = np.dtype([("value", "f8"), ("index", "i4")], align=True)


class Scaled[Scale](NamedTuple):
    values: Array1D[np.float32 | np.float64]
    scale: Scale


type OptionalScaled[Scale] = Scaled[Scale] | None


def scale_first(scaled: Scaled[float], index: int):
    return to_pointers(scaled).values[index] * scaled.scale


def test_unions_and_generics_multiply_signatures():
    def function(
        scaled: OptionalScaled[int | bool],
        records: Annotated[Array2D, RECORD],
        pair: tuple[int, np.uint64],
    ) -> None: ...

    first_arguments = [
        Scaled(np.empty(0, dtype), scale) for dtype in ("f4", "f8") for scale in (1, True)
    ]
    other_arguments = np.empty((0, 0), RECORD), (1, np.uint64(1))
    expected = [
        tuple(map(numba.typeof, (first, *other_arguments))) for first in [*first_arguments, None]
    ]
    assert list_signatures(function) == expected


def test_untyped_array_annotation_is_rejected():
    def function(values: Pointer) -> None: ...

    with pytest.raises(TypeError, match="concrete types"):
        list_signatures(function)


def test_read_only_arrays_and_narrow_scalars_share_one_specialization():
    compiled = kernel(scale_first)
    read_only = np.array([1.0, 3.0])
    read_only.flags.writeable = False
    assert compiled(Scaled(read_only, 2), np.int32(1)) == 6
    assert compiled(Scaled(np.array([1.0, 3.0]), 2.5), 1) == 7.5
    assert compiled(Scaled(read_only, np.float32(0.5)), np.uint8(0)) == 0.5
    assert len(compiled.list_loaded_signatures()) == 1


@pytest.mark.parametrize(
    "values", [np.array([4, 5]), np.array([[4.0, 5.0]]), np.array([4.0, 0.0, 5.0])[::2]]
)
def test_undeclared_dtype_or_layout_warns_and_compiles(values):
    with pytest.warns(UndeclaredSignatureWarning, match="scale_first"):
        assert kernel(scale_first)(Scaled(values, 2.0), 0) == 8


def test_concurrent_first_calls_register_one_entry_point():
    compiled = kernel(scale_first)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda scale: compiled(Scaled(np.ones(1), scale), 0), range(32)))
    assert results == list(range(32))


def test_kernel_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(add_sample_counts)) is add_sample_counts
