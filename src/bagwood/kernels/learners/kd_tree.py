"""Euclidean nearest-neighbor search in a tree of bounding boxes with sixteen children per node.

Rows are sorted into k-d tree order. Height 0 consists of the rows themselves, and each greater
height has one bounding box for every sixteen entries of the height below. Entries are stored in
*blocks* of shape (n_features, VECTOR_LANES), as in kernels/learners/pairwise.py, with NaN in the
unused lanes.
"""

from typing import NamedTuple

import numpy as np

from bagwood.kernels.common.rng import hash_counter, to_bounded_integer
from bagwood.kernels.jit.decorators import inline_function, kernel, to_int64
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D, Array3D
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    Vector,
    find_first_true,
    load,
    make_lane_indices,
    maximum,
    minimum,
    reduce_min,
    splat,
    store,
    where,
)
from bagwood.kernels.learners.pairwise import compute_block_squared_distances

_VARIANCE_SAMPLE_SIZE = 32  # Enough rows to choose a split feature.
# Replaces a distance that overflows, because infinity marks visited entries.
_MAX_DISTANCE = float(np.finfo(float).max)


class BoundingBoxTree(NamedTuple):
    """The rows and the bounds of the boxes, each (n_blocks, n_features, VECTOR_LANES)."""

    points: Array3D[np.float64]
    lower_bounds: Array3D[np.float64]
    upper_bounds: Array3D[np.float64]
    first_block: Array1D[np.int64]  # The offset in the bounds arrays of each height from 1.
    n_features: int


@inline_function
def _find_max_variance_feature(X: Pointer, n_features: int, rows: Pointer, row_count: int) -> int:
    """Return the feature of `X` with the largest variance in an evenly spaced sample of `rows`."""
    stride = max(row_count // _VARIANCE_SAMPLE_SIZE, 1)
    n_sampled = row_count // stride
    best_feature = 0
    best_squared_error = 0.0
    for feature in range(n_features):
        origin = X[rows[0] * n_features + feature]
        value_sum = 0.0
        square_sum = 0.0
        for index in range(n_sampled):
            value = X[rows[index * stride] * n_features + feature] - origin
            value_sum += value
            square_sum += value * value
        squared_error = square_sum - value_sum * value_sum / n_sampled
        if squared_error > best_squared_error:
            best_feature = feature
            best_squared_error = squared_error
    return best_feature


@inline_function
def _select_smallest_keys(
    keys: Pointer, rows: Pointer, row_count: int, selected_count: int
) -> None:
    """Move the `selected_count` smallest `keys` and their `rows` to the front, by quickselect."""
    low = 0
    high = row_count
    while low < selected_count < high:
        pivot = keys[low + to_bounded_integer(hash_counter(np.uint64(low), high), high - low)]
        boundary = _partition_by_pivot(keys, rows, low, high, pivot, False)
        if boundary == low:  # The pivot is the minimum, so split off the keys equal to it.
            boundary = _partition_by_pivot(keys, rows, low, high, pivot, True)
            low = boundary
        elif boundary <= selected_count:
            low = boundary
        else:
            high = boundary


@inline_function
def _partition_by_pivot(
    keys: Pointer, rows: Pointer, low: int, high: int, pivot: float, include_equal: bool
) -> int:
    """Move the keys in [low, high) that are below `pivot` to the front, without branches.

    Keys equal to `pivot` move too if `include_equal`. Return the end of the moved keys.
    """
    boundary = low
    for index in range(low, high):
        key = keys[index]
        row = rows[index]
        keys[index], rows[index] = keys[boundary], rows[boundary]
        keys[boundary] = key
        rows[boundary] = row
        boundary += to_int64(key <= pivot if include_equal else key < pivot)
    return boundary


@kernel
def split_kd_ranges(
    X: Array2D[np.float64], half_size: int, row_order: Array1D[np.int64], keys: Array1D[np.float64]
) -> None:
    """Split each range of 2 * `half_size` rows of `row_order` on its feature of largest variance.

    The `half_size` rows with the smallest values come first. `X` is (n_rows, n_features),
    `row_order` is an (n_rows,) permutation, and `keys` is an (n_rows,) workspace.
    """
    n_rows, n_features = X.shape
    X, row_order, keys = to_pointers((X, row_order, keys))
    start = 0
    while start + half_size < n_rows:
        rows = row_order + start
        row_count = min(2 * half_size, n_rows - start)
        feature = _find_max_variance_feature(X, n_features, rows, row_count)
        for index in range(row_count):
            keys[index] = X[rows[index] * n_features + feature]
        _select_smallest_keys(keys, rows, row_count, half_size)
        start += 2 * half_size


@inline_function
def _compute_min_distances(
    tree: BoundingBoxTree, height: int, block: int, query: Pointer
) -> Vector:
    """Return the minimum squared distance from `query` to each entry of `block` at `height`.

    Unused lanes get infinity.
    """
    n_features = tree.n_features
    if height == 0:
        squared_sums = compute_block_squared_distances(
            tree.points + block * n_features * VECTOR_LANES, query, n_features
        )
    else:
        start = (tree.first_block[height - 1] + block) * n_features * VECTOR_LANES
        squared_sums = splat(0, np.float64)
        for feature in range(n_features):
            offset = start + feature * VECTOR_LANES
            value = query[feature]
            differences = maximum(
                maximum(
                    load(tree.lower_bounds, offset) - value, value - load(tree.upper_bounds, offset)
                ),
                0,
            )
            squared_sums += differences * differences
    return where(squared_sums >= 0, minimum(squared_sums, _MAX_DISTANCE), np.inf)


@inline_function
def _replace_farthest(
    distances: Pointer, rows: Pointer, heap_size: int, distance: float, row: int
) -> None:
    """Replace the root of the max-heap (`distances`, `rows`) with (`distance`, `row`)."""
    parent = 0
    child = 1
    while child < heap_size:
        child += to_int64(distances[min(child + 1, heap_size - 1)] > distances[child])
        if distances[child] <= distance:
            break
        distances[parent], rows[parent] = distances[child], rows[child]
        parent = child
        child = 2 * child + 1
    distances[parent] = distance
    rows[parent] = row


@kernel
def find_nearest_neighbors(
    tree: BoundingBoxTree,
    queries: Array2D[np.float64],
    pending_distances: Array2D[np.float64],
    block_path: Array1D[np.int64],
    distances: Array2D[np.float64],
    rows: Array2D[np.int64],
) -> None:
    """Find the nearest rows to each of `queries`, (n_queries, n_features).

    `distances` and `rows` are (n_queries, n_neighbors) outputs, nearest first. `rows` indexes the
    rows in k-d tree order. `block_path`, (n_heights,), and `pending_distances`, (n_heights,
    VECTOR_LANES), are workspaces for the current block and its distances at each height.
    """
    (n_queries, n_neighbors) = rows.shape
    root_height = len(tree.first_block)
    tree, queries, pending_distances, block_path = to_pointers(
        (tree, queries, pending_distances, block_path)
    )
    all_distances, all_rows = to_pointers((distances, rows))
    for query_index in range(n_queries):
        query = queries + query_index * tree.n_features
        heap_distances = all_distances + query_index * n_neighbors
        heap_rows = all_rows + query_index * n_neighbors
        for heap_index in range(n_neighbors):
            heap_distances[heap_index] = np.inf
        height = root_height
        block_path[root_height] = 0
        unvisited_distances = _compute_min_distances(tree, root_height, 0, query)
        while True:
            min_distance = reduce_min(unvisited_distances)
            if min_distance >= heap_distances[0]:
                height += 1
                if height > root_height:
                    break
                unvisited_distances = load(pending_distances, height * VECTOR_LANES)
                continue
            lane = find_first_true(unvisited_distances == min_distance)
            unvisited_distances = where(make_lane_indices() == lane, np.inf, unvisited_distances)
            entry = block_path[height] * VECTOR_LANES + lane
            if height == 0:
                _replace_farthest(heap_distances, heap_rows, n_neighbors, min_distance, entry)
            else:
                store(pending_distances, height * VECTOR_LANES, unvisited_distances)
                height -= 1
                block_path[height], unvisited_distances = (
                    entry,
                    _compute_min_distances(tree, height, entry, query),
                )
        for n_sorted in range(n_neighbors):
            last = n_neighbors - 1 - n_sorted
            max_distance = heap_distances[0]
            row = heap_rows[0]
            _replace_farthest(
                heap_distances, heap_rows, last, heap_distances[last], heap_rows[last]
            )
            heap_distances[last] = np.sqrt(max_distance)
            heap_rows[last] = row
