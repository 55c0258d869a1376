"""Per-row feature contributions (SHAP values) to predictions and anomaly scores."""

from typing import Any

import numpy as np
import scipy.special
from numpy.typing import NDArray

from bagwood.engine.prediction.predict import to_class_columns, to_voting_trees
from bagwood.engine.prediction.tree_shap import TreeShapExplainer
from bagwood.estimators.forest.embedding import RandomTreesEmbedding
from bagwood.estimators.forest.isolation_forest import IsolationForest
from bagwood.inspection.attributions import AnomalyCauses, ShapValues
from bagwood.inspection.feature_values import FeatureValues
from bagwood.inspection.model_access import TreeGroup, get_tree_groups, make_unsupported_model_error
from bagwood.members.base.fitted_members import expand_class_columns
from bagwood.parallel.threads import count_threads


def _sum_shap_values(
    model: Any, tree_group: TreeGroup, shape: tuple[int, int]
) -> tuple[NDArray, NDArray]:
    """Return the SHAP values and base values, summed over the trees of `tree_group`.

    `shape` is the model's (n_features, n_value_columns).
    """
    trees = to_voting_trees(tree_group.trees) if model._votes else tree_group.trees
    values, means = TreeShapExplainer(trees)(tree_group.table, count_threads(model._n_jobs))
    values = to_class_columns(trees, values, 0)
    means = to_class_columns(trees, means, len(trees))
    if tree_group.classes is not None:
        values, means = (
            expand_class_columns(array, tree_group.classes, shape[1], "predict")
            for array in (values, means)
        )
    if tree_group.features is None:
        return values, means
    if len(set(tree_group.features.tolist())) < len(tree_group.features):
        raise ValueError(
            "Some members drew a column twice, so their SHAP values would not be exact. Fit with "
            "bootstrap_features=False."
        )
    full_values = np.zeros((len(values), *shape))
    full_values[:, tree_group.features] = values
    return full_values, means


def _get_output_names(model: Any) -> list[str]:
    if not hasattr(model, "classes_"):
        return [f"output {output_index}" for output_index in range(model._fitted.n_outputs)]
    if not isinstance(model.classes_, list):
        return list(map(str, model.classes_))
    return [
        f"{label} of output {output_index}"
        for output_index, output_classes in enumerate(model.classes_)
        for label in output_classes
    ]


def shap_values(model: Any, X: Any) -> ShapValues:
    """Compute each feature's contribution to each prediction, by exact path-dependent TreeSHAP.

    A row's values and `base_values` sum to its `predict`, or to its `predict_proba` for a
    classifier, its mean for a quantile forest, and its mean path length for an isolation forest. A
    categorical feature has one value, like any other feature.

    Parameters
    ----------
    model : fitted forest, CART tree, or bagging of those trees
    X : any rows that the model can predict

    Returns
    -------
    ShapValues
        An array of shape (n_samples, n_features), with a last axis for classes or for several
        outputs. It prints as a table, and has `feature_names`, `base_values` and `plot`.
    """
    if isinstance(model, RandomTreesEmbedding):
        raise make_unsupported_model_error(model, "shap_values", "a model that predicts")
    first_group, *other_groups = tree_groups = get_tree_groups("shap_values", model, X)
    for tree_group in () if model._takes_infinity else tree_groups:
        tree_group.table.check_finite(slice(None))
    names = _get_output_names(model)
    shape = model.n_features_in_, len(names)
    values, means = _sum_shap_values(model, first_group, shape)
    for tree_group in other_groups:
        group_values, group_means = _sum_shap_values(model, tree_group, shape)
        values += group_values
        means += group_means
    n_trees = sum(len(tree_group.trees) for tree_group in tree_groups)
    values /= n_trees
    if len(names) == 1 and not hasattr(model, "classes_"):
        return ShapValues.of(
            values[..., 0],
            float(means[0] / n_trees),
            FeatureValues.from_model(model, X, first_group),
            [],
        )
    return ShapValues.of(
        values, means / n_trees, FeatureValues.from_model(model, X, first_group), names
    )


def explain_anomalies(model: IsolationForest, X: Any) -> AnomalyCauses:
    """Compute each feature's contribution to each row's `anomaly_score`.

    The features that isolate the row have the highest values. These are the SHAP values of its path
    length, rescaled so that they and `base_values`, the score at the average path length, sum to
    its score.

    Parameters
    ----------
    model : fitted IsolationForest
    X : any rows that it can score

    Returns
    -------
    AnomalyCauses
        An array of shape (n_samples, n_features). It prints the most anomalous rows with their
        causes, and has `feature_names`, `base_values` and `plot`.
    """
    if not isinstance(model, IsolationForest):
        raise make_unsupported_model_error(model, "explain_anomalies", "bagwood's IsolationForest")
    path_length_shap = shap_values(model, X)
    average_path_length = model._fitted.scorer.average_path_length
    rate = -np.log(2) / average_path_length if average_path_length else 0.0
    base_score = float(np.exp(rate * path_length_shap.base_values)) if average_path_length else 0.5
    exponents = rate * np.asarray(path_length_shap)
    # The slope of the chord between the average path's score and the row's.
    slopes = base_score * scipy.special.exprel(exponents.sum(axis=1, keepdims=True))
    return AnomalyCauses.of(exponents * slopes, base_score, path_length_shap._cells, [])
