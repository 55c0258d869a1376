import numpy as np
import pytest

import reference
from bagwood import RandomForestRegressor
from reference import grow_trees


def make_categorical_dataset(n_categories, effect, n_rows=3000):
    rng = np.random.default_rng(0)
    categories, effects = rng.integers(n_categories, size=n_rows), rng.normal(size=n_categories)
    return (
        categories[:, None] * 1.0,
        effect * effects[categories] + rng.normal(size=n_rows),
        effects,
    )


@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
@pytest.mark.parametrize(("effect", "share_by_target"), [(0, 0), (1, 1)])
@pytest.mark.parametrize("n_levels", [12, 1000])
def test_categories_are_ordered_by_target_only_if_informative(
    criterion, effect, share_by_target, n_levels
):
    X, y, _ = make_categorical_dataset(n_levels, effect)
    y = np.digitize(y, [-0.5, 0.5]) if criterion == "gini" else y
    orders = grow_trees(
        X, y, criterion, n_trees=400, max_depth=1, categorical=[0]
    ).trees.arrays.orders
    assert np.mean(orders["hashed"] == 0) == pytest.approx(
        share_by_target, abs=0.25 * effect + 0.02
    )


@pytest.mark.parametrize(("effect", "agreement"), [(3, 1), (0, 0)])
def test_category_order_correlates_with_target_only_if_informative(effect, agreement):
    X, y, _ = make_categorical_dataset(40, effect)
    means = np.bincount(X[:, 0].astype(int), y) / np.bincount(X[:, 0].astype(int))
    trees = grow_trees(X, y, "squared_error", n_trees=40, categorical=[0]).trees
    agreements = [
        np.corrcoef(reference.get_category_ranks(trees, tree, 0), means)[0, 1] for tree in range(40)
    ]
    assert np.mean(agreements) == pytest.approx(agreement, abs=0.1)


@pytest.mark.parametrize("effect", [0, 3])
def test_tree_ranks_only_in_bag_categories(effect):
    X, y, _ = make_categorical_dataset(2000, effect)
    grown = grow_trees(X, y, "squared_error", n_trees=3, categorical=[0])
    assert set(grown.trees.arrays.orders["hashed"]) == {effect == 0}
    for tree, weights in enumerate(grown.weights):
        ranked_categories = np.flatnonzero(
            ~np.isnan(reference.get_category_ranks(grown.trees, tree, 0))
        )
        np.testing.assert_array_equal(ranked_categories, np.unique(X[weights > 0]))


@pytest.mark.parametrize(("effect", "bits"), [(0, 1), (3, 3)])
def test_shallow_trees_store_few_bits_per_category(effect, bits):
    X, y, _ = make_categorical_dataset(100_000, effect, n_rows=300_000)
    trees = grow_trees(X, y, "squared_error", n_trees=4, max_depth=2, categorical=[0]).trees
    assert trees.arrays.words.nbytes / 4 == pytest.approx(100_000 * bits / 8, abs=16)


def test_low_weight_rows_do_not_determine_category_order():
    X, y, _ = make_categorical_dataset(200, 3, n_rows=16_000)
    y[4000:] = np.random.default_rng(1).normal(0, 3, 200)[X[4000:, 0].astype(int)]
    model = RandomForestRegressor(
        50, bootstrap=False, max_depth=2, categorical_features=[0], random_state=0
    )
    model.fit(X, y, np.where(np.arange(16_000) < 4000, 1, 1e-9))
    assert model.score(X[:4000], y[:4000]) > 0.8
