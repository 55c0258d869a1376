"""Tests of multi-output classification and regression."""

import numpy as np
import pandas as pd
import pytest

ROW_IDS = np.arange(40)
X, Y, X_QUERY = ROW_IDS[:, None] * 1.0, np.c_[ROW_IDS >= 20, ROW_IDS // 14], [[5], [35]]


@pytest.mark.parametrize("labels", [np.arange(3), np.array(["a", "b", "c"])])
def test_class_weight_applies_per_output(any_classifier, labels):
    weights = [
        dict(zip(labels, output_weights, strict=False)) for output_weights in ([1, 3], [1, 1, 2])
    ]
    model = any_classifier(class_weight=weights).fit(X, labels[Y])
    np.testing.assert_array_equal(model.predict(X_QUERY), labels[[[0, 0], [1, 2]]])
    assert [probabilities.shape for probabilities in model.predict_proba(X_QUERY)] == [
        (2, 2),
        (2, 3),
    ]
    assert model.score(X_QUERY, labels[[[0, 0], [1, 1]]]) == 0.5


def test_each_output_preserves_label_type(any_classifier):
    target = pd.DataFrame({"size": Y[:, 0] * 10, "name": np.array(["a", "b", "c"])[Y[:, 1]]})
    assert any_classifier().fit(X, target).predict(X_QUERY).tolist() == [[0, "a"], [10, "c"]]


@pytest.mark.parametrize("criterion", ["squared_error", "absolute_error", "poisson"])
def test_regressor_predicts_each_output(any_regressor, criterion):
    predicted = any_regressor(criterion=criterion).fit(X, Y * 1e-9 + [1, 2]).predict(X_QUERY)
    if criterion != "poisson":  # The Poisson criterion depends on ratios, not differences.
        np.testing.assert_allclose((predicted - [1, 2]) * 1e9, [[0, 0], [1, 2]], atol=1e-5)
    np.testing.assert_allclose(
        any_regressor(criterion=criterion).fit(X, Y + 1).predict(X_QUERY), [[1, 1], [2, 3]]
    )


def test_hard_voting_returns_vote_fractions_per_output(classifier):
    model = classifier(min_samples_leaf=9, voting="hard").fit(X, Y)
    votes = np.array([member.predict(X) for member in model])
    for output, probabilities in enumerate(model.predict_proba(X)):
        np.testing.assert_allclose(
            probabilities,
            np.eye(probabilities.shape[1])[votes[:, :, output].astype(int)].mean(axis=0),
        )


def test_oob_attributes_have_sklearn_shapes(classifier, regressor):
    labels = np.c_[ROW_IDS >= 20, ROW_IDS >= 9, ROW_IDS < 0]
    model = classifier(oob_score=True).fit(X, labels)
    assert model.oob_decision_function_.shape == (40, 2, 3)
    assert (
        model.oob_score_
        == (model.oob_decision_function_.argmax(axis=1) == labels).all(axis=1).mean()
        > 0.8
    )
    assert regressor(oob_score=True).fit(X, Y).oob_prediction_.shape == (40, 2)
