"""Random forests and extra trees on partitions.

A *top tree* is grown on a subsample, and each of its leaves defines a *bucket* of rows. One shuffle
sends each bucket to a task that grows subtrees, which are then attached to the leaves.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bagwood.dask.cluster import (
    compute_results,
    iter_completed,
    make_delayed_call,
    make_shared_value,
    shuffle_to_buckets,
)
from bagwood.dask.dataset_summary import DatasetSummary
from bagwood.dask.indexed_rows import (
    IndexedPartitions,
    IndexedRows,
    RowSubsample,
    join_rows,
    plan_oob_subsample,
)
from bagwood.dask.oob import OOBSample, compute_sample_oob_attributes
from bagwood.data import read_class_weights
from bagwood.engine.grower.forest import grow_forest
from bagwood.engine.grower.subtree_assembly import assemble_tree, derive_subtree_parameters
from bagwood.engine.grower.top_tree import TopTree, compute_complete_category_ranks
from bagwood.engine.sampling.per_row_sampler import PerRowSampler, compute_count_cdf
from bagwood.engine.sampling.sampler import SimpleSampler
from bagwood.engine.sampling.seeds import Seeds
from bagwood.engine.tree.parameters import TrainingTarget, TreeParameters
from bagwood.engine.tree.trees import Trees, concatenate_tree_arrays
from bagwood.estimators.base.parameters import resolve_tree_parameters
from bagwood.estimators.base.progress import show_progress_bar
from bagwood.estimators.base.regressor import check_poisson_targets
from bagwood.estimators.base.sampler_factory import resolve_sample_size, uses_row_sampling
from bagwood.estimators.forest.supervised_forest import MAX_TREES_PER_FOLD, N_FOLDS
from bagwood.estimators.oob.attributes import calibrate_predictions, compute_oob_statistics
from bagwood.estimators.oob.data_checksum import compute_weights_checksum
from bagwood.estimators.oob.evaluator import OOBEvaluator
from bagwood.estimators.tree.base_cart import CARTState, FitInputs, FitRecord

# Each top tree shuffles the table once, and increases the diversity of the forest.
_MIN_TOP_TREES = 4
_DEFAULT_TOP_TREES = 10
_MAX_TOP_TREES = 25
_TREES_PER_TOP_TREE = 6
_SHUFFLE_BUDGET_BYTES = 2**28
_MIN_TOP_TREE_ROWS = 20_000
_SAMPLE_ROWS_PER_BUCKET = 200
_MAX_TOP_TREE_FRACTION = 0.2


class _ForestPlan(NamedTuple):
    """Trees with one sampling rule: the main forest, or an auxiliary one for out-of-bag metrics."""

    count_cdf: NDArray[np.float64]
    seeds: Seeds


@dataclass(frozen=True)
class _DistributedForestConfig:
    summary: DatasetSummary
    settings: TreeParameters
    class_weights: NDArray | None

    def make_target(self, y: NDArray) -> TrainingTarget:
        weights = None if self.class_weights is None else self.class_weights[y]
        return replace(self.summary.make_fit_targets(y), class_weight=weights).to_engine_target(
            bootstrap=True
        )

    def compute_weight_fraction(self, y: NDArray) -> float:
        """Return the weight of the rows of `y` as a fraction of the full table's weight."""
        if (weights := self.class_weights) is None:
            return len(y) / self.summary.n_rows
        return float(weights[y].sum() / (weights @ self.summary.class_counts[0]))


@dataclass(frozen=True)
class _TopTreeGroup:
    """A top tree and the trees that share it. Each list has one entry for each `_ForestPlan`."""

    top_tree: TopTree
    samplers: list[PerRowSampler]
    seeds: list[Seeds]
    category_ranks: list[NDArray[np.int32]]


def _grow_top_tree(
    rows: IndexedRows,
    sample: RowSubsample,
    forest_plans: list[_ForestPlan],
    config: _DistributedForestConfig,
    bucket_rows: int,
) -> _TopTreeGroup:
    table = rows.to_table(config.summary)
    target = config.make_target(rows.y)
    parameters = config.settings
    top_tree = TopTree.from_sample(
        table, target, parameters, sample.fraction, bucket_rows, sample.seed
    )
    category_ranks = [
        compute_complete_category_ranks(table, target, parameters, forest_plan.seeds.orders)
        for forest_plan in forest_plans
    ]
    for forest_ranks in category_ranks:
        top_tree.copy_category_ranks(forest_ranks, table.n_levels)
    samplers = [
        PerRowSampler(config.summary.n_rows, forest_plan.count_cdf, *sample)
        for forest_plan in forest_plans
    ]
    return _TopTreeGroup(
        top_tree, samplers, [forest_plan.seeds for forest_plan in forest_plans], category_ranks
    )


def _partition_rows_by_bucket(
    partition: IndexedRows,
    chunk: slice,
    summary: DatasetSummary,
    group: _TopTreeGroup,
    first_bucket: int,
) -> Iterator[tuple[int, IndexedRows]]:
    """Yield (global bucket index, rows) for each non-empty bucket of `chunk`."""
    rows = partition.take(chunk)
    buckets = group.top_tree.assign_buckets(rows.to_table(summary))
    order = buckets.astype(np.min_scalar_type(buckets.max())).argsort(kind="stable")
    for bucket, bucket_row_indices in enumerate(
        np.split(order, np.bincount(buckets).cumsum()[:-1])
    ):
        if len(bucket_row_indices):
            yield first_bucket + bucket, rows.take(bucket_row_indices)


type _BucketSubtrees = list[tuple[NDArray[np.intp], Trees | None]]


def _grow_bucket(
    chunks: list[IndexedRows], config: _DistributedForestConfig, group: _TopTreeGroup, depth: int
) -> _BucketSubtrees:
    """For each forest plan, return the indices and subtrees of the trees that sampled any row."""
    if not chunks:
        return [(np.empty(0, np.intp), None)] * len(group.samplers)
    rows = join_rows(chunks)
    subtrees = []
    chunks.clear()
    table = rows.to_table(config.summary)
    target = config.make_target(rows.y)
    parameters = derive_subtree_parameters(
        config.settings, depth, config.compute_weight_fraction(rows.y)
    )
    for global_sampler, seeds, category_ranks in zip(
        group.samplers, group.seeds, group.category_ranks, strict=True
    ):
        sampler = global_sampler.restrict_to_rows(rows.row_ids)
        tree_indices = np.flatnonzero(
            [sampler.draw_sample_counts(seed).any() for seed in seeds.draws[:, None]]
        )
        # Each bucket has independent split seeds, but keeps each tree's sampling seed.
        bucket_seeds = Seeds.from_seed(
            int(seeds.splits[:1].sum()) + int(rows.row_ids[0]), len(tree_indices)
        )
        tree_seeds = bucket_seeds._replace(draws=seeds.draws[tree_indices])
        trees = (
            grow_forest(
                table,
                target,
                sampler,
                parameters,
                tree_seeds,
                1,
                places=category_ranks[tree_indices],
            )
            if len(tree_indices)
            else None
        )
        subtrees.append((tree_indices, trees))
    return subtrees


def _assemble_trees(
    group: _TopTreeGroup,
    forest_index: int,
    buckets: list[_BucketSubtrees],
    parameters: TreeParameters,
) -> Trees:
    category_ranks = group.category_ranks[forest_index]
    bucket_subtrees = [bucket[forest_index] for bucket in buckets]
    subtrees: list[list[Any]] = [[None] * len(bucket_subtrees) for _ in category_ranks]
    for bucket, (tree_indices, trees) in enumerate(bucket_subtrees):
        for index, tree in enumerate(tree_indices.tolist()):
            subtrees[tree][bucket] = trees and trees.get_tree_arrays(index)
    template = next(trees for _, trees in bucket_subtrees if trees)
    assembled_trees = (
        assemble_tree(group.top_tree, *tree_inputs, template, parameters)
        for tree_inputs in zip(subtrees, category_ranks, strict=True)
    )
    return replace(template, arrays=concatenate_tree_arrays(assembled_trees, len(category_ranks)))


def _plan_forests(model: Any, n_rows: int, seed: int) -> list[_ForestPlan]:
    seeds = Seeds.from_seed(seed, model.n_estimators)
    if uses_row_sampling(model):
        rate = resolve_sample_size(model.max_samples, n_rows, None) / n_rows
        return [_ForestPlan(compute_count_cdf(rate, bool(model.bootstrap)), seeds)]
    forest = _ForestPlan(compute_count_cdf(1, False), seeds)
    if not model.oob_score:
        return [forest]
    # As in a local fit: an auxiliary forest for scoring, and trees that exclude one fold for
    # calibration.
    fold_seeds = Seeds.from_seed(seed + 1, min(model.n_estimators, MAX_TREES_PER_FOLD))
    fold_seeds = fold_seeds._replace(draws=np.full_like(fold_seeds.draws, fold_seeds.draws[0]))
    return [
        forest,
        _ForestPlan(compute_count_cdf(1, True), seeds),
        _ForestPlan(compute_count_cdf(1 - 1 / N_FOLDS, False), fold_seeds),
    ]


def _compute_class_weights(model: Any, summary: DatasetSummary) -> NDArray | None:
    if (class_weight := getattr(model, "class_weight", None)) is None:
        return None
    if summary.n_outputs > 1 or isinstance(class_weight, list):
        raise ValueError("On partitions, class_weight takes one output.")
    (classes,) = summary.classes
    (counts,) = summary.class_counts
    labels = np.arange(len(classes), dtype=np.int32)
    weights = read_class_weights(
        "balanced" if isinstance(class_weight, str) else class_weight, classes, labels, counts
    )
    if not weights.all():
        raise ValueError("On partitions, class_weight can't be 0. Filter that class's rows out.")
    return weights


def _plan_top_tree_samples(
    model: Any, summary: DatasetSummary, bucket_rows: int, seed: int
) -> list[RowSubsample]:
    affordable_count = _SHUFFLE_BUDGET_BYTES // (summary.n_rows * summary.row_bytes)
    required_count = min(
        max(model.n_estimators // _TREES_PER_TOP_TREE, _MIN_TOP_TREES), _DEFAULT_TOP_TREES
    )
    n_top_trees = min(max(affordable_count, required_count), _MAX_TOP_TREES, model.n_estimators)
    sample_size = max(
        _MIN_TOP_TREE_ROWS, _SAMPLE_ROWS_PER_BUCKET * math.ceil(summary.n_rows / bucket_rows)
    )
    fraction = min(sample_size / summary.n_rows, _MAX_TOP_TREE_FRACTION)
    return [
        RowSubsample(sample_seed, fraction)
        for sample_seed in Seeds.from_seed(seed + 2, n_top_trees).draws.tolist()
    ]


def _grow_tree_groups(
    model: Any,
    data: IndexedPartitions,
    groups: list[_TopTreeGroup],
    config: _DistributedForestConfig,
) -> list[list[Any]]:
    """Return the trees indexed by [group][forest plan].

    A group's trees are assembled on the client as soon as all its buckets are complete.
    """
    shared_config = make_shared_value(config)
    shared_groups = list(map(make_shared_value, groups))
    first_buckets = np.cumsum([0, *(len(group.top_tree.leaf_indices) for group in groups)]).tolist()
    tables = [
        make_delayed_call(IndexedRows.encode_features, partition, data.shared_summary)
        for partition in data.partitions
    ]
    producers = [
        (_partition_rows_by_bucket, table, chunk, data.shared_summary, group, first_bucket)
        for table, chunks in zip(tables, data.chunks, strict=True)
        for chunk in chunks
        for group, first_bucket in zip(shared_groups, first_buckets, strict=False)
    ]
    buckets = [
        (_grow_bucket, shared_config, group_entry, depth)
        for group_entry, group in zip(shared_groups, groups, strict=True)
        for depth in group.top_tree.depths[group.top_tree.leaf_indices].tolist()
    ]
    completed_buckets: dict[int, _BucketSubtrees] = {}
    assembled_trees: list[Any] = [None] * len(groups)
    with show_progress_bar("Buckets", len(buckets), bool(model.verbose)) as advance:
        for bucket, future in iter_completed(data.client, shuffle_to_buckets(producers, buckets)):
            completed_buckets[bucket] = future.result()
            advance(1)
            group_index = int(np.searchsorted(first_buckets, bucket, side="right")) - 1
            group = groups[group_index]
            group_entry = range(first_buckets[group_index], first_buckets[group_index + 1])
            if all(index in completed_buckets for index in group_entry):
                subtrees = [completed_buckets.pop(index) for index in group_entry]
                assembled_trees[group_index] = [
                    _assemble_trees(group, forest_index, subtrees, config.settings)
                    if len(category_ranks)
                    else None
                    for forest_index, category_ranks in enumerate(group.category_ranks)
                ]
    return assembled_trees


def _split_forest_plan(forest_plan: _ForestPlan, n_groups: int) -> list[_ForestPlan]:
    edges = np.linspace(0, len(forest_plan.seeds.draws), n_groups + 1).round().astype(int).tolist()
    return [
        forest_plan._replace(seeds=forest_plan.seeds.select_trees(slice(*bounds)))
        for bounds in itertools.pairwise(edges)
    ]


def fit_forest(model: Any, data: IndexedPartitions, bucket_rows: int) -> OOBSample | None:
    summary = data.summary
    seed = model._draw_seed()
    if model.criterion == "poisson":
        check_poisson_targets(summary.min_target, summary.max_targets)
    forest_plans = _plan_forests(model, summary.n_rows, seed)
    class_weights = _compute_class_weights(model, summary)
    samples = _plan_top_tree_samples(model, summary, bucket_rows, seed)
    oob_subsample = plan_oob_subsample(summary, seed)
    sampled_rows, data_checksum = data.gather_subsamples(
        [*samples, oob_subsample] if model.oob_score else samples
    )
    encoded_rows = sampled_rows.encode_features(summary)
    fit_targets = summary.make_fit_targets(sampled_rows.y)
    parameters = resolve_tree_parameters(
        model, model._random_splits, summary.n_rows, summary.schema, fit_targets
    )
    if model.oob_score:
        model._check_out_of_bag(fit_targets)
    config = _DistributedForestConfig(summary, parameters, class_weights)
    plans_by_group = zip(
        *(_split_forest_plan(forest, len(samples)) for forest in forest_plans), strict=True
    )
    shared_config = make_shared_value(config)
    top_tree_tasks = [
        make_delayed_call(
            _grow_top_tree,
            make_shared_value(encoded_rows.take_subsample(sample)),
            sample,
            make_shared_value(list(group)),
            shared_config,
            bucket_rows,
        )
        for sample, group in zip(samples, plans_by_group, strict=True)
    ]
    groups = compute_results(data.client, top_tree_tasks)
    assembled_trees = _grow_tree_groups(model, data, groups, config)

    def assemble_forest(forest: int) -> CARTState:
        tree_arrays = (group[forest].arrays for group in assembled_trees if group[forest])
        template = next(group[forest] for group in assembled_trees if group[forest])
        trees = replace(
            template,
            arrays=concatenate_tree_arrays(tree_arrays, len(forest_plans[forest].seeds.draws)),
        )
        checksums = (
            data_checksum,
            compute_weights_checksum(fit_targets) if class_weights is None else 0,
        )
        fit_records = [
            FitRecord(
                group.samplers[forest], group.seeds[forest], model.estimator, parameters, *checksums
            )
            for group in groups
            if len(group.category_ranks[forest])
        ]
        return CARTState(summary.schema, trees, parameters, tuple(fit_records))

    forests = list(map(assemble_forest, range(len(forest_plans))))
    assembled_trees.clear()
    attributes = fit_targets.fitted_attributes | {"n_outputs_": summary.n_outputs}
    oob_sample = None
    if model.oob_score:
        rows = encoded_rows.take_subsample(oob_subsample)
        evaluator = _make_oob_evaluator(model, forests[len(forests) // 2], rows, summary)
        oob_sample = OOBSample(sampled_rows.take_subsample(oob_subsample), evaluator)
        fold_calibration = None
        if len(forests) > 1:
            fold_evaluator = _make_oob_evaluator(model, forests[-1], rows, summary)
            fold_calibration = calibrate_predictions(
                compute_oob_statistics(fold_evaluator), fold_evaluator.fit_targets, model._votes
            )
        attributes |= compute_sample_oob_attributes(model, oob_sample, summary, fold_calibration)
    state = forests[0]
    if not uses_row_sampling(model):
        all_rows_sampler = SimpleSampler(summary.n_rows, None, None)
        state.batches = tuple(
            fit_record._replace(sampling=all_rows_sampler) for fit_record in state.batches
        )
    model._set_fitted_state(state, **attributes)
    return oob_sample


def _make_oob_evaluator(
    model: Any, state: CARTState, rows: IndexedRows, summary: DatasetSummary
) -> OOBEvaluator:
    fit_records = [
        fit_record._replace(sampling=fit_record.sampling.restrict_to_rows(rows.row_ids))  # type: ignore[attr-defined]
        for fit_record in state.batches
    ]
    table = rows.to_table(summary)
    fit_targets = summary.make_fit_targets(rows.y)
    fit_inputs = FitInputs(summary.schema, table, fit_targets, state.settings, len(rows.y))
    return model._make_evaluator_for_trees(fit_inputs, replace(state, batches=tuple(fit_records)))
