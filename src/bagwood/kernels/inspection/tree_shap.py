"""Path-dependent TreeSHAP: exact Shapley values of trees with binary splits.

At a split on an unknown feature, a row goes to both children in proportion to their weights. Let
each feature be known with probability t. For one leaf, a row then passes the splits on feature j
with probability

    f_j(t) = fraction_j * (1 - t) + follows_j * t,

where fraction_j is the product of the child-to-parent weight ratios of the path's splits on j, and
follows_j is 1 if the row satisfies all those splits, or else 0. The leaf's contribution to feature
j is its value times the integral over t from 0 to 1 of (follows_j - fraction_j) / f_j times the
product of all the f (Owen 1972). The integrand is a polynomial, so Gauss-Legendre quadrature with
half as many points as the path has features is exact.

One depth-first pass over a tree maintains that product at each quadrature point, for all classes or
outputs at once. Each SIMD lane processes one row.
"""

from typing import Annotated, NamedTuple

import numpy as np

from bagwood.kernels.jit.decorators import inline_function, kernel
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D, Array3D
from bagwood.kernels.jit.simd import VECTOR_LANES, load, splat, store, where
from bagwood.kernels.tree.impurity import BinaryTreeArrays, count_leaf_entries, get_leaf_entry
from bagwood.kernels.tree.layout import (
    CATEGORY_LIST_SPLIT,
    FEATURE_SHIFT,
    FIRST_NODE,
    MISSING_RIGHT,
    N_STARTS,
    SPLIT_TYPE_MASK,
    CategoricalColumns,
    TreeArrays,
)
from bagwood.kernels.tree.split_decision import (
    CategorySplitData,
    get_tree_pointers,
    goes_right,
    lookup_category_rank,
)

# A node on the current path, with the edge that leads to it.
# n_visited: the number of children visited. share: fraction_j, down to this node.
# earlier: the depth that the previous edge on the same feature leads to, or 0.
PATH_EDGE = np.dtype(
    [("node", "i8"), ("n_visited", "i8"), ("feature", "i8"), ("earlier", "i8"), ("share", "f8")]
)
# An edge has three coefficients per quadrature point: the product's factor for rows that follow the
# edge, its factor for rows that first diverge there, and the quadrature weight times (1 -
# fraction_j) / f_j for rows that follow it.
_FOLLOW_FACTOR, _DIVERGE_FACTOR, _INTEGRAND_TERM, N_COEFFICIENTS = range(4)


class QuadratureRules(NamedTuple):
    """Each tree's Gauss-Legendre rule, as a start and a size in `points` and `weights`."""

    starts: Array1D[np.int64]
    sizes: Array1D[np.int64]
    points: Array1D[np.float64]
    weights: Array1D[np.float64]


class ShapleyWorkspace(NamedTuple):
    """One thread's buffers. The first four fields have one entry per depth."""

    edges: Annotated[Array1D, PATH_EDGE]
    coefficients: Array1D[np.float64]  # (N_COEFFICIENTS, n_points)
    # (n_rows,): follows_j of the edge's feature, down to this depth.
    follows: Array1D[np.float64]
    products: Array1D[np.float64]  # (n_row_vectors, n_points, VECTOR_LANES)
    # (n_features,): the depth that each feature's last edge leads to. All 0 between trees.
    last_depth: Array1D[np.int64]
    # (n_rows,): a leaf's integral for any feature with follows_j = 0.
    diverged_integrals: Array1D[np.float64]
    # (n_rows,): its integral for one feature, if follows_j = 1.
    integrals: Array1D[np.float64]


class _ShapleyContext(NamedTuple):
    """The arguments that are constant while one tree is explained for one block of rows."""

    tree: BinaryTreeArrays
    tree_categories: CategorySplitData
    points: Pointer
    weights: Pointer
    n_points: int
    encoded_values: Pointer
    # The shape of `out`: (n_value_columns, n_features, n_rows).
    shape: tuple[int, int, int]
    out: Pointer


@kernel
def measure_paths(
    forest: TreeArrays,
    feature_counts: Array1D[np.int64],
    stack: Array1D[np.int64],
    out: Array2D[np.int64],
) -> None:
    """Write each tree's depth, and its maximum number of distinct features on a path, to `out`.

    `out`, shape (n_trees, 2), and `feature_counts`, shape (n_features,), must be zero. `stack` has
    an element per node of the largest tree.
    """
    n_trees = len(out)
    forest, feature_counts, stack, out = to_pointers((forest, feature_counts, stack, out))
    for tree_index in range(n_trees):
        nodes = forest.nodes + forest.starts[tree_index * N_STARTS + FIRST_NODE]
        stack[0] = 0
        stack_size = 1
        depth = 0
        n_path_features = 0
        while stack_size:
            stack_size -= 1
            node_id = stack[stack_size]
            if node_id < 0:  # The subtree of node ~node_id is finished.
                feature = nodes[~node_id].test >> FEATURE_SHIFT
                feature_counts[feature] -= 1
                depth = depth - 1
                n_path_features = n_path_features - (feature_counts[feature] == 0)
            elif nodes[node_id].child:
                feature = nodes[node_id].test >> FEATURE_SHIFT
                left_child = node_id + nodes[node_id].child
                depth = depth + 1
                n_path_features = n_path_features + (feature_counts[feature] == 0)
                feature_counts[feature] += 1
                stack[stack_size] = ~node_id
                stack[stack_size + 1] = left_child
                stack[stack_size + 2] = left_child + 1
                stack_size = stack_size + 3
                out[2 * tree_index] = max(out[2 * tree_index], depth)
                out[2 * tree_index + 1] = max(out[2 * tree_index + 1], n_path_features)


@inline_function
def _compute_edge_coefficients(
    context: _ShapleyContext, previous_fraction: float, fraction: float, out: Pointer
) -> None:
    """Write an edge's coefficients to `out`, shape (N_COEFFICIENTS, n_points).

    `previous_fraction` and `fraction` are fraction_j above and below the edge.
    """
    n_points = context.n_points
    for point_index in range(n_points):
        t = context.points[point_index]
        inverse_previous_factor = 1 / (previous_fraction * (1 - t) + t)
        factor = fraction * (1 - t) + t
        out[_FOLLOW_FACTOR * n_points + point_index] = factor * inverse_previous_factor
        out[_DIVERGE_FACTOR * n_points + point_index] = fraction * (1 - t) * inverse_previous_factor
        out[_INTEGRAND_TERM * n_points + point_index] = (
            context.weights[point_index] * (1 - fraction) / factor
        )


@inline_function
def _compute_follow_indicators(
    context: _ShapleyContext, parent_id: int, side: int, previous_follows: Pointer, follows: Pointer
) -> None:
    """Set `follows` to `previous_follows` for rows that go to child `side`, and 0 for others."""
    node = context.tree.nodes[parent_id]
    n_rows = context.shape[2]
    column = context.encoded_values + (node.test >> FEATURE_SHIFT) * n_rows
    if node.test & SPLIT_TYPE_MASK == CATEGORY_LIST_SPLIT:
        for row in range(n_rows):
            follows[row] = previous_follows[row] * (
                goes_right(context.tree_categories, node, column[row]) == side
            )
        return
    missing_right = node.test & MISSING_RIGHT
    threshold = node.value
    row = 0
    while row < n_rows:
        feature_values = load(column, row)
        previous = load(previous_follows, row)
        is_right = ~(feature_values <= threshold) if missing_right else feature_values > threshold
        store(follows, row, where(is_right, previous * side, previous * (1 - side)))
        row += VECTOR_LANES


@inline_function
def _extend_path(
    context: _ShapleyContext, workspace: ShapleyWorkspace, depth: int, side: int
) -> None:
    """Extend the path to `depth` with the left (`side` 0) or right (`side` 1) child."""
    tree = context.tree
    n_points = context.n_points
    n_rows = context.shape[2]
    parent_id = workspace.edges[depth - 1].node
    edge = workspace.edges[depth]
    edge.node = parent_id + tree.nodes[parent_id].child + side
    edge.n_visited = 0
    edge.feature = tree.nodes[parent_id].test >> FEATURE_SHIFT
    edge.earlier = workspace.last_depth[edge.feature]
    workspace.last_depth[edge.feature] = depth
    weight_ratio = (
        tree.weights[edge.node] / tree.weights[parent_id] if tree.weights[edge.node] else 0.0
    )
    previous_fraction = workspace.edges[edge.earlier].share
    coefficients = workspace.coefficients + depth * n_points * N_COEFFICIENTS
    edge.share = previous_fraction * weight_ratio
    _compute_edge_coefficients(context, previous_fraction, edge.share, coefficients)
    edge_follows = workspace.follows + depth * n_rows
    previous_follows = workspace.follows + edge.earlier * n_rows
    _compute_follow_indicators(context, parent_id, side, previous_follows, edge_follows)
    parent_products = workspace.products + (depth - 1) * n_points * n_rows
    child_products = workspace.products + depth * n_points * n_rows
    row = product_offset = 0
    while row < n_rows:
        is_following = load(edge_follows, row) > 0
        was_following = load(previous_follows, row) > 0
        for point_index in range(n_points):
            factor = where(
                was_following,
                coefficients[_DIVERGE_FACTOR * n_points + point_index],
                splat(weight_ratio, np.float64),
            )
            store(
                child_products,
                product_offset,
                load(parent_products, product_offset)
                * where(
                    is_following, coefficients[_FOLLOW_FACTOR * n_points + point_index], factor
                ),
            )
            product_offset += VECTOR_LANES
        row += VECTOR_LANES


@inline_function
def _integrate_products(
    products: Pointer, terms: Pointer, n_points: int, n_rows: int, out: Pointer
) -> None:
    """Write each row's sum of `products` times `terms` over the quadrature points to `out`."""
    row = product_offset = 0
    while row < n_rows:
        integral = splat(0, np.float64)
        for point_index in range(n_points):
            integral += load(products, product_offset) * terms[point_index]
            product_offset += VECTOR_LANES
        store(out, row, integral)
        row += VECTOR_LANES


@inline_function
def _add_leaf_contributions(
    context: _ShapleyContext, workspace: ShapleyWorkspace, depth: int, expected_values: Pointer
) -> None:
    """Add the contribution of the leaf at `depth` to each feature on its path.

    Also add the leaf's values, weighted by its fraction of the root's weight, to `expected_values`.
    """
    (n_value_columns, n_features, n_rows) = context.shape
    tree = context.tree
    n_points = context.n_points
    leaf = tree.nodes[workspace.edges[depth].node]
    products = workspace.products + depth * n_points * n_rows
    n_entries = count_leaf_entries(tree, n_value_columns, leaf)
    for entry_index in range(n_entries):
        column, value = get_leaf_entry(tree, n_value_columns, leaf, entry_index)
        expected_values[column] += value * (
            tree.weights[workspace.edges[depth].node] / tree.weights[0]
        )
    _integrate_products(
        products, workspace.coefficients, n_points, n_rows, workspace.diverged_integrals
    )
    for edge_depth in range(1, depth + 1):
        feature = workspace.edges[edge_depth].feature
        follows = workspace.follows + edge_depth * n_rows
        if workspace.last_depth[feature] != edge_depth:
            continue
        terms = workspace.coefficients + (edge_depth * N_COEFFICIENTS + _INTEGRAND_TERM) * n_points
        _integrate_products(products, terms, n_points, n_rows, workspace.integrals)
        for entry_index in range(n_entries):
            column, value = get_leaf_entry(tree, n_value_columns, leaf, entry_index)
            out = context.out + (column * n_features + feature) * n_rows
            row = 0
            while row < n_rows:
                integral = where(
                    load(follows, row) > 0,
                    load(workspace.integrals, row),
                    load(workspace.diverged_integrals, row),
                )
                store(out, row, load(out, row) + integral * value)
                row += VECTOR_LANES


@inline_function
def _explain_tree(
    context: _ShapleyContext, workspace: ShapleyWorkspace, expected_values: Pointer
) -> None:
    """Traverse the tree depth first, and add each leaf's contributions to `context.out`."""
    tree = context.tree
    edges = workspace.edges
    depth = 0
    edges[0].node = 0
    edges[0].n_visited = 0
    edges[0].share = 1.0
    # The root has no edge, so its coefficients store the terms for follows_j = 0.
    for point_index in range(context.n_points):
        workspace.coefficients[point_index] = -context.weights[point_index] / (
            1 - context.points[point_index]
        )
    while depth >= 0:
        edge = edges[depth]
        node = tree.nodes[edges[depth].node]
        if node.child and edge.n_visited < 2:
            side = edge.n_visited
            edge.n_visited = edge.n_visited + 1
            child = tree.nodes[edge.node + node.child + side]
            if child.child or child.value != 0 or context.shape[0] > 1:
                depth += 1
                _extend_path(context, workspace, depth, side)
            continue
        if node.child == 0:
            _add_leaf_contributions(context, workspace, depth, expected_values)
        if depth:
            workspace.last_depth[edge.feature] = edge.earlier
        depth -= 1


@kernel
def add_shapley_values(
    forest: TreeArrays,
    categories: CategoricalColumns,
    tree_range: tuple[int, int],
    quadrature: QuadratureRules,
    values: Array2D[np.float64],
    encoded_values: Array2D[np.float64],
    workspace: ShapleyWorkspace,
    expected_values: Array1D[np.float64],
    out: Array3D[np.float64],
) -> None:
    """Add the Shapley values of the trees in `range(*tree_range)` to `out`.

    `out` has shape (n_value_columns, n_features, n_rows). The trees' mean predictions are added to
    `expected_values`, shape (n_value_columns,). `values` has shape (n_features, n_rows), where
    n_rows is a multiple of VECTOR_LANES. `encoded_values` is a copy of it, in which category codes
    are overwritten with each tree's category ranks.
    """
    shape = out.shape
    n_rows = out.shape[2]
    forest, categories, quadrature, values, encoded_values = to_pointers(
        (forest, categories, quadrature, values, encoded_values)
    )
    workspace, expected_values, out = to_pointers((workspace, expected_values, out))
    for i in range(n_rows):
        workspace.follows[i] = 1
    for tree_index in range(*tree_range):
        tree, tree_categories = get_tree_pointers(forest, categories, tree_index)
        for categorical_index in range(categories.n_categorical):
            feature = categories.features[categorical_index]
            for i in range(
                feature * n_rows,
                (feature + 1) * n_rows if tree_categories.orders[categorical_index].bits else 0,
            ):
                encoded_values[i] = lookup_category_rank(tree_categories, feature, values[i])
        first_point = quadrature.starts[tree_index]
        n_points = quadrature.sizes[tree_index]
        for i in range(n_points * n_rows):
            workspace.products[i] = 1
        tree_quadrature = (
            quadrature.points + first_point,
            quadrature.weights + first_point,
            n_points,
        )
        _explain_tree(
            _ShapleyContext(tree, tree_categories, *tree_quadrature, encoded_values, shape, out),
            workspace,
            expected_values,
        )
