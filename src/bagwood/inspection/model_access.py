"""Extract trees and out-of-bag evaluators from a model, or raise TypeError if it is unsupported."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.dummy import DummyClassifier
from sklearn.pipeline import Pipeline

from bagwood.data import Table
from bagwood.engine.tree.trees import Trees
from bagwood.estimators.bagging.base_bagging import BaseBagging
from bagwood.estimators.bagging.input_converters import TableConverter
from bagwood.estimators.bagging.state import MemberGroup
from bagwood.estimators.bagging.tree_members import BaggedTrees
from bagwood.estimators.forest.base_forest import BaseForest
from bagwood.estimators.forest.isolation_forest import IsolationForest
from bagwood.estimators.oob.evaluator import OOBEvaluator
from bagwood.estimators.tree.base_decision_tree import BaseDecisionTree

_SUPPORTED_TREE_MODELS = "bagwood's forests, CART trees and bagged CART trees"


def make_unsupported_model_error(
    model: Any, function_name: str, supported_models: str
) -> TypeError:
    model_class = type(model)
    package_name = model_class.__module__.partition(".")[0]
    message = (
        f"{function_name} takes {supported_models}, "
        f"but got a {package_name} {model_class.__name__}."
    )
    if isinstance(model, Pipeline):
        message += " Pass its last step, pipeline[-1], with pipeline[:-1].transform(X)."
    elif hasattr(model, "best_estimator_"):
        message += " Pass its best_estimator_."
    elif isinstance(getattr(model, "estimators_", None), dict):
        message += " Pass one source's model from its estimators_, with that source's data."
    return TypeError(message)


def make_oob_evaluator(function_name: str, model: Any, *data: Any) -> OOBEvaluator:
    """Return the `OOBEvaluator` of `model`. `data` is (X, y, sample_weight, groups)."""
    if not hasattr(model, "_trial_on"):
        raise make_unsupported_model_error(
            model, function_name, "bagwood's random forests, extra trees and bagged models"
        )
    return model._trial_on(*data)


class TreeGroup(NamedTuple):
    """A subset of a model's trees, with X encoded for them."""

    trees: Trees
    table: Table
    features: NDArray[np.intp] | None = None  # Column indices in the original X. None means all.
    classes: NDArray[np.intp] | None = None  # Indices into the model's classes.


def get_tree_groups(function_name: str, model: Any, X: Any) -> list[TreeGroup]:
    """Return the trees of `model` with the encoded `X`. Only binary trees are supported."""
    if isinstance(model, BaseForest | BaseDecisionTree | IsolationForest):
        return [TreeGroup(*model._read(X))]
    if not isinstance(model, BaseBagging):
        raise make_unsupported_model_error(model, function_name, _SUPPORTED_TREE_MODELS)
    state = model._require_fitted()
    for member_group in state.parts:
        learner = member_group.members.recipe.learner
        if not (
            isinstance(learner, BaseDecisionTree)
            and isinstance(member_group.reader, TableConverter)
        ):
            raise TypeError(
                f"{function_name} takes {_SUPPORTED_TREE_MODELS}, "
                f"but this model bags {type(learner).__name__}."
            )
    inputs = state.convert_input(X, type(model).__name__)
    return [
        tree_group
        for member_group in state.parts
        for tree_group in _get_member_tree_groups(member_group, inputs[member_group.reader])
    ]


def _get_member_tree_groups(member_group: MemberGroup, X: Any) -> list[TreeGroup]:
    if isinstance(member_group.members, BaggedTrees):
        return [TreeGroup(member_group.members.grown.trees, X.table, None, member_group.columns)]
    tree_groups = []
    for index, member in enumerate(member_group.members.build_estimators()):
        member_input = member_group.members.recipe.select_columns(index, X)
        classes = member_group.columns
        if classes is not None:
            classes = classes[
                np.isin(np.asarray(member_group.members.recipe.classes), member.classes_)
            ]
        if isinstance(member, DummyClassifier):  # Placeholder for a tree that sampled one class.
            member = member_group.members.recipe.create_member(index).fit(
                member_input.take(slice(1), None), [0]
            )
        features = None if member_group.features is None else member_group.features[index]
        tree_groups.append(TreeGroup(member._fitted.trees, member_input.table, features, classes))
    return tree_groups
