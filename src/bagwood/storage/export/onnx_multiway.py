"""Export an ID3 or C4.5 tree with general ONNX operators.

ONNX's tree operators cannot divide a row among branches. The graph processes one depth at a time,
and tracks the fraction of each row that reaches each node at that depth.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bagwood.engine.prediction.multiway import MAX_FRACTIONAL_ROWS, MultiwayPredictor
from bagwood.kernels.multiway.fractional_rows import (
    _ROUNDING_FACTOR,
    BRANCH_FRACTION,
    BranchWeights,
    distribute_row,
)
from bagwood.kernels.tree.layout import FEATURE_SHIFT, MULTIWAY_SPLIT, SPLIT_TYPE_MASK
from bagwood.storage.export.onnx_features import FIRST_CATEGORY_CODE, FeatureMatrixBuilder
from bagwood.storage.export.onnx_graph import DOUBLE, INT64, OnnxGraphBuilder


class _SplitBranches(NamedTuple):
    """The children of one split. Each takes the values in the interval (`low`, `high`]."""

    nodes: NDArray[np.intp]
    low: NDArray[np.float64]
    high: NDArray[np.float64]
    # Column k is each branch's fraction of a row that can be divided into k + 1 fractional rows.
    fractions: NDArray[np.float64]


def _build_branches(tree: MultiwayPredictor, split: int) -> _SplitBranches:
    arrays = tree.trees.arrays
    node = tree.trees.arrays.nodes[split]
    lower_bounds, upper_bounds = np.array([[-np.inf, node["value"]], [node["value"], np.inf]])
    if node["test"] & SPLIT_TYPE_MASK == MULTIWAY_SPLIT:
        first_entry = int(node["value"]) + 1
        upper_bounds = arrays.words[
            first_entry : first_entry + arrays.words[first_entry - 1]
        ] + float(FIRST_CATEGORY_CODE)
        lower_bounds = upper_bounds - 1
    nodes = split + int(node["child"]) + np.arange(len(lower_bounds))
    branch_weights = BranchWeights(
        len(nodes), arrays.weights[nodes], tree.cumulative_weights[nodes], len(nodes)
    )
    fractions = np.zeros((len(nodes), min(len(nodes), int(MAX_FRACTIONAL_ROWS))))
    fractional_rows = np.recarray(len(nodes), BRANCH_FRACTION)
    for n_fractional_rows, column in enumerate(fractions.T, start=1):
        assigned_rows = fractional_rows[
            : distribute_row(branch_weights, 1.0, n_fractional_rows, 0.5, fractional_rows)
        ]
        column[assigned_rows["branch"]] = assigned_rows["share"]
    return _SplitBranches(nodes, lower_bounds, upper_bounds, fractions)


def _compute_leaf_probabilities(
    tree: MultiwayPredictor, nodes: NDArray[np.intp]
) -> NDArray[np.float64]:
    """Return the class probabilities of `nodes`, which are 0 at splits."""
    arrays = tree.trees.arrays
    probabilities = np.zeros((len(nodes), tree.trees.n_classes))
    for row, (value, _, child) in zip(probabilities, arrays.nodes[nodes].tolist(), strict=True):
        if child:
            continue
        if len(row) == 2:
            row[:] = 1 - value, value
        elif value >= 0:
            row[int(value)] = 1
        else:
            leaf_entries = arrays.shares[int(-1 - value) :]
            leaf_entries = leaf_entries[: leaf_entries["remaining"][0] + 1]
            row[leaf_entries["column"]] = leaf_entries["value"]
    return probabilities


def _propagate_fractions(
    graph: OnnxGraphBuilder, row_fractions: str, values: str, split_branches: list[_SplitBranches]
) -> str:
    """Return the row fractions at all children, from `row_fractions` and `values` at the splits."""
    branch_counts = np.array([len(branches.nodes) for branches in split_branches])
    parents = graph.add_constant(np.arange(len(split_branches)).repeat(branch_counts))
    row_fractions, values = (
        graph("Gather", tensor, parents, axis=1) for tensor in (row_fractions, values)
    )
    is_above_lower = graph(
        "Greater", values, np.concatenate([branches.low for branches in split_branches])
    )
    is_within_upper = graph(
        "LessOrEqual", values, np.concatenate([branches.high for branches in split_branches])
    )
    is_taken = graph("Cast", graph("And", is_above_lower, is_within_upper), to=DOUBLE)

    # A row that matches no branch of a split is divided among the branches.
    exclusive_sums, inclusive_sums = (
        graph("CumSum", is_taken, 1, exclusive=is_exclusive) for is_exclusive in (1, 0)
    )
    ends = branch_counts.cumsum()
    is_unmatched = graph(
        "Equal",
        graph("Gather", exclusive_sums, (ends - branch_counts).repeat(branch_counts), axis=1),
        graph("Gather", inclusive_sums, (ends - 1).repeat(branch_counts), axis=1),
    )
    table_widths = np.array([branches.fractions.shape[1] for branches in split_branches]).repeat(
        branch_counts
    )
    n_fractional_rows = graph(
        "Cast", graph("Mul", row_fractions, MAX_FRACTIONAL_ROWS * _ROUNDING_FACTOR), to=INT64
    )
    n_fractional_rows = graph("Min", graph("Max", n_fractional_rows, 1), table_widths)
    table = np.concatenate([branches.fractions.ravel() for branches in split_branches])
    fractions = graph(
        "Gather", table, graph("Add", n_fractional_rows, table_widths.cumsum() - table_widths - 1)
    )
    return graph("Mul", row_fractions, graph("Where", is_unmatched, fractions, is_taken))


def build_multiway_probabilities(
    graph: OnnxGraphBuilder, features: FeatureMatrixBuilder, tree: MultiwayPredictor
) -> str:
    """Add `tree` to `graph`, and return the name of its class probabilities."""
    matrix = features.build_matrix()
    records = tree.trees.arrays.nodes
    nodes = np.zeros(1, np.intp)
    is_missing = graph("IsNaN", graph("Gather", matrix, [0], axis=1))
    row_fractions = graph("Where", is_missing, 1.0, 1.0)  # A 1 for each row.
    probabilities = graph("MatMul", row_fractions, _compute_leaf_probabilities(tree, nodes))
    while len(split_indices := np.flatnonzero(records["child"][nodes])):
        splits = nodes[split_indices]
        column_indices = features.column_indices[records["test"][splits] >> FEATURE_SHIFT]
        split_branches = [_build_branches(tree, split) for split in splits.tolist()]
        split_fractions = graph("Gather", row_fractions, split_indices, axis=1)
        row_fractions = _propagate_fractions(
            graph, split_fractions, graph("Gather", matrix, column_indices, axis=1), split_branches
        )
        nodes = np.concatenate([branches.nodes for branches in split_branches])
        probabilities = graph(
            "Add",
            probabilities,
            graph("MatMul", row_fractions, _compute_leaf_probabilities(tree, nodes)),
        )
    return graph("Min", probabilities, 1.0)
