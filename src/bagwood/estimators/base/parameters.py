"""Parameter constraints, and the resolution of parameters for a given table."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils._param_validation import HasMethods, Hidden, Interval, RealNotInt, StrOptions

from bagwood.data import Schema
from bagwood.engine.tree.parameters import TreeParameters
from bagwood.estimators.base.fit_targets import FitTargets


def _make_min_integer_constraint(minimum: int) -> Interval:
    return Interval(Integral, minimum, None, closed="left")


_FRACTION = Interval(RealNotInt, 0, 1, closed="right")

_NON_NEGATIVE = Interval(Real, 0, None, closed="left")

_COMMON_CONSTRAINTS: dict[str, Any] = {
    "max_depth": [_make_min_integer_constraint(1), None],
    "min_samples_split": [_make_min_integer_constraint(2), _FRACTION],
    "min_samples_leaf": [
        _make_min_integer_constraint(1),
        Interval(RealNotInt, 0, 1, closed="neither"),
    ],
    "min_weight_fraction_leaf": [Interval(Real, 0, 0.5, closed="both")],
    "max_leaf_nodes": [_make_min_integer_constraint(2), None],
    "min_impurity_decrease": [_NON_NEGATIVE],
    "categorical_features": ["array-like", StrOptions({"auto", "from_dtype"}), None],
    "random_state": ["random_state"],
}
_SUPERVISED_CONSTRAINTS = _COMMON_CONSTRAINTS | {
    "max_features": [
        _make_min_integer_constraint(1),
        _FRACTION,
        StrOptions({"sqrt", "log2"}),
        None,
    ],
    "max_bins": [_make_min_integer_constraint(2), None],
    "ccp_alpha": [_NON_NEGATIVE],
    "monotonic_cst": ["array-like", None],
}
ENSEMBLE_CONSTRAINTS = {
    "n_estimators": [_make_min_integer_constraint(1)],
    "n_jobs": [_make_min_integer_constraint(1), Interval(Integral, None, -1, closed="right"), None],
    "verbose": ["verbose"],
    "warm_start": ["boolean"],
}
COUNT_OR_FRACTION = [_make_min_integer_constraint(1), _FRACTION]
_ROW_SAMPLING_CONSTRAINTS = ENSEMBLE_CONSTRAINTS | {
    "n_estimators": [_make_min_integer_constraint(1), StrOptions({"auto"})],
    "bootstrap": ["boolean"],
    "sampling": [StrOptions({"uniform", "stratified", "balanced", "disjoint"}), None],
    "oob_score": ["boolean", callable],
}
VOTING_CONSTRAINTS = {"voting": [StrOptions({"soft", "hard"})]}
BAGGING_CONSTRAINTS = _ROW_SAMPLING_CONSTRAINTS | {
    "estimator": [HasMethods(["fit", "predict"]), str, None],
    "max_samples": [*COUNT_OR_FRACTION, None],
    "max_features": COUNT_OR_FRACTION,
    "bootstrap_features": ["boolean"],
    "random_state": ["random_state"],
}
_FOREST_CONSTRAINTS = (
    _SUPERVISED_CONSTRAINTS
    | _ROW_SAMPLING_CONSTRAINTS
    | {
        "max_samples": [
            _make_min_integer_constraint(1),
            Interval(RealNotInt, 0, None, closed="neither"),
            None,
        ]
    }
)
_TREE_CONSTRAINTS = _SUPERVISED_CONSTRAINTS | {"splitter": [StrOptions({"best", "random"})]}
_CLASSIFIER_CONSTRAINTS = {
    "criterion": [StrOptions({"gini", "entropy", "log_loss", "gain_ratio"})],
    "class_weight": [StrOptions({"balanced"}), dict, list, None],
}
_REGRESSOR_CONSTRAINTS = {
    "criterion": [
        StrOptions({"squared_error", "absolute_error", "poisson"}),
        Hidden(StrOptions({"friedman_mse"})),
    ]
}
_CRITERION_ALIASES = {"log_loss": "entropy", "friedman_mse": "squared_error"}

TREE_CLASSIFIER_CONSTRAINTS = _TREE_CONSTRAINTS | _CLASSIFIER_CONSTRAINTS
TREE_REGRESSOR_CONSTRAINTS = _TREE_CONSTRAINTS | _REGRESSOR_CONSTRAINTS
FOREST_CLASSIFIER_CONSTRAINTS = (
    _FOREST_CONSTRAINTS
    | _CLASSIFIER_CONSTRAINTS
    | VOTING_CONSTRAINTS
    | {"class_weight": [StrOptions({"balanced", "balanced_subsample"}), dict, list, None]}
)
FOREST_REGRESSOR_CONSTRAINTS = _FOREST_CONSTRAINTS | _REGRESSOR_CONSTRAINTS
EMBEDDING_CONSTRAINTS = _COMMON_CONSTRAINTS | ENSEMBLE_CONSTRAINTS | {"sparse_output": ["boolean"]}


def _resolve_max_features(max_features: str | float | None, n_features: int) -> int:
    if max_features is None:
        return n_features
    if isinstance(max_features, str):
        feature_count = math.sqrt(n_features) if max_features == "sqrt" else math.log2(n_features)
    else:
        feature_count = max_features * (1 if isinstance(max_features, Integral) else n_features)
    return min(max(1, int(feature_count)), n_features)


def _resolve_row_limit(limit: float, n_rows: int) -> int:
    return int(limit) if isinstance(limit, Integral) else math.ceil(limit * n_rows)


def _validate_monotonic_cst(
    monotonic_cst: Any, schema: Schema, fit_targets: FitTargets
) -> tuple[int, ...]:
    if monotonic_cst is None:
        return ()
    if fit_targets.n_outputs > 1 or fit_targets.n_classes > 2:
        target_description = (
            "multiple outputs" if fit_targets.n_outputs > 1 else "multiclass classification"
        )
        raise ValueError(f"Monotonicity constraints are not supported with {target_description}.")
    constraints = np.asarray(monotonic_cst)
    if (
        constraints.ndim != 1
        or constraints.dtype.kind not in "biuf"
        or not np.isin(constraints, (-1, 0, 1)).all()
    ):
        raise ValueError(
            f"monotonic_cst must be None or an array-like of -1, 0 or 1, but got {constraints}"
        )
    if len(constraints) != schema.n_features:
        raise ValueError(
            f"monotonic_cst has shape {len(constraints)} but the input data X has "
            f"{schema.n_features} features."
        )
    for column in np.flatnonzero(constraints * schema.n_levels)[:1].tolist():
        raise ValueError(
            "Categorical features cannot have monotonic constraints. "
            f"{schema.describe_column(column)} is categorical, so set its monotonic_cst to 0."
        )
    return (
        tuple(constraints.astype(int).tolist())
        if constraints.any() and fit_targets.n_classes != 1
        else ()
    )


def resolve_tree_parameters(
    model: Any, random_splits: bool, n_rows: int, schema: Schema, fit_targets: FitTargets
) -> TreeParameters:
    """Return the engine's `TreeParameters` for `model`. `n_rows` excludes zero-weight rows."""
    max_bins = getattr(model, "max_bins", None)
    return TreeParameters(
        criterion=_CRITERION_ALIASES.get(model.criterion, model.criterion),
        random_splits=random_splits,
        max_features=_resolve_max_features(model.max_features, schema.n_features),
        max_bins=max_bins and int(max_bins),
        max_depth=model.max_depth and int(model.max_depth),
        min_rows_split=_resolve_row_limit(model.min_samples_split, n_rows),
        min_rows_leaf=_resolve_row_limit(model.min_samples_leaf, n_rows),
        min_weight_leaf=float(model.min_weight_fraction_leaf),
        max_leaves=model.max_leaf_nodes and int(model.max_leaf_nodes),
        min_decrease=float(model.min_impurity_decrease),
        ccp_alpha=float(getattr(model, "ccp_alpha", 0)),
        signs=_validate_monotonic_cst(getattr(model, "monotonic_cst", None), schema, fit_targets),
    )


def count_member_features(max_features: float, n_features: int) -> int:
    """Return the number of features sampled for each member."""
    if not isinstance(max_features, Integral):
        return max(1, int(float(max_features) * n_features))
    if max_features > n_features:
        raise ValueError(
            f"max_features must be <= n_features, but is {max_features} and X has {n_features}."
        )
    return int(max_features)
