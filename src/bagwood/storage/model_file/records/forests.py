"""The records of the fitted state of each type of forest and tree."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagwood.engine.prediction.quantiles import LeafTargets
from bagwood.engine.tree.parameters import TreeParameters
from bagwood.engine.tree.trees import Trees
from bagwood.estimators.forest import isolation_forest
from bagwood.estimators.forest.quantile_forest import QuantileForestState
from bagwood.estimators.tree import multiway
from bagwood.estimators.tree.base_cart import CARTState, FitRecord
from bagwood.estimators.tree.base_decision_tree import BaseDecisionTree, MemberTreeState
from bagwood.kernels.prediction.quantiles import FIXED_POINT_ONE, LeafTargetLists
from bagwood.storage.model_file.codec.array_fields import (
    ArrayField,
    make_finite_field,
    make_index_field,
)
from bagwood.storage.model_file.codec.fields import (
    BOOLEAN,
    Field,
    FloatField,
    IntegerField,
    ListField,
    OptionalField,
    PrimitiveField,
    Record,
    UnionField,
    require_condition,
)
from bagwood.storage.model_file.codec.value_fields import ESTIMATOR, VALUE
from bagwood.storage.model_file.records.samplers import CHECKSUM, ROW_SAMPLER, SEEDS, SIMPLE_SAMPLER
from bagwood.storage.model_file.records.schema import SCHEMA, check_ascending
from bagwood.storage.model_file.records.trees import TREES, check_isolation_trees, unpack_trees

_CLASSIFICATION_CRITERIA = "gini", "entropy", "gain_ratio"
_REGRESSION_CRITERIA = "squared_error", "absolute_error", "poisson"
_POSITIVE_INTEGER = IntegerField(1, math.inf)
_TREE_PARAMETERS = Record(
    TreeParameters,
    {
        "criterion": PrimitiveField(str, _CLASSIFICATION_CRITERIA + _REGRESSION_CRITERIA),
        "random_splits": BOOLEAN,
        "max_features": _POSITIVE_INTEGER,
        "max_bins": OptionalField(IntegerField(2, math.inf)),
        "max_depth": OptionalField(_POSITIVE_INTEGER),
        "min_rows_split": _POSITIVE_INTEGER,
        "min_rows_leaf": _POSITIVE_INTEGER,
        "min_weight_leaf": FloatField(0, 0.5),
        "max_leaves": OptionalField(IntegerField(2, math.inf)),
        "min_decrease": FloatField(0),
        "ccp_alpha": FloatField(0),
        "signs": ListField(IntegerField(-1, 1), into=tuple),
        "order_each_node": BOOLEAN,
    },
)
_FIT_RECORD = Record(
    FitRecord,
    {
        "sampling": ROW_SAMPLER,
        "seeds": SEEDS,
        "template": ESTIMATOR,
        "settings": _TREE_PARAMETERS,
        "data_print": CHECKSUM,
        "weights_print": CHECKSUM,
    },
)


def check_template(template: Any, trees: Trees) -> None:
    """Check that `template`, which members copy, is an unfitted tree for the task of `trees`."""
    require_condition(
        isinstance(template, BaseDecisionTree)
        and hasattr(template, "predict_proba") == bool(trees.n_classes)
        and not template.__sklearn_is_fitted__(),
        "its members are not unfitted trees for its kind of target",
    )


def _check_cart_state(state: CARTState) -> None:
    trees = state.trees
    n_categories = state.trees.n_levels
    for parameters in (state.settings, *(fit_record.settings for fit_record in state.batches)):
        criteria = _CLASSIFICATION_CRITERIA if trees.n_classes else _REGRESSION_CRITERIA
        require_condition(
            parameters.criterion in criteria, "its criterion is for another kind of target"
        )
        require_condition(
            parameters.max_features <= len(n_categories), "it tries more columns than it has"
        )
        if monotonic_cst := parameters.signs:
            require_condition(
                len(monotonic_cst) == len(n_categories)
                and not n_categories[np.flatnonzero(monotonic_cst)].any(),
                "its signs don't fit its columns",
            )
    for fit_record in state.batches:
        check_template(fit_record.template, trees)
    if trees.n_classes > 2 or trees.output_starts:  # A merge may have added classes.
        state.settings = replace(state.settings, signs=())


def check_seeds(state: Any) -> None:
    seed_counts = [len(fit_record.seeds.draws) for fit_record in state.batches]
    require_condition(
        all(seed_counts) and sum(seed_counts) == len(state.trees), "its seeds don't match its trees"
    )


def _make_tree_state_record(
    state_class: Any, fields: dict[str, Field], is_multiway: bool = False, **options: Any
) -> Record:
    """Return the record of a `state_class` that has a schema, trees and the other `fields`."""

    def make(schema: Any, trees: Any, **other_fields: Any) -> Any:
        return state_class(schema, unpack_trees(trees, schema, is_multiway), **other_fields)

    return Record(
        state_class,
        {"schema": SCHEMA, "trees": TREES} | fields,
        make=make,
        sizes=lambda state: {"features": state.schema.n_features, "outputs": state.n_outputs},
        **options,
    )


_CART_FIELDS: dict[str, Field] = {
    "settings": _TREE_PARAMETERS,
    "batches": ListField(_FIT_RECORD, into=tuple),
}
CART_STATE = _make_tree_state_record(CARTState, _CART_FIELDS, check=_check_cart_state)
_MEMBER_STATE = _make_tree_state_record(
    MemberTreeState,
    _CART_FIELDS
    | {
        "labels": VALUE,
        "fine_columns": ListField(IntegerField(), into=frozenset),
        "titles": OptionalField(ListField(VALUE, "features", tuple)),
        "votes": BOOLEAN,
    },
    check=_check_cart_state,
)
SINGLE_TREE_STATE = UnionField({"alone": CART_STATE, "member": _MEMBER_STATE})


def _make_leaf_targets(
    values: NDArray, counts: NDArray, ranks: NDArray, shares: NDArray
) -> LeafTargets:
    check_ascending(values, 1)
    starts = np.concatenate([[0], counts.cumsum()])
    require_condition(starts[-1] == len(ranks), "its leaves don't add up to its entries")
    last_entries = starts[1:][counts > 0] - 1
    is_ascending = (ranks[:-1] < ranks[1:]) & (shares[:-1] <= shares[1:])
    is_ascending[last_entries[:-1]] = True
    require_condition(
        is_ascending.all() and (shares[last_entries] == FIXED_POINT_ONE).all(),
        "a leaf's targets don't rise to its whole",
    )
    return LeafTargets(values, LeafTargetLists(starts, ranks, shares))


def _check_quantile_state(state: QuantileForestState) -> None:
    _check_cart_state(state)
    is_leaf = state.trees.arrays.nodes["child"] == 0
    target_counts = np.diff(state.targets.lists.starts)
    require_condition(
        np.array_equal(is_leaf, target_counts > 0), "its targets are not those of its leaves"
    )


_LEAF_TARGETS = Record(
    LeafTargets,
    {
        "values": make_finite_field("targets"),
        "counts": make_index_field(None, below=2**31),  # The number of entries of each node.
        "ranks": make_index_field("entries", below="targets", dtype=np.int32),
        "shares": ArrayField(np.uint32, "entries"),
    },
    take=lambda targets: targets.lists._asdict() | {"counts": np.diff(targets.lists.starts)},
    make=_make_leaf_targets,
)
QUANTILE_FOREST_STATE = _make_tree_state_record(
    QuantileForestState, _CART_FIELDS | {"targets": _LEAF_TARGETS}, check=_check_quantile_state
)

MULTIWAY_STATE = _make_tree_state_record(
    multiway._MultiwayTreeState, {"depth": IntegerField()}, is_multiway=True
)


def _check_isolation_state(state: isolation_forest._IsolationForestState) -> None:
    check_isolation_trees(state.trees)
    check_seeds(state)
    for row_sampler, feature_sampler, _ in state.batches:
        samples_all_columns = (
            feature_sampler.n_present == feature_sampler.n_rows == state.schema.n_features
        )
        require_condition(
            row_sampler.n_draws and samples_all_columns and not feature_sampler.replace,
            "it draws other columns than it has",
        )


_ISOLATION_FIT_RECORD = Record(
    isolation_forest._IsolationFitRecord,
    {"samples": SIMPLE_SAMPLER, "features": SIMPLE_SAMPLER, "seeds": SEEDS},
)
ISOLATION_STATE = _make_tree_state_record(
    isolation_forest._IsolationForestState,
    {"batches": ListField(_ISOLATION_FIT_RECORD, into=tuple)},
    check=_check_isolation_state,
)
