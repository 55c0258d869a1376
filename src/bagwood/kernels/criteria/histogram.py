"""Sum the quantized statistics on the left of evenly spaced thresholds, with a histogram.

Consecutive additions to one bin depend on each other, which is up to six times slower. So adjacent
rows add to different copies of the histogram, if the node is large enough to amortize them. If the
first bin is *dominant*, as with the zeros of a count feature, it gets one copy for each lane. Those
copies are stored after the histogram's.
"""

from typing import NamedTuple

import numpy as np

from bagwood.kernels.criteria.growth_context import (
    TARGET_CHANNEL,
    WEIGHT_CHANNEL,
    Criterion,
    GrowthContext,
    NodeSample,
    SquaredError,
)
from bagwood.kernels.jit.decorators import inline_function
from bagwood.kernels.jit.gather_scatter import scatter_add
from bagwood.kernels.jit.pointer import Pointer, cast_pointer
from bagwood.kernels.jit.simd import (
    HALF_VECTOR_LANES,
    VECTOR_LANES,
    Vector,
    compute_prefix_sums,
    convert_lanes,
    count_true,
    load,
    make_lane_indices,
    maximum,
    splat,
    store,
    sum_lanes,
    to_vector_pointer,
    where,
)

# Limit on the total size of all copies, so that they stay in the L1 cache.
MAX_HISTOGRAM_COPY_ELEMENTS = 4096
# Rows whose bin indices are computed at a time, so that those stay in the L1 cache too.
HISTOGRAM_CHUNK_ROWS = 512


class BinLayout(NamedTuple):
    """Bins of 2**shift keys each, starting at `origin`. The first bin also contains all lower keys.

    A key above `overflow_key` is moved up by one bin.
    """

    origin: int
    shift: int
    n_blocks: int  # The number of bins, in vectors.
    overflow_key: int


@inline_function
def prepare_histogram_terms(criterion: Criterion, sample: NodeSample) -> None:
    """Fill `histogram_terms`, the input of `accumulate_histogram_sums` that all features share.

    For classification, the terms are each row's segment index.
    """
    statistics = sample.statistics
    segment = 0
    row_segments = cast_pointer(statistics.histogram_terms, np.int32)
    while segment < sample.n_segments:
        start = statistics.segment_starts[segment]
        while start < statistics.segment_starts[segment + 1]:
            store(row_segments, start, segment)
            start += VECTOR_LANES
        segment += 1
    store(row_segments, sample.row_count, 0)


@prepare_histogram_terms.register(SquaredError)
def _prepare_histogram_terms_squared_error(criterion: SquaredError, sample: NodeSample) -> None:
    """Pack each row's weighted target and weight into an int64, so that one addition sums both."""
    statistics = sample.statistics
    start = 0
    while start < sample.row_count:
        weighted_targets = convert_lanes(load(statistics.weighted_target, start), np.int64)
        weights = convert_lanes(load(statistics.weight, start), np.int64)
        store(statistics.histogram_terms, start, weighted_targets << 32 | weights)
        start += VECTOR_LANES


@inline_function
def _compute_bins(bin_layout: BinLayout, keys: Vector) -> Vector:
    """Return the bin of each key. A true comparison is -1, so subtracting it adds 1."""
    return (maximum(keys - bin_layout.origin, 0) >> bin_layout.shift) - (
        keys > bin_layout.overflow_key
    )


@inline_function
def _merge_copies(histogram: Pointer, copy_size: int, n_copies: int) -> None:
    """Sum `n_copies` consecutive histograms into the first. `n_copies` is a power of two."""
    while n_copies > 1:
        n_copies = n_copies >> 1
        start = 0
        while start < n_copies * copy_size:
            other_copy = load(histogram, n_copies * copy_size + start)
            store(histogram, start, load(histogram, start) + other_copy)
            start += VECTOR_LANES


@inline_function
def _build_histogram(
    context: GrowthContext,
    sample: NodeSample,
    keys: Pointer,
    bin_layout: BinLayout,
    n_segments: int,
    values: Pointer,
    histogram: Pointer,
) -> None:
    """Sum `values` into `histogram[segment, bin]`. If `n_segments` is 1, segments are ignored."""
    n_bins = bin_layout.n_blocks * VECTOR_LANES
    n_copies = 1
    copy_size = n_segments * n_bins
    while n_copies < VECTOR_LANES and 2 * n_copies * copy_size <= min(
        sample.row_count, MAX_HISTOGRAM_COPY_ELEMENTS
    ):
        n_copies *= 2
    # Estimate the first bin's frequency from one block in the middle of the node.
    n_in_first_bin = count_true(
        _compute_bins(bin_layout, load(keys, sample.row_count >> 1 & -VECTOR_LANES)) == 0
    )
    is_first_bin_dominant = (
        (n_in_first_bin >= HALF_VECTOR_LANES)
        & (n_copies < HALF_VECTOR_LANES)
        & (sample.row_count > n_segments * VECTOR_LANES)
    )
    first_bin_copies = n_copies * copy_size
    start = 0
    while start < first_bin_copies + is_first_bin_dominant * n_segments * VECTOR_LANES:
        store(histogram, start, 0)
        start += VECTOR_LANES
    bin_indices = context.workspace.bin_indices
    copy_offsets = (make_lane_indices() & n_copies - 1) * copy_size
    chunk_start = 0
    row_segments = cast_pointer(sample.statistics.histogram_terms, np.int32)
    while chunk_start < sample.row_count:
        chunk_size = min(HISTOGRAM_CHUNK_ROWS, sample.row_count - chunk_start)
        start = 0
        while start < chunk_size:
            bins = _compute_bins(bin_layout, load(keys, chunk_start + start))
            segments = splat(0, np.int32)
            indices = bins + copy_offsets
            if n_segments > 1:
                segments = load(row_segments, chunk_start + start)
                indices += segments * n_bins
            if is_first_bin_dominant:
                indices = where(
                    bins == 0,
                    make_lane_indices() + first_bin_copies + segments * VECTOR_LANES,
                    indices,
                )
            store(bin_indices, start, indices)
            start += VECTOR_LANES
        start = 0
        while start < chunk_size:
            scatter_add(histogram, bin_indices + start, values + chunk_start + start)
            start += VECTOR_LANES
        chunk_start += chunk_size
    _merge_copies(histogram, copy_size, n_copies)
    for segment in range(is_first_bin_dominant * n_segments):
        histogram[segment * n_bins] = sum_lanes(
            load(histogram, first_bin_copies + segment * VECTOR_LANES)
        )


@inline_function
def accumulate_histogram_sums(
    criterion: Criterion,
    context: GrowthContext,
    sample: NodeSample,
    keys: Pointer,
    bin_layout: BinLayout,
) -> None:
    """Fill `workspace.sums` with the left sums at each bin's upper edge, except for row counts."""
    histogram = cast_pointer(context.workspace.histogram, np.int32)
    n_blocks = bin_layout.n_blocks
    _build_histogram(
        context, sample, keys, bin_layout, sample.n_segments, sample.statistics.weight, histogram
    )
    sums = to_vector_pointer(context.workspace.sums)
    zero = splat(0, np.int32)
    segment = 0
    while segment < sample.n_segments:
        cumulative_sums = zero
        block = 0
        while block < n_blocks:
            cumulative_sums = compute_prefix_sums(
                to_vector_pointer(histogram)[segment * n_blocks + block], cumulative_sums
            )
            sums[(TARGET_CHANNEL + segment) * n_blocks + block] = cumulative_sums
            sums[WEIGHT_CHANNEL * n_blocks + block] = cumulative_sums + (
                sums[WEIGHT_CHANNEL * n_blocks + block] if segment else zero
            )
            block += 1
        segment += 1


@accumulate_histogram_sums.register(SquaredError)
def _accumulate_histogram_sums_squared_error(
    criterion: Criterion,
    context: GrowthContext,
    sample: NodeSample,
    keys: Pointer,
    bin_layout: BinLayout,
) -> None:
    histogram = context.workspace.histogram
    n_blocks = bin_layout.n_blocks
    _build_histogram(
        context, sample, keys, bin_layout, 1, sample.statistics.histogram_terms, histogram
    )
    sums = to_vector_pointer(context.workspace.sums)
    block = 0
    weight_sums = target_sums = splat(0, np.int32)
    while block < n_blocks:
        packed_sums = to_vector_pointer(histogram)[block]
        weight_sums = compute_prefix_sums(convert_lanes(packed_sums, np.int32), weight_sums)
        target_sums = compute_prefix_sums(convert_lanes(packed_sums >> 32, np.int32), target_sums)
        sums[WEIGHT_CHANNEL * n_blocks + block] = weight_sums
        sums[TARGET_CHANNEL * n_blocks + block] = target_sums
        block += 1


@inline_function
def accumulate_histogram_channel(
    context: GrowthContext,
    sample: NodeSample,
    keys: Pointer,
    bin_layout: BinLayout,
    channel: int,
    values: Pointer,
) -> None:
    """Fill one `channel` of `workspace.sums` with the sums of `values` up to each bin's edge."""
    histogram = cast_pointer(context.workspace.histogram, np.int32)
    cumulative_sums = splat(0, np.int32)
    block = 0
    _build_histogram(context, sample, keys, bin_layout, 1, values, histogram)
    while block < bin_layout.n_blocks:
        cumulative_sums = compute_prefix_sums(to_vector_pointer(histogram)[block], cumulative_sums)
        to_vector_pointer(context.workspace.sums)[channel * bin_layout.n_blocks + block] = (
            cumulative_sums
        )
        block += 1
