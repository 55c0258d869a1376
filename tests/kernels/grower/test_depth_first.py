import numpy as np
import pytest

import reference
from bagwood.engine.grower import strategy_selection
from bagwood.kernels.tree.layout import FEATURE_SHIFT, MISSING_RIGHT
from reference import (
    CRITERIA,
    REGRESSION_CRITERIA,
    assert_splits_are_optimal,
    grow_trees,
    iterate_in_bag_nodes,
    make_noisy_dataset,
)


@pytest.mark.parametrize("criterion", sorted({*CRITERIA, *REGRESSION_CRITERIA}))
@pytest.mark.parametrize(("n_outputs", "n_rows"), [(1, 120), (3, 50)])
@pytest.mark.parametrize("seed", range(6))
def test_exact_search_attains_best_gain(criterion, n_outputs, n_rows, seed):
    X, y = make_noisy_dataset(seed, criterion, n_rows, n_outputs=n_outputs)
    weights = np.random.default_rng(seed).uniform(0.1, 3, len(y)) if seed % 2 else None
    min_rows, min_weight_fraction = [(1, 0), (1, 0), (4, 0), (3, 0), (1, 0.053), (1, 0.053)][seed]
    limits = {"min_rows_leaf": min_rows, "min_weight_leaf": min_weight_fraction}
    grown = grow_trees(X, y, criterion, n_trees=1, weights=weights, max_bins=None, **limits)
    assert_splits_are_optimal(grown, X, y, criterion, min_rows, min_weight_fraction)


@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
@pytest.mark.parametrize("seed", range(3))
def test_histogram_search_is_exact_on_low_cardinality_columns(criterion, seed):
    X, y = make_noisy_dataset(seed, criterion, n_rows=300, n_features=3)
    X = (X * 3).round()
    grown = grow_trees(X, y, criterion, n_trees=1, min_rows_leaf=1 + 2 * seed)
    assert_splits_are_optimal(grown, X, y, criterion, 1 + 2 * seed)


@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
@pytest.mark.parametrize("min_rows", [1, 5])
def test_histogram_search_is_exact_on_indicators_and_sparse_counts(criterion, min_rows):
    X, y = make_noisy_dataset(0, criterion, n_rows=500, n_features=4, missing=0)
    X[:, :2], X[:, 2:] = (X[:, :2] * 9 - 6).round().clip(0), X[:, 2:] > 0.3
    X[::9, 1::2] = np.nan
    grown = grow_trees(X, y, criterion, n_trees=1, min_rows_leaf=min_rows)
    assert_splits_are_optimal(grown, X, y, criterion, min_rows)


@pytest.mark.parametrize("n_features", [17, 40])
def test_small_node_search_handles_more_features_than_lanes(n_features):
    X, y = make_noisy_dataset(0, "squared_error", n_rows=25, n_features=n_features)
    assert_splits_are_optimal(grow_trees(X, y, "squared_error", n_trees=1), X, y, "squared_error")


def test_exact_search_is_optimal_when_keys_exceed_buffer():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 1))
    y = np.where(X[:, 0] > 1.1, rng.integers(20, size=1500), rng.integers(40, size=1500))
    X[::9] = np.nan
    grown = grow_trees(X, y, "gini", n_trees=1, max_bins=None, max_depth=1, bootstrap=False)
    ones = np.ones(1500)
    left = next(reference.iterate_nodes(grown.trees, 0, X))[3]
    best = max(
        reference.compute_gain("gini", y, ones, split)
        for split in reference.iterate_splits(X, ones)
    )
    assert reference.compute_gain("gini", y, ones, left) == pytest.approx(best, rel=1e-5)


def test_exact_search_is_optimal_on_node_with_few_ranks():
    rng = np.random.default_rng(0)
    X = np.c_[np.arange(3000) % 30 == 0, rng.normal(size=3000)]
    y = X[:, 0] * (100 + rng.normal(size=3000))
    X[::7, 1] = np.nan
    grown = grow_trees(X, y, "squared_error", n_trees=1, max_bins=None, bootstrap=False)
    rare = X[:, 0] == 1
    grown.weights[:, ~rare] = 0
    nodes = list(iterate_in_bag_nodes(grown, X, y))
    _, _, _, X_node, y_node, weights, left = next(n for n in nodes if n[2] == 1 and len(n[4]))
    gains = [
        reference.compute_gain("squared_error", y_node, weights, s)
        for s in reference.iterate_splits(X_node, weights)
    ]
    assert reference.compute_gain("squared_error", y_node, weights, left) == pytest.approx(
        max(gains), 1e-5
    )


@pytest.mark.parametrize("criterion", ["gini", "entropy", "squared_error"])
@pytest.mark.parametrize("step", [3, 41, 9_001, 19_990])
@pytest.mark.parametrize("max_bins", [2, 256, 5000])
def test_histogram_search_finds_step_exactly(criterion, step, max_bins):
    rng = np.random.default_rng(step)
    X = np.c_[rng.normal(size=20_000), rng.permutation(20_000)]
    grown = grow_trees(X, X[:, 1] >= step, criterion, n_trees=1, bootstrap=False, max_bins=max_bins)
    nodes = grown.trees.tree(0)[0]
    assert (len(nodes), nodes[0]["test"] >> FEATURE_SHIFT, nodes[0]["value"]) == (3, 1, step - 0.5)


@pytest.mark.parametrize("end", [0, 4999])
def test_histogram_search_finds_single_row_split_with_many_classes(end):
    X, y = np.arange(5000.0)[:, None], np.random.default_rng(0).integers(200, size=5000)
    weights = np.where(X[:, 0] == end, 2.0, 1.0)
    parameters = {"n_trees": 1, "bootstrap": False, "max_depth": 1, "weights": weights}
    trees = grow_trees(X, y, "gini", **parameters).trees
    assert sorted(trees.arrays.weights) == [2, 4999, 5001]


@pytest.mark.parametrize("criterion", ["gini", "entropy"])
def test_rare_class_in_million_rows_survives_rounding(criterion):
    rng = np.random.default_rng(0)
    X = rng.random((1_000_000, 3), np.float32)
    y = np.zeros(len(X), int)
    y[np.flatnonzero(X[:, 1] > 0.9)[:100]] = 1
    trees = grow_trees(X, y, criterion, n_trees=4, max_depth=1).trees
    roots = [trees.tree(tree)[0][0] for tree in range(4)]
    assert all(root["test"] >> FEATURE_SHIFT == 1 and root["value"] > 0.89 for root in roots)


@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
@pytest.mark.parametrize("random_splits", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_trees_respect_limits_and_split_all_eligible_nodes(criterion, random_splits, seed):
    rng = np.random.default_rng(seed)
    n_features = (3, 9, 20, 70)[seed % 4]
    X, y = make_noisy_dataset(seed, criterion, rng.integers(50, 900), n_features)
    X[:, 2] = np.where(np.isnan(X[:, 2]), np.nan, rng.integers(30, size=len(X)))
    X[:, 3:][:, rng.random(n_features - 3) < 0.5] = 1
    limited = seed >= 4
    limits = {"max_depth": 6, "min_rows_leaf": 3, "min_rows_split": 9} if limited else {}
    grown = grow_trees(
        X,
        y,
        criterion,
        weights=10 ** rng.uniform(-18, 6, len(y)) if seed % 2 else None,
        categorical=[2],
        random_splits=random_splits,
        max_features=2,
        **limits,
    )
    for tree, index, depth, X_node, y_node, weights, left in iterate_in_bag_nodes(grown, X, y):
        nodes, node_weights, _ = grown.trees.tree(tree)
        assert node_weights[index] == pytest.approx(weights.sum(), rel=1e-12, abs=0)
        if limited:
            assert len(y_node) >= (3 if left is None else 9)
            assert depth <= 6
        elif left is None:
            same_rows = np.array_equal(X_node, X_node[[0] * len(X_node)], equal_nan=True)
            assert len(set(y_node)) == 1 or same_rows
        if left is not None:
            assert len(set(y_node)) > 1
            assert 0 < left.sum() < len(left)
            if not np.isnan(X_node[:, nodes[index]["test"] >> FEATURE_SHIFT]).any():
                assert nodes[index]["test"] & MISSING_RIGHT == ((~left).sum() >= left.sum())


@pytest.mark.parametrize("n_rows", [2, 6, 200])
@pytest.mark.parametrize(("n_features", "max_features"), [(5, 2), (5, 5), (20, 3), (20, 20)])
def test_tied_features_are_chosen_uniformly(n_rows, n_features, max_features):
    y = np.arange(n_rows) % 2
    X = y[:, None] * np.resize([1.0, -1.0], n_features)
    trees = grow_trees(X, y, "gini", n_trees=4000, bootstrap=False, max_features=max_features).trees
    chosen = np.bincount(trees.arrays.nodes["test"][::3] >> FEATURE_SHIFT, minlength=n_features)
    expected = 4000 / n_features
    assert np.abs(chosen - expected).max() < 4.5 * np.sqrt(expected)


@pytest.mark.parametrize("n_rows", [6, 200])
@pytest.mark.parametrize(("n_features", "max_features"), [(10, 3), (40, 6), (60, 20)])
def test_split_samples_max_features_among_non_constant_features(n_rows, n_features, max_features):
    y = np.arange(n_rows) % 2
    X = np.c_[y, np.tile(np.arange(n_rows)[:, None] // 2, n_features - 1), np.ones((n_rows, 5))]
    limits = {"max_features": max_features, "max_depth": 1}
    trees = grow_trees(X, y, "gini", n_trees=4000, bootstrap=False, **limits).trees
    fraction = np.mean(trees.arrays.nodes["test"][::3] >> FEATURE_SHIFT == 0)
    assert fraction == pytest.approx(max_features / n_features, abs=0.03)


@pytest.mark.parametrize("n_rows", [12, 3000])
@pytest.mark.parametrize("whole", [False, True])
def test_random_thresholds_are_uniform_in_value_not_rank(n_rows, whole):
    x = np.linspace(0, 1, n_rows) ** 4 * 90
    X = (x.round() if whole else x)[:, None]
    parameters = {"random_splits": True, "max_depth": 1, "bootstrap": False}
    trees = grow_trees(X, np.arange(n_rows), "squared_error", n_trees=2000, **parameters).trees
    thresholds = np.sort(trees.arrays.nodes["value"][::3])
    assert np.abs(thresholds / 90 - np.linspace(0, 1, 2000)).max() < 0.04


def test_alternating_target_grows_very_deep_tree():
    X = np.arange(4000.0)[:, None]
    y = np.arange(4000) % 2
    grown = grow_trees(X, y, "gini", n_trees=1, bootstrap=False)
    assert max(depth for _, depth, _, _ in reference.iterate_nodes(grown.trees, 0, X)) > 3000
    assert len(grown.trees.arrays.nodes) == 2 * 4000 - 1


@pytest.mark.parametrize("random_splits", [False, True])
def test_feature_parallel_search_is_used_if_offsets_overflow(monkeypatch, random_splits):
    monkeypatch.setattr(strategy_selection, "has_32_bit_offsets", lambda ranks: False)
    X, y = make_noisy_dataset(0, "gini", 600, 40, missing=0)
    X[:, 2:] = X[:, 2:] > 1.5
    grown = grow_trees(X, y, "gini", random_splits=random_splits, max_features=4)
    for _, _, _, X_node, y_node, _, left in iterate_in_bag_nodes(grown, X, y):
        assert (left is None) == (len(set(y_node)) == 1 or len(np.unique(X_node, axis=0)) == 1)


@pytest.mark.parametrize("random_splits", [False, True])
@pytest.mark.parametrize("scale", [200, 40_000])
def test_copied_category_ranks_grow_same_tree(monkeypatch, random_splits, scale):
    X, y = make_noisy_dataset(1, "squared_error", 2000, 6)
    X[:, 2], X[:, 3] = np.abs(X[:, 2] * 9).round(), np.abs(X[:, 3] * scale).round()
    parameters = {"categorical": [2, 3], "random_splits": random_splits, "n_trees": 5}
    copied = grow_trees(X, y, "squared_error", **parameters).trees
    monkeypatch.setattr(strategy_selection, "_MAX_COPIED_BYTES", 0)
    looked_up = grow_trees(X, y, "squared_error", **parameters).trees
    np.testing.assert_array_equal(copied.arrays.nodes, looked_up.arrays.nodes)


def get_canonical_nodes(trees):
    """Return the nodes' tests, thresholds and weights, in an order independent of growth order."""
    order = np.lexsort((trees.node_ids, np.arange(len(trees)).repeat(np.diff(trees.node_starts))))
    nodes = trees.arrays.nodes[order]
    return nodes["test"], np.where(nodes["child"], nodes["value"], 0), trees.arrays.weights[order]


@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
@pytest.mark.parametrize("random_splits", [False, True])
@pytest.mark.parametrize("limited", [False, True])
@pytest.mark.parametrize(
    ("n_features", "max_features"), [(9, 3), (9, 9), (40, 5), (64, 2), (70, 5), (70, 30), (20, 20)]
)
def test_all_search_strategies_grow_same_tree(
    monkeypatch, criterion, random_splits, limited, n_features, max_features
):
    X, y = make_noisy_dataset(1, criterion, 3000 if n_features == 9 else 200, n_features)
    X[:, 3::2] = X[:, 3::2] > 1
    X[:, 2] = np.abs(X[:, 2] * 9).round()
    parameters = {"random_splits": random_splits, "max_features": max_features, "max_bins": None}
    if limited:
        weights = np.random.default_rng(0).uniform(1, 9, len(y))
        parameters |= {"weights": weights, "min_rows_leaf": 2, "min_weight_leaf": 1.5 / len(y)}
    select_strategy, grown = strategy_selection.select_search_strategy, []
    for max_rows in (2, 5, 32):  # The argument types are unchanged, so nothing is recompiled.

        def select_limited_strategy(*arguments, max_rows=max_rows):
            small_node_rows, feature_parallel_rows, use_priority_order = select_strategy(*arguments)
            return strategy_selection.SearchStrategyLimits(
                max_rows * bool(small_node_rows),
                max_rows * bool(feature_parallel_rows),
                use_priority_order,
            )

        monkeypatch.setattr(strategy_selection, "select_search_strategy", select_limited_strategy)
        grown.append(
            get_canonical_nodes(grow_trees(X, y, criterion, categorical=[2], **parameters).trees)
        )
    for other in grown[1:]:
        np.testing.assert_array_equal(other, grown[0])


@pytest.mark.parametrize(("n_features", "max_features"), [(9, 3), (20, 20), (70, 5)])
def test_rank_width_does_not_change_tree(n_features, max_features):
    X, y = make_noisy_dataset(0, "squared_error", 200, n_features)
    grown = []
    for category in (0, 300, 70_000):
        X[:, 2] = category
        trees = grow_trees(X, y, "squared_error", categorical=[2], max_features=max_features).trees
        grown.append(trees.arrays.nodes)
    np.testing.assert_array_equal(grown[1:], [grown[0]] * 2)


@pytest.mark.parametrize("n_rows", [70, 1001, 30_000])
@pytest.mark.parametrize("limit", ["min_rows_leaf", "min_weight_leaf"])
def test_histogram_search_finds_only_feasible_threshold(n_rows, limit):
    X = np.arange(n_rows * 1.0)[:, None]
    half = {limit: n_rows // 2 if limit == "min_rows_leaf" else (n_rows // 2 - 0.5) / n_rows}
    trees = grow_trees(X, X[:, 0] ** 2, "squared_error", n_trees=1, bootstrap=False, **half).trees
    assert sorted(trees.arrays.weights) == [n_rows // 2, n_rows - n_rows // 2, n_rows]


@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
def test_histogram_search_finds_step_in_one_of_several_outputs(criterion):
    X = np.random.default_rng(0).permutation(5000)[:, None] * 1.0
    X[::11] = np.nan
    y = np.c_[np.zeros(5000), X >= 1234].astype(int)
    trees = grow_trees(X, y, criterion, n_trees=1, bootstrap=False, min_rows_leaf=2).trees
    assert trees.arrays.weights.tolist() == [5000, 5000 - y.sum(), y.sum()]


@pytest.mark.parametrize("n_outputs", [1, 2])
def test_absolute_error_selects_best_random_threshold(n_outputs):
    X, y = make_noisy_dataset(0, "absolute_error", 60, n_outputs=n_outputs)
    X = np.where(np.isnan(X), np.nan, X > 0)  # Every random threshold gives the same split.
    grown = grow_trees(X, y, "absolute_error", random_splits=True, max_depth=2, bootstrap=False)
    for _, _, _, X_node, y_node, weights, left in iterate_in_bag_nodes(grown, X, y):
        if left is not None:
            splits = [(x == 0) | (np.isnan(x) & side) for x in X_node.T for side in (False, True)]
            splits = [split for split in splits if 0 < split.sum() < len(split)]
            best = max(
                reference.compute_gain("absolute_error", y_node, weights, split) for split in splits
            )
            assert reference.compute_gain("absolute_error", y_node, weights, left) == pytest.approx(
                best
            )
