import numpy as np
import polars as pl
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor as TheirForest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import bagwood
from bagwood import (
    BaggingClassifier,
    BaggingRegressor,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from bagwood.inspection import oob_curve, oob_importance
from reference import make_noisy_dataset


def predict_member_values(model, member, X):
    if not hasattr(model, "classes_"):
        return member.predict(X).reshape(len(X), -1)
    probabilities = member.predict_proba(X)
    if isinstance(probabilities, list):
        return np.hstack(probabilities)
    expanded = np.zeros((len(X), len(model.classes_)))
    expanded[:, member.classes_.astype(int)] = probabilities
    return (
        expanded if model.voting == "soft" else np.eye(expanded.shape[1])[expanded.argmax(axis=1)]
    )


def compute_reference_importance(model, X, y, groups):
    """Return the importances' (mean, std) by predicting again, with the permutations of seed 0."""
    outputs, is_classification = y.reshape(len(y), -1).T, hasattr(model, "classes_")
    y_true = (
        np.hstack([np.eye(member_columns.max() + 1)[member_columns] for member_columns in outputs])
        if is_classification
        else outputs.T
    )
    seed, increases = np.random.RandomState(0).randint(2**63, dtype=np.int64), []
    for member_index, (member, sampled_rows) in enumerate(
        zip(model, model.estimators_samples_, strict=True)
    ):
        rows = np.random.default_rng([seed, member_index]).permutation(
            np.setdiff1d(range(len(y)), sampled_rows)
        )
        member_columns = getattr(model, "estimators_features_", [slice(None)] * len(model))[
            member_index
        ]
        losses = []
        for columns in [[], *groups]:
            permuted = X[rows]
            permuted[:, columns] = X[np.roll(rows, -1)][:, columns]
            errors = (
                predict_member_values(model, member, permuted[:, member_columns]) - y_true[rows]
            )
            losses.append(np.sum(errors**2) / len(rows) / len(outputs) / (1 + is_classification))
        increases.append(np.subtract(losses[1:], losses[0]))
    return np.mean(increases, axis=0), np.std(increases, axis=0)


def append_categorical_column(X):
    return np.c_[X, np.abs(np.nan_to_num(X[:, 0] * 2 + X[:, 1])).round()]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("model", "n_outputs"),
    [
        (RandomForestClassifier(categorical_features=[4], min_samples_leaf=2), 1),
        (RandomForestClassifier(voting="hard", min_samples_leaf=3), 1),
        (RandomForestClassifier(min_samples_leaf=2), 2),
        (RandomForestRegressor(categorical_features=[4]), 1),
        (RandomForestRegressor(), 2),
        (BaggingRegressor(bagwood.DecisionTreeRegressor(categorical_features=[4])), 1),
        (BaggingClassifier(max_features=3), 1),
        (BaggingRegressor("ridge", max_features=3), 1),
    ],
)
def test_importance_matches_brute_force(model, n_outputs, seed):
    criterion = "gini" if hasattr(model, "predict_proba") else "squared_error"
    X, y = make_noisy_dataset(seed, criterion, n_rows=450, n_outputs=n_outputs)
    X = append_categorical_column(X)
    model = clone(model).set_params(n_estimators=4, random_state=seed).fit(X, y)
    for named, groups in [
        (None, [[0], [1], [2], [3], [4]]),
        ({"a": [3, 1]}, [[0], [1, 3], [2], [4]]),
    ]:
        actual = oob_importance(model, X, y, feature_groups=named)
        expected = compute_reference_importance(model, X, y, groups)
        np.testing.assert_allclose(
            [actual.importances_mean, actual.importances_std], expected, atol=1e-9
        )


def test_results_are_invariant_to_n_jobs_and_input_format():
    X, y = make_noisy_dataset(0, "squared_error", n_rows=25_000)
    model = RandomForestRegressor(60, max_depth=3, n_jobs=1, random_state=0).fit(X, y)
    importances, errors = (
        oob_importance(model, X, y).importances_mean,
        oob_curve(model, X, y).errors,
    )
    model.set_params(n_jobs=3)
    for form in np.asfortranarray, scipy.sparse.csc_array:
        assert oob_importance(model, form(X), y).importances_mean.tolist() == importances.tolist()
        assert oob_curve(model, form(X), y).errors.tolist() == errors.tolist()


def test_high_cardinality_noise_scores_near_zero():
    rng, b = np.random.default_rng(0), np.arange(300) % 2
    X, y = np.c_[b, rng.normal(size=300)], b ^ (rng.random(300) < 0.25)
    model = RandomForestClassifier(25, random_state=0).fit(X, y)
    signal, noise = oob_importance(model, X, y).importances_mean
    assert signal > 0.08 > 0.03 > abs(noise)
    assert model.feature_importances_[1] > 0.6


def test_noise_features_have_zero_mean_importance():
    importances = []
    for seed in range(50):
        rng = np.random.default_rng(seed)
        X = np.c_[rng.normal(size=120), rng.integers([2, 4, 10, 20], size=(120, 4))]
        y = rng.integers(2, size=120)
        model = RandomForestClassifier(20, categorical_features=[1, 2, 3, 4], random_state=seed)
        importances.append(oob_importance(model.fit(X, y), X, y).importances_mean)
    assert (np.abs(np.mean(importances, axis=0)) < 3 * np.std(importances, axis=0) / 50**0.5).all()


@pytest.mark.parametrize("form", ["pandas", "polars", "dict", "sparse"])
def test_learner_receives_original_input_type(shop, form):
    X, price = shop[0][["size", "shelf"]].fillna("none"), shop[1]
    columns = make_column_transformer((OneHotEncoder(), ["shelf"]), remainder="passthrough")
    learner = make_pipeline(columns, Ridge())
    if form == "polars":
        X = pl.from_pandas(X)
    elif form == "dict":
        X, learner = {name: list(X[name]) for name in X}, "knn"
    elif form == "sparse":
        X, learner = (
            scipy.sparse.csr_array(np.c_[X["size"], X["shelf"].isin(["top", "low"])]),
            Ridge(),
        )
    model = BaggingRegressor(learner, 5, random_state=0).fit(X, price)
    size, shelf = oob_importance(model, X, price, n_repeats=2).importances_mean
    assert (size, shelf) == pytest.approx((8, 1.7), rel=0.3)


@pytest.mark.parametrize("function", [oob_curve, oob_importance])
@pytest.mark.parametrize("kind", [RandomForestRegressor, ExtraTreesRegressor, BaggingRegressor])
def test_non_training_data_raises(kind, function):
    X, y = make_noisy_dataset(0, "squared_error", n_rows=3000)
    model, edited, swapped = kind(n_estimators=2, random_state=0).fit(X, y), X.copy(), X.copy()
    edited[1777, 1] += 1e-9
    swapped[[5, 6]] = X[[6, 5]]
    for other in [(edited, y), (swapped, y), (X, y + 1), (X[1:], y[1:]), (X[1:], y), (X, y[1:])]:
        with pytest.raises(ValueError, match="not the training data"):
            function(model, *other)
    with pytest.raises(ValueError, match="not the training data"):
        function(bagwood.merge([model, clone(model).fit(edited, y)]), X, y)


def test_extra_trees_regrow_same_auxiliary_forest(shop):
    X, y = shop
    fit_arguments = {"sample_weight": np.arange(300) % 3, "groups": np.arange(300) // 2}
    model = ExtraTreesRegressor(30, oob_score=True).fit(X, y, **fit_arguments)
    errors = (model.oob_prediction_ - y)[fit_arguments["sample_weight"] > 0]
    assert oob_curve(model, X, y, **fit_arguments).errors[-1] == pytest.approx(np.mean(errors**2))
    with pytest.raises(ValueError, match="same sample_weight, groups"):
        oob_importance(model, X, y)
    with pytest.raises(ValueError, match="parameters as in fit"):
        oob_importance(model.set_params(max_samples=5), X, y, **fit_arguments)


@pytest.mark.filterwarnings("ignore:Some inputs do not have OOB scores")
@pytest.mark.parametrize(
    "model",
    [
        RandomForestClassifier(),
        RandomForestClassifier(voting="hard", max_depth=3),
        RandomForestRegressor(),
        BaggingClassifier("naive_bayes"),
        BaggingRegressor("knn"),
    ],
)
def test_curve_matches_oob_error_of_each_ensemble_size(model):
    is_classification = hasattr(model, "predict_proba")
    X, y = make_noisy_dataset(1, "gini" if is_classification else "squared_error", n_rows=200)
    metric = (
        True if is_classification else lambda y_true, y_pred: 1 - np.mean((y_true - y_pred) ** 2)
    )
    model, weights = clone(model).set_params(random_state=0, oob_score=metric), np.arange(200) % 5
    scores = [model.set_params(n_estimators=n).fit(X, y, weights).oob_score_ for n in range(1, 8)]
    curve = oob_curve(model, X, y)
    assert curve.n_estimators.tolist() == [1, 2, 3, 4, 5, 6, 7]
    np.testing.assert_allclose(curve.errors, 1 - np.array(scores))


@pytest.mark.parametrize(("offset", "unit"), [(1e8, 1), (0, 1e-100), (0, 1e100)])
def test_importance_scales_with_squared_target_unit(offset, unit):
    X, y = make_noisy_dataset(0, "squared_error")
    model = RandomForestRegressor(5, max_depth=2, random_state=0)
    expected, rescaled = oob_importance(model.fit(X, y), X, y), offset + y * unit
    actual = oob_importance(model.fit(X, rescaled), X, rescaled)
    np.testing.assert_allclose(actual.importances_std / unit**2, expected.importances_std, 1e-5)


def test_results_print_and_plot_feature_names(shop, labels_of):
    model = RandomForestRegressor(30, random_state=0).fit(*shop)
    result = oob_importance(model, *shop, feature_groups={"what": ["shelf", "size"]})
    assert result.feature_names == ["what", "$noise_$", "day"]
    assert str(result).splitlines()[2].split()[:2] == ["what", f"{result.importances_mean[0]:.3f}"]
    assert labels_of(result.plot(max_features=3))[0] == "what"
    curve = oob_curve(model, *shop)
    assert [line.split()[0] for line in str(curve).splitlines()[2:]] == [
        "1",
        "2",
        "5",
        "10",
        "20",
        "30",
    ]
    assert curve.plot().lines[-1].get_ydata().tolist() == curve.errors.tolist()


def test_invalid_arguments_raise_descriptive_errors(shop):
    X, y = shop
    model = RandomForestRegressor(2).fit(X, y)
    for groups, cause in [
        ({"a": ["sise"]}, "no column 'sise'"),
        ({"a": []}, "it is empty"),
        ({"a": [0, 1], "b": "size"}, "'size' in two groups"),
    ]:
        with pytest.raises(ValueError, match=cause):
            oob_importance(model, X, y, feature_groups=groups)
    for other, cause in [(TheirForest(), "a sklearn Random"), (make_pipeline(model), "last step")]:
        with pytest.raises(TypeError, match=cause):
            oob_importance(other, X, y)
    for function in oob_curve, oob_importance:
        with pytest.raises(ValueError, match="not fitted"):
            function(clone(model), X, y)
        with pytest.raises(ValueError, match="Too few rows are out of bag"):
            function(BaggingRegressor(bootstrap=False).fit(X, y), X, y)


def test_object_column_does_not_mask_changes_in_other_columns(shop):
    X, y = shop[0][["size"]].assign(tags=[["a", "b"]] * 300), shop[1]
    learner = make_pipeline(make_column_transformer(("passthrough", ["size"])), Ridge())
    model = BaggingRegressor(learner, 2).fit(X, y)
    assert oob_importance(model, X, y).importances_mean[1] == 0
    with pytest.raises(ValueError, match="not the training data"):
        oob_importance(model, X.assign(size=-X["size"]), y)


def test_merged_model_is_evaluated_on_union_of_rows(shop):
    half = np.arange(300) % 2
    models = [RandomForestRegressor(3).fit(*shop, weights) for weights in (half, 1 - half)]
    assert oob_curve(bagwood.merge(models), *shop).n_rows[-1] == 300


def test_row_subsample_approximates_full_importance(shop):
    model = RandomForestRegressor(random_state=0).fit(*shop)
    full, sampled = (oob_importance(model, *shop, max_samples=n) for n in (None, 20))
    assert sampled.importances_mean[0] == pytest.approx(full.importances_mean[0], rel=0.1)
    assert sampled.importances_std[0] > 1.5 * full.importances_std[0]
