"""A shallow, balanced tree that partitions a large table's rows (Gieseke and Igel 2018).

Its leaves are the *buckets*, on which subtrees are grown independently. A tree has only one order
for each categorical feature, so the orders are computed first, as *category ranks*, which the top
tree then treats as numeric values.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bagwood.data import Table
from bagwood.engine.grower.forest import compute_category_ranks, grow_forest
from bagwood.engine.prediction.predict import find_leaves
from bagwood.engine.sampling.sampler import SimpleSampler
from bagwood.engine.sampling.seeds import Seeds
from bagwood.engine.tree.kernel_arguments import find_categorical_columns
from bagwood.engine.tree.parameters import TrainingTarget, TreeParameters
from bagwood.engine.tree.trees import Trees, make_single_tree_arrays
from bagwood.kernels.ranking.ranked_table import MISSING_KEY
from bagwood.kernels.tree.layout import FEATURE_SHIFT, NODE

_MAX_UNSPLIT_SAMPLE_ROWS = 32  # A node is split only if it has more rows of the sample than this.
_MIN_CHILD_FRACTION = 1 / 4  # The minimum fraction of a node's rows in each child.
_MAX_UNBALANCED_DEPTH = 16
_MIN_UNBALANCED_CHILD_ROWS = 5
_FALLBACK_CHILD_FRACTIONS = 1 / 4, 1 / 16, 1 / 64


def compute_complete_category_ranks(
    table: Table, target: TrainingTarget, parameters: TreeParameters, seeds: NDArray[np.uint64]
) -> NDArray[np.int32]:
    """Return category ranks for each of `seeds`, computed from the sample in `table`.

    Categories that are not in the sample also get ranks.
    """
    category_ranks, is_random_order = compute_category_ranks(table, target, parameters, seeds)
    slot_starts = find_categorical_columns(table.n_levels).first_slot
    for tree_ranks, tree_is_random, seed in zip(
        category_ranks, is_random_order, seeds.tolist(), strict=True
    ):
        rng = np.random.default_rng(seed)
        for categorical_index, is_random in enumerate(tree_is_random):
            feature_ranks = tree_ranks[
                slot_starts[categorical_index] + 1 : slot_starts[categorical_index + 1]
            ]
            is_unseen = feature_ranks == MISSING_KEY
            sort_keys = feature_ranks.astype(np.float64)
            # In an order by target, unseen categories are ranked in the middle.
            jitter_range = feature_ranks.max() + 1 if is_random else 1
            sort_keys[is_unseen] = (feature_ranks.max() + 1) / 2 + jitter_range * rng.uniform(
                -0.5, 0.5, is_unseen.sum()
            )
            feature_ranks[sort_keys.argsort(kind="stable")] = np.arange(1, len(feature_ranks) + 1)
    return category_ranks


def _encode_categories_as_ranks(table: Table, category_ranks: NDArray[np.int32]) -> Table:
    """Return `table` with all features numeric: each category code is replaced by its rank."""
    categories = find_categorical_columns(table.n_levels)
    if not categories.n_categorical:
        return table
    values = table.values.copy(order="K")
    rank_lookup = np.where(category_ranks == MISSING_KEY, np.nan, category_ranks)
    for feature, slot_start in zip(categories.features, categories.first_slot, strict=False):
        values[:, feature] = rank_lookup[
            np.nan_to_num(values[:, feature], nan=-1).astype(np.intp) + slot_start + 1
        ]
    return Table(values, np.zeros_like(table.n_levels), table.names)


def _fit_stump(
    table: Table,
    target: TrainingTarget,
    parameters: TreeParameters,
    seed: int,
    min_unbalanced_rows: int,
) -> Trees:
    """Return a balanced stump, fitted to `target` with the forest's split rule if possible.

    The fallback is a random target, because a bucket must be small even if it is pure. Unless
    `min_unbalanced_rows` is 0, the first attempt allows a child with only that many rows.
    """
    n_rows, n_features = table.values.shape
    noise = np.random.default_rng(seed).permutation(n_rows)
    output_sizes = np.diff(target.output_starts or (0, target.n_classes))
    random_values = (
        noise[:, None] % output_sizes
        if target.n_classes
        else noise[:, None] + np.ones(len(output_sizes))
    )
    random_target = replace(
        target,
        values=random_values.astype(target.values.dtype).reshape(target.values.shape),
        weights=(),
    )
    attempts = [
        (target, parameters.max_features, _MIN_CHILD_FRACTION),
        (target, n_features, _MIN_CHILD_FRACTION),
    ]
    if 0 < min_unbalanced_rows < _MIN_CHILD_FRACTION * n_rows:
        attempts.insert(0, (target, parameters.max_features, min_unbalanced_rows / n_rows))
    attempts += [
        (random_target, n_features, min_child_fraction)
        for min_child_fraction in _FALLBACK_CHILD_FRACTIONS
    ]
    for attempt_index, (attempt_target, max_features, min_child_fraction) in enumerate(attempts):
        stump_parameters = TreeParameters(
            parameters.criterion, parameters.random_splits, max_features, parameters.max_bins, 1
        )
        stump_parameters = replace(
            stump_parameters, min_rows_leaf=max(int(n_rows * min_child_fraction), 1)
        )
        seeds = Seeds.from_seed(seed + attempt_index, 1)
        stump = grow_forest(
            table, attempt_target, SimpleSampler(n_rows, None, None), stump_parameters, seeds, 1
        )
        if len(stump.arrays.nodes) > 1:
            break
    return stump


@dataclass(frozen=True)
class TopTree:
    """A tree whose leaves are buckets, with the category ranks that its thresholds refer to."""

    trees: Trees  # A single tree, whose categorical features are encoded as their ranks.
    category_ranks: NDArray[np.int32]
    depths: NDArray[np.intp]  # (n_nodes,)

    @classmethod
    def from_sample(
        cls,
        table: Table,
        target: TrainingTarget,
        parameters: TreeParameters,
        sample_fraction: float,
        bucket_rows: int,
        seed: int,
    ) -> TopTree:
        """Grow a top tree on `table`, a sample with `sample_fraction` of all rows.

        `bucket_rows` is the intended maximum number of rows of the full table in a bucket.
        """
        # If the number of splits is limited, their gain matters more than balanced buckets.
        is_limited = parameters.max_depth or parameters.requires_pruning
        max_unbalanced_depth = (
            min(parameters.max_depth or _MAX_UNBALANCED_DEPTH, _MAX_UNBALANCED_DEPTH)
            if is_limited
            else 0
        )
        min_leaf_rows = max(
            parameters.min_rows_leaf * sample_fraction, parameters.min_weight_leaf * table.n_rows
        )
        min_unbalanced_rows = int(2 * min_leaf_rows) + _MIN_UNBALANCED_CHILD_ROWS
        category_ranks = compute_complete_category_ranks(
            table, target, parameters, np.array([seed], np.uint64)
        )[0]
        table = _encode_categories_as_ranks(table, category_ranks)
        rng = np.random.default_rng(seed)
        nodes = []
        queue = [(np.arange(table.n_rows), 0)]
        # Breadth-first: the loop appends to `queue`.
        for node_index, (rows, depth) in enumerate(queue):
            node_table = replace(table, values=table.values[rows])
            node_target = target.select_rows(rows)
            stump = None
            node_min_unbalanced_rows = min_unbalanced_rows if depth < max_unbalanced_depth else 0
            if len(rows) > max(bucket_rows * sample_fraction, _MAX_UNSPLIT_SAMPLE_ROWS):
                stump = _fit_stump(
                    node_table,
                    node_target,
                    parameters,
                    int(rng.integers(2**62)),
                    node_min_unbalanced_rows,
                )
            if stump is None or len(stump.arrays.nodes) == 1:
                nodes.append((0, -1 << FEATURE_SHIFT, 0))
                continue
            value, test, _ = stump.arrays.nodes[0].item()
            nodes.append((value, test, len(queue) - node_index))
            is_left = find_leaves(stump, node_table, 1)[:, 0] == 1
            queue += [(rows[is_left], depth + 1), (rows[~is_left], depth + 1)]
        depths = np.array([depth for _, depth in queue])
        return cls(
            Trees(make_single_tree_arrays(np.array(nodes, NODE)), table.n_levels, 0),
            category_ranks,
            depths,
        )

    @property
    def leaf_indices(self) -> NDArray[np.intp]:
        """The node index of each bucket."""
        return np.flatnonzero(self.trees.arrays.nodes["child"] == 0)

    def assign_buckets(self, table: Table) -> NDArray[np.intp]:
        """Return the bucket index of each row of `table`."""
        row_leaves = find_leaves(
            self.trees, _encode_categories_as_ranks(table, self.category_ranks), 1
        )
        return self.leaf_indices.searchsorted(row_leaves[:, 0])

    def copy_category_ranks(
        self, category_ranks: NDArray[np.int32], n_categories: NDArray[np.intp]
    ) -> None:
        """Copy this tree's ranks into `category_ranks`, for the features that it splits on.

        `category_ranks` has shape (n_trees, n_slots).
        """
        nodes = self.trees.arrays.nodes
        categories = find_categorical_columns(n_categories)
        is_used = np.isin(categories.features, nodes["test"][nodes["child"] > 0] >> FEATURE_SHIFT)
        np.copyto(
            category_ranks,
            self.category_ranks,
            where=is_used.repeat(np.diff(categories.first_slot)),
        )
