"""Compare ID3 and C4.5 growth and traversal with the reference implementation."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from bagwood.data import Table
from bagwood.engine.grower import multiway
from bagwood.engine.grower.multiway import MultiwayParameters, RankedTable, grow_multiway_tree
from bagwood.engine.prediction import multiway as multiway_predict
from bagwood.engine.prediction.multiway import MultiwayPredictor
from bagwood.engine.prediction.predict import find_leaves, predict_means
from bagwood.kernels.tree.layout import (
    FEATURE_SHIFT,
    MULTIWAY_SPLIT,
    ROW_COUNT_SHIFT,
    SPLIT_TYPE_MASK,
)
from multiway_reference import ReferenceMultiwayTree

ID3 = MultiwayParameters(max_fractional_rows=np.inf)
C45 = MultiwayParameters(
    is_c45=True, min_cases=2, max_fractional_rows=np.inf, confidence=0.25, raise_subtrees=True
)
METHODS = {
    "id3": replace(ID3, max_depth=4),
    "c45": C45,
    "unpruned": replace(C45, confidence=None, min_cases=1),
    "not raised": replace(C45, raise_subtrees=False, confidence=0.1, min_cases=3.5),
}


def make_dataset(seed, n_rows=70):
    """Return a data set whose class count, weight type and missing fraction depend on `seed`."""
    rng = np.random.default_rng(seed)
    category_counts, n_classes = np.array([3, 0, 2, 0, 7, 30]), 2 + seed % 3
    X = rng.integers([3, 5, 2, 40, 7, 30], size=(n_rows, 6)).astype(float)
    signal = (X[:, 0] == 1) + (X[:, 1] > 2) * X[:, 2] + (X[:, 3] > 25) + (X[:, 4] < 2)
    y = np.where(rng.random(n_rows) < 0.25, rng.integers(n_classes, size=n_rows), signal)
    X[rng.random(X.shape) < 0.15 * (seed % 2)] = np.nan
    weights = [np.ones(n_rows), rng.poisson(1.5, n_rows), rng.uniform(0.3, 3, n_rows)][
        seed // 6 % 3
    ]
    return Table(X, category_counts), y.astype(np.int32) % n_classes, n_classes, weights


def grow_tree(table, y, n_classes, weights, method):
    ranked = RankedTable.from_table(table, np.arange(table.n_rows), 1)
    return grow_multiway_tree(ranked, y, n_classes, weights, method)


def assert_same_tree(table, y, n_classes, weights, method):
    grown = grow_tree(table, y, n_classes, weights, method)
    reference, arrays = (
        ReferenceMultiwayTree(table.values, table.n_levels, y, weights, method),
        grown.trees.arrays,
    )
    for (value, test, child), node in zip(
        arrays.nodes.tolist(), reference.list_nodes(), strict=True
    ):
        assert bool(child) == bool(node.children)
        if not child:
            assert -(test >> ROW_COUNT_SHIFT) == len(node.cases)
        elif test & SPLIT_TYPE_MASK == MULTIWAY_SPLIT:
            listed = arrays.words[int(value) :]
            assert listed[1 : 1 + listed[0]].tolist() == list(node.children)
        else:
            assert value == pytest.approx(node.threshold)
        assert not child or test >> FEATURE_SHIFT == node.feature
    np.testing.assert_allclose(arrays.weights, [node.weight for node in reference.list_nodes()])
    np.testing.assert_allclose(grown.decreases, reference.compute_decreases(), atol=1e-9)
    return grown, reference


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("seed", [0, 1, 2, 5, 6, 7, 9, 10, 12, 13, 16, 17])
def test_trees_and_predictions_match_reference(monkeypatch, seed, name):
    table, y, n_classes, weights = make_dataset(seed)
    grown, reference = assert_same_tree(table, y, n_classes, weights, METHODS[name])
    test_table = make_dataset(101, n_rows=25)[0]
    tree = MultiwayPredictor.from_trees(grown.trees)
    expected = [reference.predict(x, n_classes) for x in test_table.values]
    np.testing.assert_allclose(tree.predict_probabilities(test_table, 1), expected, atol=0.02)
    monkeypatch.setattr(multiway_predict, "MAX_FRACTIONAL_ROWS", np.inf)
    np.testing.assert_allclose(tree.predict_probabilities(test_table, 1), expected, atol=1e-12)


def test_raised_subtrees_match_reference():
    method = replace(C45, min_cases=1)
    references = [assert_same_tree(*make_dataset(seed, 120), method)[1] for seed in range(20, 28)]
    assert sum(reference.n_raised for reference in references) >= 5


@pytest.mark.parametrize("n_rows", [100, 300, 70_000])
def test_threshold_search_is_optimal_at_each_node_size(n_rows):
    rng = np.random.default_rng(n_rows)
    X = np.c_[rng.normal(size=n_rows), rng.integers(9, size=n_rows)]
    y = np.digitize(X[:, 0] + X[:, 1] / 4 + rng.normal(size=n_rows), [0, 1]).astype(np.int32)
    grown = grow_tree(
        Table(X, np.zeros(2, np.intp)), y, 3, np.ones(n_rows), MultiwayParameters(max_depth=1)
    )

    def compute_information(counts):
        return -(counts * np.log2(counts.clip(1) / counts.sum(-1, keepdims=True))).sum(-1)

    for column, gain in zip(X.T, grown.gains, strict=True):
        sums = np.eye(3)[y[column.argsort()]].cumsum(axis=0)
        left = sums[:-1][np.diff(np.sort(column)) > 0]
        best = (compute_information(left) + compute_information(sums[-1] - left)).min()
        assert gain == pytest.approx((compute_information(sums[-1]) - best) / n_rows)


@pytest.mark.parametrize("most_pieces", [1, 4, 64])
def test_fractional_row_limit_bounds_work_and_conserves_weight(most_pieces):
    rng = np.random.default_rng(0)
    X = np.c_[rng.integers(200, size=3000), rng.random(3000)]
    y = (X[:, 0] % 2).astype(np.int32)
    X[:1000, 0] = np.nan
    method = MultiwayParameters(max_depth=1, max_fractional_rows=most_pieces)
    arrays = grow_tree(Table(X, np.array([200, 0])), y, 2, np.ones(3000), method).trees.arrays
    assert -(arrays.nodes["test"][1:] >> ROW_COUNT_SHIFT).sum() <= 2000 + 1000 * most_pieces
    assert arrays.weights[1:].sum() == pytest.approx(3000)
    extra = arrays.weights[1:] - np.bincount(X[1000:, 0].astype(int)) * 1.5
    assert extra.std() < 3 / most_pieces**0.5  # The weight is distributed evenly over branches.


def test_fractional_row_limit_applies_across_deep_tree():
    column, y = np.arange(4000.0), np.arange(4000, dtype=np.int32) // 50 % 2
    column[::10] = np.nan
    table, method = (
        Table(column[:, None], np.zeros(1, np.intp)),
        replace(C45, max_fractional_rows=8),
    )
    grown = grow_tree(table, y, 2, np.ones(4000), method)
    nodes = grown.trees.arrays.nodes
    assert grown.depth > 50
    assert -(nodes["test"][nodes["child"] == 0] >> ROW_COUNT_SHIFT).sum() <= 3600 + 400 * 8


@pytest.mark.parametrize("seed", [0, 2])
def test_forest_traversal_matches_multiway_traversal(seed):
    table, y, n_classes, weights = make_dataset(seed, n_rows=300)
    tree = MultiwayPredictor.from_trees(grow_tree(table, y, n_classes, weights, C45).trees)
    np.testing.assert_array_equal(
        find_leaves(tree.trees, table, 1)[:, 0], tree.find_leaves(table, 1)
    )
    probabilities = predict_means(tree.trees, table, 1, False)
    np.testing.assert_array_equal(probabilities, tree.predict_probabilities(table, 1))


def test_pausing_after_each_step_grows_same_tree(monkeypatch):
    dataset, method = make_dataset(7), replace(C45, max_fractional_rows=4)
    expected = grow_tree(*dataset, method).trees.arrays
    monkeypatch.setattr(multiway, "_WORK_BUDGET", 0)
    for actual_array, expected_array in zip(
        grow_tree(*dataset, method).trees.arrays, expected, strict=True
    ):
        np.testing.assert_array_equal(actual_array, expected_array)


@pytest.mark.parametrize("method", [ID3, C45])
def test_shared_ranks_grow_same_trees_as_in_bag_ranks(method):
    table, y, n_classes, _ = make_dataset(1, n_rows=300)
    shared = RankedTable.from_table(table, np.arange(300), 1)
    sample_counts = np.random.default_rng(0).poisson(1, (6, 300))
    with ThreadPoolExecutor(3) as pool:
        bagged = list(
            pool.map(lambda w: grow_multiway_tree(shared, y, n_classes, w, method), sample_counts)
        )
    for grown, counts in zip(bagged, sample_counts, strict=True):
        in_bag_ranks = RankedTable.from_table(table, np.flatnonzero(counts), 1)
        expected = grow_multiway_tree(in_bag_ranks, y, n_classes, counts, method)
        np.testing.assert_array_equal(grown.trees.arrays.nodes, expected.trees.arrays.nodes)
