"""`Trees`, the format of every fitted tree, and functions that build and concatenate it."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagwood.engine.tree.kernel_arguments import find_categorical_columns, to_read_only
from bagwood.kernels.tree.impurity import BinaryTreeArrays
from bagwood.kernels.tree.layout import (
    CATEGORY_LIST_SPLIT,
    CATEGORY_ORDER,
    FIRST_NODE,
    LEAF_ENTRY,
    N_STARTS,
    NODE_ANNOTATION,
    CategoricalColumns,
    TreeArrays,
)
from bagwood.kernels.tree.node_statistics import compute_preorder_ids

_CAPACITY_MARGIN = 1.05


@dataclass(frozen=True)
class Trees:
    """Fitted trees in a few flat arrays, whose record types `kernels/tree/layout.py` defines.

    A split sends a row to its first child if the row's value is at most the node's threshold, and
    otherwise to the next child. A set of categories is a threshold on their ranks in the tree's
    category order.

    A leaf's value is its mean target, or with two classes the probability of the second. With more
    classes, it is the class of a pure leaf, or else `-1 - i`, where `i` is the index of the leaf's
    first (column, value) entry in `arrays.shares`. With several outputs it is always `-1 - i`.

    Attributes
    ----------
    arrays : TreeArrays
    n_levels : ndarray of shape (n_features,)
        Each feature's number of categories, as in the `Table` that the trees were grown on.
    n_classes : int
        Summed over all outputs. 0 for regression.
    output_starts : tuple of int
        Each output's first column in a prediction, and the end of the last. Empty for one output.
    """

    arrays: TreeArrays
    n_levels: NDArray[np.intp]
    n_classes: int
    output_starts: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.arrays.starts) - 1

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.arrays, self.n_levels, self.n_classes, self.output_starts)

    def __post_init__(self) -> None:
        # Loaded arrays may be read-only or byte-swapped. Normalize them to one kernel signature.
        native_arrays = (
            array.astype(array.dtype.newbyteorder("="), copy=False) for array in self.arrays
        )
        object.__setattr__(self, "arrays", TreeArrays(*map(to_read_only, native_arrays)))

    @functools.cached_property
    def categories(self) -> CategoricalColumns:
        return find_categorical_columns(self.n_levels)

    @functools.cached_property
    def has_category_lists(self) -> bool:
        """Whether any split has a list of categories instead of a threshold on their ranks."""
        tests = self.arrays.nodes["test"]
        return bool(
            self.categories.n_categorical and np.bitwise_or.reduce(tests) & CATEGORY_LIST_SPLIT
        )

    @functools.cached_property
    def max_nodes(self) -> int:
        """The number of nodes in the largest tree."""
        return int(np.diff(self.node_starts).max())

    @functools.cached_property
    def mean_depth(self) -> float:
        """The mean leaf depth of the training rows, used to estimate the cost of a traversal."""
        weights = self.arrays.weights
        roots = self.node_starts[:-1]
        with np.errstate(all="ignore"):  # A loaded model may contain arbitrary weights.
            depths = np.add.reduceat(weights, roots) / weights[roots] - 1
        return float(np.fmin(np.fmax(depths, 0), self.max_nodes).sum() / len(roots))

    @property
    def n_outputs(self) -> int:
        return max(len(self.output_starts) - 1, 1)

    @functools.cached_property
    def n_value_columns(self) -> int:
        """The number of values in one tree's prediction. It is 1 for binary classification."""
        if self.output_starts:
            return self.output_starts[-1]
        return self.n_classes if self.n_classes > 2 else 1

    @property
    def node_starts(self) -> NDArray[np.intp]:
        """The index of each tree's first node, followed by the total number of nodes."""
        return self.arrays.starts[:, FIRST_NODE]

    @property
    def node_ids(self) -> NDArray[np.int32]:
        """scikit-learn's id for each node within its tree. All splits must be binary."""
        return self._node_ids_and_depths[0]

    @property
    def depths(self) -> NDArray[np.int32]:
        """The depth of each node. All splits must be binary."""
        return self._node_ids_and_depths[1]

    @functools.cached_property
    def _node_ids_and_depths(self) -> NDArray[np.int32]:
        ids_and_depths = np.empty((2, len(self.arrays.nodes)), np.int32)
        compute_preorder_ids(self.arrays, *ids_and_depths)
        return ids_and_depths

    def get_tree_arrays(self, tree_index: int) -> TreeArrays:
        """Return views of the arrays of the tree at `tree_index`."""
        arrays = self.arrays
        starts = self.arrays.starts[tree_index : tree_index + 2]
        node_slice, entry_slice, category_slice, annotation_slice = map(
            slice, *starts.tolist(), strict=True
        )
        n_orders = len(arrays.orders) // len(self)
        return TreeArrays(
            arrays.nodes[node_slice],
            arrays.weights[node_slice],
            arrays.shares[entry_slice],
            arrays.orders[tree_index * n_orders : (tree_index + 1) * n_orders],
            arrays.words[category_slice],
            arrays.notes[annotation_slice],
            starts - starts[0],
        )

    def tree(self, tree_index: int) -> tuple[NDArray, NDArray, NDArray]:
        """Return the nodes, node weights and leaf entries of the tree at `tree_index`."""
        return self.get_tree_arrays(tree_index)[:3]

    def get_annotated_tree(self, tree_index: int) -> BinaryTreeArrays:
        """Return one tree's nodes, node weights, leaf entries and node annotations."""
        arrays = self.get_tree_arrays(tree_index)
        return BinaryTreeArrays(arrays.nodes, arrays.weights, arrays.shares, arrays.notes)

    def select_trees(self, tree_indices: Sequence[int]) -> Trees:
        """Return the trees at `tree_indices`. A single tree is a view of these arrays."""
        tree_arrays = [self.get_tree_arrays(tree_index) for tree_index in tree_indices]
        return replace(
            self,
            arrays=tree_arrays[0]
            if len(tree_arrays) == 1
            else concatenate_tree_arrays(tree_arrays, len(tree_arrays)),
        )

    def concatenate(self, *others: Trees) -> Trees:
        """Return these trees followed by `others`, which have the same features and classes."""
        tree_arrays = [trees.arrays for trees in (self, *others)]
        return replace(
            self, arrays=concatenate_tree_arrays(tree_arrays, len(self) + sum(map(len, others)))
        )


def make_single_tree_arrays(
    nodes: NDArray, weights: Any = None, leaf_entries: Any = None, annotations: Any = None
) -> TreeArrays:
    """Return the arrays of one tree, without category orders. `weights` defaults to ones."""
    weights = np.ones(len(nodes)) if weights is None else weights
    leaf_entries = np.empty(0, LEAF_ENTRY) if leaf_entries is None else leaf_entries
    annotations = np.empty(0, NODE_ANNOTATION) if annotations is None else annotations
    starts = np.array([[0] * N_STARTS, [len(nodes), len(leaf_entries), 0, len(annotations)]])
    return TreeArrays(
        nodes,
        weights,
        leaf_entries,
        np.empty(0, CATEGORY_ORDER),
        np.empty(0, np.uint32),
        annotations,
        starts,
    )


def trim_tree_arrays(forest: TreeArrays) -> TreeArrays:
    """Return views of the arrays of `forest`, without their unused capacity."""
    n_nodes, n_leaf_entries, n_category_words, n_annotations = forest.starts[-1]
    return forest._replace(
        nodes=forest.nodes[:n_nodes],
        weights=forest.weights[:n_nodes],
        shares=forest.shares[:n_leaf_entries],
        words=forest.words[:n_category_words],
        notes=forest.notes[:n_annotations],
    )


def concatenate_tree_arrays(
    batches: Iterable[TreeArrays],
    n_trees: int,
    progress: Callable[[int], object] = lambda n_trees: None,
) -> TreeArrays:
    """Concatenate `batches`, which contain `n_trees` trees in total, as they are produced.

    Collecting them first would double the model's memory. The capacity is extrapolated from the
    trees so far, and pages that are never written use no physical memory. `progress` is called
    with the number of trees in each batch.
    """
    starts = np.zeros((n_trees + 1, N_STARTS), np.intp)
    output_arrays: list[NDArray] = []
    lengths = [0] * (len(TreeArrays._fields) - 1)
    n_done = 0
    for *arrays, batch_starts in batches:
        first_tree = n_done
        n_done = n_done + len(batch_starts) - 1
        progress(n_done - first_tree)
        starts[first_tree : n_done + 1] = starts[first_tree] + batch_starts
        for field_index, array in enumerate(arrays):
            start = lengths[field_index]
            lengths[field_index] = lengths[field_index] + len(array)
            estimated_length = int(lengths[field_index] * n_trees / n_done * _CAPACITY_MARGIN)
            if first_tree == 0:
                output_arrays.append(np.empty(2 * estimated_length, array.dtype))
            elif lengths[field_index] > len(output_arrays[field_index]):
                output_arrays[field_index].resize(estimated_length, refcheck=False)
            # Copy as bytes, because NumPy copies records field by field.
            output_arrays[field_index][start : lengths[field_index]].view(np.uint8)[:] = array.view(
                np.uint8
            )
    for array, length in zip(output_arrays, lengths, strict=True):
        array.resize(length, refcheck=False)
    return TreeArrays._make([*output_arrays, starts])
