import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.datasets import make_circles
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from bagwood import RandomTreesEmbedding

X, y = make_circles(600, factor=0.5, noise=0.05, random_state=0)


def make_embedding(**parameters):
    return RandomTreesEmbedding(**{"n_estimators": 20, "random_state": 0} | parameters)


def test_transform_one_hot_encodes_leaf_of_each_tree():
    model = make_embedding().fit(X[:300])
    encoded, names = model.transform(X).toarray(), model.get_feature_names_out()
    trees, leaves = np.array([name.split("_")[1:] for name in names], int).T
    np.testing.assert_array_equal(encoded, model.apply(X)[:, trees] == leaves)
    np.testing.assert_array_equal(encoded @ np.eye(20)[trees], 1)
    np.testing.assert_array_equal(
        encoded, model.one_hot_encoder_.transform(model.apply(X)).toarray()
    )
    assert encoded[:300].any(axis=0).all()


def test_embedding_makes_circles_linearly_separable():
    assert LogisticRegression().fit(X[:300], y[:300]).score(X[300:], y[300:]) < 0.6
    steps = make_pipeline(make_embedding(), LogisticRegression()).fit(X[:300], y[:300])
    assert steps.score(X[300:], y[300:]) > 0.99


@pytest.mark.parametrize("form", [scipy.sparse.csc_array, pd.DataFrame, lambda X: X * 2.0**130])
def test_embedding_is_invariant_to_input_format_and_scale(form):
    assert (
        make_embedding().fit_transform(form(X)) != make_embedding(n_jobs=1).fit_transform(X)
    ).nnz == 0


def test_embedding_separates_timestamps_categories_and_missing_values():
    frame = pd.DataFrame({"t": [1.7e9, 1.7e9 + 1, None] * 4, "kind": ["a", "b", "c", None] * 3})
    model = make_embedding(max_depth=None, sparse_output=False).set_output(transform="pandas")
    encoded = model.fit_transform(frame)
    assert encoded.shape == (12, 20 * 12)
    assert encoded.columns.tolist() == model.get_feature_names_out().tolist()


def test_warm_start_with_zero_weights_matches_fit_on_active_rows():
    warm = make_embedding(n_estimators=5, warm_start=True).fit(X, sample_weight=y)
    warm.set_params(n_estimators=20).fit(X, sample_weight=y)
    np.testing.assert_array_equal(warm.apply(X), make_embedding().fit(X[y == 1]).apply(X))


def test_value_missing_only_at_predict_follows_larger_child():
    for common in (0, 1):
        model = make_embedding().fit(np.where(np.arange(40) < 30, common, 1 - common)[:, None])
        np.testing.assert_array_equal(model.apply([[np.nan]]), model.apply([[common]]))


def test_frame_columns_are_matched_by_name_and_value():
    days = pd.date_range("2024-01-01", periods=40).as_unit("s")
    frame = pd.DataFrame({"t": days, "n": pd.array([1, None] * 20, dtype="Int64")})
    model = make_embedding().fit(frame)
    other = frame.astype({"t": "datetime64[ns]", "n": float})
    np.testing.assert_array_equal(model.apply(other), model.apply(frame))
    with pytest.raises(ValueError, match="same order"):
        model.transform(frame[["n", "t"]])


def test_read_only_input_with_missing_values_gives_same_leaves():
    X_missing = np.where(X > 0.9, np.nan, X).astype(np.float32)
    expected = make_embedding().fit(X_missing).apply(X_missing)
    X_missing.setflags(write=False)
    np.testing.assert_array_equal(make_embedding().fit(X_missing).apply(X_missing), expected)
