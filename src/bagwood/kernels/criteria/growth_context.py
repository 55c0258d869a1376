"""The records and constants that the stages of the CART grower share.

A *key* is a value's rank in its column, or a category's rank in the tree's order of that column.
Thresholds are keys. A *block* is one SIMD vector of consecutive elements.

Split search sums *quantized statistics*: each row's weight, count and weighted target as int32,
scaled for each node so that their sums fit. Integer sums are exact in any order and for any node
size, so the sum on the right of a threshold is the node's total minus the left sum. Each statistic
has one *channel* in the sums. A *segment* is the contiguous rows of one class in a node.
"""

from typing import Annotated, NamedTuple

import numpy as np

from bagwood.kernels.common.sorting import SortWorkspace
from bagwood.kernels.jit.pointer import Pointer
from bagwood.kernels.jit.signatures import Array1D, Array2D
from bagwood.kernels.tree.layout import LEAF_ENTRY, NODE, NODE_ANNOTATION

WEIGHT_CHANNEL = 0
COUNT_CHANNEL = 1  # Distinct rows. Maintained only if `min_samples_leaf` > 1.
TARGET_CHANNEL = 2  # The first of the channels for weighted targets, or for the node's classes.

MAX_QUANTIZED_SUM = 2**30  # Upper limit on a node's total in one channel.
NO_GAIN = -1.0  # Marks an invalid threshold. Valid gains are never negative.

# A node with at most this many rows tries every key as a threshold, without a histogram.
MAX_PAIRWISE_ROWS = 32

# An element of the doubly linked list of a node's sorted targets. Indices start at 1, and each end
# has a sentinel of weight 0.
# moment: weight * value.
# below, above: the indices of the nearest elements that have not been unlinked.
TARGET_LINK = np.dtype(
    [("value", "f8"), ("moment", "f8"), ("weight", "i8"), ("below", "i4"), ("above", "i4")],
    align=True,
)

# An entry on the depth-first stack.
# worth: the smallest weighted impurity decrease among the node's ancestors, if that is limited.
# start: the offset of the node's rows, which are the last in use in one half of the row buffer.
# spare: the first free offset in the other half.
PENDING_CART_NODE = np.dtype(
    [("worth", "f8"), ("seed", "u8"), ("constant", "i8")]
    + [(name, "i4") for name in ("node", "start", "spare", "size", "depth")],
    align=True,
)

SMALL_NODE = np.dtype(
    [("seed", "u8"), ("constant", "i8")] + [(n, "i4") for n in ("size", "depth", "node")],
    align=True,
)


class ClassImpurity(NamedTuple):
    """Gini impurity or entropy of one output.

    The table's rows are sorted by class, and stable partitioning preserves that order in each node.
    """

    labels: Array1D[np.int32]  # (n_rows,): class indices.
    class_ends: Array1D[np.int32]  # Each class's end row, padded to a vector with n_rows.
    n_classes: int
    use_entropy: bool  # If false, the criterion is Gini impurity.
    use_gain_ratio: bool  # Divide the gain by the entropy of the split itself.


class SquaredError(NamedTuple):
    """Squared error of one numeric output."""

    values: Array1D[np.float64]  # (n_rows,): the targets.


class MultiOutputCriterion(NamedTuple):
    """A criterion for any number of outputs, with one channel for each numeric output or class.

    Gini impurity is the squared error of a class indicator, and entropy is its Poisson deviance.
    """

    values: Array2D[np.float64]  # (n_outputs, n_rows): numeric targets or class indices.
    n_rows: int
    n_outputs: int
    # (n_outputs + 1,): each output's first prediction column, then the end of the last.
    output_starts: Array1D[np.int64]
    is_classification: bool
    is_binary_gini: bool  # Every output has two classes, and Gini impurity needs only the second.
    is_logarithmic: bool  # The criterion is entropy or Poisson deviance.
    use_gain_ratio: bool
    channel_stride: int  # Elements between consecutive channels of `weighted_target`.


class AbsoluteError(NamedTuple):
    """Absolute error of any number of outputs.

    The table's rows are sorted by the first output. `target_order` and `sorter` are per thread.
    """

    values: Array2D[np.float64]  # (n_outputs, n_rows): the targets.
    n_rows: int
    n_outputs: int
    ranks: Array2D[np.int32]  # (n_outputs, n_rows): the ranks of `values`.
    # (n_outputs, n_rows): indices within the node, sorted by target.
    target_order: Array2D[np.int32]
    sorter: SortWorkspace


Criterion = ClassImpurity | SquaredError | MultiOutputCriterion | AbsoluteError


class HistogramSearch(NamedTuple):
    """Threshold search on histograms of keys."""

    max_bins: int  # 0 gives each key its own bin, which makes the search exact.
    sorter: SortWorkspace  # Used only by the exact search.


class RandomSearch(NamedTuple):
    """One random threshold for each feature, as in extra trees."""

    thresholds: Array1D[np.int32]  # A temporary buffer of one vector.


class MedianSearch(NamedTuple):
    """Threshold search for `AbsoluteError`, whose gain cannot be computed from sums."""

    is_random: bool
    thresholds: Array1D[np.int32]  # A temporary buffer of one vector.
    # (n_outputs, n_rows + 2): the node's targets, sorted.
    links: Annotated[Array1D, TARGET_LINK]
    link_indices: Array1D[np.int32]  # (n_outputs, n_rows): each row's index in `links`.
    errors: Array1D[np.float64]  # (threshold,)
    medians: Array1D[np.float64]  # (threshold, side)


class CategorySubsetSearch[Inner](NamedTuple):
    """Search for the best subset of categories in each node. Keys are category codes, from 1."""

    inner: Inner  # `HistogramSearch` or `MedianSearch`.
    sorter: SortWorkspace
    # Each category's code among those in the node. All 0 between uses.
    local_codes: Array1D[np.int32]
    categories: Array1D[np.int32]  # The inverse of `local_codes`.
    sums: Array1D[np.int64]  # (category, 2)
    sides: Array1D[np.int32]  # For each category in the node: its key in the best split so far.
    keys: Array1D[np.int32]
    # The tree's capacity. Lists that would exceed it are counted but not written.
    category_data_capacity: int


Search = HistogramSearch | RandomSearch | MedianSearch | CategorySubsetSearch


class MonotonicConstraints(NamedTuple):
    """The features in which predictions must be monotonic, and the bounds on node values."""

    enabled: bool  # If false, the other fields are not read.
    signs: Array1D[np.int32]  # (n_features + 1,): 1 increasing, -1 decreasing, 0 unconstrained.
    bounds: Array1D[np.float64]  # (node, 2): the lower and upper bound on the node's value.
    current_bounds: Array1D[np.float64]  # (2,): the bounds of the node being searched.


class GrowthLimits(NamedTuple):
    """The stopping criteria, and the options for sampling features."""

    max_features: int
    max_depth: int
    min_samples_split: int
    min_samples_leaf: int
    min_weight_fraction_leaf: float  # A fraction of the tree's total weight.
    use_priority_order: bool  # Try features in order of hashed priority instead of shuffling them.
    allow_any_pair_split: bool  # Every split of two rows is valid, and its gain is not needed.
    min_impurity_decrease: float  # Weighted by the node's fraction of the tree's weight.
    max_splits: int  # A split may be skipped once this many others rank above it. 0 for no limit.


class QuantizedStatistics(NamedTuple):
    """Each row's quantized statistics, padded with zeros to a multiple of the vector length."""

    weight: Array1D[np.int32]
    count: Array1D[np.int32]
    weighted_target: Array1D[np.int32]
    # (n_segments + 1,): each segment's start, then the end of the last. Regression has one segment.
    segment_starts: Array1D[np.int64]
    # Derived from the other fields by `prepare_histogram_terms`.
    histogram_terms: Array1D[np.int64]


class GrowthWorkspace(NamedTuple):
    """One thread's preallocated buffers for growing trees."""

    # The row buffer, in two halves. A node's rows are a contiguous range in one half.
    rows: Array1D[np.int32]
    sample_counts: Array1D[np.int32]  # How often each entry of `rows` was sampled.
    second_half_start: int  # The offset of the second half of `rows`.
    keys: Array1D[np.int32]
    best_keys: Array1D[np.int32]
    window_keys: Array1D[np.int32]
    window_blocks: Array1D[np.int32]
    statistics: QuantizedStatistics
    window_statistics: QuantizedStatistics
    # (row,): weights or weighted targets before quantization.
    unquantized_values: Array1D[np.float64]
    totals: Array1D[np.int64]  # (channel,): the node's totals.
    scale: Array1D[np.float64]  # The node's quantization parameters. See criteria/quantization.py.
    sums: Array1D[np.int32]  # (channel, threshold): the sums on the left of each threshold.
    n_sums: int  # The capacity of `sums`.
    missing_sums: Array1D[np.int32]  # (channel, lane): the sums over rows with missing values.
    # Read as int64 or int32: the histogram's copies, then the per-lane copies of its first bin.
    # Reused afterward for the thresholds.
    histogram: Array1D[np.int64]
    bin_indices: Array1D[np.int32]  # The histogram index of each row in the current chunk.
    gains: Array1D[np.float32]  # (side of missing values, threshold)
    features: Array1D[np.int32]  # All features, those known to be constant in the node first.
    feature_priorities: Array1D[np.int32]  # (feature,). Used only with `use_priority_order`.
    lane_features: Array1D[np.int32]  # The feature in each lane.
    zeros: Array1D[np.int32]  # One vector of zeros.
    stack: Annotated[Array1D, PENDING_CART_NODE]
    # A min-heap of the best splits' impurity decreases, if `max_splits` is set.
    top_decreases: Array1D[np.float64]


class FeatureParallelWorkspace(NamedTuple):
    """One thread's buffers for searching 16 features at a time, one in each lane."""

    max_rows: int  # The largest node that is searched this way.
    keys: Array1D[np.int32]  # (row, lane)
    # The index in `GrowthWorkspace.features` from which each lane's feature was sampled.
    sampled_indices: Array1D[np.int32]
    lane_indices: Array1D[np.int32]  # 0 to 15.


class SmallNodeQueue(NamedTuple):
    """One thread's queue of small nodes, which are split in batches of 16, one in each lane."""

    max_rows: int  # The largest node that is queued.
    row_capacity: int  # The capacity for the rows of all queued nodes.
    n_used: Array1D[np.int64]  # (1,): the number of entries of `rows` in use.
    rows: Array1D[np.int32]
    sample_counts: Array1D[np.int32]
    # Indexed by the offset of the node's first row.
    queued_nodes: Annotated[Array1D, SMALL_NODE]
    # (row count, entry): the row offsets of the queued nodes of each size. List 0 contains the
    # leaves.
    size_lists: Array1D[np.int32]
    list_stride: int
    list_lengths: Array1D[np.int64]
    # The remaining fields describe the batch that is being split.
    lane_starts: Array1D[np.int32]
    lane_rows: Array1D[np.int32]  # (row, lane), padded with each node's last row.
    lane_sample_counts: Array1D[np.int32]  # (row, lane), padded with zeros.
    statistics: Array1D[np.int32]  # (channel, row, lane)
    nonzero_ranges: Array1D[np.int32]  # (channel, 2): the row range outside which the channel is 0.
    totals: Array1D[np.int32]  # (channel, lane)
    unquantized_values: Array1D[np.float64]  # (row, lane)
    keys: Array1D[np.int32]  # (row, lane)
    best_keys: Array1D[np.int32]
    feature_priorities: Array1D[np.int32]  # (feature, lane)
    temporary_buffer: Array1D[np.int32]  # A few vectors.


class GrowthContext[CriterionT, SearchT, FeatureParallelT, SmallNodesT, RanksT, SharedRanksT](
    NamedTuple
):
    """The arguments that are constant while one tree grows.

    The type parameters select the overloads of inline functions. grower/depth_first.py lists their
    combinations.
    """

    criterion: CriterionT
    search: SearchT
    limits: GrowthLimits
    monotonic_constraints: MonotonicConstraints
    feature_parallel: FeatureParallelT  # `FeatureParallelWorkspace` or None.
    small_nodes: SmallNodesT  # `SmallNodeQueue` or None.
    ranks: RanksT  # `Ranks` or `SparseRanks`.
    # The ranks that all threads share, or None. Dense `ranks` may be a copy of them into which the
    # tree's category ranks are written.
    shared_ranks: SharedRanksT
    category_ranks: Array2D[np.int32]  # This tree's key for each slot of the categorical columns.
    is_weighted: bool
    weights: Array2D[np.float64]  # The weight of each row of the table, if `is_weighted`.
    workspace: GrowthWorkspace
    stop: Array1D[np.int32]  # Another thread sets stop[0] to cancel growth.


class NodeRows(NamedTuple):
    """A node's row indices, and how often each row was sampled."""

    rows: Pointer
    sample_counts: Pointer
    row_count: int


class NodeSample(NamedTuple):
    """The quantized statistics of a node's rows, which are the input of split search."""

    row_count: int
    n_segments: int  # Also the number of target channels. 0 if any split is perfect.
    statistics: QuantizedStatistics
    totals: Pointer
    min_weight: int  # The minimum quantized weight on each side of a threshold.
    seed: np.uint64  # Seeds every random choice in this node.
    # In a sparse column, one aggregate row in each segment replaces all its zeros. To search as in
    # a dense column, the search needs the number of rows saved (`n_hidden`) and their key.
    n_hidden: int
    zero_key: int


class ThresholdCandidate(NamedTuple):
    """A threshold with its gain. Rows whose key is at most `key` go left."""

    gain: np.float32
    key: int
    missing_right: bool
    # Keys per bin in the search that found it. 1 if no bin can contain a better threshold.
    bin_width: int


class Split(NamedTuple):
    """The best split of a node."""

    feature: int  # -1 if there is no split.
    threshold: ThresholdCandidate
    keys: Pointer  # The node's keys in `feature`, padded with the last key.
    has_missing: bool
    # The features known to be constant: a bit mask with `use_priority_order`, otherwise a count.
    constant_features: int


class TreeWriter(NamedTuple):
    """The output buffers of one growing tree."""

    nodes: Annotated[Array1D, NODE]
    weights: Array1D[np.float64]
    leaf_entries: Annotated[Array1D, LEAF_ENTRY]
    category_data: Array1D[np.uint32]
    annotations: Annotated[Array1D, NODE_ANNOTATION]
    # The length in use of each buffer, laid out as a row of `TreeArrays.starts`.
    used_counts: Array1D[np.int64]
