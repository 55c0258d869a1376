"""Converters from the user's X to the input of a bagged model's members."""

import abc
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.pipeline import Pipeline

from bagwood.data import Schema
from bagwood.data.indexing import EncodedInput
from bagwood.data.input_adapters import InputAdapter
lazy from bagwood.estimators.bagging.table_encoder import TableEncoder


@dataclass(eq=False)
class InputConverter(abc.ABC):
    schema: Schema

    @abc.abstractmethod
    def convert_input(self, X: Any, estimator_name: str) -> Any:
        """Validate the columns of `X` and convert it. `estimator_name` is for error messages."""

    def get_source_columns(self) -> NDArray[np.intp]:
        """Return, for each converted column, the index of the input column that it derives from."""
        return np.arange(self.schema.n_features)

    def wrap_member(self, member: Any, features: NDArray[np.intp] | None) -> Any:
        """Return `member` as an item of `estimators_`, which takes the input columns `features`."""
        return member


@dataclass(eq=False)
class PassthroughConverter(InputConverter):
    """Leaves value validation to the members. A dataframe is passed unchanged if `keeps_frames`."""

    keeps_frames: bool

    def convert_input(self, X: Any, estimator_name: str) -> Any:
        return self.convert_source(X, self.schema.open(X, estimator_name))

    def convert_source(self, X: Any, source: InputAdapter) -> Any:
        if scipy.sparse.issparse(X):
            return X if X.format in ("csr", "csc") else X.tocsr()
        is_array = isinstance(source.data, np.ndarray)
        if is_array and type(source.data) is np.ndarray and source.data.dtype != object:
            return source.data
        if self.keeps_frames and not is_array:
            return X
        numeric_values = source.to_numeric_array()
        return (source.data if is_array else X) if numeric_values is None else numeric_values


@dataclass(eq=False)
class TableConverter(InputConverter):
    keeps_names: bool

    def convert_input(self, X: Any, estimator_name: str) -> EncodedInput:
        return EncodedInput(self.schema, self.schema.read(X, estimator_name), self.keeps_names)


@dataclass(eq=False)
class EncodingConverter(InputConverter):
    encoder: TableEncoder

    def convert_input(self, X: Any, estimator_name: str) -> Any:
        return self.encoder.encode_table(self.schema.read(X, estimator_name))

    def get_source_columns(self) -> NDArray[np.intp]:
        return self.encoder._sources

    def wrap_member(self, member: Any, features: NDArray[np.intp] | None) -> Pipeline:
        return Pipeline([("encode", self.encoder.select_features(features)), ("learn", member)])
