"""Compare the isolation grower and both scoring methods with reference implementations."""

import math

import numpy as np
import pytest
import scipy.sparse
import scipy.stats

from bagwood.data import Table
from bagwood.engine.grower.isolation import grow_isolation_forest, sample_tree_features
from bagwood.engine.prediction import isolation
from bagwood.engine.sampling.sampler import SimpleSampler
from bagwood.engine.sampling.seeds import Seeds
from bagwood.kernels.tree.layout import (
    CATEGORY_RANK_SPLIT,
    FEATURE_SHIFT,
    MISSING_RIGHT,
    ROW_COUNT_SHIFT,
)
from reference_isolation import (
    compute_anomaly_scores,
    compute_average_path_length,
    encode_category_ranks,
    iterate_nodes,
)

MAX_FLOAT = np.finfo(float).max
EXTREMES = [-np.inf, -MAX_FLOAT, -1, -5e-324, -0.0, 0, 5e-324, 1, 1 + 2**-52, MAX_FLOAT, np.inf]


def make_random_table(rng, categories):
    """Return a table of edge-case columns, some with missing values."""
    n_rows = int(rng.choice([1, 2, 3, 17, 140, 600]))
    generators = [
        lambda: rng.normal(size=n_rows),
        lambda: rng.integers(3, size=n_rows),
        lambda: np.full(n_rows, rng.integers(2)),
        lambda: rng.choice(EXTREMES, n_rows),
        lambda: 1e15 + rng.integers(9, size=n_rows),
        lambda: rng.normal(size=n_rows) * (rng.random(n_rows) < 0.02),
    ]
    columns = [rng.choice(generators)() for _ in range(rng.choice([1, 3, 14]))]
    category_counts = [0] * len(columns)
    for count in rng.choice([1, 2, 5, 40, 3000], 2 if categories else 0):
        index = rng.integers(len(columns) + 1)
        columns.insert(index, np.floor(count * rng.random(n_rows) ** 3))
        category_counts.insert(index, count)
    values = np.array(np.column_stack(columns), float, order=rng.choice(["C", "F"]))
    values[rng.random(values.shape) < rng.choice([0, 0, 0.3], len(columns))] = np.nan
    return Table(values, np.array(category_counts, np.intp))


def make_random_samplers(rng, table):
    n_rows, n_features = table.values.shape
    sample_size = int(rng.choice([n_rows, min(n_rows, 256), rng.integers(n_rows) + 1]))
    feature_sample_size = rng.choice([None, int(rng.integers(n_features)) + 1])
    return (
        SimpleSampler(n_rows, sample_size, None, replace=rng.random() < 0.3),
        SimpleSampler(n_features, feature_sample_size, None, replace=False),
        Seeds.from_seed(int(rng.integers(2**32)), 7),
    )


def to_sparse_table(table):
    return Table(scipy.sparse.csr_array(table.values), table.n_levels)


def find_varying_columns(numeric_values):
    return np.array([len(np.unique(column)) > 1 for column in numeric_values.T])


@pytest.mark.parametrize("seed", range(60))
def test_trees_match_paper_definition(seed):
    rng = np.random.default_rng(seed)
    table = make_random_table(rng, categories=seed % 3 == 0)
    samples, features, seeds = make_random_samplers(rng, table)
    trees = grow_isolation_forest(table, samples, features, seeds, 1)
    max_depth = math.ceil(math.log2(max(samples.n_draws, 2)))
    sampled = zip(
        samples.draw_rows(seeds.draws), sample_tree_features(features, seeds), strict=True
    )
    for index, (sample, allowed) in enumerate(list(sampled)[:3]):
        (nodes, weights, _), values = trees.tree(index), table.values[sample]
        numeric_values = encode_category_ranks(trees, index, values)
        # Missing values have a category rank too, which may equal that of a category.
        comparable = [
            f for f in allowed if not (table.n_levels[f] and np.isnan(values[:, f]).any())
        ]
        assert np.array_equal(np.isnan(numeric_values), np.isnan(values))
        for node_id, depth, rows in iterate_nodes(trees, index, values):
            value, test, child = nodes[node_id].tolist()
            assert weights[node_id] == len(rows)
            if child == 0:
                size = len(rows) if len(nodes) == 1 else max(len(set(sample[rows])), 1)
                assert (-test >> ROW_COUNT_SHIFT, value) == (
                    size,
                    depth + compute_average_path_length(size),
                )
                assert (
                    depth == max_depth
                    or not find_varying_columns(numeric_values[rows][:, comparable]).any()
                )
                continue
            feature, (left, right) = test >> FEATURE_SHIFT, weights[node_id + child :][:2]
            assert depth < max_depth and feature in allowed and left > 0
            assert bool(test & CATEGORY_RANK_SPLIT) == (table.n_levels[feature] > 0)
            if test & CATEGORY_RANK_SPLIT:
                counts = np.unique(values[:, feature], return_counts=True)[1]
                assert right or (counts.min() > 1 and not np.isnan(values[:, feature]).any())
            else:
                assert right > 0
                if not np.isnan(values[rows, feature]).any():
                    assert bool(test & MISSING_RIGHT) == (right >= left)


@pytest.mark.parametrize("seed", range(60))
def test_scores_match_reference_traversal(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    table = make_random_table(rng, categories=seed % 3 == 0)
    trees = grow_isolation_forest(table, *make_random_samplers(rng, table), 1)
    values = np.column_stack([rng.choice(column, 700) for column in table.values.T])
    splits = trees.arrays.nodes[trees.arrays.nodes["child"] > 0]
    for row, (threshold, test, _) in enumerate(rng.permutation(splits)[:200].tolist()):
        if not test & CATEGORY_RANK_SPLIT:
            values[row, test >> FEATURE_SHIFT] = threshold
    values[600:][rng.random(values[600:].shape) < 0.2] = np.nan
    expected, probe = compute_anomaly_scores(trees, values), Table(values, table.n_levels)
    for min_bitset_rows in (1, 1000):
        monkeypatch.setattr(isolation, "_MIN_ROWS_FOR_BITSETS", min_bitset_rows)
        score = isolation.AnomalyScorer(trees)
        for rows in (slice(None), slice(1), slice(590, 655)):
            part = Table(np.array(values[rows], order="FC"[seed % 2]), table.n_levels)
            np.testing.assert_array_equal(score(part, 1), expected[rows])
    if not table.n_levels.any():
        np.testing.assert_array_equal(score(to_sparse_table(probe), 1), expected)


@pytest.mark.parametrize("seed", range(40))
def test_sparse_and_dense_input_grow_same_trees(seed):
    rng = np.random.default_rng(seed)
    table = make_random_table(rng, categories=False)
    if seed % 2:  # Few features vary, which exercises the random selection among them.
        rare = rng.choice([0, 1, np.nan], (table.n_rows, 200), p=[0.996, 0.003, 0.001])
        table = Table(
            np.c_[table.values[:, :1], np.ones(table.n_rows), rare], np.zeros(202, np.intp)
        )
    samplers_and_seeds = make_random_samplers(rng, table)
    dense, compressed = (
        grow_isolation_forest(t, *samplers_and_seeds, 1).arrays
        for t in (table, to_sparse_table(table))
    )
    np.testing.assert_array_equal(compressed.nodes, dense.nodes)
    np.testing.assert_array_equal(compressed.weights, dense.weights)


@pytest.mark.parametrize("n_constant", [0, 300])
def test_features_and_thresholds_are_sampled_uniformly(n_constant):
    values = np.zeros((4, 3 + n_constant))
    values[:, -3:] = [[10, 10, 10], [11, 10, 20], [12, 10, 20], [20, 20, np.nan]]
    samples, features = SimpleSampler(4, 4, None, False), SimpleSampler(3 + n_constant, None, None)
    table = Table(values, np.zeros(3 + n_constant, np.intp))
    trees = grow_isolation_forest(table, samples, features, Seeds.from_seed(0, 3000), 2)
    roots = trees.arrays.nodes[trees.node_starts[:-1]]
    chosen = (roots["test"] >> FEATURE_SHIFT) - n_constant
    assert scipy.stats.chisquare(np.bincount(chosen, minlength=3)).pvalue > 0.001
    for feature in range(3):
        assert (
            scipy.stats.kstest((roots["value"][chosen == feature] - 10) / 10, "uniform").pvalue
            > 0.001
        )
    assert np.mean(roots["test"][chosen == 2] & MISSING_RIGHT) == pytest.approx(0.5, abs=0.06)
