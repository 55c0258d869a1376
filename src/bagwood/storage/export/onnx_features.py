"""The preprocessing part of an ONNX graph, from the input columns to the trees' feature matrix."""

import numpy as np
from numpy.typing import NDArray

from bagwood.storage.export.inputs import (
    MATRIX_INPUT_NAME,
    find_text_columns,
    get_column_categories,
)
from bagwood.storage.export.model import ExportModel
from bagwood.storage.export.onnx_graph import DOUBLE, OnnxGraphBuilder

# The code of category 0. ONNX Runtime folds membership tests of smaller values into bit masks, and
# then treats leaves of different classes as equal. The reference evaluator treats 0 as the end of a
# set.
FIRST_CATEGORY_CODE = 33


class FeatureMatrixBuilder:
    """Builds the feature matrix. `FIRST_CATEGORY_CODE - 1` is a missing or unknown category."""

    def __init__(
        self, graph: OnnxGraphBuilder, exported: ExportModel, input_names: list[str]
    ) -> None:
        self._graph = graph
        self._schema = exported.schema
        self._blocks: list[str] = []
        self._category_indices: dict[int, str] = {}
        self._n_matrix_columns, n_columns = 0, self._schema.n_features
        self.column_indices = np.arange(n_columns)  # The matrix index of each input column.
        if text_column_indices := find_text_columns(self._schema):
            for column, name in enumerate(input_names):
                graph.add_input(name, object if column in text_column_indices else np.float64)
        else:
            self._append_block(graph.add_input(MATRIX_INPUT_NAME, np.float64, n_columns), n_columns)
        for column in exported.split_columns or [0]:  # Even trees with no split need a matrix.
            categories = get_column_categories(self._schema, column)
            if text_column_indices or categories is not None:
                values = (
                    input_names[column]
                    if text_column_indices
                    else graph("Gather", MATRIX_INPUT_NAME, column, axis=1)
                )
                if categories is not None:
                    values = self._encode_categories(column, values, categories)
                self.column_indices[column] = self._append_block(graph("Unsqueeze", values, [1]), 1)

    def _append_block(self, block: str, n_columns: int) -> int:
        """Append `block` to the matrix, and return the index of its first column."""
        self._blocks.append(block)
        self._n_matrix_columns += n_columns
        return self._n_matrix_columns - n_columns

    def _encode_categories(self, column: int, values: str, categories: NDArray) -> str:
        keys = categories if len(categories) else np.zeros(1, categories.dtype)
        key_attributes = {"keys_tensor": keys}
        if keys.dtype == object:
            key_attributes = {"keys_strings": keys.astype(np.dtypes.StringDType()).tolist()}
        self._category_indices[column] = self._graph(
            "LabelEncoder",
            values,
            **key_attributes,
            values_int64s=np.arange(len(keys)),
            default_int64=-1,
        )
        codes = self._graph("Add", self._category_indices[column], FIRST_CATEGORY_CODE)
        return self._graph("Cast", codes, to=DOUBLE)

    def add_rank_column(self, column: int, categories: NDArray[np.intp]) -> int:
        """Append a column of each row's rank in `categories`, or NaN, and return its index."""
        # The last row is for index -1, a missing or unknown category.
        category_ranks = np.full((self._schema.n_levels[column] + 1, 1), np.nan)
        category_ranks[categories, 0] = np.arange(len(categories))
        rank_table = (
            category_ranks.astype(np.float32) if len(categories) <= 2**24 else category_ranks
        )
        row_ranks = self._graph("Gather", rank_table, self._category_indices[column])
        return self._append_block(self._graph("Cast", row_ranks, to=DOUBLE), 1)

    def build_matrix(self) -> str:
        first_block, *other_blocks = self._blocks
        return (
            self._graph("Concat", first_block, *other_blocks, axis=1)
            if other_blocks
            else first_block
        )
