"""Grow one ID3 or C4.5 tree. Several threads may grow trees from one `RankedTable` at once.

A *fractional row* is the part of a row's weight that reaches a node. A row is divided at a split
where its value is missing. A *key* is the rank of a numeric value, or a category code plus 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from bagwood.data import Table
from bagwood.engine.grower.ranking import rank_dense_table, read_column_ranks
from bagwood.engine.tree.trees import Trees, trim_tree_arrays
from bagwood.kernels.common.sorting import RADIX_BITS, SortWorkspace
from bagwood.kernels.jit.simd import VECTOR_LANES
from bagwood.kernels.multiway import state as state
from bagwood.kernels.multiway.fractional_rows import BRANCH_FRACTION
from bagwood.kernels.multiway.grower import FINISHED, NEEDS_CAPACITY, PAUSED, resume_growth
from bagwood.kernels.multiway.histogram import MAX_BINS_PER_ROW
from bagwood.kernels.multiway.state import MultiwayContext, MultiwayStacks, NodeWorkspace
from bagwood.kernels.multiway.tree_writer import write_multiway_tree
from bagwood.kernels.ranking.ranked_table import MISSING_KEY, Ranks
from bagwood.kernels.tree.layout import (
    CATEGORY_ORDER,
    LEAF_ENTRY,
    N_STARTS,
    NODE,
    NODE_ANNOTATION,
    TreeArrays,
)

# Within these bounds, no fraction of a row's weight underflows.
_MIN_ROW_WEIGHT = 1e-50
_MAX_TOTAL_WEIGHT = 1e50
_WORK_BUDGET = 2**21  # The fractional rows processed between checks for KeyboardInterrupt.


@dataclass(frozen=True)
class MultiwayParameters:
    """The parameters of tree growth and pruning. The defaults select ID3.

    Attributes
    ----------
    min_cases, min_weight_fraction : float
        The minimum weight of at least two branches of a split: absolute, and as a fraction of the
        total training weight.
    max_fractional_rows : float
        A row with a missing value is not divided into fractions below 1 / max_fractional_rows.
        With 1, the entire row follows one branch.
    confidence : float or None
        The confidence factor of error-based pruning. None disables that pruning.
    """

    is_c45: bool = False
    max_depth: int | None = None
    min_cases: float = 0.0
    min_weight_fraction: float = 0.0
    max_fractional_rows: float = 1.0
    confidence: float | None = None
    raise_subtrees: bool = False


class RankedTable(NamedTuple):
    """A dense `table`, with the `ranks` of its subset `rows`."""

    table: Table
    rows: NDArray[np.int32]
    ranks: Ranks

    @classmethod
    def from_table(cls, table: Table, rows: NDArray[np.integer], n_threads: int) -> Self:
        row_ids = rows.astype(np.int32)
        ranks = rank_dense_table(table, row_ids, False, n_threads)
        # ID3 and C4.5 trees do not reorder categories.
        return cls(
            table,
            row_ids,
            ranks._replace(category_offsets=np.full_like(ranks.category_offsets, -1)),
        )

    def compute_values_by_key(
        self, feature: int, active_rows: NDArray[np.intp]
    ) -> NDArray[np.float64]:
        """Return the largest value of `feature` at or below each key, among `rows[active_rows]`."""
        keys = read_column_ranks(self.ranks, feature)[active_rows]
        values = np.full(int(keys.max()) + 1, -np.inf)
        values[keys] = self.table.values[self.rows[active_rows], feature]
        values[MISSING_KEY] = -np.inf
        return np.maximum.accumulate(values)


class MultiwayFitResult(NamedTuple):
    """A fitted tree with its per-feature statistics.

    `gains` and `gain_ratios` are the scores at the root. `decreases` is the decrease in weighted
    entropy, summed over each feature's splits.
    """

    trees: Trees
    depth: int
    gains: NDArray[np.float64]
    gain_ratios: NDArray[np.float64]
    decreases: NDArray[np.float64]


def compute_case_weights(
    n_rows: int, sample_weight: NDArray | None, class_weight: NDArray | None
) -> NDArray[np.float64]:
    """Return each row's weight as a number of cases: `sample_weight` times `class_weight`.

    Only `sample_weight` can make a weight 0. Integer weights represent repeated rows, but weights
    that sum to 1 do not represent a single row. So each factor is rescaled if it would reduce the
    total weight.
    """
    case_weights = np.ones(n_rows)
    if sample_weight is not None:
        case_weights = _rescale_weights(sample_weight, float(np.count_nonzero(sample_weight)))
    if class_weight is not None:
        case_weights = _rescale_weights(
            case_weights * class_weight.clip(1e-250, 1e250), case_weights.sum()
        )
    return case_weights


def _rescale_weights(weights: NDArray, min_total: float) -> NDArray[np.float64]:
    """Rescale `weights` so that their sum is between `min_total` and _MAX_TOTAL_WEIGHT.

    Positive weights are then raised to at least _MIN_ROW_WEIGHT.
    """
    is_active = weights > 0
    total = weights.sum()
    if not min_total <= total <= _MAX_TOTAL_WEIGHT:
        weights = weights / total * min(max(total, min_total), _MAX_TOTAL_WEIGHT)
    return np.maximum(weights, _MIN_ROW_WEIGHT) * is_active


def grow_multiway_tree(
    ranked_table: RankedTable,
    labels: NDArray[np.int32],
    n_classes: int,
    weights: NDArray,
    parameters: MultiwayParameters,
    poll_callback: Callable[[], object] = lambda: None,
) -> MultiwayFitResult:
    """Grow a tree, mostly without the GIL.

    `labels` and `weights` have an element for every row of `ranked_table.table`. `weights` are
    sample counts, or the result of `compute_case_weights`. `poll_callback` is called many times a
    second, and may raise an exception to cancel growth.
    """
    weights = weights[ranked_table.rows].astype(np.float64)
    active_rows = np.flatnonzero(weights)
    context = _build_context(
        ranked_table, labels[ranked_table.rows].astype(np.int32), weights, parameters
    )
    workspace = _allocate_workspace(context, len(active_rows), n_classes)
    stacks = _initialize_stacks(workspace, active_rows)
    n_values = 0
    while (status := resume_growth(context, stacks, workspace, _WORK_BUDGET)) != FINISHED:
        poll_callback()
        if status == NEEDS_CAPACITY:
            stacks = _reserve_stack_capacity(stacks, workspace)
        elif status != PAUSED:
            values = ranked_table.compute_values_by_key(status, active_rows)
            start = n_values
            n_values += len(values)
            stacks = stacks._replace(values=_ensure_capacity(stacks.values, start, n_values))
            stacks.values[start:n_values] = values
            workspace.value_starts[status] = start
    return _build_fit_result(context, stacks, workspace, ranked_table.table.n_levels, n_classes)


def _build_context(
    ranked_table: RankedTable, labels: NDArray, weights: NDArray, parameters: MultiwayParameters
) -> MultiwayContext:
    total_weight = float(weights.sum())
    confidence = parameters.confidence or 0.5
    integers = np.arange(int(min(total_weight, 2 * len(weights))) + 1.0)
    return MultiwayContext(
        ranks=ranked_table.ranks,
        # The array of a loaded model may be read-only.
        n_levels=ranked_table.table.n_levels.copy(),
        labels=labels,
        weights=weights,
        n_classes=int(np.count_nonzero(np.bincount(labels, weights))),
        n_logs=len(integers),
        x_log_x_table=integers * np.log2(np.maximum(integers, 1)),
        is_c45=parameters.is_c45,
        max_depth=int(min(parameters.max_depth or np.inf, 2**62)),
        min_cases=float(
            min(
                max(parameters.min_cases, parameters.min_weight_fraction * total_weight),
                total_weight,
            )
        ),
        max_fractional_rows=float(parameters.max_fractional_rows),
        prune=parameters.confidence is not None,
        raise_subtrees=bool(parameters.raise_subtrees),
        confidence=float(confidence),
        z_score=-NormalDist().inv_cdf(float(confidence)),
    )


def _allocate_workspace(
    context: MultiwayContext, n_active_rows: int, n_classes: int
) -> NodeWorkspace:
    capacity = n_active_rows + VECTOR_LANES
    n_features = context.ranks.n_features
    n_keys = max(context.n_levels.max(), 2) + 1
    return NodeWorkspace(
        progress=np.zeros(1, state.GROWER_PROGRESS),
        rows=np.empty(capacity, np.int32),
        row_fractions=np.empty(capacity),
        weights=np.empty(capacity),
        row_class_positions=np.empty(capacity, np.int32),
        keys=np.empty(capacity, np.int32),
        classes=np.empty(context.n_classes, state.CLASS_TOTALS),
        class_positions=np.zeros(n_classes, np.int32),
        merge_positions=np.zeros(context.ranks.n_rows, np.int32),
        row_hashes=np.zeros(context.ranks.n_rows, np.uint64),
        sorter=SortWorkspace(
            np.empty(3 * capacity, np.int64), np.empty(2**RADIX_BITS + 1, np.int32)
        ),
        histogram=np.zeros(MAX_BINS_PER_ROW * capacity),
        histogram_entries=np.empty(capacity, state.HISTOGRAM_ENTRY),
        scores=np.empty(n_features, state.SPLIT_SCORE),
        root_scores=np.zeros(n_features, state.SPLIT_SCORE),
        is_in_average=np.empty(n_features, np.bool_),
        value_starts=np.full(n_features, -1, np.intp),
        branches=np.zeros(n_keys, state.BRANCH_STATE),
        branch_keys=np.empty(n_keys, np.int32),
        branch_weights=np.empty(n_keys),
        cumulative_weights=np.empty(n_keys),
        branch_fractions=np.empty(n_keys, BRANCH_FRACTION),
    )


def _initialize_stacks(workspace: NodeWorkspace, active_rows: NDArray[np.intp]) -> MultiwayStacks:
    """Return stacks that contain the root node, its stack frame and its `active_rows`."""
    root_frame = np.array(
        [(0, state.MODE_GROW, state.STEP_LOAD_ROWS, len(active_rows), 0)], state.STACK_FRAME
    )
    fractional_rows = np.empty(len(active_rows), state.FRACTIONAL_ROW)
    fractional_rows["row"] = active_rows
    fractional_rows["share"] = 1.0
    workspace.progress[["drafts", "visits", "pending"]] = 1, 1, len(active_rows)
    stacks = MultiwayStacks(
        np.zeros(1, state.UNPRUNED_NODE),
        root_frame,
        fractional_rows,
        fractional_rows[:0],
        np.empty(0),
    )
    return _reserve_stack_capacity(stacks, workspace)


def _reserve_stack_capacity(stacks: MultiwayStacks, workspace: NodeWorkspace) -> MultiwayStacks:
    """Return `stacks`, enlarged where necessary for the grower's next step."""
    progress = workspace.progress[0]
    resized_stacks = {}
    for stack_name in ("drafts", "visits", "pending", "settled"):
        extra_capacity = max(
            len(workspace.rows), progress["n_dealt"] if stack_name == "pending" else 0
        )
        resized_stacks[stack_name] = _ensure_capacity(
            getattr(stacks, stack_name), progress[stack_name], progress[stack_name] + extra_capacity
        )
    return stacks._replace(**resized_stacks)


def _ensure_capacity(array: NDArray, n_used: int, min_capacity: int) -> NDArray:
    """Return `array`, or a larger one with its first `n_used` elements if it is too short.

    Capacity that is never written uses no physical memory.
    """
    if min_capacity <= len(array):
        return array
    resized = np.empty(2 * min_capacity, array.dtype)
    # Copy as bytes, because NumPy copies records field by field.
    resized[:n_used].view(np.uint8)[:] = array[:n_used].view(np.uint8)
    return resized


def _build_fit_result(
    context: MultiwayContext,
    stacks: MultiwayStacks,
    workspace: NodeWorkspace,
    n_categories: NDArray[np.intp],
    n_classes: int,
) -> MultiwayFitResult:
    """Convert the finished tree in `stacks` to `Trees`, and collect its statistics."""
    max_nodes, max_leaf_entries = workspace.progress[["drafts", "settled"]][0]
    tree = TreeArrays(
        nodes=np.empty(max_nodes, NODE),
        weights=np.empty(max_nodes),
        shares=np.empty(max_leaf_entries, LEAF_ENTRY),
        orders=np.zeros(np.count_nonzero(n_categories), CATEGORY_ORDER),
        words=np.empty(2 * max_nodes, np.uint32),
        notes=np.empty(0, NODE_ANNOTATION),
        starts=np.zeros((2, N_STARTS), np.intp),
    )
    queue = np.empty(max_nodes, np.intp)
    decreases = np.zeros(len(n_categories))
    depth = write_multiway_tree(context, stacks, workspace, n_classes, queue, tree, decreases)
    tree = TreeArrays._make(array.copy() for array in trim_tree_arrays(tree))
    gains = workspace.root_scores["gain"].clip(min=0)
    gain_ratios = workspace.root_scores["ratio"].copy()
    return MultiwayFitResult(
        Trees(tree, n_categories, n_classes), depth, gains, gain_ratios, decreases
    )
