import numpy as np
import pytest
import scipy.sparse

import reference
from bagwood.data import Table
from bagwood.engine.prediction import traversal_selection
from bagwood.engine.prediction.decision_paths import derive_node_values
from bagwood.engine.prediction.predict import (
    NO_EXCLUSIONS,
    find_leaves,
    map_tree_predictions,
    predict_labels,
    predict_means,
    sum_tree_predictions,
)
from reference import grow_trees, make_noisy_dataset


def grow_with_test_table(seed, criterion, categorical):
    X, y = make_noisy_dataset(seed, criterion, n_rows=500, missing=0.15 * (seed % 2))
    if categorical:
        rng = np.random.default_rng(seed)
        X[:, 1] = np.minimum(y.argsort().argsort() // 25 + rng.integers(9, size=500), 23)
        X[:, 3] = rng.integers(400, size=500)
        X[0, [1, 3]] = 23, 399
        X[5::11, [1, 3]] = np.nan
    columns = [1, 3] if categorical else []
    grown = grow_trees(X[:200], y[:200], criterion, n_trees=6, min_rows_leaf=3, categorical=columns)
    return grown, y[:200], Table(X[200:], grown.table.n_levels)


@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_predictions_are_means_of_leaf_training_rows(criterion, categorical, seed):
    grown, y, test_table = grow_with_test_table(seed, criterion, categorical)
    trees, predictions = grown.trees, reference.predict_per_tree(grown, y, test_table.values)
    np.testing.assert_array_equal(
        find_leaves(trees, test_table, 1), reference.find_leaf_ids(trees, test_table.values)
    )
    means = predict_means(trees, test_table, 1, vote=False)
    np.testing.assert_allclose(means, predictions.mean(axis=0), atol=1e-14)
    if criterion == "gini":
        votes = np.eye(trees.n_classes)[predictions.argmax(axis=2)].mean(axis=0)
        np.testing.assert_allclose(predict_means(trees, test_table, 1, vote=True), votes)
        np.testing.assert_array_equal(
            predict_labels(trees, test_table, 1, False), means.argmax(axis=1)
        )


@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
@pytest.mark.parametrize("categorical", [False, True])
def test_predictions_are_identical_across_batches_and_layouts(criterion, categorical):
    grown, _, test_table = grow_with_test_table(1, criterion, categorical)
    expected = predict_means(grown.trees, test_table, 1, vote=False)
    for rows in ([7], np.arange(3), np.arange(100, 229), np.arange(30_011) % 300):
        for layout in "CF":
            batch = Table(np.asarray(test_table.values[rows], order=layout), test_table.n_levels)
            np.testing.assert_array_equal(
                predict_means(grown.trees, batch, 3, False), expected[rows]
            )


def force_traversal_method(monkeypatch, use_blocked_traversal):
    """Force the traversal method, and shrink row blocks and tree groups so there are several."""
    monkeypatch.setattr(
        traversal_selection, "_should_use_blocked_traversal", lambda *_: use_blocked_traversal
    )
    monkeypatch.setattr(
        traversal_selection, "_should_regroup_rows", lambda trees: trees.n_classes > 0
    )
    monkeypatch.setattr(
        traversal_selection, "_should_use_sparse_traversal", lambda *_: use_blocked_traversal
    )
    monkeypatch.setattr(
        traversal_selection, "_compute_block_rows", lambda _, n_rows, __: min(n_rows, 80)
    )
    monkeypatch.setattr(traversal_selection, "_TRAVERSALS_PER_GROUP", 512)


def assert_matches_reference(trees, values, dense):
    """Check traversal with and without an exclusion mask, including in a second task's rows."""
    table, leaves = Table(values, trees.n_levels), reference.find_leaf_ids(trees, dense)
    np.testing.assert_array_equal(find_leaves(trees, table, 1), leaves)
    predictions = np.array(
        [derive_node_values(trees, tree)[0][leaves[:, tree]] for tree in range(len(trees))]
    )
    np.testing.assert_array_equal(sum_tree_predictions(trees, table, 1, False), sum(predictions))
    exclusion_mask = np.random.default_rng(0).integers(
        2**16, size=(len(trees), 19), dtype=np.uint16
    )
    is_included = 1 - np.unpackbits(
        exclusion_mask.view(np.uint8), axis=1, count=len(dense), bitorder="little"
    )
    actual = map_tree_predictions(
        trees,
        table,
        1,
        False,
        exclusion_mask,
        lambda _, block: block[..., -trees.n_value_columns :],
    )
    np.testing.assert_array_equal(
        np.concatenate(actual).swapaxes(0, 1), predictions * is_included[..., None]
    )


@pytest.mark.parametrize("use_blocked_traversal", [False, True])
@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_dense_traversals_match_reference(
    monkeypatch, use_blocked_traversal, criterion, categorical, seed
):
    grown, _, test_table = grow_with_test_table(seed, criterion, categorical)
    force_traversal_method(monkeypatch, use_blocked_traversal)
    for n_rows, layout in (300, "C"), (300, "F"), (17, "F"), (1, "C"):
        values = np.asarray(test_table.values[:n_rows], order=layout)
        assert_matches_reference(grown.trees, values, values)


@pytest.mark.parametrize("use_blocked_traversal", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
def test_shallow_multiclass_trees_match_reference_in_each_dtype(
    monkeypatch, use_blocked_traversal, dtype
):
    rng = np.random.default_rng(0)
    X, y = rng.integers(256, size=(600, 5)), rng.integers(21, size=600)
    trees = grow_trees(X[:300].astype(float), y[:300], "gini", n_trees=5, max_depth=3).trees
    force_traversal_method(monkeypatch, use_blocked_traversal)
    assert traversal_selection._compute_leaf_vector_size(trees, 80) == 32
    assert_matches_reference(trees, X[300:].astype(dtype), X[300:])


@pytest.mark.parametrize("use_blocked_traversal", [False, True])
@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
@pytest.mark.parametrize("seed", range(4))
def test_sparse_traversals_match_reference(monkeypatch, use_blocked_traversal, criterion, seed):
    X, y = make_noisy_dataset(seed, criterion, n_rows=500, n_features=9)
    X = np.where(np.random.default_rng(seed).random(X.shape) < 0.7, 0, X - np.nanmean(X, axis=0))
    trees = grow_trees(X[:200], y[:200], criterion, n_trees=6).trees
    force_traversal_method(monkeypatch, use_blocked_traversal)
    for rows in X[200:], X[200:264], X[200:201]:
        assert_matches_reference(trees, scipy.sparse.csr_array(rows), rows)


def test_mean_depth_averages_all_trees():
    X, y = make_noisy_dataset(0, "squared_error")
    stump = grow_trees(X, y, "squared_error", n_trees=1, max_depth=1, bootstrap=False).trees
    full = grow_trees(X, y, "squared_error", n_trees=3, bootstrap=False).trees
    trees = stump.concatenate(full)
    depths = trees.depths[reference.find_leaf_ids(trees, X) + trees.node_starts[:-1]]
    assert trees.mean_depth == pytest.approx(depths.mean())


def test_strides_exceeding_int32_are_copied_in_blocks(monkeypatch):
    grown, _, test_table = grow_with_test_table(1, "gini", categorical=True)
    monkeypatch.setattr(traversal_selection, "MAX_ELEMENT_OFFSET", 100)
    monkeypatch.setattr("bagwood.engine.prediction.predict.MAX_BLOCK_ELEMENTS", 4 * 32)
    monkeypatch.setattr("bagwood.engine.prediction.predict._MIN_WORK_FOR_THREADS", 0)
    table = Table(np.asfortranarray(test_table.values), test_table.n_levels)
    assert (
        max(
            map_tree_predictions(
                grown.trees, table, 1, False, NO_EXCLUSIONS, lambda _, block: len(block)
            )
        )
        == 32
    )
    assert_matches_reference(grown.trees, np.asfortranarray(test_table.values), test_table.values)


@pytest.mark.parametrize("use_blocked_traversal", [False, True])
@pytest.mark.parametrize("form", [np.array, np.asfortranarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(("row", "value"), [(0, np.inf), (299, -np.inf)])
def test_infinity_in_unused_column_is_rejected(
    monkeypatch, use_blocked_traversal, form, row, value
):
    X, y = make_noisy_dataset(0, "gini", n_rows=300)
    X[:, 3] = 0
    trees = grow_trees(X, y, "gini").trees
    X[row, 3] = value
    force_traversal_method(monkeypatch, use_blocked_traversal)
    with pytest.raises(ValueError, match=f"Column 3 of X holds infinity .first at row {row}"):
        find_leaves(trees, Table(form(X), trees.n_levels), 1)
