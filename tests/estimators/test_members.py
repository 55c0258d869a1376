"""Tests of member access, member replacement and warm starts in forests and trees."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.tree
from sklearn.base import is_classifier
from sklearn.datasets import make_friedman1

import bagwood

X, y = make_friedman1(200, 5, random_state=0)
X, y = X.astype(np.float32), (y // 9).astype(int)
FRAME = pd.DataFrame({"x": X[:, 0], "kind": (X[:, 3] * 20).astype(int).astype(str)})


def predict_values(model, X):
    return model.predict_proba(X) if is_classifier(model) else model.predict(X)


@pytest.mark.parametrize("table", [X, FRAME.to_numpy()], ids=["numbers", "categories"])
def test_forest_prediction_is_mean_of_members(forest, table):
    model = forest(min_samples_leaf=3).fit(table, y)
    np.testing.assert_allclose(
        np.mean([predict_values(member, table) for member in model], axis=0),
        predict_values(model, table),
    )
    np.testing.assert_array_equal(
        np.transpose([member.apply(table) for member in model]), model.apply(table)
    )
    assert model.estimators_ is model.estimators_
    assert model[0].min_samples_leaf == model.estimator_.min_samples_leaf == 3


def test_node_weights_match_estimators_samples(forest):
    model = forest(bootstrap=True, max_samples=0.4).fit(X, y)
    for member, rows in zip(model, model.estimators_samples_, strict=True):
        node_counts = member.decision_path(X[rows]).sum(axis=0).A1
        np.testing.assert_array_equal(node_counts, member.tree_.weighted_n_node_samples)


def test_decision_path_matches_sklearn_traversal(forest):
    model = forest().fit(X, y)
    paths, starts = model.decision_path(X)
    for member, start, stop in zip(model, starts, starts[1:], strict=False):
        assert (paths[:, start:stop] != member.tree_.decision_path(X)).nnz == 0


@pytest.mark.parametrize("criterion", ["squared_error", "absolute_error", "poisson", "entropy"])
def test_exact_tree_matches_sklearn(criterion):
    name = "DecisionTreeClassifier" if criterion == "entropy" else "DecisionTreeRegressor"
    rng = np.random.default_rng(0)
    target = y if criterion == "entropy" else y + rng.random(200)
    parameters, weights = (
        {"criterion": criterion, "max_leaf_nodes": 6, "min_samples_leaf": 9},
        rng.random(200),
    )
    actual, expected = (
        getattr(library, name)(**parameters).fit(X, target, weights)
        for library in (bagwood, sklearn.tree)
    )
    np.testing.assert_allclose(predict_values(actual, X), predict_values(expected, X))
    np.testing.assert_allclose(
        actual.feature_importances_, expected.feature_importances_, atol=1e-12
    )
    paths = [
        library.cost_complexity_pruning_path(X, target, weights) for library in (actual, expected)
    ]
    np.testing.assert_allclose(*(list(path.values()) for path in paths))


def test_pickle_excludes_derived_state(forest):
    model = forest().fit(X, y)
    before = pickle.dumps(model)
    assert model[0].tree_.node_count > model.apply(X)[:, 0].max() > model.feature_importances_[0]
    assert len(pickle.dumps(model)) == len(before)


def test_estimators_setter_accepts_only_compatible_trees(forest):
    first, second = forest().fit(FRAME, y), forest(random_state=1, oob_score=True).fit(FRAME, y)
    mean = (predict_values(first, FRAME) + predict_values(second, FRAME)) / 2
    second.estimators_ += first.estimators_
    np.testing.assert_allclose(predict_values(second, FRAME), mean)
    assert (len(second.estimators_samples_), hasattr(second, "oob_score_")) == (50, False)
    with pytest.raises(TypeError, match="Assign a new list"):
        first.estimators_.pop()
    with pytest.raises(ValueError, match="same columns, categories and classes"):
        first.estimators_ = forest().fit(FRAME[:9], y[:9]).estimators_
    with pytest.raises(ValueError, match="same columns"):
        first.estimators_ = forest().fit(FRAME.rename(columns={"x": "z"}), y).estimators_


def test_warm_start_preserves_parameters_of_existing_trees():
    model = bagwood.RandomForestRegressor(3, warm_start=True, random_state=0).fit(X, y - 1)
    impurity = model[0].tree_.impurity[0]
    model.set_params(n_estimators=4, criterion="poisson", max_depth=2).fit(X, y)
    assert [(tree.criterion, tree.max_depth) for tree in model[2:]] == [
        ("squared_error", None),
        ("poisson", 2),
    ]
    assert model[0].tree_.impurity[0] == impurity
    mean_importances = np.mean([tree.feature_importances_ for tree in model], axis=0)
    np.testing.assert_allclose(model.feature_importances_, mean_importances)


def test_warm_start_detects_changed_sparse_indices():
    ones, labels = scipy.sparse.eye_array(40, format="csr"), np.arange(40) // 20
    model = bagwood.RandomForestClassifier(30, warm_start=True).fit(ones, labels)
    with pytest.raises(ValueError, match="grown on other rows"):
        model.set_params(n_estimators=31, oob_score=True).fit(ones[::-1], labels)


def test_single_tree_balanced_class_weight_uses_row_counts():
    tree = bagwood.DecisionTreeClassifier(class_weight="balanced")
    probabilities = tree.fit([[0]] * 4, [0, 0, 1, 1], [9, 9, 1, 1]).predict_proba([[0]])
    np.testing.assert_allclose(probabilities, [[0.9, 0.1]])


def test_class_weight_accepts_none_for_one_output():
    tree = bagwood.DecisionTreeClassifier(class_weight=[None, {1: 3}])
    probabilities = tree.fit([[0]] * 2, [[0, 0], [1, 1]]).predict_proba([[0]])
    np.testing.assert_allclose(probabilities, [[[0.25, 0.75]]] * 2)


def test_sparse_results_follow_sklearn_sparse_interface():
    with sklearn.config_context(sparse_interface="sparray"):
        model = bagwood.RandomTreesEmbedding(2).fit(X)
        assert {type(model.transform(X)), type(model.decision_path(X)[0])} == {
            scipy.sparse.csr_array
        }


def test_warm_start_matches_single_fit(forest):
    single_fit = forest(n_estimators=40, oob_score=True).fit(FRAME, y)
    warm = forest(n_estimators=7).fit(FRAME, y)
    warm.set_params(n_estimators=40, oob_score=True, warm_start=True).fit(FRAME, y)
    np.testing.assert_array_equal(warm.apply(FRAME), single_fit.apply(FRAME))
    assert warm.oob_score_ == single_fit.oob_score_


def test_warm_start_on_new_rows_works_only_without_oob_score(forest):
    model = forest(n_estimators=3, bootstrap=True, warm_start=True).fit(X, y)
    with pytest.raises(ValueError, match="grown on other rows"):
        model.set_params(n_estimators=5, oob_score=True).fit(X[::-1], y[::-1])
    model.set_params(oob_score=False).fit(X[y == 1], y[y == 1])
    assert [len(rows) for rows in model.estimators_samples_] == [200] * 3 + [sum(y == 1)] * 2
    assert set(model[-1].predict(X)) == {1}


def test_warm_start_with_new_label_raises(classifier):
    model = classifier(n_estimators=5, warm_start=True).fit(X, np.where(y, "b", "a"))
    with pytest.raises(ValueError, match="label 'c'"):
        model.set_params(n_estimators=6).fit(X, np.where(y, "c", "b"))
    assert (len(model), model.classes_.tolist()) == (5, ["a", "b"])
