"""Reference traversal and scoring of isolation trees."""

import math

import numpy as np

from bagwood.kernels.tree.layout import CATEGORY_RANK_SPLIT, FEATURE_SHIFT, MISSING_RIGHT


def compute_average_path_length(size):
    if size <= 2:
        return float(size == 2)
    return 2 * (math.log(size - 1) + np.euler_gamma) - 2 * (size - 1) / size


def encode_category_ranks(trees, index, values):
    """Return `values` with categories replaced by their ranks in tree `index`, or NaN."""
    arrays, numeric_values = trees.get_tree_arrays(index), np.array(values, float)
    bits = np.unpackbits(arrays.words.astype("<u4").view(np.uint8), bitorder="little")
    for order, feature in zip(arrays.orders, np.flatnonzero(trees.n_levels), strict=True):
        bit_count, n_categories = order["bits"], trees.n_levels[feature]
        digits = bits[32 * order["start"] :][: n_categories * bit_count].reshape(
            n_categories, bit_count
        )
        category_ranks = np.r_[digits @ 2.0 ** np.arange(bit_count), 0]
        category_ranks[category_ranks == 0] = np.nan
        numeric_values[:, feature] = category_ranks[
            np.nan_to_num(numeric_values[:, feature], nan=-1).astype(int)
        ]
    return numeric_values


def iterate_nodes(trees, index, values):
    """Yield each node's id and depth, and the rows of `values` that reach it.

    A split whose right side has no weight only catches unseen categories, and adds no depth.
    """
    (nodes, weights, _), numeric_values = (
        trees.tree(index),
        encode_category_ranks(trees, index, values),
    )
    pending = [(0, 0, np.arange(len(values)))]
    while pending:
        node_id, depth, rows = pending.pop()
        yield node_id, depth, rows
        threshold, test, child = nodes[node_id].tolist()
        if child:
            x, left = numeric_values[rows, test >> FEATURE_SHIFT], node_id + child
            right = np.where(np.isnan(x), bool(test & MISSING_RIGHT), x > threshold)
            is_guard = bool(test & CATEGORY_RANK_SPLIT) and weights[left + 1] == 0
            pending += [
                (left, depth + (not is_guard), rows[~right]),
                (left + 1, depth + 1, rows[right]),
            ]


def compute_anomaly_scores(trees, values):
    paths, normalizer = np.zeros(len(values)), 0.0
    for index in range(len(trees)):
        nodes, weights, _ = trees.tree(index)
        normalizer += compute_average_path_length(weights[0])
        for node_id, _, rows in iterate_nodes(trees, index, values):
            if nodes["child"][node_id] == 0:
                paths[rows] += nodes["value"][node_id]
    return np.array([math.exp2(-path / normalizer) if normalizer else 0.5 for path in paths])
