"""Encoders that map a column's values to table floats, identically at fit and predict time."""

from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagwood.data import extended_precision


@dataclass(frozen=True)
class OffsetEncoder:
    """Encodes each value as its offset from the integer `origin`."""

    origin: float

    def encode(self, values: NDArray) -> NDArray:
        return extended_precision.round_to_floats(values, self.origin)


@dataclass(frozen=True)
class RankEncoder:
    """Encodes each value as its interpolated rank in `known`, the sorted training values.

    Used when no origin keeps the values distinct in float64.
    """

    known: NDArray

    def encode(self, values: NDArray) -> NDArray:
        lower_index = np.searchsorted(self.known[1:-1], values, side="right")
        lower_value = self.known[lower_index]
        upper_value = self.known[lower_index + 1]
        with np.errstate(all="ignore"):
            # With interpolation, an unseen value is routed like the nearer training value.
            fraction = extended_precision.round_to_floats(
                values - lower_value
            ) / extended_precision.round_to_floats(upper_value - lower_value)
        return np.where(np.isfinite(values), lower_index + fraction.clip(-1, 2), values.real)


@dataclass(frozen=True)
class NumericCategoryEncoder:
    """Encodes numeric or temporal categories as indices into `levels`, and unseen ones as NaN."""

    levels: NDArray

    def encode(self, values: NDArray) -> NDArray:
        codes = np.searchsorted(self.levels, values)
        is_known = np.append(self.levels, np.nan)[codes] == values
        return np.where(is_known, codes, np.nan).astype(_select_code_dtype(self.levels))


class TextCategoryEncoder:
    """Encodes string categories as indices into `levels`, and unseen ones as NaN."""

    def __init__(self, categories: list[str]) -> None:
        self.levels = categories
        self.code_of = dict(zip(categories, range(len(categories)), strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return TextCategoryEncoder, (self.levels,)

    def encode(self, values: NDArray) -> NDArray:
        codes = map(self.code_of.get, values.tolist(), repeat(np.nan))
        return np.fromiter(codes, _select_code_dtype(self.levels), len(values))


CategoryEncoder = NumericCategoryEncoder | TextCategoryEncoder
Encoder = OffsetEncoder | RankEncoder | CategoryEncoder


def fit_category_encoder(values: NDArray) -> CategoryEncoder:
    """Return an encoder whose categories are the sorted distinct `values`."""
    if values.dtype == object:
        return TextCategoryEncoder(sorted(set(values.tolist())))
    return NumericCategoryEncoder(np.unique(values))


def fit_precision_encoder(values: NDArray) -> OffsetEncoder | RankEncoder | None:
    """Return an encoder that keeps distinct `values` distinct, or None if float64 does."""
    if values.dtype.kind != "c":
        return None
    distinct_values = np.unique(values[np.isfinite(values)])

    def keeps_values_distinct(origin: float) -> bool:
        floats = extended_precision.round_to_floats(distinct_values, origin)
        return bool(np.all(floats[:-1] < floats[1:]))

    if keeps_values_distinct(0):
        return None
    # The median is robust to a 0 or sentinel outlier. Clipping prevents overflow in subtraction.
    origin = float(np.floor(distinct_values[len(distinct_values) // 2].real).clip(-1e290, 1e290))
    return OffsetEncoder(origin) if keeps_values_distinct(origin) else RankEncoder(distinct_values)


def _select_code_dtype(categories: NDArray | list[str]) -> type[np.floating]:
    return np.float32 if len(categories) <= 2**24 else np.float64
