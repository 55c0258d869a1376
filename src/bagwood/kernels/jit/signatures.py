"""Derive a kernel's Numba signatures from its annotations.

A *signature* is a tuple of Numba types, one for each parameter. Each union in an annotation, at any
depth of named tuples, multiplies the signatures. Annotations may use:

- `int`, `float`, `bool`, `None` and NumPy scalar types;
- `Array1D[np.int32]`, `Array2D[...]` and `Array3D[...]`, for aligned, C-contiguous arrays;
- `Annotated[Array1D, RECORD_DTYPE]`, for arrays of records;
- tuples, named tuples, type aliases and unions of these. Named tuples and aliases may be generic.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Annotated, Any, TypeAliasType, TypeVar, Union, get_args, get_origin

import numba
import numpy as np
from numba.core import types

# Python passes NumPy arrays for these, and `to_pointers` converts them to pointers inside a kernel.
type Array1D[Scalar] = Any
type Array2D[Scalar] = Any
type Array3D[Scalar] = Any

type Signature = tuple[types.Type, ...]
type _Bindings = tuple[tuple[TypeVar, tuple[types.Type, ...]], ...]

_ARRAY_DIMENSIONS: dict[Any, int] = {Array1D: 1, Array2D: 2, Array3D: 3}


def list_signatures(function: Callable[..., Any]) -> list[Signature]:
    """Return every signature that the annotations of `function` declare."""
    parameters = dict(function.__annotations__)
    parameters.pop("return", None)
    return _combine_annotations(parameters.values(), ())


def _combine_annotations(annotations: Iterable[Any], bindings: _Bindings) -> list[Signature]:
    choices = [_expand_annotation(annotation, bindings) for annotation in annotations]
    return list(itertools.product(*choices))


@functools.cache
def _expand_annotation(annotation: Any, bindings: _Bindings) -> tuple[types.Type, ...]:
    """Return the Numba types of `annotation`. `bindings` has those of its type variables."""
    origin = get_origin(annotation) or annotation
    arguments = get_args(annotation)
    if origin in (None, NoneType):
        return (types.none,)
    if origin is Any:
        raise TypeError("A kernel's parameters need concrete types, not Any or Pointer.")
    if isinstance(origin, TypeVar):
        return dict(bindings)[origin]
    if origin is Annotated:
        array_alias, record_dtype = arguments
        return (types.Array(numba.from_dtype(record_dtype), _ARRAY_DIMENSIONS[array_alias], "C"),)
    choices = [_expand_annotation(argument, bindings) for argument in arguments]
    if origin is Union:
        return tuple(itertools.chain(*choices))
    if origin in _ARRAY_DIMENSIONS:
        (scalars,) = choices
        return tuple(types.Array(scalar, _ARRAY_DIMENSIONS[origin], "C") for scalar in scalars)
    if origin is tuple:
        return tuple(map(types.BaseTuple.from_types, itertools.product(*choices)))
    inner_bindings = tuple(zip(origin.__type_params__, choices, strict=True))
    if isinstance(origin, TypeAliasType):
        return _expand_annotation(origin.__value__, inner_bindings)
    if issubclass(origin, tuple):
        combinations = _combine_annotations(origin.__annotations__.values(), inner_bindings)
        return tuple(types.BaseTuple.from_types(fields, origin) for fields in combinations)
    return (numba.from_dtype(np.dtype(origin)),)


def accepts_arguments(declared: Iterable[types.Type], actual: Iterable[types.Type]) -> bool:
    """Return whether code compiled for the `declared` types can take values of `actual` types."""
    return all(map(_accepts_argument, declared, actual, strict=True))


def _accepts_argument(declared: types.Type, actual: types.Type) -> bool:
    if declared == actual:
        return True
    if isinstance(actual, types.Array):
        # Kernels see pointers, so a read-only array needs no code of its own.
        return declared == actual.copy(readonly=False)
    if isinstance(actual, types.BaseTuple) and isinstance(declared, types.BaseTuple):
        layouts = {
            (getattr(each, "instance_class", tuple), len(each)) for each in (declared, actual)
        }
        return len(layouts) == 1 and accepts_arguments(declared, actual)
    # The wrapper converts a scalar through Python's int() or float().
    if declared == types.float64:
        return isinstance(actual, types.Integer | types.Float)
    return declared == types.int64 and isinstance(actual, types.Integer)
