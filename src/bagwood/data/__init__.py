"""Validation of X, y and weights.

`Schema` converts any array or dataframe to a `Table`, with the same encoding at fit and predict
time.

`input_adapters` exposes the shape, feature names and columns of X. `frame_columns` (pandas, polars,
pyarrow) and `array_columns` (NumPy, Python objects) read one column into a library-independent
`Column`, using `extended_precision` for values that float64 would round. `encoders` maps a column
to floats or category codes, and `schema` fits an encoder for each column that needs one.
`small_input` is a pure-Python fast path for a few rows.
"""

from bagwood.data.schema import Schema
from bagwood.data.table import Table
from bagwood.data.targets import (
    find_class_indices,
    read_classes,
    read_regression_targets,
    split_outputs,
)
from bagwood.data.weights import (
    encode_groups,
    read_class_weights,
    read_unsupervised_weights,
    read_weights,
)

__all__ = [
    "Schema",
    "Table",
    "encode_groups",
    "find_class_indices",
    "read_class_weights",
    "read_classes",
    "read_regression_targets",
    "read_unsupervised_weights",
    "read_weights",
    "split_outputs",
]
