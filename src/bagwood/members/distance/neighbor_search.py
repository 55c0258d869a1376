"""Exact search for the training rows that are nearest to a query."""

import abc
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.metrics.pairwise import PAIRWISE_BOOLEAN_FUNCTIONS
from sklearn.neighbors import NearestNeighbors

from bagwood.engine.tree.kernel_arguments import to_read_only
from bagwood.kernels.jit.simd import VECTOR_LANES
from bagwood.kernels.learners.kd_tree import (
    BoundingBoxTree,
    find_nearest_neighbors,
    split_kd_ranges,
)

# A k-d tree prunes little with many features. Once such a table exceeds the CPU cache, matrix
# products are faster.
_MAX_TREE_FEATURES = 32
_MAX_CACHED_ELEMENTS = 2**17
_TIE_TOLERANCE = (
    1e-9  # Squared distances with a smaller relative difference may be in either order.
)
_SEARCH_PARAMETERS = ("n_neighbors", "algorithm", "leaf_size", "metric", "p", "metric_params")


class NeighborSearch(abc.ABC):
    @abc.abstractmethod
    def get_training_rows(self) -> Any:
        """Return the training rows in their original order."""

    @abc.abstractmethod
    def find_neighbors(self, X: Any, depth: int) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """Return the distances and indices of `depth` neighbors per row of `X`, nearest first.

        The index is -1 for a neighbor that a deeper search might displace.
        """


class ShuffledNeighborSearch(NeighborSearch):
    """Shuffles the training rows, so that it returns an unbiased sample of tied neighbors."""

    def __init__(self, learner: Any, X: Any) -> None:
        order = np.random.default_rng(0).permutation(X.shape[0])
        self._search = _create_search(learner, X[order])
        self._rows = np.append(order, -1)
        self.n_columns: int = X.shape[1]

    def get_training_rows(self) -> Any:
        return self._search.get_training_rows()[self._rows[:-1].argsort()]

    def find_neighbors(self, X: Any, depth: int) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        distances, rows = self._search.find_neighbors(X, depth)
        return distances, self._rows[rows]


def _create_search(learner: Any, X: Any) -> NeighborSearch:
    """Return the fastest search for the metric of `learner`. It may keep a reference to `X`."""
    euclidean_metrics = ("euclidean", "l2", "minkowski") if learner.p == 2 else ("euclidean", "l2")
    if learner.metric not in euclidean_metrics or learner.metric_params or scipy.sparse.issparse(X):
        return _SklearnSearch(learner, X)
    should_use_tree = X.shape[1] <= _MAX_TREE_FEATURES or X.size <= _MAX_CACHED_ELEMENTS
    return _KDTreeSearch(X) if should_use_tree else _MatrixProductSearch(X)


def _to_dense(X: Any) -> NDArray[np.float64]:
    return X.toarray() if scipy.sparse.issparse(X) else X


def _to_vector_blocks(rows: NDArray) -> NDArray:
    """Return `rows` padded with NaN, in the shape (blocks, features, VECTOR_LANES)."""
    padded = np.vstack([rows, np.full((-len(rows) % VECTOR_LANES, rows.shape[1]), np.nan)])
    return padded.reshape(-1, VECTOR_LANES, rows.shape[1]).transpose(0, 2, 1).copy()


class _KDTreeSearch(NeighborSearch):
    def __init__(self, X: NDArray[np.float64]) -> None:
        self._order = np.arange(len(X))
        keys = np.empty(len(X))
        half_size = 1 << len(X).bit_length()
        while (half_size := half_size // 2) >= VECTOR_LANES:
            split_kd_ranges(to_read_only(X), half_size, self._order, keys)
        self._points = _to_vector_blocks(X[self._order])
        lower_bounds = [self._points]
        upper_bounds = [self._points]
        while len(lower_bounds) == 1 or len(lower_bounds[-1]) > 1:
            lower_bounds.append(_to_vector_blocks(np.fmin.reduce(lower_bounds[-1], axis=2)))
            upper_bounds.append(_to_vector_blocks(np.fmax.reduce(upper_bounds[-1], axis=2)))
        self._lower_bounds = np.concatenate(lower_bounds[1:])
        self._upper_bounds = np.concatenate(upper_bounds[1:])
        self._first_block = np.cumsum([0, *map(len, lower_bounds[1:-1])])

    def get_training_rows(self) -> NDArray[np.float64]:
        ordered = self._points.transpose(0, 2, 1).reshape(-1, self._points.shape[1])
        return ordered[self._order.argsort()]

    def find_neighbors(self, X: Any, depth: int) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        arrays = self._points, self._lower_bounds, self._upper_bounds, self._first_block
        tree = BoundingBoxTree._make([*map(to_read_only, arrays), self._points.shape[1]])
        n_levels = len(self._first_block) + 1
        shape = (X.shape[0], depth)
        pending = np.empty((n_levels, VECTOR_LANES))
        path = np.empty(n_levels, np.intp)
        distances = np.empty(shape)
        rows = np.empty(shape, np.intp)
        find_nearest_neighbors(tree, to_read_only(_to_dense(X)), pending, path, distances, rows)
        return distances, self._order[rows]


class _MatrixProductSearch(NeighborSearch):
    """Finds candidates with matrix products, then recomputes their distances exactly.

    The products lose precision for small distances.
    """

    def __init__(self, X: NDArray[np.float64]) -> None:
        self._X = X
        self._center = X.mean(axis=0)
        self._index = NearestNeighbors(algorithm="brute").fit(X - self._center)

    def get_training_rows(self) -> NDArray[np.float64]:
        return self._X

    def find_neighbors(self, X: Any, depth: int) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        centered = (X := _to_dense(X)) - self._center
        approximate_distances, rows = self._index.kneighbors(centered, depth)
        squared_distances = np.empty(rows.shape)
        for query, candidate_rows, query_squares in zip(X, rows, squared_distances, strict=True):
            differences = self._X[candidate_rows] - query
            np.einsum("rf,rf->r", differences, differences, out=query_squares)
        order = squared_distances.argsort(axis=1, kind="stable")
        squared_distances = np.take_along_axis(squared_distances, order, 1)
        rows = np.take_along_axis(rows, order, 1)
        if depth < len(self._X):
            radius = approximate_distances[:, -1]
            norm_bounds = 2 * np.linalg.norm(centered, axis=1) + radius
            rounding_error = X.shape[1] * np.finfo(float).eps * norm_bounds**2
            rows[
                squared_distances * (1 - _TIE_TOLERANCE)
                > np.maximum(radius**2 - rounding_error, 0)[:, None]
            ] = -1
        return np.sqrt(squared_distances), rows


class _SklearnSearch(NeighborSearch):
    def __init__(self, learner: Any, X: Any) -> None:
        parameters = {name: getattr(learner, name) for name in _SEARCH_PARAMETERS}
        self._X = X
        self._index = NearestNeighbors(**parameters)
        self._index.fit(self._convert_for_metric(X))

    def _convert_for_metric(self, X: Any) -> Any:
        X = X if scipy.sparse.issparse(self._X) else _to_dense(X)
        return X != 0 if self._index.metric in PAIRWISE_BOOLEAN_FUNCTIONS else X

    def get_training_rows(self) -> Any:
        return self._X

    def find_neighbors(self, X: Any, depth: int) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        distances, rows = self._index.kneighbors(self._convert_for_metric(X), depth)
        return np.ascontiguousarray(distances, float), np.ascontiguousarray(rows, np.intp)
