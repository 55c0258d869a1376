"""Select which of a tree's splits to keep, and collapse the others into leaves.

Best-first selection applies `max_leaf_nodes` and `min_impurity_decrease`. Minimal cost-complexity
pruning applies `ccp_alpha`. A split's *decrease* is its weighted impurity decrease.
"""

from typing import Annotated, NamedTuple

import numpy as np

from bagwood.kernels.criteria.growth_context import TreeWriter
from bagwood.kernels.criteria.leaf_values import (
    append_annotation,
    commit_leaf_entries,
    encode_impure_leaf,
)
from bagwood.kernels.jit.decorators import inline_function, kernel
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D
from bagwood.kernels.tree.impurity import (
    BinaryTreeArrays,
    ImpurityCriterion,
    count_leaf_entries,
    get_leaf_entry,
    has_value_annotations,
)
from bagwood.kernels.tree.layout import (
    FIRST_LEAF_ENTRY,
    FIRST_NODE,
    NO_COLUMN,
    NODE,
    ROW_COUNT_SHIFT,
)


class NodeHeap(NamedTuple):
    """A binary max-heap of node indices by priority. Its capacity is the tree's node count."""

    priorities: Array1D[np.float64]
    node_ids: Array1D[np.int64]


@inline_function
def _push_node(heap: NodeHeap, heap_size: int, priority: float, node_id: int) -> int:
    """Insert `node_id` with `priority`, and return the new heap size."""
    position = heap_size
    while position and heap.priorities[position - 1 >> 1] < priority:
        parent = position - 1 >> 1
        heap.priorities[position], heap.node_ids[position] = (
            heap.priorities[parent],
            heap.node_ids[parent],
        )
        position = parent
    heap.priorities[position] = priority
    heap.node_ids[position] = node_id
    return heap_size + 1


@inline_function
def _pop_node(heap: NodeHeap, heap_size: int) -> int:
    """Remove the entry with the highest priority, and return the new heap size."""
    heap_size = heap_size - 1
    position = 0
    while 2 * position + 1 < heap_size:
        child = 2 * position + 1
        child += heap.priorities[child + 1] > heap.priorities[child]
        if not heap.priorities[child] > heap.priorities[heap_size]:
            break
        heap.priorities[position], heap.node_ids[position] = (
            heap.priorities[child],
            heap.node_ids[child],
        )
        position = child
    heap.priorities[position], heap.node_ids[position] = (
        heap.priorities[heap_size],
        heap.node_ids[heap_size],
    )
    return heap_size


@kernel
def select_best_first_splits(
    nodes: Annotated[Array1D, NODE],
    decreases: Array1D[np.float64],
    min_decrease: float,
    max_splits: int,
    heap: NodeHeap,
    is_kept: Array1D[np.bool_],
) -> None:
    """Set `is_kept` for the splits that best-first growth would make.

    Growth stops after `max_splits` splits, and skips those whose decrease is below `min_decrease`.
    `nodes`, `decreases` and `is_kept` are (n_nodes,). `is_kept` is false on entry.
    """
    is_limited = 2 * max_splits + 1 < len(nodes)
    nodes, decreases, heap, is_kept = to_pointers((nodes, decreases, heap, is_kept))
    heap_size = _push_node(heap, 0, 0.0, 0)
    while heap_size and max_splits:
        node_id = heap.node_ids[0]
        heap_size = _pop_node(heap, heap_size)
        if nodes[node_id].child and not decreases[node_id] < min_decrease:
            is_kept[node_id], max_splits, left_id = (
                True,
                max_splits - 1,
                node_id + nodes[node_id].child,
            )
            for child_id in range(left_id, left_id + 2):
                # Without a limit, order is irrelevant, and equal priorities avoid sifting.
                if nodes[child_id].child:
                    heap_size = _push_node(
                        heap, heap_size, decreases[child_id] if is_limited else 0.0, child_id
                    )


@inline_function
def _find_group_root(group_roots: Pointer, node_id: int) -> int:
    """Return the root of the group of `node_id`, by union-find with path halving."""
    while group_roots[node_id] != node_id:
        group_roots[node_id] = group_roots[group_roots[node_id]]
        node_id = group_roots[node_id]
    return node_id


@kernel
def find_weakest_links(
    nodes: Annotated[Array1D, NODE],
    is_kept: Array1D[np.bool_],
    decrease_sums: Array1D[np.float64],
    heap: NodeHeap,
    workspace: Array2D[np.int64],
    alphas: Array1D[np.float64],
) -> None:
    """Compute the alpha at which cost-complexity pruning removes each kept split.

    Splits are removed in connected groups, when alpha reaches the group's mean decrease. A group is
    final once it has an alpha. The non-final group with the largest mean merges into its parent's
    group, or becomes final if that group is final. The total time is O(n log n).

    - `nodes`, `is_kept`: (n_nodes,).
    - `decrease_sums`: (n_nodes,). On entry, the decreases. On return, each group's total at its
      root, and 0 at its other splits.
    - `workspace`: (3, n_nodes). On return, row 0 contains the root of each split's group.
    - `alphas`: (n_nodes,), output. It is -1 on entry.
    """
    n_nodes = len(nodes)
    nodes, is_kept, decrease_sums, heap, group_roots, alphas = to_pointers(
        (nodes, is_kept, decrease_sums, heap, workspace, alphas)
    )
    parents = group_roots + n_nodes
    group_sizes = group_roots + 2 * n_nodes
    heap_size = 0
    for node_id in range(n_nodes):
        group_roots[node_id] = node_id
        group_sizes[node_id] = 1
        if is_kept[node_id]:
            parents[node_id + nodes[node_id].child] = parents[
                node_id + nodes[node_id].child + 1
            ] = node_id
            heap_size = _push_node(heap, heap_size, decrease_sums[node_id], node_id)
    while heap_size:
        node_id = heap.node_ids[0]
        heap_size = _pop_node(heap, heap_size)
        # Skip stale entries. Merging never lowers a group's mean, so its newest entry is first.
        if group_roots[node_id] != node_id or alphas[node_id] >= 0:
            continue
        parent_root = _find_group_root(group_roots, parents[node_id]) if node_id else node_id
        if parent_root == node_id or alphas[parent_root] >= 0:
            alphas[node_id] = min(
                decrease_sums[node_id] / group_sizes[node_id],
                alphas[parent_root] if node_id else np.inf,
            )
        else:
            group_roots[node_id], group_sizes[parent_root] = (
                parent_root,
                group_sizes[parent_root] + group_sizes[node_id],
            )
            decrease_sums[parent_root] = decrease_sums[parent_root] + decrease_sums[node_id]
            decrease_sums[node_id] = 0
            heap_size = _push_node(
                heap, heap_size, decrease_sums[parent_root] / group_sizes[parent_root], parent_root
            )
    for node_id in range(n_nodes):
        group_roots[node_id] = _find_group_root(group_roots, node_id)
        alphas[node_id] = alphas[group_roots[node_id]]


@inline_function
def _average_subtree_leaves(
    tree: BinaryTreeArrays, n_value_columns: int, root_id: int, stack: Pointer, means: Pointer
) -> int:
    """Set `means` to the weighted mean of the leaves under `root_id`. Return their row count."""
    for column in range(n_value_columns):
        means[column] = 0
    stack[0] = root_id
    stack_size = 1
    row_count = 0
    while stack_size:
        node_id = stack[stack_size - 1]
        node = tree.nodes[node_id]
        if node.child:
            stack[stack_size - 1], stack[stack_size] = (
                node_id + node.child,
                node_id + node.child + 1,
            )
            stack_size += 1
            continue
        stack_size = stack_size - 1
        row_count = row_count - (node.test >> ROW_COUNT_SHIFT)
        for entry_index in range(count_leaf_entries(tree, n_value_columns, node)):
            column, value = get_leaf_entry(tree, n_value_columns, node, entry_index)
            means[column] += value * (tree.weights[node_id] / tree.weights[root_id])
    return row_count


@inline_function
def _encode_leaf_value(writer: TreeWriter, measure: ImpurityCriterion, values: Pointer) -> float:
    """Return the encoded value of a leaf with `values`, appending any leaf entries to `writer`."""
    if measure.n_value_columns == 1:
        return min(values[0], 1.0) if measure.is_classification else values[0]
    entries = writer.leaf_entries + writer.used_counts[FIRST_LEAF_ENTRY]
    entry_count = 0
    for column in range(measure.n_value_columns):
        if values[column] or not measure.is_classification:
            entries[entry_count].column, entries[entry_count].value = column, values[column]
            entry_count += 1
    if measure.n_outputs > 1:
        return commit_leaf_entries(writer, entry_count)
    return (
        float(entries[0].column)
        if entry_count == 1
        else encode_impure_leaf(writer, measure.n_value_columns, entry_count, 1.0)
    )


@kernel
def copy_pruned_tree(
    tree: BinaryTreeArrays,
    measure: ImpurityCriterion,
    is_kept: Array1D[np.bool_],
    impurities: Array1D[np.float64],
    workspace: Array2D[np.int64],
    leaf_values: Array1D[np.float64],
    writer: TreeWriter,
) -> None:
    """Copy `tree` to `writer`, collapsing each split that is not kept into a leaf.

    - `is_kept`: (n_nodes,). The parent of a kept split must be kept.
    - `impurities`: (n_nodes,).
    - `workspace`: (3, n_nodes), filled with -1 on entry.
    - `leaf_values`: (n_value_columns,), a temporary buffer.
    """
    n_nodes = len(tree.nodes)
    n_annotations = len(tree.annotations)
    tree, is_kept, impurities, new_ids, leaf_values, writer = to_pointers(
        (tree, is_kept, impurities, workspace, leaf_values, writer)
    )
    first_annotation = new_ids + n_nodes
    stack = new_ids + 2 * n_nodes
    has_annotated_values = has_value_annotations(tree, n_annotations)
    new_ids[0] = n_new_nodes = 0
    for node_id in range(n_nodes):
        if new_ids[node_id] >= 0:
            new_ids[node_id] = n_new_nodes
            n_new_nodes = n_new_nodes + 1
        if is_kept[node_id]:
            new_ids[node_id + tree.nodes[node_id].child] = new_ids[
                node_id + tree.nodes[node_id].child + 1
            ] = 0
    writer.used_counts[FIRST_NODE] = n_new_nodes
    for annotation_index in range(n_annotations * has_annotated_values):
        annotation = tree.annotations[annotation_index]
        first_annotation[annotation.node] = annotation_index - annotation.column
        if new_ids[annotation.node] >= 0:
            append_annotation(
                writer,
                new_ids[annotation.node],
                annotation.column,
                annotation.value,
                annotation.impurity,
            )
    for node_id in range(n_nodes):
        if new_ids[node_id] < 0:
            continue
        old_node = tree.nodes[node_id]
        new_node = writer.nodes[new_ids[node_id]]
        writer.weights[new_ids[node_id]] = tree.weights[node_id]
        if is_kept[node_id]:
            new_node.value, new_node.test = old_node.value, old_node.test
            new_node.child = new_ids[node_id + old_node.child] - new_ids[node_id]
            continue
        new_node.test = (
            -_average_subtree_leaves(tree, measure.n_value_columns, node_id, stack, leaf_values)
            << ROW_COUNT_SHIFT
        )
        new_node.child = 0
        for column in range(measure.n_value_columns * has_annotated_values):
            leaf_values[column] = tree.annotations[first_annotation[node_id] + column].value
        new_node.value = _encode_leaf_value(writer, measure, leaf_values)
        if impurities[node_id] > 0 and not (has_annotated_values or measure.is_classification):
            append_annotation(writer, new_ids[node_id], NO_COLUMN, 0.0, impurities[node_id])
