"""Field types for arrays.

The JSON document stores an array's dtype, shape and offset. Its elements are appended to a *pool*,
the archive's flat array of the narrowest dtype that represents them exactly.
"""

import math
import re
from types import EllipsisType
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from bagwood.storage.model_file.codec.archive import POOL_DTYPES
from bagwood.storage.model_file.codec.fields import (
    Field,
    IntegerField,
    Json,
    ListField,
    ReadContext,
    Record,
    UnionField,
    WriteContext,
    require_condition,
    require_type,
)

type Axis = str | int | EllipsisType | None

_INTEGER_RANGES = [
    (name, np.iinfo(name).min, np.iinfo(name).max)
    for name in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", "uint64")
]
_DTYPE_PATTERN = re.compile(
    r"b1|[iu][1248]|f[248]|c8|c16|[SU][1-9]\d{0,8}|[Mm]8(\[\d{0,9}[A-Za-z]{1,2}\])?"
)
_VIEW_DTYPES = {"b": "u1", "S": "u1", "U": "u4", "M": "i8", "m": "i8"}
_MAX_ELEMENT_VALUES = {"b": 1, "U": 0x10FFFF}
_MAX_AXES = 4
_MAX_EMPTY_SHAPE_PRODUCT = 2**26


def _get_view_dtype(dtype: np.dtype) -> np.dtype:
    """Return the integer or float dtype as which an array of `dtype` is viewed for storage."""
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}")
    return np.dtype(_VIEW_DTYPES.get(dtype.kind, dtype))


def _is_lossless_cast(elements: NDArray, dtype: str) -> bool:
    """Return whether `elements` round-trip through `dtype` bit for bit. A prefix is tried first."""
    with np.errstate(all="ignore"):
        return all(
            chunk.astype(dtype).astype(chunk.dtype).tobytes() == chunk.tobytes()
            for chunk in (elements[:64], elements)
        )


def _find_narrowest_dtype(elements: NDArray) -> str:
    """Return the name of the narrowest pool dtype that represents `elements` exactly."""
    min_value, max_value = (
        (elements.min().item(), elements.max().item()) if len(elements) else (0, 0)
    )
    dtype_names = [
        name
        for name, dtype_min, dtype_max in _INTEGER_RANGES
        if dtype_min <= min_value and max_value <= dtype_max
    ][:1]
    if elements.dtype.kind != "f":
        return dtype_names[0]
    dtype_names = [*(name for name in dtype_names if not name.endswith("64")), "float32"]
    return next((name for name in dtype_names if _is_lossless_cast(elements, name)), "float64")


class ArrayField(Field):
    """An array of exactly `dtype`, as kernels need, or if that is None, of any dtype in `kinds`.

    Each axis is a size name, a length, or None for any length. A leading `...` allows any number of
    extra axes. `minimum` is an inclusive lower bound. `below` is an exclusive upper bound, and may
    be a size name. If either is set, NaN is rejected.
    """

    def __init__(
        self,
        dtype: type | None,
        *axes: Axis,
        kinds: str = "",
        minimum: float | None = None,
        below: float | str | None = None,
    ) -> None:
        self.dtype = None if dtype is None else np.dtype(dtype)
        self.axes = axes
        self.kinds = kinds
        self.minimum = minimum
        self.below = below

    def write(self, value: Any, context: WriteContext) -> Json:
        array = np.asarray(value, self.dtype)
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        if not _DTYPE_PATTERN.fullmatch(name := array.dtype.str[1:]):
            raise TypeError(f"A model file can't hold an array of {array.dtype}.")
        # Preserve the memory order, because BLAS's rounding depends on it.
        is_fortran = self.dtype is None and np.isfortran(array)
        elements = array.ravel("F" if is_fortran else "C").view(_get_view_dtype(array.dtype))
        pool_name = _find_narrowest_dtype(elements)
        data = {
            "dtype": name,
            "shape": array.shape,
            "in": pool_name,
            "start": context.counts[pool_name],
        }
        context.arrays_by_dtype.setdefault(pool_name, []).append(elements)
        context.counts[pool_name] += len(elements)
        return data | {"fortran": True} if is_fortran else data

    def read(self, data: Json, context: ReadContext) -> NDArray:
        dtype = self._read_dtype(require_type(data, dict))
        shape = self._read_shape(data, context)
        view_dtype = _get_view_dtype(dtype)
        pool_name = require_type(data.get("in"), str)
        require_condition(pool_name in POOL_DTYPES, "its numbers are in no part of the file")
        pool_array = context.read_pool(pool_name)
        start = require_type(data.get("start"), int)
        element_count = math.prod(shape) * dtype.itemsize // view_dtype.itemsize
        # Limit the total, or a small file could allocate many copies of one range of the pool.
        context.counts[pool_name] += element_count
        require_condition(
            0 <= start <= len(pool_array) - element_count, f"it reaches beyond {pool_name}.npy"
        )
        require_condition(
            context.counts[pool_name] <= len(pool_array), f"arrays overlap in {pool_name}.npy"
        )
        elements = pool_array[start : start + element_count]
        self._check_range(elements, dtype, view_dtype, context)
        order: Any = "F" if data.get("fortran") is True and self.dtype is None else "C"
        return elements.astype(view_dtype).view(dtype).reshape(shape, order=order)

    def _read_dtype(self, data: Json) -> np.dtype:
        require_condition(
            _DTYPE_PATTERN.fullmatch(require_type(data.get("dtype"), str)), "its dtype is unknown"
        )
        dtype = np.dtype(data["dtype"])
        if dtype.kind not in self.kinds if self.dtype is None else dtype != self.dtype:
            raise ValueError(f"it can't be an array of {dtype}")
        return dtype

    def _read_shape(self, data: Json, context: ReadContext) -> list[int]:
        shape = require_type(data.get("shape"), list)
        axes = self.axes
        is_valid_shape = len(shape) <= _MAX_AXES and all(type(n) is int and n >= 0 for n in shape)
        require_condition(is_valid_shape, "its shape is not a few lengths")
        require_condition(
            all(shape) or math.prod(filter(None, shape)) <= _MAX_EMPTY_SHAPE_PRODUCT,
            "it is too large",
        )
        if axes[:1] == (...,):
            axes = (None,) * (len(shape) - len(axes) + 1) + axes[1:]
        require_condition(len(shape) == len(axes), "it has the wrong number of axes")
        for axis, length in zip(axes, shape, strict=True):
            if isinstance(axis, str):
                context.bind_size(axis, length)
            else:
                require_condition(axis in (None, length), "it has the wrong shape")
        return shape

    def _check_range(
        self, elements: NDArray, dtype: np.dtype, view_dtype: np.dtype, context: ReadContext
    ) -> None:
        minimum = self.minimum
        exclusive_maximum = self.below
        exclusive_maximum = (
            context.sizes[exclusive_maximum]
            if isinstance(exclusive_maximum, str)
            else exclusive_maximum
        )
        if view_dtype.kind != "f":
            require_condition(elements.dtype.kind != "f", "its numbers must be whole")
            limits = np.iinfo(view_dtype)
            minimum = limits.min if minimum is None else minimum
            exclusive_maximum = (
                _MAX_ELEMENT_VALUES.get(dtype.kind, limits.max) + 1
                if exclusive_maximum is None
                else exclusive_maximum
            )
            exclusive_maximum = min(exclusive_maximum, limits.max + 1)
        if len(elements) and minimum is not None and not elements.min().item() >= minimum:
            raise ValueError(f"it holds {elements.min()}, but the least allowed is {minimum}")
        if (
            len(elements)
            and exclusive_maximum is not None
            and not elements.max().item() < exclusive_maximum
        ):
            raise ValueError(
                f"it holds {elements.max()}, but all must be below {exclusive_maximum}"
            )


def make_float_field(*axes: Axis, minimum: float | None = None) -> ArrayField:
    return ArrayField(np.float64, *axes, minimum=minimum)


def make_finite_field(*axes: Axis, minimum: float = -np.finfo(float).max) -> ArrayField:
    return ArrayField(np.float64, *axes, minimum=minimum, below=np.inf)


def make_index_field(
    *axes: Axis, below: int | str | None = None, dtype: type = np.int64
) -> ArrayField:
    return ArrayField(dtype, *axes, minimum=0, below=below)


def is_partition(index_arrays: list[NDArray], size: int) -> bool:
    """Return whether `index_arrays` together contain each index in range(size) exactly once."""
    return np.array_equal(np.sort(np.concatenate(index_arrays)), np.arange(size))


def _make_sparse_record(matrix_class: Any) -> Record:
    def make(shape: tuple[int, int], data: NDArray, indices: NDArray, indptr: NDArray) -> Any:
        require_condition(
            len(shape) == 2 and len(indptr) == shape[0] + 1, "its rows don't match its shape"
        )
        is_ascending = indptr[0] == 0 and (np.diff(indptr) >= 0).all()
        require_condition(
            is_ascending and indptr[-1] == len(data), "its rows don't cover its entries"
        )
        require_condition(
            indices.max(initial=-1) < shape[1], "an entry lies beyond the last column"
        )
        matrix = matrix_class((data, indices, indptr), shape)
        if len(data) < 2**31:  # libsvm accepts only int32 indices.
            matrix.indices, matrix.indptr = indices.astype(np.int32), indptr.astype(np.int32)
        return matrix

    fields: dict[str, Field] = {
        "shape": ListField(IntegerField(maximum=2**31 - 1), into=tuple),
        "data": ArrayField(None, "entries", kinds="biuf"),
        "indices": make_index_field("entries"),
        "indptr": make_index_field(None),
    }
    return Record(matrix_class, fields, make=make, has_isolated_sizes=True)


DENSE = Record(
    np.ndarray,
    {"array": ArrayField(None, None, None, kinds="biuf")},
    take=lambda array: {"array": array},
    make=lambda array: array,
)
MATRIX = UnionField(
    {
        "dense": DENSE,
        "csr_array": _make_sparse_record(scipy.sparse.csr_array),
        "csr_matrix": _make_sparse_record(scipy.sparse.csr_matrix),
    }
)
