import tracemalloc

import numpy as np
import pytest

import bagwood
from bagwood.inspection import proximity
from reference import make_noisy_dataset


def compute_reference_proximity(leaves, others, n_neighbors):
    proximities = (leaves[:, None] == (leaves if others is None else others)).mean(axis=2)
    if others is None:
        np.fill_diagonal(proximities, 0)
    np.put_along_axis(
        proximities, np.argsort(-proximities, axis=1, kind="stable")[:, n_neighbors:], 0, axis=1
    )
    return proximities


@pytest.mark.parametrize(
    ("n_trees", "depth", "n_neighbors"), [(10, None, 5), (10, 7, 1), (300, 2, 7), (5, 9, 999)]
)
def test_neighbors_match_brute_force(n_trees, depth, n_neighbors):
    X, y = make_noisy_dataset(0, "squared_error", n_rows=5000)
    model = bagwood.RandomForestRegressor(n_trees, max_depth=depth, random_state=0).fit(X, y)
    leaves = model.apply(X)
    actual = proximity(model, X[:300], n_neighbors=n_neighbors)
    np.testing.assert_allclose(
        actual.toarray(), compute_reference_proximity(leaves[:300], None, n_neighbors)
    )
    actual = proximity(model, X[:20], n_neighbors=n_neighbors, among=X)
    np.testing.assert_allclose(
        actual.toarray(), compute_reference_proximity(leaves[:20], leaves, n_neighbors)
    )


def test_bagged_trees_use_their_feature_subsets():
    X, y = make_noisy_dataset(0, "squared_error")
    model = bagwood.BaggingRegressor(max_features=2, random_state=0).fit(X, y)
    pairs = zip(model, model.estimators_features_, strict=True)
    leaves = np.column_stack([tree.apply(X[:, columns]) for tree, columns in pairs])
    np.testing.assert_allclose(
        proximity(model, X).toarray(), compute_reference_proximity(leaves, None, 10)
    )


def test_memory_is_not_quadratic_in_row_count():
    X, y = make_noisy_dataset(0, "squared_error", n_rows=20_000)
    model = bagwood.RandomForestRegressor(3, max_depth=1).fit(X, y)
    proximity(model, X[:5])
    tracemalloc.start()
    actual = proximity(model, X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (actual.nnz, peak < 1000 * len(X)) == (10 * len(X), True)


def test_result_prints_and_plots(shop, labels_of):
    X, y = shop[0][:40], shop[1][:40]
    actual = proximity(bagwood.RandomForestRegressor(20, random_state=0).fit(X, y), X)
    rows, proximities = actual.neighbors(0)
    assert proximities.tolist() == sorted(actual.toarray()[0, rows], reverse=True)
    assert str(actual).splitlines()[2].startswith(f"0    {rows[0]} ({proximities[0]:.2f})")
    assert "bool" in str(actual > 0.5)
    ax = actual.plot(color=np.where(y > 1, "$a_$", "_b"))
    labels_of(ax)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["$a_$", "_b"]
    assert sum(len(collection.get_offsets()) for collection in ax.collections) == 40
