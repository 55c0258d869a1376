"""Choose a node's split among randomly drawn features, searching one feature at a time.

A feature that is constant in the node doesn't count toward `max_features`. It is constant in every
descendant too, so descendants skip it. `constant_features` records the known ones: a bit mask with
`use_priority_order`, and otherwise their count, with those features at the front of the `features`
permutation.

feature_parallel.py and node_parallel.py try the same features and break ties identically, so the
search strategy affects only speed.
"""

import numpy as np

from bagwood.kernels.common.rng import hash_counter, to_bounded_integer
from bagwood.kernels.criteria.growth_context import (
    GrowthContext,
    NodeSample,
    Split,
    ThresholdCandidate,
)
from bagwood.kernels.jit.decorators import inline_function, to_int64
from bagwood.kernels.jit.pointer import Pointer
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    any_true,
    count_vectors,
    make_lane_indices,
    reduce_max,
    splat,
    store,
    to_vector_pointer,
)
from bagwood.kernels.ranking.ranked_table import MISSING_KEY, KeyRange, read_column_keys
from bagwood.kernels.splitter.feature_priority import (
    NO_PRIORITY,
    PRIORITY_UPPER_BOUND,
    compute_priorities,
    decode_priority_feature,
    find_next_priority,
)
from bagwood.kernels.splitter.threshold_search import (
    find_best_threshold,
    make_empty_candidate,
    prepare_search,
    refine_threshold,
)


@inline_function
def swap_features(features: Pointer, first_index: int, second_index: int) -> None:
    features[first_index], features[second_index] = features[second_index], features[first_index]


@inline_function
def draw_feature(features: Pointer, n_features: int, seed: np.uint64, n_drawn: int) -> int:
    """Swap a random entry of `features[n_drawn:]` to index `n_drawn`, and return its old index.

    This is one step of a Fisher-Yates shuffle.
    """
    drawn_index = n_drawn + to_bounded_integer(hash_counter(seed, n_drawn), n_features - n_drawn)
    swap_features(features, n_drawn, drawn_index)
    return drawn_index


@inline_function
def _store_feature_priorities(
    context: GrowthContext, seed: np.uint64, constant_features: int
) -> None:
    """Store each feature's priority in the workspace, or NO_PRIORITY if it is known constant."""
    start = 0
    while start < context.ranks.n_features:
        features = make_lane_indices() + start
        constant_bits = splat(constant_features >> start, np.int32)
        may_vary = (features < context.ranks.n_features) & (
            constant_bits >> make_lane_indices() & 1 == 0
        )
        store(
            context.workspace.feature_priorities,
            start,
            may_vary & compute_priorities(seed, features),
        )
        start += VECTOR_LANES


@inline_function
def is_better_candidate(
    seed: np.uint64,
    candidate: ThresholdCandidate,
    feature: int,
    best_candidate: ThresholdCandidate,
    best_feature: int,
) -> bool:
    """Return whether `candidate` has a higher gain than `best_candidate`, or wins the tie.

    A tie between valid gains goes to the feature with the higher priority.
    """
    if candidate.gain != best_candidate.gain or candidate.gain < 0:
        return bool(candidate.gain > best_candidate.gain)
    priority = compute_priorities(seed, splat(feature, np.int32))
    return any_true(priority > compute_priorities(seed, splat(best_feature, np.int32)))


@inline_function
def read_feature_keys(
    context: GrowthContext, node_sample: NodeSample, rows: Pointer, feature: int, keys: Pointer
) -> tuple[NodeSample, KeyRange]:
    """Fill `keys` for `feature`, and return the sample that they belong to and their range."""
    return node_sample, read_column_keys(
        context.ranks, context.category_ranks, feature, rows, node_sample.row_count, keys
    )


@inline_function
def finalize_candidate(
    context: GrowthContext,
    node_sample: NodeSample,
    rows: Pointer,
    feature: int,
    keys: Pointer,
    key_range: KeyRange,
    candidate: ThresholdCandidate,
) -> ThresholdCandidate:
    """Return the refined best `candidate`, and leave one key for each node row in `keys`."""
    return refine_threshold(context.search, context, node_sample, keys, key_range, candidate)


@inline_function
def search_features_sequentially(
    context: GrowthContext,
    node_sample: NodeSample,
    rows: Pointer,
    features: Pointer,
    n_features: int,
    constant_features: int,
) -> Split:
    """Return the node's best split, with rows or thresholds of one feature in the SIMD lanes.

    Without `use_priority_order`, `features[:n_features]` lists the known constant features and then
    those to draw from.
    """
    workspace = context.workspace
    use_priority_order = context.limits.use_priority_order
    n_remaining = context.limits.max_features
    keys = workspace.keys
    best_keys = workspace.best_keys
    best_candidate = make_empty_candidate(0)
    best_feature = -1
    best_key_range = KeyRange(np.int32(1), np.int32(1), np.int32(1))
    n_drawn = 0 if use_priority_order else constant_features
    priority = PRIORITY_UPPER_BOUND
    prepare_search(context.search, context, node_sample, rows)
    if use_priority_order:
        _store_feature_priorities(context, node_sample.seed, constant_features)
    # Check for cancellation after each feature: in a huge table, even one node takes long.
    while n_remaining and n_drawn < n_features and not context.stop[0]:
        if use_priority_order:
            priority = to_int64(
                reduce_max(
                    find_next_priority(
                        to_vector_pointer(workspace.feature_priorities),
                        count_vectors(n_features),
                        priority,
                    )
                )
            )
            if priority == NO_PRIORITY:
                break
        elif n_features > context.limits.max_features:
            draw_feature(features, n_features, node_sample.seed, n_drawn)
        feature = decode_priority_feature(priority) if use_priority_order else features[n_drawn]
        sample, key_range = read_feature_keys(context, node_sample, rows, feature, keys)
        if key_range.low_or_missing < key_range.high:
            store(workspace.lane_features, 0, feature)
            candidate = find_best_threshold(
                context.search, context, sample, feature, keys, key_range
            )
            n_remaining = n_remaining - 1
            if is_better_candidate(
                node_sample.seed, candidate, feature, best_candidate, best_feature
            ):
                best_candidate = candidate
                best_feature = feature
                best_key_range = key_range
                keys, best_keys = best_keys, keys
        elif use_priority_order:
            constant_features |= 1 << feature
        else:
            swap_features(features, n_drawn, constant_features)
            constant_features += 1
        n_drawn += 1
    if best_feature >= 0:
        store(workspace.lane_features, 0, best_feature)
        best_candidate = finalize_candidate(
            context, node_sample, rows, best_feature, best_keys, best_key_range, best_candidate
        )
    return Split(
        best_feature,
        best_candidate,
        best_keys,
        best_key_range.low_or_missing == MISSING_KEY,
        constant_features,
    )


@inline_function
def find_best_split(
    context: GrowthContext, sample: NodeSample, rows: Pointer, constant_features: int
) -> Split:
    """Return the best split of an impure node. `constant_features` is from its parent's `Split`."""
    return search_features_sequentially(
        context,
        sample,
        rows,
        context.workspace.features,
        context.ranks.n_features,
        constant_features,
    )
