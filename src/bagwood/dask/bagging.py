"""Bagging on partitions. Each member's sample spans all partitions, and is sent to one worker."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bagwood.dask.cluster import iter_completed, make_shared_value, shuffle_to_buckets
from bagwood.dask.indexed_rows import (
    IndexedPartitions,
    IndexedRows,
    RowSubsample,
    join_rows,
    plan_oob_subsample,
)
from bagwood.dask.oob import OOBSample, compute_sample_oob_attributes
from bagwood.data import Schema
from bagwood.data.indexing import EncodedInput
from bagwood.data.input_adapters import make_input_adapter
from bagwood.engine.sampling.per_row_sampler import PerRowSampler, compute_count_cdf
from bagwood.estimators.bagging.fitting import MemberFitRequest
from bagwood.estimators.bagging.input_converters import EncodingConverter
from bagwood.estimators.bagging.state import BaggingState, MemberGroup
from bagwood.estimators.base.progress import show_progress_bar
from bagwood.estimators.base.sampler_factory import resolve_sample_size
from bagwood.members.base.fit_task import FitTask, MemberSpec
from bagwood.parallel.threads import make_slices

_ENCODER_ROWS = 50_000


@dataclass(frozen=True)
class _DistributedBaggingPlan:
    spec: MemberSpec
    learner_name: str | None
    columns: Schema
    encoder_sample: EncodedInput


def _partition_rows_by_member(
    partition: IndexedRows, chunk: slice, spec: MemberSpec, member_slice: slice
) -> Iterator[tuple[int, IndexedRows]]:
    """Yield (member index, sampled rows of `chunk`) for each member that samples any."""
    rows = partition.take(chunk)
    sampler = spec.sampling.restrict_to_rows(rows.row_ids)  # type: ignore[attr-defined]
    for member_index in range(member_slice.start, member_slice.stop):
        if len(
            sampled_rows := np.flatnonzero(sampler.draw_sample_counts(spec.seeds[[member_index]]))
        ):
            yield member_index, rows.take(sampled_rows)


def _set_sampler(member_group: MemberGroup, sampler: Any) -> MemberGroup:
    members = member_group.members
    members.recipe = replace(members.recipe, sampling=sampler)
    return member_group


def _fit_member(
    chunks: list[IndexedRows], plan: _DistributedBaggingPlan, member_index: int
) -> MemberGroup:
    rows = join_rows(chunks)
    global_sampler = plan.spec.sampling
    spec = replace(
        plan.spec.select_members(np.array([member_index])),
        sampling=global_sampler.restrict_to_rows(rows.row_ids),  # type: ignore[attr-defined]
    )
    task = FitTask(spec, rows.X, rows.y, None, 1, lambda n_members: None)
    if task.n_classes:
        task = task.select_classes(np.bincount(rows.y, minlength=task.n_classes) > 0)
    request = MemberFitRequest(
        task,
        plan.learner_name,
        make_input_adapter(task.X),
        plan.columns,
        None,
        {},
        False,
        plan.encoder_sample,
    )
    (member_group,) = request.fit().groups
    return _set_sampler(member_group, global_sampler)


def _compute_sampling_rate(model: Any, n_rows: int, max_rows: int) -> float:
    """Return the sample size as a fraction of `n_rows`. The default is capped at `max_rows`."""
    sample_size = resolve_sample_size(model.max_samples, n_rows, None)
    if model.max_samples is None and sample_size > max_rows:
        warnings.warn(
            f"A member can't hold all {n_rows:,} rows, so each draws about {max_rows:,}. "
            "Set max_samples to choose.",
            stacklevel=4,
        )
        sample_size = max_rows
    return sample_size / n_rows


def fit_bagging(model: Any, data: IndexedPartitions, max_rows: int) -> OOBSample | None:
    summary = data.summary
    seed = model._draw_seed()
    rate = _compute_sampling_rate(model, summary.n_rows, max_rows)
    sampler = PerRowSampler(summary.n_rows, compute_count_cdf(rate, bool(model.bootstrap)))
    oob_subsample = plan_oob_subsample(summary, seed)
    encoder_subsample = RowSubsample(
        seed, min(_ENCODER_ROWS / summary.n_rows, oob_subsample.fraction)
    )
    sampled_rows, data_checksum = data.gather_subsamples(
        [oob_subsample if model.oob_score else encoder_subsample]
    )
    fit_targets = summary.make_fit_targets(sampled_rows.y)
    member_indices = range(model.n_estimators)
    spec = model._plan(fit_targets, summary.schema.n_features, seed, member_indices, sampler)
    learner_name = model.estimator if isinstance(model.estimator, str) else None
    column_schema = Schema.from_column_names(make_input_adapter(sampled_rows.X))
    plan = make_shared_value(
        _DistributedBaggingPlan(
            spec,
            learner_name,
            column_schema,
            sampled_rows.take_subsample(encoder_subsample).to_encoded_input(summary),
        )
    )
    # Limit each task's output to about the size of its chunk.
    member_slices = make_slices(len(member_indices), max(int(1 / rate), 1))
    shared_spec = make_shared_value(spec)
    producers = [
        (_partition_rows_by_member, partition, chunk, shared_spec, member_slice)
        for partition, partition_chunks in zip(data.partitions, data.chunks, strict=True)
        for chunk in partition_chunks
        for member_slice in member_slices
    ]
    fitted_groups = {}
    with show_progress_bar("Members", len(member_indices), bool(model.verbose)) as advance:
        tasks = shuffle_to_buckets(
            producers, [(_fit_member, plan, member_index) for member_index in member_indices]
        )
        for member_index, future in iter_completed(data.client, tasks):
            fitted_groups[member_index] = future.result()
            advance(1)
    # The converters are equivalent; sharing one converts X only once.
    converter = fitted_groups[0].reader
    if isinstance(converter, EncodingConverter):
        data_checksum = data.gather_subsamples(
            [RowSubsample(seed, 0.0)], converter.encoder.encode_table
        )[1]
    member_groups = tuple(
        replace(fitted_groups[member_index], reader=converter, data_print=data_checksum)
        for member_index in member_indices
    )
    state = BaggingState(column_schema, member_groups, fit_targets.n_classes, fit_targets.n_outputs)
    attributes = fit_targets.fitted_attributes
    oob_sample = None
    if model.oob_score:
        inputs = state.convert_input(sampled_rows.X, type(model).__name__)
        oob_sample = OOBSample(
            sampled_rows,
            model._trial(
                state, inputs, fit_targets, sampler.restrict_to_rows(sampled_rows.row_ids)
            ),
        )
        attributes |= compute_sample_oob_attributes(model, oob_sample, summary)
    for member_group in member_groups:
        _set_sampler(member_group, sampler)
    model._set_fitted_state(state, **attributes)
    return oob_sample
