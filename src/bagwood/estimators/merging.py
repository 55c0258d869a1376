"""Merge separately fitted ensembles into one."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone

from bagwood.data import find_class_indices
from bagwood.data.schema_union import (
    check_same_column_types,
    check_same_columns,
    map_category_codes,
    merge_classes,
    merge_schemas,
)
from bagwood.engine.tree.remapping import remap_categories, remap_classes
from bagwood.estimators.bagging.state import BaggingState
from bagwood.estimators.base.classifier import make_class_attributes
from bagwood.estimators.base.ensemble import BaseEnsembleModel


def merge[Model: BaseEnsembleModel](models: Iterable[Model]) -> Model:
    """Merge several fitted ensembles into a new one, in which all members have equal weight.

    Parameters
    ----------
    models : iterable of forests or bagged models
        Of one class, and fitted on the same columns. Their rows, classes and categories may
        differ. They are not modified.

    Returns
    -------
    estimator
        Of that class, with the first model's parameters and no out-of-bag attributes.
    """
    if isinstance(models, BaseEnsembleModel):
        raise TypeError("merge takes a list of ensembles, as in merge([first, second]).")
    model_list: list[Any] = list(models)
    _check_mergeable(model_list)
    first = model_list[0]
    class_columns = [None] * len(model_list)
    attributes = {
        name: getattr(first, name)
        for name in ("n_outputs_", "max_samples_", "offset_")
        if hasattr(first, name)
    }
    classes: list[NDArray] = []
    if hasattr(first, "classes_"):
        by_output = zip(*(model._classes_by_output for model in model_list), strict=True)
        classes = list(map(merge_classes, by_output))
        class_columns = [
            _map_class_columns(classes, model._classes_by_output) for model in model_list
        ]
        attributes |= make_class_attributes(classes)
    merge_states = (
        _merge_bagging_states if isinstance(first._fitted, BaggingState) else _merge_forest_states
    )
    fitted = merge_states(
        [model._fitted for model in model_list], class_columns, list(map(len, classes))
    )
    merged = clone(first).set_params(n_estimators=len(fitted))
    merged._set_fitted_state(fitted, **attributes)
    return merged


def _check_mergeable(models: Sequence[Any]) -> None:
    if not models:
        raise ValueError("merge requires at least one model.")
    first = models[0]
    for index, model in enumerate(models):
        name = type(model).__name__
        if not isinstance(model, BaseEnsembleModel):
            raise TypeError(
                f"Model {index} is a {type(model).__module__}.{name}, but merge takes only "
                "bagwood's forests and bagged models."
            )
        if type(model) is not type(first):
            raise TypeError(
                f"Model 0 is a {type(first).__name__}, but model {index} is a {name}. Only models "
                "of one class can be merged. To combine different classes, use scikit-learn's "
                "VotingClassifier or VotingRegressor."
            )
        if (n_outputs := model._require_fitted().n_outputs) != first._fitted.n_outputs:
            raise ValueError(
                f"Model 0 has {first._fitted.n_outputs} output(s), but model {index} has "
                f"{n_outputs}."
            )
        if model._votes != first._votes:
            raise ValueError(
                f"Models 0 and {index} differ in `voting`. Set the same value for both."
            )
        if getattr(model, "contamination", "auto") != "auto":
            raise ValueError(
                f"Model {index} sets contamination, so its offset_ is valid only for its trees. "
                "Fit with contamination='auto', and set offset_ after merging."
            )
    check_same_columns([model._fitted.schema for model in models])


def _map_class_columns(merged_classes: list[NDArray], model_classes: list[NDArray]) -> Any:
    """Return the index of each of `model_classes` in `merged_classes`, over all outputs."""
    starts = np.cumsum([0, *map(len, merged_classes[:-1])])
    positions = map(find_class_indices, model_classes, merged_classes, strict=True)
    return np.concatenate(list(map(np.add, starts, positions, strict=True)))


def _merge_bagging_states(
    states: list[BaggingState], class_columns: list[Any], n_classes: list[int]
) -> BaggingState:
    check_same_column_types([group.reader.schema for state in states for group in state.parts])
    groups = []
    member_offset = 0
    for state, model_columns in zip(states, class_columns, strict=True):
        for group in state.parts:
            merged_columns = None if model_columns is None else model_columns[group.columns]
            groups.append(
                replace(group, places=group.places + member_offset, columns=merged_columns)
            )
        member_offset += len(state)
    return BaggingState(states[0].schema, tuple(groups), sum(n_classes), states[0].n_outputs)


def _merge_forest_states(forests: list[Any], class_columns: list[Any], n_classes: list[int]) -> Any:
    schema = merge_schemas([forest.schema for forest in forests])
    remapped = []
    starts = (0, *np.cumsum(n_classes).tolist()) if len(n_classes) > 1 else ()
    for forest, model_columns in zip(forests, class_columns, strict=True):
        trees = remap_categories(
            forest.trees, map_category_codes(forest.schema, schema), schema.n_levels
        )
        trees = (
            trees
            if model_columns is None
            else remap_classes(trees, model_columns, sum(n_classes), starts)
        )
        remapped.append(replace(forest, schema=schema, trees=trees))
    return remapped[0].concatenate(*remapped[1:])
