"""Third-party tools must read bagwood's models correctly or raise a descriptive error."""

import numpy as np
import pandas as pd
import pytest
import shap
import sklearn
import sklearn.tree
import treelite
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from sklearn.base import is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_friedman1
from sklearn.ensemble import AdaBoostClassifier, BaggingRegressor
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.inspection import partial_dependence
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bagwood

# Rounding to 0.1 puts test rows exactly on thresholds, where float32 could change the branch.
X, y = make_friedman1(400, 6, random_state=0)
X, y = X.round(1), (y // 9).astype(int)
X_MISSING = np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)
FRAME = pd.DataFrame({"x": X[:, 0], "kind": (X[:, 3] * 10).astype(int)})


def predict_values(model, X):
    return model.predict_proba(X) if is_classifier(model) else model.predict(X)


def render_tree(tree):
    axes = FigureCanvasAgg(Figure()).figure.subplots()
    return sklearn.tree.plot_tree(tree, max_depth=2, filled=True, ax=axes)


def get_first_tree(model):
    return model[0] if hasattr(model, "n_estimators") else model


def test_grid_search_over_pipeline_routes_sample_weight(any_classifier):
    with sklearn.config_context(enable_metadata_routing=True):
        model = (
            any_classifier()
            .set_fit_request(sample_weight=True)
            .set_score_request(sample_weight=True)
        )
        steps = make_pipeline(StandardScaler().set_fit_request(sample_weight=False), model)
        grid = {f"{steps.steps[1][0]}__max_depth": [1, 5]}
        search = GridSearchCV(steps, grid, cv=2).fit(X, y, sample_weight=y != 1)
    assert {0, 2} <= set(search.predict(X)) <= set(y) - {1}


def test_calibrated_classifier_gives_calibrated_probabilities(any_classifier):
    calibrated = CalibratedClassifierCV(any_classifier(), cv=2).fit(X, y > 0)
    probabilities = calibrated.predict_proba(X)[:, 1]
    assert probabilities.mean() == pytest.approx(np.mean(y > 0), abs=0.1)
    assert probabilities[y > 0].mean() > probabilities[y == 0].mean() + 0.1


def test_feature_selectors_find_informative_features(learner):
    target = (X[:, 1] + X[:, 4] > 1) * 1
    for selector in RFE(learner(), n_features_to_select=2), SelectFromModel(learner()):
        assert selector.fit(X, target).get_support(indices=True).tolist() == [1, 4]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore:Since version")
def test_iterative_imputer_recovers_missing_values(any_regressor):
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401  1.9 needs it.
    from sklearn.impute import IterativeImputer

    duplicated = np.c_[X_MISSING[:, 0], X[:, 0]]
    imputed = IterativeImputer(any_regressor(), max_iter=2).fit_transform(duplicated)
    np.testing.assert_allclose(imputed[:, 0], X[:, 0], atol=1e-12)


def test_trees_work_in_sklearn_ensembles():
    boosted = AdaBoostClassifier(bagwood.DecisionTreeClassifier(max_depth=2), random_state=0)
    assert boosted.fit(X, y).score(X, y) > 0.8
    assert (
        BaggingRegressor(bagwood.DecisionTreeRegressor(), random_state=0).fit(X, y).score(X, y)
        > 0.9
    )


@pytest.mark.parametrize("categorical", [None, [1]])
@pytest.mark.parametrize("n_outputs", [1, 2])
def test_recursive_partial_dependence_is_exact_on_full_grid(any_regressor, categorical, n_outputs):
    grid = np.array(np.meshgrid(range(4), [3, 5, 9], range(2)), float).reshape(3, -1).T
    target = np.random.default_rng(0).normal(size=(24, n_outputs)).squeeze()
    model = any_regressor(categorical_features=categorical)
    model.set_params(**{"bootstrap": False} if hasattr(model, "bootstrap") else {}).fit(
        grid, target
    )
    brute = partial_dependence(
        model, grid, [0, 1], method="brute", categorical_features=categorical
    )
    points = np.array(np.meshgrid(*brute["grid_values"], indexing="ij")).reshape(2, -1).T
    recursed = model._compute_partial_dependence_recursion(points, [0, 1])
    np.testing.assert_allclose(recursed.ravel(), brute["average"].ravel())
    np.testing.assert_allclose(
        *(partial_dependence(model, grid, [0], method=m)["average"] for m in ("auto", "brute"))
    )


@pytest.mark.parametrize(
    "table", [X, X_MISSING, X.astype(np.float32)], ids=["float64", "gaps", "float32"]
)
def test_shap_values_sum_to_predictions(learner, table):
    model = learner().fit(table[:300], y[:300])
    explainer = shap.TreeExplainer(model)
    shap_sum = explainer.shap_values(table[300:]).sum(axis=1) + explainer.expected_value
    np.testing.assert_allclose(shap_sum, predict_values(model, table[300:]), atol=1e-9)


@pytest.mark.parametrize("table", [X_MISSING, X + 1.7e9], ids=["gaps", "timestamps"])
def test_treelite_predictions_match(forest, table):
    model = forest().fit(table[:300], y[:300])
    predicted = treelite.gtil.predict(treelite.sklearn.import_model(model), table[300:])
    np.testing.assert_allclose(predicted.squeeze(), predict_values(model, table[300:]), atol=1e-9)


def test_plot_tree_and_export_text_accept_trees(learner):
    tree = get_first_tree(learner().fit(X, y))
    assert (
        f"x[{tree.tree_.feature[0]}] <= {tree.tree_.threshold[0]:.3g}"[:10]
        in render_tree(tree)[0].get_text()
    )
    assert sklearn.tree.export_text(tree, max_depth=99).count("<=") == tree.get_n_leaves() - 1


def test_float64_splits_are_plotted_but_rejected_by_shap(learner):
    model = learner().fit(X + 1.7e9, y)
    assert "<= 1700000000." in render_tree(get_first_tree(model))[0].get_text()
    with pytest.raises(TypeError, match=r"Column \d of X has splits that need float64"):
        shap.TreeExplainer(model)


def test_shap_rejects_single_float64_split_affecting_many_rows():
    x = np.r_[np.repeat([1e9, 1e9 + 1], 100), np.arange(200)][:, None]
    model = bagwood.DecisionTreeRegressor().fit(x, x[:, 0] % 2)
    with pytest.raises(TypeError, match="need float64"):
        shap.TreeExplainer(model)


def test_shap_and_treelite_follow_hard_voting(classifier):
    model = classifier(max_depth=2).fit(X, y)
    for voting in "soft", "hard":
        explainer = shap.TreeExplainer(model.set_params(voting=voting))
        shap_sum = explainer.shap_values(X).sum(axis=1) + explainer.expected_value
        np.testing.assert_allclose(shap_sum, model.predict_proba(X), atol=1e-9)
        imported = treelite.gtil.predict(treelite.sklearn.import_model(model), X)
        np.testing.assert_allclose(imported.squeeze(), model.predict_proba(X), atol=1e-9)


def test_shap_error_names_original_column_of_feature_subset():
    model = bagwood.IsolationForest(max_features=2, random_state=0)
    with pytest.raises(TypeError, match="Column 'town' of X holds categories"):
        shap.TreeExplainer(model.fit(FRAME.assign(kind=FRAME["x"], z=0, town=y.astype(str))))


def test_shap_warns_on_float64_split_affecting_few_rows():
    x = np.r_[np.arange(300), 7 + 1e-9][:, None]
    model = bagwood.DecisionTreeRegressor().fit(x, np.arange(301))
    with pytest.warns(UserWarning, match="equal in float32"):
        shap.TreeExplainer(model)


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (FRAME["kind"].astype("category"), "categories"),
        (pd.to_datetime(FRAME["kind"], unit="D"), "dates"),
    ],
)
def test_tools_reject_non_numeric_splits(learner, column, cause):
    model = learner().fit(FRAME.assign(kind=column), y)
    tools = [
        shap.TreeExplainer,
        lambda m: render_tree(get_first_tree(m)),
        lambda m: get_first_tree(m).tree_.apply(X),
    ]
    tools += [treelite.sklearn.import_model] * hasattr(model, "n_estimators")
    for tool in tools:
        with pytest.raises((TypeError, ValueError), match=f"'kind' of X holds {cause}"):
            tool(model)
    assert get_first_tree(model).tree_.n_leaves == get_first_tree(model).get_n_leaves()
