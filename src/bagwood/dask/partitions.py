"""A partitioned table whose partitions are recomputed on demand."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import dask
import dask.array
import numpy as np
import pandas as pd
import scipy.sparse
from dask.delayed import Delayed
from distributed import Client

from bagwood.dask.cluster import compute_results, make_delayed_call
from bagwood.data.table import check_lengths
from bagwood.members.base.member_predict import count_rows


class Partitions(NamedTuple):
    pairs: list[Delayed]  # Each computes to (X, y). y may be None.
    names: list[str]  # Partition names for error messages.


def _make_pair(X: Any, y: Any) -> tuple[Any, Any]:
    return X, y


def merge_column_chunks(collection: Any) -> Any:
    """Return `collection` rechunked so that each partition contains all columns."""
    has_column_chunks = isinstance(collection, dask.array.Array) and collection.numblocks[1:] > (1,)
    return collection.rechunk({1: -1}) if has_column_chunks else collection


def _to_delayed_partitions(collection: Any) -> list[Delayed]:
    # If optimized separately, X and y could be read from their files with different partitions.
    partitions = merge_column_chunks(collection).to_delayed(optimize_graph=False)
    return list(partitions.ravel() if isinstance(partitions, np.ndarray) else partitions)


def _get_known_lengths(collection: Any) -> tuple[int, ...] | None:
    is_known = isinstance(collection, dask.array.Array) and not np.isnan(collection.shape[0])
    return collection.chunks[0] if is_known else None


def align_partitions(X: Any, y: Any, client: Client) -> Partitions:
    """Pair the partitions of `X` and `y` by position. Rechunk `y` if its partitioning differs."""
    if X.ndim != 2:
        raise ValueError(f"Expected a 2D Dask array or a Dask dataframe for X. Got {X.ndim}D.")
    if isinstance(y, str):
        raise ValueError(f"y should be the targets, as in frame[{y!r}], and not a column's name.")
    tables = _to_delayed_partitions(X)
    targets: list[Any] = [None] * len(tables)
    if y is not None:
        targets = _to_delayed_partitions(y) if dask.is_dask_collection(y) else []
        if len(targets) != len(tables) or _get_known_lengths(y) not in (
            None,
            _get_known_lengths(X),
        ):
            targets = _to_delayed_partitions(
                _rechunk_targets(y, _compute_lengths(X, client), client)
            )
    names = [f"Partition {index}" for index in range(len(tables))]
    return Partitions(
        [make_delayed_call(_make_pair, *pair) for pair in zip(tables, targets, strict=True)], names
    )


def _compute_lengths(collection: Any, client: Client) -> tuple[int, ...]:
    return _get_known_lengths(collection) or tuple(
        compute_results(
            client,
            [
                make_delayed_call(count_rows, partition)
                for partition in _to_delayed_partitions(collection)
            ],
        )
    )


def _rechunk_targets(y: Any, lengths: tuple[int, ...], client: Client) -> dask.array.Array:
    if not dask.is_dask_collection(y):
        y = dask.array.from_array(np.asarray(y), chunks=-1, name=False)
    elif not isinstance(y, dask.array.Array):
        y = y.to_dask_array()
    y = y.map_blocks(
        np.asanyarray, chunks=(_compute_lengths(y, client), *y.chunks[1:]), dtype=y.dtype
    )
    check_lengths(sum(lengths), len(y))
    return y.rechunk({0: lengths})


def concatenate_rows(chunks: Sequence[Any]) -> Any:
    """Concatenate `chunks`, which have the same container type, along the row axis."""
    first_chunk = chunks[0]
    if isinstance(first_chunk, Mapping):
        return {name: concatenate_rows([chunk[name] for chunk in chunks]) for name in first_chunk}
    if isinstance(first_chunk, pd.DataFrame):
        return pd.concat(chunks, ignore_index=True)
    if scipy.sparse.issparse(first_chunk):
        return scipy.sparse.vstack(chunks, format="csr")
    if isinstance(first_chunk, np.ma.MaskedArray):  # A fully masked chunk may have any dtype.
        dtype = np.result_type(
            *{array.dtype for array in chunks if array.count()} or {first_chunk.dtype}
        )
        typed_chunks = [
            array if array.count() else np.ma.masked_all(len(array), dtype) for array in chunks
        ]
        return np.ma.concatenate(typed_chunks)
    return np.concatenate(chunks)
