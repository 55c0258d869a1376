"""Checksums that identify a model's training data without storing it."""

import warnings
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagwood.data import Schema, Table
from bagwood.data.indexing import EncodedInput
from bagwood.data.input_adapters import SparseAdapter, make_input_adapter
from bagwood.engine.tree.kernel_arguments import to_kernel_matrix
from bagwood.estimators.base.fit_targets import FitTargets
from bagwood.kernels.common.checksum import compute_matrix_checksum
from bagwood.parallel.threads import make_slices, map_tasks

_ELEMENTS_PER_TASK = 2**21


def _hash_arrays(*arrays: NDArray | None) -> int:
    crc = 0
    for array in arrays:
        crc = zlib.crc32(b"none" if array is None else np.ascontiguousarray(array).data, crc)
    return crc


def compute_chunk_checksum(values: Any, start_row: int) -> int:
    """Return the checksum of `values`, the contiguous rows of a table from `start_row` on."""
    return compute_matrix_checksum(to_kernel_matrix(values), *values.shape, start_row)


def combine_checksums(chunk_checksums: Iterable[int]) -> int:
    """Return a table's checksum: the sum of `chunk_checksums`, with int64 wraparound."""
    return (sum(chunk_checksums) + 2**63) % 2**64 - 2**63


def _compute_input_checksum(X: Any, n_threads: int = 1) -> int:
    if isinstance(X, Table | EncodedInput):
        values = (X if isinstance(X, Table) else X.table).values
        # In any other memory layout, a chunk of rows would have to be copied.
        is_row_major = isinstance(values, np.ndarray) and values.flags.c_contiguous
        if not is_row_major:
            return compute_chunk_checksum(values, 0)
        chunks = make_slices(len(values), _ELEMENTS_PER_TASK // values.shape[1] + 1)
        chunk_checksums = map_tasks(
            lambda rows: compute_chunk_checksum(values[rows], rows.start), chunks, n_threads
        )
        return combine_checksums(chunk_checksums)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _compute_input_checksum(Schema.learn(X)[1], n_threads)
    # A bagged learner may accept objects that `Table` doesn't support.
    except TypeError, ValueError:
        source = make_input_adapter(X)
        if source.n_columns == 1 or isinstance(source, SparseAdapter):
            return 0
        return _hash_arrays(
            np.array([_compute_input_checksum({"": column}) for column in source.iter_columns()])
        )


def compute_data_checksum(X: Any, fit_targets: FitTargets, n_threads: int) -> int:
    """Return an order-dependent checksum of `X` and the targets."""
    return _compute_input_checksum(X, n_threads) ^ _hash_arrays(fit_targets.y)


def compute_weights_checksum(fit_targets: FitTargets) -> int:
    return _hash_arrays(
        fit_targets.sample_weight, fit_targets.class_weight, fit_targets.group_indices
    )


class TrainingDataMismatchError(ValueError):
    """X and y differ from the data that the model was fitted on."""


def make_data_mismatch_error(model: Any) -> ValueError:
    return TrainingDataMismatchError(
        f"X and y are not the training data of all the members of this {type(model).__name__}, so "
        "which rows were out of bag is unknown. Pass the same rows as to fit, unchanged and in the "
        "same order. On other rows, use scikit-learn's permutation_importance or a plain score."
    )
