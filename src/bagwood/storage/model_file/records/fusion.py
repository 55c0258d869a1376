"""The record of a fusion model's fitted state."""

from typing import Any

import numpy as np

from bagwood.estimators.fusion.base_fusion import FusionState
from bagwood.estimators.fusion.combiners import AverageCombiner, VoteCombiner, WeightedCombiner
from bagwood.estimators.fusion.sources import SourceLayout
from bagwood.storage.model_file.codec.array_fields import (
    ArrayField,
    make_finite_field,
    make_index_field,
)
from bagwood.storage.model_file.codec.fields import (
    BOOLEAN,
    Field,
    MappingField,
    OptionalField,
    Record,
    UnionField,
    UniqueStringsField,
    require_condition,
)
from bagwood.storage.model_file.records.schema import SCHEMA
from bagwood.storage.model_file.records.sklearn_estimators import check_member

_BASELINE: dict[str, Field] = {"baseline": make_finite_field(None), "classifies": BOOLEAN}
_PRODUCTS = {
    "patterns": ArrayField(np.bool_, "patterns", "sources"),
    "n_rows": make_index_field("patterns", below=2**31),
    "products": make_finite_field("patterns", "sources", None),
}


def _check_products(combiner: WeightedCombiner) -> None:
    require_condition(
        combiner.products.shape[2] == combiner.products.shape[1] + 1,
        "its products have the wrong shape",
    )


_COMBINER = UnionField(
    {
        "average": Record(AverageCombiner, _BASELINE),
        "vote": Record(VoteCombiner, _BASELINE),
        "weights": Record(WeightedCombiner, _BASELINE | _PRODUCTS, check=_check_products),
    }
)


def _make_fusion_state(
    schema: Any, names: tuple[str, ...], columns: dict | None, rule: AverageCombiner
) -> FusionState:
    require_condition(
        names and (columns is None or tuple(columns) == names), "its sources lack their columns"
    )
    require_condition(
        rule.classifies or len(rule.baseline) == 1, "a fused regressor has one output"
    )
    return FusionState(schema, SourceLayout(schema, columns, names), rule)


def check_sources(state: FusionState, models: dict[str, Any]) -> None:
    """Raise ValueError unless `models` match the names and columns of the sources in `state`."""
    require_condition(tuple(models) == state.layout.names, "its models are for other sources")
    for name, model in models.items():
        check_member(model, state.layout.columns and state.layout.columns[name])


FUSION_STATE = Record(
    FusionState,
    {
        "schema": SCHEMA,
        "names": UniqueStringsField("sources", tuple),
        "columns": OptionalField(MappingField(make_index_field(None, below="features"))),
        "rule": _COMBINER,
    },
    take=lambda state: {"names": state.layout.names, "columns": state.layout.columns},
    make=_make_fusion_state,
    sizes=lambda state: {"sources": len(state.layout.names), "outputs": 1},
)
