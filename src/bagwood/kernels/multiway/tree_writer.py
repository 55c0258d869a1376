"""Write a finished ID3 or C4.5 tree to `TreeArrays` in breadth-first order."""

from typing import Any

import numpy as np

from bagwood.kernels.jit.decorators import inline_function, kernel
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D
from bagwood.kernels.multiway.histogram import compute_weight_and_errors, load_node_rows
from bagwood.kernels.multiway.state import MultiwayContext, MultiwayStacks, NodeWorkspace
from bagwood.kernels.tree.layout import (
    FEATURE_SHIFT,
    FIRST_LEAF_ENTRY,
    FIRST_NODE,
    FIRST_WORD,
    MISSING_RIGHT,
    MULTIWAY_SPLIT,
    N_STARTS,
    ROW_COUNT_SHIFT,
    TreeArrays,
)


@inline_function
def _encode_leaf_value(
    workspace: NodeWorkspace,
    n_leaf_classes: int,
    n_classes: int,
    tree: TreeArrays,
    end_offsets: Pointer,
) -> float:
    """Return the encoded `value` of the leaf whose classes are loaded in `workspace`.

    That is the label of a pure leaf, or else the probability of class 1 if `n_classes` is 2.
    Otherwise, append the class probabilities to `tree.shares`, majority class first, and return -1
    minus the index of the first entry.
    """
    classes = workspace.classes
    weight = compute_weight_and_errors(workspace, n_leaf_classes)[0]
    if n_leaf_classes == 1:
        return float(classes[0].label)
    if n_classes == 2:
        return classes[workspace.class_positions[1]].weight / weight
    majority_position = 0
    first_entry = end_offsets[FIRST_LEAF_ENTRY]
    for k in range(n_leaf_classes):
        class_totals = classes[k]
        majority_totals = classes[majority_position]
        if class_totals.weight > majority_totals.weight or (
            class_totals.weight == majority_totals.weight
            and class_totals.label < majority_totals.label
        ):
            majority_position = k
    for k in range(n_leaf_classes):
        leaf_entry = tree.shares[first_entry + k]
        class_totals = classes[(majority_position + k) % n_leaf_classes]
        leaf_entry.column, leaf_entry.value = class_totals.label, class_totals.weight / weight
        leaf_entry.remaining = n_leaf_classes - 1 - k
    end_offsets[FIRST_LEAF_ENTRY] += n_leaf_classes
    return -1.0 - first_entry


@inline_function
def _write_split(
    source_node: Any, children: Pointer, node: Any, is_categorical: bool, tree: TreeArrays
) -> None:
    """Write the split of `source_node` to `node`, and its category list, if any, to `tree`."""
    end_offsets = tree.starts + N_STARTS
    node.test = source_node.feature << FEATURE_SHIFT | source_node.test
    if not is_categorical:
        node.value = source_node.value
        node.test |= MISSING_RIGHT * (children[1].weight >= children[0].weight)
        return
    node.value, node.test = end_offsets[FIRST_WORD], node.test | MULTIWAY_SPLIT
    category_data = tree.words + end_offsets[FIRST_WORD]
    category_data[0] = source_node.n_children
    for child_offset in range(source_node.n_children):
        category_data[1 + child_offset] = children[child_offset].branch - 1
    end_offsets[FIRST_WORD] += 1 + source_node.n_children


@kernel
def write_multiway_tree(
    context: MultiwayContext,
    stacks: MultiwayStacks,
    workspace: NodeWorkspace,
    n_classes: int,
    queue: Array1D[np.int64],
    tree: TreeArrays,
    decreases: Array1D[np.float64],
) -> int:
    """Fill `tree` with the finished tree in `stacks`, and return its depth.

    `tree.starts` must be zero. `queue` is a buffer with an element per node. Each split's decrease
    in weighted entropy is added to its feature's element of `decreases`, shape (n_features,).
    """
    context, stacks, workspace, queue, tree, decreases = to_pointers(
        (context, stacks, workspace, queue, tree, decreases)
    )
    end_offsets = tree.starts + N_STARTS
    queue[0] = 0
    node_id = 0
    n_nodes = 1
    depth = 0
    depth_end = 1
    while node_id < n_nodes:
        if node_id == depth_end:
            depth = depth + 1
            depth_end = n_nodes
        source_node = stacks.drafts[queue[node_id]]
        node = tree.nodes[node_id]
        tree.weights[node_id] = source_node.weight
        if source_node.n_children:
            children = stacks.drafts + source_node.first_child
            decrease = source_node.information
            _write_split(
                source_node, children, node, context.n_levels[source_node.feature] > 0, tree
            )
            node.child = n_nodes - node_id
            for child_offset in range(source_node.n_children):
                queue[n_nodes + child_offset] = source_node.first_child + child_offset
                decrease -= children[child_offset].information
            n_nodes += source_node.n_children
            decreases[source_node.feature] += max(decrease, 0.0)
        else:
            row_count = source_node.stop - source_node.start
            n_leaf_classes = load_node_rows(
                context, workspace, stacks.settled + source_node.start, row_count, 0
            )
            node.value = _encode_leaf_value(workspace, n_leaf_classes, n_classes, tree, end_offsets)
            node.test = -row_count << ROW_COUNT_SHIFT
            node.child = 0
        node_id += 1
    end_offsets[FIRST_NODE] = n_nodes
    return depth
