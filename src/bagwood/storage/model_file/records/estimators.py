"""The records of bagwood's estimators: parameters, fitted state and other fitted attributes."""

import warnings
from typing import Any

import numpy as np
from sklearn.utils import get_tags

from bagwood import estimators
from bagwood.estimators.bagging.state import BaggingState
from bagwood.estimators.base.classifier import BaseClassifier, make_class_attributes
from bagwood.estimators.base.estimator import BaseModel, FittedState, TreeState
from bagwood.estimators.forest.base_forest import BaseForest
from bagwood.estimators.fusion.base_fusion import FusionState
from bagwood.estimators.oob.conformal import IntervalCalibration, SetCalibration
from bagwood.estimators.tree.base_cart import BaseCARTModel
from bagwood.estimators.tree.base_decision_tree import BaseDecisionTree
from bagwood.estimators.tree.multiway import BaseMultiwayTree
from bagwood.inspection.noise_filter import NoiseFilter, SelectionResult
from bagwood.storage.model_file.codec.array_fields import (
    ArrayField,
    make_float_field,
    make_index_field,
)
from bagwood.storage.model_file.codec.fields import (
    BOOLEAN,
    TEXT,
    Field,
    FloatField,
    IntegerField,
    ListField,
    MappingField,
    OptionalField,
    Record,
    UnionField,
    require_condition,
)
from bagwood.storage.model_file.codec.value_fields import (
    ESTIMATOR,
    VALUE,
    LabelsField,
    get_metric_name,
)
from bagwood.storage.model_file.records import forests
from bagwood.storage.model_file.records.bagging import BAGGING_STATE
from bagwood.storage.model_file.records.estimator_record import declare_estimator
from bagwood.storage.model_file.records.fusion import FUSION_STATE, check_sources
from bagwood.storage.model_file.records.schema import SCHEMA

_SCORES = make_float_field(None, "outputs")
_SET_CALIBRATION = Record(
    SetCalibration,
    {
        "votes": BOOLEAN,
        "scores": _SCORES,
        "mixups": ListField(make_index_field(None, 3, below=2**31), "outputs"),
    },
)
_INTERVAL_CALIBRATION = Record(
    IntervalCalibration,
    {
        "scale": FloatField(5e-324),
        "usual_variance": make_float_field("outputs"),
        "floor": make_float_field("outputs"),
        "scores": _SCORES,
    },
)
_CLASSES: dict[str, Field] = {"classes": ListField(LabelsField(), "outputs")}
_CLASSIFIER = _CLASSES | {
    "oob_score_": VALUE,
    "oob_decision_function_": OptionalField(make_float_field(..., None, None)),
    "calibration": OptionalField(_SET_CALIBRATION),
}
_REGRESSOR: dict[str, Field] = {
    "oob_score_": VALUE,
    "oob_prediction_": OptionalField(make_float_field(..., None)),
    "calibration": OptionalField(_INTERVAL_CALIBRATION),
}
_PER_FEATURE = make_float_field("features")
_FEATURE_MASK = ArrayField(np.bool_, "features")
_MULTIWAY_CLASSIFIER = _CLASSES | dict.fromkeys(
    ("gains_", "gain_ratios_", "feature_importances_"), _PER_FEATURE
)
_FUSION = {
    "estimators_": MappingField(ESTIMATOR, "sources"),
    "weights_": MappingField(FloatField(), "sources"),
}
_SCHEMA_STATE = Record(
    FittedState, {"schema": SCHEMA}, sizes=lambda state: {"features": state.schema.n_features}
)
_SELECTION_RESULT = Record(
    SelectionResult,
    {"feature_names": ListField(TEXT, "features"), "loss": TEXT, "kept": _FEATURE_MASK}
    | dict.fromkeys(("importances_mean", "importances_std", "pvalues"), _PER_FEATURE),
)

# For each public class: the field of its fitted state, and the fields of its other attributes.
_MODELS: dict[str, tuple[Field, dict[str, Any]]] = {
    "RandomForestClassifier": (forests.CART_STATE, _CLASSIFIER),
    "RandomForestRegressor": (forests.CART_STATE, _REGRESSOR),
    "ExtraTreesClassifier": (forests.CART_STATE, _CLASSIFIER),
    "ExtraTreesRegressor": (forests.CART_STATE, _REGRESSOR),
    "RandomForestQuantileRegressor": (forests.QUANTILE_FOREST_STATE, _REGRESSOR),
    "RandomTreesEmbedding": (forests.CART_STATE, {}),
    "IsolationForest": (
        forests.ISOLATION_STATE,
        {"max_samples_": IntegerField(1), "offset_": FloatField()},
    ),
    "DecisionTreeClassifier": (forests.SINGLE_TREE_STATE, _CLASSES),
    "DecisionTreeRegressor": (forests.SINGLE_TREE_STATE, {}),
    "ExtraTreeClassifier": (forests.SINGLE_TREE_STATE, _CLASSES),
    "ExtraTreeRegressor": (forests.SINGLE_TREE_STATE, {}),
    "ID3Classifier": (forests.MULTIWAY_STATE, _MULTIWAY_CLASSIFIER),
    "C45Classifier": (forests.MULTIWAY_STATE, _MULTIWAY_CLASSIFIER),
    "BaggingClassifier": (BAGGING_STATE, _CLASSIFIER),
    "BaggingRegressor": (BAGGING_STATE, _REGRESSOR),
    "FusionClassifier": (FUSION_STATE, _CLASSIFIER | _FUSION),
    "FusionRegressor": (FUSION_STATE, _REGRESSOR | _FUSION),
    "NoiseFilter": (
        _SCHEMA_STATE,
        {
            "support_": _FEATURE_MASK,
            "pvalues_": _PER_FEATURE,
            "scores_": _PER_FEATURE,
            "importances_": _SELECTION_RESULT,
        },
    ),
}


def _get_parameters(model: BaseModel) -> dict[str, Any]:
    """Return all parameters of `model`, because a later release may change the defaults."""
    parameters = {name: getattr(model, name) for name in model._get_param_names()}
    if callable(metric := parameters.get("oob_score")) and not get_metric_name(metric):
        warnings.warn(
            f"A model file holds no code, so oob_score={metric!r} is saved as True. oob_score_ "
            "keeps its value. Set oob_score again before another fit.",
            stacklevel=2,
        )
        parameters["oob_score"] = True
    return parameters


def _create_model(estimator_class: type[BaseModel], parameters: dict[str, Any]) -> BaseModel:
    """Return an unfitted model. Parameters that the file lacks keep their defaults."""
    if unknown_names := parameters.keys() - estimator_class._get_param_names():
        raise ValueError(f"{estimator_class.__name__} has no parameter {min(unknown_names)!r}")
    # Pass no parameters, so that the constructor does not repeat its warnings.
    model: Any = estimator_class()
    vars(model).update(parameters)
    return model


def _get_fitted_fields(model: Any, names: Any) -> dict[str, Any]:
    instance_dict = vars(model)
    attributes = {name: instance_dict.get(name) for name in names}
    classes = model._classes_by_output if isinstance(model, BaseClassifier) else None
    return attributes | {
        "state": model._fitted,
        "classes": classes,
        "calibration": instance_dict.get("_calibration"),
    }


def _count_classes(state: FittedState) -> list[int]:
    """Return the number of classes that `state` predicts for each output. Empty for regression."""
    if isinstance(state, TreeState):
        trees = state.trees
        class_counts = np.diff(trees.output_starts).tolist() or [trees.n_classes]
        return class_counts if trees.n_classes else []
    if isinstance(state, FusionState):
        return [len(state.rule.baseline)] if state.rule.classifies else []
    return [state.n_classes] if isinstance(state, BaggingState) and state.n_classes else []


def _check_state(model: BaseModel, state: Any) -> None:
    if getattr(state, "n_outputs", 1) > 1:
        require_condition(get_tags(model).target_tags.multi_output, "it can't have several outputs")
    if isinstance(model, BaseDecisionTree | BaseMultiwayTree):
        require_condition(
            len(state) == 1 >= len(getattr(state, "batches", ())), "it has several trees"
        )
    if isinstance(model, BaseForest) or (isinstance(model, BaseDecisionTree) and state.batches):
        forests.check_seeds(state)
    if isinstance(model, BaseForest):  # The auxiliary forest is grown with these parameters.
        tree_parameters = state.settings
        matches_model = (
            tree_parameters.random_splits == model._random_splits
            and not tree_parameters.order_each_node
        )
        require_condition(matches_model, "its settings are for another kind of tree")


def _restore_model(
    model: BaseModel, state: Any, classes: Any = (), calibration: Any = None, **attributes: Any
) -> None:
    """Validate `state` against `model` and `classes`, then set the model's fitted attributes."""
    require_condition(
        list(map(len, classes)) == _count_classes(state), "its classes are not its members'"
    )
    _check_state(model, state)
    if classes:
        for confusion_counts, value in (
            zip(calibration.mixups, classes, strict=True) if calibration else ()
        ):
            require_condition(
                confusion_counts[:, :2].max(initial=0) < len(value),
                "its calibration is for other classes",
            )
        attributes |= make_class_attributes(classes)
    if isinstance(model, BaseCARTModel):
        attributes["n_outputs_"] = state.n_outputs
    if isinstance(model, BaseDecisionTree):
        attributes["max_features_"] = state.settings.max_features
    if isinstance(state, FusionState):
        check_sources(state, attributes["estimators_"])
    attributes["_calibration"] = calibration
    model._set_fitted_state(
        state, **{name: value for name, value in attributes.items() if value is not None}
    )


def _declare_model(name: str, state_field: Field, attributes: dict[str, Field]) -> Record:
    return declare_estimator(
        name,
        NoiseFilter if name == "NoiseFilter" else getattr(estimators, name),
        Record(
            dict,
            {"state": state_field} | attributes,
            take=lambda model: _get_fitted_fields(model, attributes),
        ),
        parameters_of=_get_parameters,
        create=_create_model,
        is_fitted=BaseModel.__sklearn_is_fitted__,
        restore=_restore_model,
    )


MODEL = UnionField({name: _declare_model(name, *parts) for name, parts in _MODELS.items()})
