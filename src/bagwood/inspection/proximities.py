"""Nearest neighbors by forest proximity, the fraction of shared leaves (Breiman 2001)."""

from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike, NDArray
from sklearn.preprocessing import normalize
from sklearn.utils._param_validation import Interval, validate_parameter_constraints
lazy from matplotlib.axes import Axes
lazy from sklearn.manifold import TSNE

from bagwood.engine.prediction.predict import map_leaf_blocks
from bagwood.engine.prediction.proximity import compute_nearest_proximities
from bagwood.inspection.formatting import (
    BLUE,
    GRAY,
    format_text_table,
    format_truncation_note,
    prepare_axes,
    truncate_label,
)
from bagwood.inspection.model_access import TreeGroup, get_tree_groups
from bagwood.parallel.threads import count_threads

_MAX_PRINTED_ROWS = 10
_MAX_PRINTED_NEIGHBORS = 4
_MAX_PLOTTED_POINTS = 2000
_MAX_COLORS = 10
_EMBEDDING_DIMENSIONS = 48
_DIFFUSION_STEPS = 12


class Proximities(scipy.sparse.csr_array):
    """A sparse array of the fraction of trees in which a row and its neighbor share a leaf."""

    def neighbors(self, row: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """Return the neighbor indices and proximities of `row`, nearest first."""
        row = range(self.shape[0])[row]
        row_slice = slice(*self.indptr[row : row + 2])
        order = np.argsort(-self.data[row_slice], kind="stable")
        return self.indices[row_slice][order].astype(np.intp), self.data[row_slice][order]

    def plot(self, ax: Axes | None = None, *, color: ArrayLike | None = None) -> Axes:
        """Draw a t-SNE plot of up to 2,000 rows. Only the distances between points are meaningful.

        `color` has a label or a number for each row, such as its target.
        """
        n_rows = self.shape[0]
        rng = np.random.default_rng(0)
        if color is not None and np.shape(color) != (n_rows,):
            raise ValueError(f"color needs one value for each of the {n_rows:,} rows.")
        if n_rows < 3:
            raise ValueError("A map needs at least three rows.")
        rows = rng.permutation(n_rows)[:_MAX_PLOTTED_POINTS]
        layout = TSNE(perplexity=min(30, len(rows) // 3), init="random", random_state=0)
        points = layout.fit_transform(self._compute_diffusion_embedding(rng)[rows])
        ax = prepare_axes(ax, 5.5)
        _plot_points(ax, points, None if color is None else np.asarray(color)[rows])
        ax.set_axis_off()
        ax.set_title("Rows that share leaves lie close together", fontsize="medium")
        return ax

    def _compute_diffusion_embedding(self, rng: np.random.Generator) -> NDArray[np.float64]:
        """Return random vectors diffused over the neighbor graph, one for each row.

        Nearby rows get similar vectors, so any subsample of rows can be embedded.
        """
        adjacency = scipy.sparse.csr_array(self)
        forward = normalize(adjacency, "l1")
        backward = normalize(adjacency.T, "l1")
        embedding = rng.normal(size=(self.shape[0], _EMBEDDING_DIMENSIONS))
        for _ in range(_DIFFUSION_STEPS):
            embedding = 0.1 * embedding + forward @ (backward @ embedding)
        return normalize(embedding)

    def __repr__(self) -> str:
        if self.ndim != 2 or self.dtype.kind != "f":
            return str(super().__repr__())
        rows = []
        for row in range(min(self.shape[0], _MAX_PRINTED_ROWS)):
            nearest = list(zip(*self.neighbors(row), strict=True))[:_MAX_PRINTED_NEIGHBORS]
            rows.append(
                [
                    str(row),
                    ", ".join(f"{neighbor} ({fraction:.2f})" for neighbor, fraction in nearest),
                ]
            )
        caption = f"A sparse array of shape {self.shape}, with {self.nnz:,} proximities"
        table = format_text_table([["row", "nearest rows (share of leaves in common)"], *rows], 2)
        return "\n".join(
            [caption, table, *format_truncation_note(len(rows), self.shape[0], "rows")]
        )

    __str__ = __repr__


def _plot_points(ax: Axes, points: NDArray, values: NDArray | None) -> None:
    if values is None:
        ax.scatter(*points.T, s=9, color=BLUE, linewidths=0)  # type: ignore[misc]
    elif values.dtype.kind in "iuf" and len(np.unique(values)) > _MAX_COLORS:
        scatter = ax.scatter(*points.T, s=9, c=values, linewidths=0)  # type: ignore[misc]
        ax.figure.colorbar(scatter, ax=ax, aspect=40)
    else:
        labels, codes, counts = np.unique(
            values.astype(str), return_inverse=True, return_counts=True
        )
        shown_codes = np.sort(np.argsort(-counts, kind="stable")[:_MAX_COLORS])
        ax.scatter(*points[~np.isin(codes, shown_codes)].T, s=9, color=GRAY, linewidths=0)  # type: ignore[misc]
        handles = [ax.scatter(*points[codes == code].T, s=9, linewidths=0) for code in shown_codes]  # type: ignore[misc]
        names = list(map(truncate_label, labels[shown_codes].tolist()))
        legend = ax.legend(handles, names, loc=(1, 0.3), frameon=False, markerscale=2)
        for text in legend.get_texts():
            text.set_parse_math(False)


def _find_leaf_ids(tree_groups: list[TreeGroup], n_threads: int) -> NDArray[np.intp]:
    """Return (n_rows, n_trees) leaf ids, as indices into the nodes of all `tree_groups`."""
    leaves = np.empty(
        (tree_groups[0].table.n_rows, sum(len(group_entry.trees) for group_entry in tree_groups)),
        np.intp,
    )
    n_trees = n_nodes = 0
    for trees, table, *_ in tree_groups:
        group_entry = leaves[:, n_trees : n_trees + len(trees)]
        map_leaf_blocks(trees, table, n_threads, group_entry.__setitem__)
        group_entry += n_nodes
        n_trees = n_trees + len(trees)
        n_nodes = n_nodes + len(trees.arrays.nodes)
    return leaves


def proximity(model: Any, X: Any, *, n_neighbors: int = 10, among: Any = None) -> Proximities:
    """Find each row's nearest neighbors, by the fraction of trees in which they share a leaf.

    Parameters
    ----------
    model : fitted forest, CART tree, or bagging of those trees
    X : any rows that the model can predict
    n_neighbors : int, default=10
        The maximum number of neighbors of a row. Ties go to the lower row index, and rows that
        share no leaf are excluded.
    among : other rows, default=None
        The candidate neighbors, such as the training rows. None means the other rows of X.

    Returns
    -------
    Proximities
        A `scipy.sparse.csr_array` of shape (rows of X, rows of `among`). It prints as a table, and
        has `neighbors(row)` and `plot`.
    """
    constraints = {"n_neighbors": [Interval(Integral, 1, None, closed="left")]}
    validate_parameter_constraints(constraints, locals(), "proximity")
    tree_groups = get_tree_groups("proximity", model, X)
    n_threads = count_threads(model._n_jobs)
    n_nodes = sum(len(tree_group.trees.arrays.nodes) for tree_group in tree_groups)
    leaves = _find_leaf_ids(tree_groups, n_threads)
    reference_leaves = (
        None
        if among is None
        else _find_leaf_ids(get_tree_groups("proximity", model, among), n_threads)
    )
    return Proximities(
        compute_nearest_proximities(leaves, reference_leaves, n_nodes, int(n_neighbors), n_threads)
    )
