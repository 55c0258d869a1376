import numpy as np
import pytest
import scipy.sparse

from bagwood.engine.prediction.predict import predict_means
from reference import assert_splits_are_optimal, grow_trees, make_noisy_dataset, make_table

SEARCHES = {"buckets": {}, "exact": {"max_bins": None}, "random": {"random_splits": True}}


def make_sparse_dataset(seed, criterion, n_outputs=1):
    """Return count, signed float, dense and all-zero columns, at densities from 2% to 70%."""
    rng = np.random.default_rng(seed)
    n_rows, n_features = [(300, 7), (900, 40), (60, 300), (2500, 18)][seed % 4]
    X, y = make_noisy_dataset(seed, criterion, n_rows, n_features, 0.1 * (seed % 2), n_outputs)
    X[:, 3:][rng.random((n_rows, n_features - 3)) > rng.uniform(0.02, 0.7, n_features - 3)] = 0
    X[:, 4], X[:, 5] = 0, X[:, 5] * 1e9
    return X, y


@pytest.mark.parametrize(
    ("criterion", "n_outputs", "search"),
    [(criterion, 1, search) for criterion in ("gini", "squared_error") for search in SEARCHES]
    + [("entropy", 2, "buckets"), ("poisson", 1, "buckets"), ("absolute_error", 1, "exact")],
)
@pytest.mark.parametrize("seed", range(8))
def test_sparse_and_dense_input_grow_same_trees(criterion, n_outputs, search, seed):
    X, y = make_sparse_dataset(seed, criterion, n_outputs)
    parameters = SEARCHES[search] | {"max_features": (3, X.shape[1], 6)[seed % 3]}
    if seed >= 4:
        parameters |= {
            "min_rows_leaf": 3,
            "weights": np.random.default_rng(0).uniform(1, 9, len(y)),
        }
    dense, sparse = (
        grow_trees(matrix, y, criterion, **parameters) for matrix in (X, scipy.sparse.csr_array(X))
    )
    np.testing.assert_array_equal(
        *(np.sort(grown.trees.arrays.weights) for grown in (dense, sparse))
    )
    X_new = np.random.default_rng(1).permuted(np.nan_to_num(X), axis=0)
    np.testing.assert_array_equal(
        predict_means(sparse.trees, make_table(scipy.sparse.csr_array(X_new)), None, False),
        predict_means(dense.trees, make_table(X_new), None, False),
    )


def test_wide_table_searches_only_nonzero_features():
    X, y = make_noisy_dataset(0, "gini", 80, 6)
    X[np.random.default_rng(0).random(X.shape) < 0.6] = 0
    wide = scipy.sparse.hstack([X, scipy.sparse.csr_array((80, 50_000))], "csr")
    assert_splits_are_optimal(
        grow_trees(wide, y, "gini", max_features=6, max_bins=None), X, y, "gini"
    )
