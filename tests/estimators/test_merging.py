import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn.ensemble
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import bagwood
from bagwood import merge

rng = np.random.default_rng(0)
TOWN_CODES = rng.integers(40, size=600)
FRAME = pd.DataFrame(
    {
        "x": rng.normal(size=600),
        "town": [f"t{k}" for k in TOWN_CODES],
        "floor": pd.Categorical(rng.integers(6, size=600)),
    }
).mask(rng.random((600, 3)) < 0.05)
REGRESSION_TARGETS = TOWN_CODES % 5 + FRAME["x"].fillna(0).to_numpy()
LABELS = np.array(list("abcd"))[(TOWN_CODES + (rng.random(600) < 0.3)) % 4]
ROW_MASKS = [TOWN_CODES < 25, (TOWN_CODES > 15) & (TOWN_CODES < 38), TOWN_CODES % 2 == 0]


def make_forest(**parameters):
    return bagwood.RandomForestClassifier(**{"n_estimators": 4, "random_state": 0} | parameters)


def fit_on_subsets(model, y, row_masks=ROW_MASKS):
    return [
        clone(model).set_params(n_estimators=3 + k, random_state=k).fit(FRAME[rows], y[rows])
        for k, rows in enumerate(row_masks)
    ]


def average_by_member_count(models, get_values):
    return np.average(list(map(get_values, models)), axis=0, weights=list(map(len, models)))


def align_class_columns(probabilities, classes, all_classes):
    return pd.DataFrame(probabilities, columns=classes).reindex(columns=all_classes, fill_value=0)


@pytest.mark.parametrize(
    "model",
    [
        bagwood.RandomForestRegressor(),
        bagwood.ExtraTreesRegressor(),
        bagwood.BaggingRegressor(),
        bagwood.BaggingRegressor("ridge", max_features=2),
    ],
)
def test_merged_regressor_is_weighted_mean_with_different_categories(model):
    models = fit_on_subsets(model, REGRESSION_TARGETS)
    expected = average_by_member_count(models, lambda source_model: source_model.predict(FRAME))
    merged = pickle.loads(pickle.dumps(merge(models)))
    assert_allclose(merged.predict(FRAME), expected, atol=1e-12)
    assert type(merged) is type(model)
    assert merged.n_estimators == len(merged.estimators_) == len(merged.estimators_samples_) == 12
    assert_allclose(merge([merge(models[:2]), models[2]]).predict(FRAME), expected, atol=1e-12)


@pytest.mark.parametrize("voting", ["soft", "hard"])
@pytest.mark.parametrize("class_sets", [("bd", "abc", "c"), ("b", "a", "ab"), ("ac", "bd", "abcd")])
@pytest.mark.parametrize("model", [make_forest(max_depth=4), bagwood.BaggingClassifier("knn")])
def test_merged_classifier_is_weighted_mean_with_different_classes(model, class_sets, voting):
    row_masks = [
        rows & np.isin(LABELS, list(labels))
        for rows, labels in zip(ROW_MASKS, class_sets, strict=True)
    ]
    models = fit_on_subsets(clone(model).set_params(voting=voting), LABELS, row_masks)
    merged = merge(models)
    assert merged.classes_.tolist() == sorted(set("".join(class_sets)))
    expected = average_by_member_count(
        models,
        lambda source_model: align_class_columns(
            source_model.predict_proba(FRAME), source_model.classes_, merged.classes_
        ),
    )
    assert_allclose(merged.predict_proba(FRAME), expected, atol=1e-12)


def test_merged_forest_preserves_importances_and_rules():
    models = fit_on_subsets(
        make_forest(max_depth=3),
        LABELS,
        [np.isin(LABELS, list(k)) & ROW_MASKS[0] for k in ("ab", "bcd")],
    )
    merged = merge(models)
    expected = average_by_member_count(
        models, lambda source_model: source_model.feature_importances_
    )
    assert_allclose(merged.feature_importances_, expected)
    assert merged[0].rules() == models[0][0].rules()


def test_merge_supports_multiple_outputs():
    Y = np.c_[TOWN_CODES // 14, TOWN_CODES % 3]
    models = fit_on_subsets(make_forest(max_depth=3), Y)
    merged = merge(models)
    for k, probabilities in enumerate(merged.predict_proba(FRAME)):
        expected = average_by_member_count(
            models,
            lambda source_model, k=k: align_class_columns(
                source_model.predict_proba(FRAME)[k], source_model.classes_[k], [0, 1, 2]
            ),
        )
        assert_allclose(probabilities, expected, atol=1e-12)


def test_merged_isolation_forest_averages_path_lengths():
    models = fit_on_subsets(bagwood.IsolationForest(max_samples=64), REGRESSION_TARGETS)
    expected = 2 ** average_by_member_count(
        models, lambda source_model: np.log2(source_model.anomaly_score(FRAME))
    )
    assert_allclose(merge(models).anomaly_score(FRAME), expected)


def test_merge_infers_type_of_all_missing_column_from_other_model():
    blank = FRAME.assign(town=None)
    models = [make_forest().fit(blank, LABELS), make_forest().fit(FRAME, LABELS)]
    expected = average_by_member_count(
        models, lambda source_model: source_model.predict_proba(FRAME)
    )
    assert_allclose(merge(models).predict_proba(FRAME), expected, atol=1e-12)


@pytest.mark.parametrize("model", [make_forest(), bagwood.BaggingClassifier(random_state=0)])
def test_merge_drops_oob_attributes_and_preserves_inputs(model):
    model.set_params(n_estimators=30, oob_score=True).fit(FRAME, LABELS)
    before = pickle.dumps(model)
    assert not [
        name
        for name in vars(merge([model, model]))
        if name.startswith("oob_") and name.endswith("_")
    ]
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    ("make_model", "error", "message"),
    [
        (
            lambda: make_forest().fit(FRAME[["x"]], LABELS),
            ValueError,
            "3 columns, but model 1 has 1",
        ),
        (
            lambda: make_forest().fit(FRAME.iloc[:, ::-1], LABELS),
            ValueError,
            "'floor' where .* 'x'",
        ),
        (
            lambda: make_forest().fit(FRAME.to_numpy(), LABELS),
            ValueError,
            "only one has column names",
        ),
        (
            lambda: make_forest().fit(FRAME.assign(town=1), LABELS),
            ValueError,
            "'town' .* text in one",
        ),
        (
            lambda: make_forest().fit(FRAME.assign(floor=1), LABELS),
            ValueError,
            "categorical in one",
        ),
        (lambda: make_forest().fit(FRAME, TOWN_CODES % 2), ValueError, "classes are text"),
        (lambda: make_forest().fit(FRAME, np.c_[LABELS, LABELS]), ValueError, "1 output"),
        (lambda: make_forest(voting="hard").fit(FRAME, LABELS), ValueError, "voting"),
        (make_forest, NotFittedError, "not fitted"),
        (bagwood.ExtraTreesClassifier, TypeError, "one class"),
        (sklearn.ensemble.RandomForestClassifier, TypeError, "only bagwood's"),
    ],
)
def test_incompatible_models_raise_descriptive_errors(make_model, error, message):
    with pytest.raises(error, match=message):
        merge([make_forest().fit(FRAME, LABELS), make_model()])


@pytest.mark.parametrize("name", ["cart", "knn"])
def test_bagged_models_with_different_column_types_raise(name):
    frames = FRAME, FRAME.assign(town=1)
    with pytest.raises(ValueError, match=r"'town' .* text in one"):
        merge([bagwood.BaggingClassifier(name, 2).fit(frame, LABELS) for frame in frames])
