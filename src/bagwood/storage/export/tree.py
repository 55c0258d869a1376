"""One tree in exportable form: the model's column and class indices, and category lists."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bagwood.engine.tree.trees import Trees
from bagwood.estimators.tree.sklearn_tree import compute_values_by_output
from bagwood.kernels.tree.category_orders import list_category_ranks
from bagwood.kernels.tree.layout import (
    CATEGORY_LIST_SPLIT,
    CATEGORY_RANK_SPLIT,
    FEATURE_SHIFT,
    MISSING_RIGHT,
    SPLIT_TYPE_MASK,
)


class SplitCategoryLists(NamedTuple):
    """For each node, the categories that take the opposite branch to a missing value.

    A category that the tree or the model never saw therefore needs no entry. Each list is a range
    of one array, so the total size is known before the lists are materialized.
    """

    categories: NDArray[np.intp]
    starts: NDArray[np.intp]
    sizes: NDArray[np.intp]

    def concatenate_lists(self, nodes: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return the lists of `nodes`, concatenated."""
        sizes = self.sizes[nodes]
        offsets = self.starts[nodes] - (sizes.cumsum() - sizes)
        return self.categories[np.arange(sizes.sum()) + offsets.repeat(sizes)]


@dataclass(frozen=True)
class ExportTree:
    """A binary tree. A bagged tree may have a subset of the columns, categories and classes."""

    source_tree: Trees
    criterion: str
    columns: NDArray[np.intp]  # The model's index for each of the tree's columns.
    classes: NDArray[np.intp] | None = None  # Likewise for classes. None means all classes.
    # Likewise for categories. The keys are the model's column indices.
    category_maps: Mapping[int, NDArray] = field(default_factory=dict)

    @property
    def nodes(self) -> NDArray:
        return self.source_tree.arrays.nodes

    @property
    def is_split(self) -> NDArray[np.bool_]:
        return self.nodes["child"] > 0

    @property
    def is_categorical(self) -> NDArray[np.bool_]:
        return self.nodes["test"] & SPLIT_TYPE_MASK > 0

    @property
    def missing_right(self) -> NDArray[np.bool_]:
        return self.nodes["test"] & MISSING_RIGHT > 0

    @property
    def left(self) -> NDArray[np.intp]:
        """The index of each split's left child. The right child is the next node."""
        return np.arange(len(self.nodes)) + self.nodes["child"]

    @property
    def features(self) -> NDArray[np.intp]:
        """The model's column that each node tests, or -1 at a leaf."""
        local_features = (self.nodes["test"] >> FEATURE_SHIFT).clip(0)
        return np.where(self.is_split, self.columns[local_features], -1)

    def compute_node_values(
        self, n_classes: int, votes: bool
    ) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """Return node values, shaped (n_nodes, n_outputs, n_classes), and node row counts."""
        values, row_counts = compute_values_by_output(self.source_tree, votes)
        if self.classes is None:
            return values, row_counts
        expanded_values = np.zeros((len(values), 1, n_classes))
        expanded_values[..., self.classes] = values
        return expanded_values, row_counts

    def list_category_orders(
        self,
    ) -> list[tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.intp]]]:
        """Return (splits, ordered categories, left counts) for each column with a category order.

        A split's left count is how many of those categories go left. Categories that the tree never
        saw are omitted.
        """
        is_ordered = self.nodes["test"] & SPLIT_TYPE_MASK == CATEGORY_RANK_SPLIT
        orders = []
        local_features = self.nodes["test"] >> FEATURE_SHIFT
        for feature in np.unique(local_features[is_ordered]).tolist():
            splits = np.flatnonzero(is_ordered & (local_features == feature))
            category_ranks = np.empty(self.source_tree.n_levels[feature])
            list_category_ranks(
                self.source_tree.arrays,
                int(self.source_tree.categories.categorical_index[feature]),
                category_ranks,
            )
            order = category_ranks.argsort()[: np.count_nonzero(category_ranks == category_ranks)]
            left_counts = category_ranks[order].searchsorted(
                self.nodes["value"][splits], side="right"
            )
            orders.append(
                (splits, self._remap_categories(self.columns[feature], order), left_counts)
            )
        return orders

    def build_category_lists(self, but_for: Collection[int] = ()) -> SplitCategoryLists:
        """Return each node's category list. It is empty for ordered splits on columns `but_for`."""
        range_starts, range_ends, boundaries = np.zeros((3, len(self.nodes)), np.intp)
        category_arrays = [np.empty(0, np.intp)]
        entry_count = 0
        features = self.features
        for splits, categories, left_counts in self.list_category_orders():
            if features[splits[0]] not in but_for:
                range_starts[splits] = entry_count
                boundaries[splits] = entry_count + left_counts
                range_ends[splits] = entry_count = entry_count + len(categories)
                category_arrays.append(categories)
        self._restrict_rank_ranges(range_starts, range_ends, boundaries)
        boundaries = boundaries.clip(range_starts, range_ends)
        missing_right = self.missing_right
        starts, ends = np.where(missing_right, (range_starts, boundaries), (boundaries, range_ends))
        category_data = self.source_tree.arrays.words
        for split in np.flatnonzero(
            self.nodes["test"] & SPLIT_TYPE_MASK == CATEGORY_LIST_SPLIT
        ).tolist():
            first_entry = int(self.nodes["value"][split]) + 1
            entries = category_data[
                first_entry : first_entry + category_data[first_entry - 1]
            ].astype(np.intp)
            categories = entries[entries & 1 != missing_right[split]] >> 1
            category_arrays.append(self._remap_categories(features[split], categories))
            starts[split], ends[split] = entry_count, entry_count + len(categories)
            entry_count += len(categories)
        return SplitCategoryLists(np.concatenate(category_arrays), starts, (ends - starts).clip(0))

    def _restrict_rank_ranges(
        self, range_starts: NDArray, range_ends: NDArray, boundaries: NDArray
    ) -> None:
        """Restrict each split's range, in place, to the categories that reach it."""
        splits = np.flatnonzero(self.is_split)
        left_children = self.left
        parents = np.zeros(len(left_children), np.intp)
        features = self.nodes["test"] >> FEATURE_SHIFT
        parents[left_children[splits]] = parents[left_children[splits] + 1] = splits
        nodes = path_nodes = np.flatnonzero(range_ends)
        while len(nodes):
            ancestors = parents[path_nodes]
            is_same_feature = (features[ancestors] == features[nodes]) & (path_nodes > 0)
            went_left = left_children[ancestors] == path_nodes
            np.minimum.at(
                range_ends,
                nodes[is_same_feature & went_left],
                boundaries[ancestors[is_same_feature & went_left]],
            )
            np.maximum.at(
                range_starts,
                nodes[is_same_feature & ~went_left],
                boundaries[ancestors[is_same_feature & ~went_left]],
            )
            nodes = nodes[ancestors > 0]
            path_nodes = ancestors[ancestors > 0]

    def _remap_categories(self, column: int, categories: NDArray[np.intp]) -> NDArray[np.intp]:
        return (
            self.category_maps[column][categories] if column in self.category_maps else categories
        )
