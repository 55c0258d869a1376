"""A pure-Python fast path for small inputs of built-in types, where NumPy overhead dominates."""

from collections.abc import Iterable, Sequence
from types import NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagwood.data.array_columns import is_missing

type CategoryCodes = dict[Any, int]

_NUMERIC_TYPES = frozenset({float, int, bool, NoneType})
_TEXT_TYPES = frozenset({str, NoneType})


def read_small_input(
    columns: Iterable[Sequence[Any]], readers: list[tuple[bool, CategoryCodes | None]]
) -> NDArray[np.float64] | None:
    """Return the encoded `columns`, or None if the general path must convert or reject them.

    `readers` has a pair for each column: whether it is text, and its category codes or None.
    """
    floats: list[Any] = []
    for values, (is_text, code_by_category) in zip(columns, readers, strict=True):
        supported_types = _TEXT_TYPES if is_text else _NUMERIC_TYPES
        if not supported_types.issuperset(map(type, values)):
            values = [None if is_missing(value) else value for value in values]
            if not supported_types.issuperset(map(type, values)):
                return None
        if code_by_category is None:
            floats += values
        elif is_text or not any(abs(value) > 1e308 for value in values if value):
            floats += map(code_by_category.get, values)
        else:
            return None
    try:
        return np.array(floats, np.float64).reshape(len(readers), -1).T
    except OverflowError:
        return None
