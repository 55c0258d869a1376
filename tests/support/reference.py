"""Reference implementations of the kernels, and helpers to grow trees without an estimator."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from scipy.special import xlogy

from bagwood.data import Table
from bagwood.engine.grower.forest import grow_forest
from bagwood.engine.sampling.sampler import SimpleSampler
from bagwood.engine.sampling.seeds import Seeds
from bagwood.engine.tree.parameters import TrainingTarget, TreeParameters
from bagwood.engine.tree.trees import Trees
from bagwood.kernels.tree.layout import (
    CATEGORY_LIST_SPLIT,
    CATEGORY_RANK_SPLIT,
    FEATURE_SHIFT,
    FIRST_WORD,
    MISSING_RIGHT,
)

CRITERIA = ["gini", "entropy", "gain_ratio", "squared_error"]
REGRESSION_CRITERIA = ["squared_error", "absolute_error", "poisson"]


def make_table(X, categorical=()):
    category_counts = np.zeros(X.shape[1], np.intp)
    for column in categorical:
        category_counts[column] = np.nanmax(X[:, column]) + 1
    return Table(X, category_counts)


@dataclass
class GrownForest:
    table: Table
    trees: Trees
    sampling: SimpleSampler
    seeds: Seeds
    weights: np.ndarray  # (n_trees, n_rows): sample count times sample weight.


def grow_trees(
    X, y, criterion, *, n_trees=2, weights=None, bootstrap=True, categorical=(), **parameters
):
    table, n_rows = make_table(X, categorical), X.shape[0]
    counts = np.ones(y[0].size, int) if criterion in REGRESSION_CRITERIA else y.max(axis=0) + 1
    n_classes = 0 if criterion in REGRESSION_CRITERIA else int(np.sum(counts))
    values = y.astype(np.int32 if n_classes else np.float64)
    starts = (0, *np.cumsum(counts).tolist()) if y.ndim == 2 else ()
    target = TrainingTarget(values, n_classes, () if weights is None else (weights,), False, starts)
    sampler, seeds = (
        SimpleSampler(n_rows, n_rows if bootstrap else None, None),
        Seeds.from_seed(0, n_trees),
    )
    parameters = TreeParameters(
        criterion, **{"random_splits": False, "max_features": X.shape[1]} | parameters
    )
    trees = grow_forest(table, target, sampler, parameters, seeds, 2)
    in_tree = sampler.draw_sample_counts(seeds.draws) * (1.0 if weights is None else weights)
    return GrownForest(table, trees, sampler, seeds, in_tree)


def splitmix(seed, index):
    bits = (int(seed) + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def get_category_ranks(trees, tree, feature):
    """Return each category's rank in the order of `tree`, or NaN if it was not in bag."""
    categorical = list(np.flatnonzero(trees.n_levels))
    order = trees.arrays.orders[tree * len(categorical) + categorical.index(feature)]
    category_data = trees.arrays.words[trees.arrays.starts[tree, FIRST_WORD] + order["start"] :]
    packed, bits = int.from_bytes(category_data.tobytes(), "little"), int(order["bits"])
    result = np.full(trees.n_levels[feature], np.nan)
    for category in range(len(result)):
        if stored := packed >> category * bits & 2**bits - 1:
            hashed = (splitmix(order["salt"], category) >> 40) * 2**29 + category
            result[category] = hashed if order["hashed"] else stored
    return result


def iterate_nodes(trees, tree, X):
    """Yield (node id, depth, rows of `X` in the node, left mask or None for a leaf)."""
    nodes = trees.tree(tree)[0]
    pending = [(0, 0, np.arange(len(X)))]
    while pending:
        index, depth, rows = pending.pop()
        value, test, child = nodes[index].item()
        if child == 0:
            yield index, depth, rows, None
            continue
        column = X[rows, test >> FEATURE_SHIFT].astype(np.float64)
        known = ~np.isnan(column)
        if test & CATEGORY_RANK_SPLIT:
            column[known] = get_category_ranks(trees, tree, test >> FEATURE_SHIFT)[
                column[known].astype(int)
            ]
        if test & CATEGORY_LIST_SPLIT:
            category_data = trees.get_tree_arrays(tree).words[int(value) :].tolist()
            sides = {entry // 2: entry % 2 for entry in category_data[1 : 1 + category_data[0]]}
            column, value = np.array([sides.get(category, np.nan) for category in column]), 0
        left = np.where(np.isnan(column), not test & MISSING_RIGHT, column <= value)
        yield index, depth, rows, left
        pending.append((index + child, depth + 1, rows[left]))
        pending.append((index + child + 1, depth + 1, rows[~left]))


def find_leaf_ids(trees, X):
    result = np.empty((len(X), len(trees)), int)
    for tree in range(len(trees)):
        for index, _, rows, left in iterate_nodes(trees, tree, X):
            if left is None:
                result[rows, tree] = index
    return result


def predict_per_tree(grown, y, X):
    """Return each tree's expected prediction for `X`: the weighted mean of `y` in the leaf."""
    targets = np.eye(grown.trees.n_classes)[y] if grown.trees.n_classes else y
    trained, reached = find_leaf_ids(grown.trees, grown.table.values), find_leaf_ids(grown.trees, X)
    return np.array(
        [
            [
                np.average(targets, axis=0, weights=weights * (trained[:, tree] == leaf))
                for leaf in reached[:, tree]
            ]
            for tree, weights in enumerate(grown.weights)
        ]
    )


def compute_entropy(weights):
    probabilities = weights[weights > 0] / weights.sum()
    return -np.sum(probabilities * np.log2(probabilities))


def compute_impurity(criterion, y, weights):
    if y.ndim == 2:
        return np.mean([compute_impurity(criterion, column, weights) for column in y.T])
    if criterion == "absolute_error":
        return np.min(np.abs(y[:, None] - y) @ weights) / weights.sum()
    if criterion == "poisson":
        mean = np.average(y, weights=weights)
        return np.average(xlogy(y, y / mean), weights=weights) if mean else np.inf
    if criterion == "squared_error":
        return np.average((y - np.average(y, weights=weights)) ** 2, weights=weights)
    by_class = np.bincount(y, weights)
    return (
        1 - np.sum((by_class / by_class.sum()) ** 2)
        if criterion == "gini"
        else compute_entropy(by_class)
    )


def compute_decrease(criterion, y, weights, left):
    after = sum(
        weights[s].sum() * compute_impurity(criterion, y[s], weights[s]) for s in (left, ~left)
    )
    return compute_impurity(criterion, y, weights) - after / weights.sum()


def compute_gain(criterion, y, weights, left):
    divisor = compute_entropy(np.bincount(left, weights)) if criterion == "gain_ratio" else 1
    return compute_decrease(criterion, y, weights, left) / divisor


def iterate_splits(X, weights, min_rows=1, min_weight=0, categorical=()):
    """Yield the left mask of each split that satisfies `min_rows` and `min_weight`."""
    for index, column in enumerate(X.T):
        missing = np.isnan(column)
        values = np.unique(column[~missing])
        sides = [column <= threshold for threshold in values]
        if index in categorical:
            choices = itertools.product([False, True], repeat=len(values))
            sides = [np.isin(column, values[list(chosen)]) for chosen in choices][1:]
        for left in sides + [side | missing for side in sides if missing.any()]:
            if all(s.sum() >= min_rows and weights[s].sum() >= min_weight for s in (left, ~left)):
                yield left


def make_noisy_dataset(seed, criterion, n_rows=120, n_features=4, missing=0.15, n_outputs=1):
    """Return X with varying numbers of ties and NaN in half the columns, and a noisy y."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features))
    X[:, 0::3] = X[:, 0::3].round()
    X[:, 1::3] = X[:, 1::3].round(1)
    y = X[:, 0] + X[:, -1] * X[:, 1] + rng.normal(size=n_rows)
    X[:, ::2][rng.random(X[:, ::2].shape) < missing] = np.nan
    if n_outputs > 1:
        y = y[:, None] * rng.normal(size=n_outputs) + rng.normal(size=(n_rows, n_outputs))
    if criterion == "poisson":
        y = np.maximum(y + 1, 0).round(1)
    if criterion not in REGRESSION_CRITERIA:
        y = y.argsort(axis=0).argsort(axis=0) * (2, 3, 7)[seed % 3] // n_rows
    return X, y


def iterate_in_bag_nodes(grown, X, y):
    """Yield (tree, node id, depth, X, y, weights, left mask) for each node's in-bag rows."""
    for tree, weights in enumerate(grown.weights):
        in_bag_rows = np.flatnonzero(weights)
        for index, depth, rows, left in iterate_nodes(grown.trees, tree, X[in_bag_rows]):
            row_ids = in_bag_rows[rows]
            yield tree, index, depth, X[row_ids], y[row_ids], weights[row_ids], left


def assert_splits_are_optimal(
    grown, X, y, criterion, min_rows=1, min_weight_fraction=0, categorical=()
):
    for tree, _, _, X_node, y_node, weights, left in iterate_in_bag_nodes(grown, X, y):
        min_weight = min_weight_fraction * grown.weights[tree].sum()
        splits = list(iterate_splits(X_node, weights, min_rows, min_weight, categorical))
        pure = (y_node == y_node[0]).all()
        gains = (
            [] if pure else [compute_gain(criterion, y_node, weights, split) for split in splits]
        )
        if left is None:
            assert not np.isfinite(gains).any()
            continue
        assert any((left == split).all() or (left != split).all() for split in splits)
        assert compute_gain(criterion, y_node, weights, left) == pytest.approx(
            max(gains), 1e-5, 1e-8
        )
