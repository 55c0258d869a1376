"""Encode a raw table for learners that accept only finite numbers. The target is never used."""

import copy
import warnings
from typing import Any, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.impute import MissingIndicator
from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder, StandardScaler
from sklearn.utils import Tags

from bagwood.data import Schema, Table

_MAX_CATEGORIES = 64  # Rarer categories share a column, which bounds the width for ID columns.
_N_BINS = 10


class TableEncoder(TransformerMixin, BaseEstimator):
    """Standardize numbers, impute and flag missing values, and one-hot encode categories.

    Sparse input stays sparse, and is scaled but not centered.

    Parameters
    ----------
    for_bayes : bool, default=False
        Output a count matrix if the table has categorical columns or is sparse. Numeric columns
        of a table with categories are then discretized into ten bins, and a sparse matrix is
        unchanged. Otherwise omit the missing-value indicators, which are not Gaussian.
    """

    def __init__(self, for_bayes: bool = False) -> None:
        self.for_bayes = for_bayes

    def fit(self, X: Any, y: object = None) -> Self:
        self.fit_table(*Schema.learn(X))
        return self

    def transform(self, X: Any) -> Any:
        table = self.schema_.read(X, type(self).__name__)
        if self._features is None:
            return self.encode_table(table)
        return self.encode_table(self._expand_columns(table))[
            :, self.get_encoded_columns(self._features)
        ]

    def fit_table(self, schema: Schema, table: Table, present: NDArray | None = None) -> None:
        """Like `fit`, for an already converted `table`, optionally restricted to the `present`
        rows.
        """
        table.check_finite(slice(None))
        values = table.values if present is None else table.values[present]
        self.schema_ = schema
        self._features: NDArray[np.intp] | None = None
        self._is_sparse = table.is_sparse
        self._is_level = table.n_levels > 0
        self.gives_counts_ = self.for_bayes and (table.is_sparse or bool(self._is_level.any()))
        self._scaler = self._flags = self._bins = self._one_hot = None
        numeric_columns = np.flatnonzero(~self._is_level)
        categorical_columns = np.flatnonzero(self._is_level)
        self._units = (
            None
            if table.is_sparse
            else _find_extreme_scales(
                values[:, numeric_columns] if len(categorical_columns) else values
            )
        )
        numeric_values = self._extract_numeric_values(values)
        source_columns = []
        if len(numeric_columns):
            with np.errstate(invalid="ignore"):  # For a column with only missing values.
                keeps_scale = self.gives_counts_ and table.is_sparse
                scaler = StandardScaler(with_mean=not table.is_sparse, with_std=not keeps_scale)
                self._scaler = scaler.fit(numeric_values)
            if self.gives_counts_ and not table.is_sparse:
                self._bins = _fit_discretizer(self._standardize(numeric_values))
                categorical_columns = np.arange(schema.n_features)
            else:
                source_columns.append(numeric_columns)
                if not (table.is_sparse or self.for_bayes) and np.isnan(numeric_values).any():
                    self._flags = MissingIndicator(error_on_new=False).fit(numeric_values)
                    source_columns.append(numeric_columns[self._flags.features_])
        if len(categorical_columns):
            self._one_hot = OneHotEncoder(
                handle_unknown="ignore", max_categories=_MAX_CATEGORIES, sparse_output=False
            ).fit(self._compute_category_codes(values))
            source_columns.append(categorical_columns.repeat(self._one_hot._n_features_outs))
        self._sources = np.concatenate(source_columns)

    def encode_table(self, table: Table) -> Any:
        """Like `transform`, for an already converted `table` with all columns."""
        table.check_finite(slice(None))
        values = table.values
        blocks = []
        if self._is_sparse or table.is_sparse:
            values = scipy.sparse.csr_array(values) if self._is_sparse else values.toarray()
        if self._scaler is not None and self._bins is None:
            blocks.append(self._standardize(numeric_values := self._extract_numeric_values(values)))
            if self._flags is not None:
                blocks.append(self._flags.transform(numeric_values))
        if self._one_hot is not None:
            blocks.append(self._one_hot.transform(self._compute_category_codes(values)))
        return blocks[0] if len(blocks) == 1 else np.hstack(blocks)

    def get_encoded_columns(self, features: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return the indices of the encoded columns derived from the input columns `features`."""
        order = np.argsort(self._sources, kind="stable")
        offsets = self._sources[order].searchsorted(np.arange(len(self._is_level) + 1))
        if len(order) == len(self._is_level):
            return order[features]
        return np.concatenate(
            [order[offsets[feature] : offsets[feature + 1]] for feature in features.tolist()]
        )

    def select_features(self, features: NDArray[np.intp] | None) -> TableEncoder:
        """Return an encoder for a table that has only the columns `features`, without names."""
        if features is None:
            return self
        subset_encoder = copy.copy(self)
        subset_encoder.schema_ = self.schema_.take(features.tolist())
        subset_encoder._features = features
        return subset_encoder

    def _expand_columns(self, table: Table) -> Table:
        """Move the columns of `table` to their original indices. The others are placeholders."""
        assert self._features is not None
        positions = np.zeros(len(self._is_level), np.intp)
        positions[self._features] = np.arange(len(self._features))
        return Table(table.values[:, positions], table.n_levels[positions])

    def _extract_numeric_values(self, values: Any) -> Any:
        numeric_values = values[:, ~self._is_level] if self._is_level.any() else values
        return (
            numeric_values.astype(float, copy=False)
            if self._units is None
            else numeric_values / self._units
        )

    def _standardize(self, numeric_values: Any) -> Any:
        """Scale `numeric_values`. Missing values become 0, which is the mean for a dense table."""
        assert self._scaler is not None
        scaled = self._scaler.transform(numeric_values)
        stored_values = scaled.data if self._is_sparse else scaled
        stored_values[np.isnan(stored_values)] = 0
        return scaled

    def _compute_category_codes(self, values: NDArray) -> NDArray[np.intp]:
        """Return category codes or bin indices. Missing values form a separate category, -1."""
        if self._bins is None:
            return np.nan_to_num(values[:, self._is_level], nan=-1).astype(np.intp)
        codes = values.astype(float)
        numeric_values = self._extract_numeric_values(values)
        bins = self._bins.transform(self._standardize(numeric_values))
        codes[:, ~self._is_level] = np.where(np.isnan(numeric_values), np.nan, bins)
        return np.nan_to_num(codes, nan=-1).astype(np.intp)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


def _find_extreme_scales(numeric_values: NDArray) -> NDArray | None:
    """Return each column's maximum magnitude, or None if no square can overflow or underflow."""
    if numeric_values.dtype != np.float64:
        return None
    max_magnitudes = np.fmax.reduce(np.abs(numeric_values), axis=0, initial=0)
    max_magnitudes[max_magnitudes == 0] = 1
    return max_magnitudes if (np.abs(np.log10(max_magnitudes)) > 100).any() else None


def _fit_discretizer(numeric_values: NDArray) -> KBinsDiscretizer:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Ties merge bins.
        return KBinsDiscretizer(_N_BINS, encode="ordinal", subsample=None).fit(numeric_values)
