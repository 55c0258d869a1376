"""The records of row samplers and seeds, from which each member's sample is regenerated."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagwood.engine.sampling.per_row_sampler import PerRowSampler
from bagwood.engine.sampling.sampler import MAX_SAMPLE_SIZE, RowSampler, SimpleSampler
from bagwood.engine.sampling.seeds import Seeds
from bagwood.engine.sampling.structured_samplers import (
    DisjointSampler,
    GroupSampler,
    StratifiedSampler,
)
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
    OptionalField,
    Record,
    UnionField,
    require_condition,
)

CHECKSUM = IntegerField(-(2**63), 2**64 - 1)
SEEDS = Record(
    Seeds,
    dict.fromkeys(("draws", "orders", "splits", "thresholds"), ArrayField(np.uint64, "seeds")),
)
_N_ROWS = IntegerField(1, 2**31 - 1, "rows")


def _make_sampler_record(
    sampler_class: type, fields: dict[str, Field], take: Any = lambda sampler: {}, make: Any = None
) -> Record:
    def make_with_weights(weights: NDArray | None, **other_fields: Any) -> RowSampler:
        require_condition(weights is None or weights.any(), "no row has any weight")
        return (make or sampler_class)(weights=weights, **other_fields)

    return Record(
        sampler_class,
        fields | {"weights": OptionalField(make_finite_field("rows", minimum=0))},
        take=lambda row_sampler: {"weights": row_sampler._weights} | take(row_sampler),
        make=make_with_weights,
        is_shared=True,
    )


def _get_stratified_fields(sampler: StratifiedSampler) -> dict[str, Any]:
    """Return the fields of `sampler`. Rows that are never sampled get an extra, last label."""
    labels = np.full(sampler.n_rows, len(sampler._strata))
    for label, (rows, _) in enumerate(sampler._strata):
        labels[rows] = label
    samplers = [stratum_sampler for _, stratum_sampler in sampler._strata]
    quotas = [*(stratum_sampler.n_draws for stratum_sampler in samplers), 0]
    return {"labels": labels, "quotas": quotas, "replace": samplers[0].replace}


def _make_stratified_sampler(
    quotas: NDArray, labels: NDArray, replace: bool, weights: Any
) -> StratifiedSampler:
    class_sizes = np.bincount(
        labels if weights is None else labels[weights > 0], minlength=len(quotas)
    )
    require_condition(
        quotas.any() and class_sizes[quotas > 0].all(), "it draws from a class that has no rows"
    )
    return StratifiedSampler(labels, quotas, weights, replace)


def _make_group_sampler(groups: NDArray, of_groups: RowSampler, weights: Any) -> GroupSampler:
    require_condition(
        groups.max() + 1 == of_groups.n_rows <= len(groups), "it draws other groups than it has"
    )
    return GroupSampler(groups, weights, lambda means: of_groups)


SIMPLE_SAMPLER = _make_sampler_record(
    SimpleSampler,
    {
        "n_rows": _N_ROWS,
        "n_draws": OptionalField(IntegerField(1, MAX_SAMPLE_SIZE)),
        "replace": BOOLEAN,
    },
)
_UNGROUPED_SAMPLERS = {
    "pool": SIMPLE_SAMPLER,
    "by_class": _make_sampler_record(
        StratifiedSampler,
        {
            "quotas": make_index_field("classes", below=MAX_SAMPLE_SIZE + 1),
            "labels": make_index_field("rows", below="classes"),
            "replace": BOOLEAN,
        },
        _get_stratified_fields,
        _make_stratified_sampler,
    ),
    "disjoint": _make_sampler_record(
        DisjointSampler,
        {
            "n_rows": _N_ROWS,
            "n_parts": IntegerField(1),
            "labels": OptionalField(make_index_field("rows")),
            "seed": IntegerField(maximum=2**64 - 1),
        },
        lambda sampler: {
            "n_parts": sampler._n_parts,
            "labels": sampler._labels,
            "seed": sampler._seed,
        },
    ),
}
_GROUP_SAMPLER = _make_sampler_record(
    GroupSampler,
    {
        "groups": make_index_field("rows", dtype=np.int32),
        "of_groups": UnionField(_UNGROUPED_SAMPLERS),
    },
    lambda sampler: {"groups": sampler._groups},
    _make_group_sampler,
)
_PER_ROW_SAMPLER = Record(
    PerRowSampler,
    {
        "n_rows": _N_ROWS,
        "odds": make_finite_field(None, minimum=0),
        "sample_seed": IntegerField(maximum=2**64 - 1),
        "sample_share": FloatField(0, 1),
    },
    is_shared=True,
)
ROW_SAMPLER = UnionField(
    _UNGROUPED_SAMPLERS | {"by_group": _GROUP_SAMPLER, "by_number": _PER_ROW_SAMPLER}
)
