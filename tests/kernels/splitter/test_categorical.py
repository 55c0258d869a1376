import numpy as np
import pytest

import reference
from bagwood.engine.prediction.predict import find_leaves
from reference import assert_splits_are_optimal, grow_trees, make_noisy_dataset

PER_NODE_ORDER_PARAMETERS = {"n_trees": 1, "max_bins": None, "order_each_node": True}


def make_categorical_dataset(seed, criterion, n_categories, n_rows=70, n_outputs=1):
    X, y = make_noisy_dataset(seed, criterion, n_rows, 3, n_outputs=n_outputs)
    rng = np.random.default_rng(seed)
    for column in (0, 1):
        categories = rng.permutation(n_categories)[
            X[:, column].argsort().argsort() * n_categories // n_rows
        ]
        X[:, column] = np.where(np.isnan(X[:, column]), np.nan, categories)
    return X, y


@pytest.mark.parametrize(
    ("criterion", "n_outputs"),
    [("gini", 1), ("squared_error", 1), ("absolute_error", 1), ("poisson", 1), ("gain_ratio", 2)],
)
@pytest.mark.parametrize("seed", range(3))
def test_few_categories_give_optimal_subset(criterion, n_outputs, seed):
    X, y = make_categorical_dataset(seed, criterion, 5 + seed, n_outputs=n_outputs)
    weights = np.random.default_rng(seed).uniform(0.1, 3, len(y)) if seed else None
    parameters = PER_NODE_ORDER_PARAMETERS | {"weights": weights, "min_rows_leaf": 1 + seed}
    grown = grow_trees(X, y, criterion, categorical=[0, 1], **parameters)
    assert_splits_are_optimal(grown, X, y, criterion, 1 + seed, categorical=[0, 1])


@pytest.mark.parametrize("criterion", ["gini", "squared_error", "poisson"])
@pytest.mark.parametrize("n_levels", [10, 12])
def test_ordering_many_categories_gives_optimal_subset(criterion, n_levels):
    X, y = make_categorical_dataset(0, criterion, n_levels, 200)
    X, ones = X[:, :1], np.ones(200)
    grown = grow_trees(
        X, y, criterion, categorical=[0], bootstrap=False, max_depth=1, **PER_NODE_ORDER_PARAMETERS
    )
    left = next(reference.iterate_nodes(grown.trees, 0, X))[3]
    best = max(
        reference.compute_gain(criterion, y, ones, s)
        for s in reference.iterate_splits(X, ones, categorical=[0])
    )
    assert reference.compute_gain(criterion, y, ones, left) == pytest.approx(best, rel=1e-5)


def test_many_categories_and_classes_need_minimal_splits():
    X = np.arange(900.0)[:, None] % 300
    y = np.random.default_rng(0).integers(4, size=300)[X[:, 0].astype(int)]
    assert (
        len(
            grow_trees(
                X, y, "gini", categorical=[0], **PER_NODE_ORDER_PARAMETERS
            ).trees.arrays.nodes
        )
        == 7
    )


@pytest.mark.parametrize("words_per_row", [1, 64])
def test_traversal_handles_long_category_lists(monkeypatch, words_per_row):
    monkeypatch.setattr(
        "bagwood.engine.grower.forest._INITIAL_CATEGORY_WORDS_PER_ROW", words_per_row
    )
    X, y = make_categorical_dataset(0, "squared_error", 150, 400)
    grown = grow_trees(
        X, y, "squared_error", categorical=[0, 1], **PER_NODE_ORDER_PARAMETERS | {"n_trees": 3}
    )
    assert len(grown.trees.get_tree_arrays(0).words) > 400
    shuffled = np.random.default_rng(0).permuted(X, axis=0)
    actual = find_leaves(grown.trees, reference.make_table(shuffled, [0, 1]), None)
    np.testing.assert_array_equal(actual, reference.find_leaf_ids(grown.trees, shuffled))
