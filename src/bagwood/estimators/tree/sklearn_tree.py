"""Convert one tree to scikit-learn's `Tree`, for tools that read that class.

Such tools support only numeric thresholds, and some round X to float32 first. A tree that they
would misread is wrapped in `UnsupportedTreeProxy`, which reports the reason instead.
"""

import warnings
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from sklearn.tree._tree import NODE_DTYPE, TREE_LEAF, TREE_UNDEFINED, Tree

from bagwood.data import Schema
from bagwood.engine.prediction.decision_paths import derive_node_values
from bagwood.engine.prediction.predict import to_class_columns
from bagwood.engine.tree.impurity import derive_tree_impurities, make_impurity_measure
from bagwood.engine.tree.trees import Trees
from bagwood.kernels.tree.layout import (
    FEATURE_SHIFT,
    INEXACT_IN_FLOAT32,
    INSEPARABLE_IN_FLOAT32,
    MISSING_RIGHT,
)

# Any large float64 table has a few values that are equal in float32, and some tree will split
# between them. A column needs float64 when such splits exceed this fraction of its splits, by count
# or by the weight of their smaller child.
_MAX_FLOAT64_SPLIT_FRACTION = 0.01

HAS_CATEGORIES = "split_kind" in NODE_DTYPE.names  # From scikit-learn 1.10.


class UnsupportedTreeProxy:
    """Exposes a `Tree`'s arrays without being one, so shap rejects it and prints its repr."""

    def __init__(self, tree: Tree, error_message: str, has_thresholds: bool) -> None:
        self._tree = tree
        self._error_message = error_message
        self._has_thresholds = has_thresholds

    def __repr__(self) -> str:
        return self._error_message

    def _raise_unsupported(self, *_: Any) -> NoReturn:
        raise ValueError(self._error_message)

    apply = predict = decision_path = compute_partial_dependence = _raise_unsupported

    @property
    def threshold(self) -> NDArray[np.float64]:
        return self._tree.threshold if self._has_thresholds else self._raise_unsupported()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._tree, name)


def _get_split_tests(trees: Trees) -> NDArray[np.int32]:
    nodes = trees.arrays.nodes
    return nodes["test"][nodes["child"] > 0]


def find_float64_columns(trees: Trees) -> frozenset[int]:
    return find_float64_columns_in_nodes(trees.arrays.nodes, trees.arrays.weights)


def find_float64_columns_in_nodes(nodes: NDArray, weights: NDArray) -> frozenset[int]:
    splits = np.flatnonzero(nodes["child"])
    tests = nodes["test"][splits]
    left_children = splits + nodes["child"][splits]
    features = tests >> FEATURE_SHIFT
    needs_float64 = tests & INSEPARABLE_IN_FLOAT32 > 0
    exceeds_limit = [
        np.bincount(features, split_weights * needs_float64)
        > _MAX_FLOAT64_SPLIT_FRACTION * np.bincount(features, split_weights)
        for split_weights in (
            np.ones(len(splits)),
            np.minimum(weights[left_children], weights[left_children + 1]),
        )
    ]
    return frozenset(np.flatnonzero(np.logical_or(*exceeds_limit)).tolist())


def count_classes(trees: Trees) -> NDArray[np.intp]:
    """Return the number of classes of each output, which is 1 for regression."""
    return np.diff(trees.output_starts or (0, max(trees.n_classes, 1)))


def compute_values_by_output(
    trees: Trees, votes: bool
) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Return one tree's values (n_nodes, n_outputs, max_classes) and each node's row count."""
    (flat_values, node_row_counts) = derive_node_values(trees, 0)
    class_counts = count_classes(trees)
    values = np.zeros((len(flat_values), len(class_counts), class_counts.max()))
    values[:, np.arange(class_counts.max()) < class_counts[:, None]] = to_class_columns(
        trees, flat_values, 1
    )
    if votes:
        leaves = trees.arrays.nodes["child"] == 0
        values[leaves] = values[leaves].argmax(axis=2)[..., None] == np.arange(class_counts.max())
    return values, node_row_counts


def _convert_thresholds(nodes: NDArray, for_float32: bool) -> NDArray[np.float64]:
    """Return the thresholds. With `for_float32`, values that go left still do once rounded."""
    with np.errstate(over="ignore"):
        rounded = np.maximum(nodes["value"], nodes["value"].astype(np.float32))
    is_adjustable = (
        nodes["test"] & (INEXACT_IN_FLOAT32 | INSEPARABLE_IN_FLOAT32) == INEXACT_IN_FLOAT32
    )
    return np.where(is_adjustable & for_float32, rounded, nodes["value"])


def build_node_records(
    trees: Trees, criterion: str, node_row_counts: NDArray, for_float32: bool
) -> NDArray:
    """Return a `NODE_DTYPE` record for each node of one tree, in bagwood's node order."""
    tree = trees.get_annotated_tree(0)
    node_ids = trees.node_ids
    n_features = len(trees.n_levels)
    nodes = tree.nodes
    is_split = tree.nodes["child"] > 0
    left_children = np.arange(len(nodes)) + nodes["child"]
    fields = {
        "left_child": np.where(is_split, node_ids[left_children], TREE_LEAF),
        "right_child": np.where(is_split, node_ids[left_children + is_split], TREE_LEAF),
        "feature": np.where(is_split, nodes["test"] >> FEATURE_SHIFT, TREE_UNDEFINED),
        "threshold": np.where(is_split, _convert_thresholds(nodes, for_float32), TREE_UNDEFINED),
        "impurity": derive_tree_impurities(
            tree, make_impurity_measure(trees, criterion), n_features
        ).node_impurities,
        "n_node_samples": node_row_counts,
        "weighted_n_node_samples": tree.weights,
        "missing_go_to_left": is_split & (nodes["test"] & MISSING_RIGHT == 0),
    }
    records = np.zeros(len(nodes), NODE_DTYPE)
    for name, field in fields.items():
        records[name] = field
    return records


def assemble_sklearn_tree(
    trees: Trees, records: NDArray, values: NDArray, n_classes: NDArray, n_categories: NDArray
) -> Tree:
    """Return a `Tree` with `records` and `values` reordered to scikit-learn's node order.

    `n_categories` is 0 for numeric features.
    """
    categories = [np.where(n_categories, n_categories, -1)] if HAS_CATEGORIES else []
    tree = Tree(len(n_categories), n_classes, len(n_classes), *categories)
    order = np.argsort(trees.node_ids)
    state = {"max_depth": int(trees.depths.max()), "node_count": len(records)}
    tree.__setstate__(state | {"nodes": records.take(order), "values": values.take(order, axis=0)})
    return tree


def _build_sklearn_tree(trees: Trees, criterion: str, votes: bool, for_float32: bool) -> Tree:
    values, node_row_counts = compute_values_by_output(trees, votes)
    records = build_node_records(trees, criterion, node_row_counts, for_float32)
    return assemble_sklearn_tree(
        trees, records, values, count_classes(trees), np.zeros_like(trees.n_levels)
    )


def format_float64_message(column_description: str) -> str:
    return (
        f"{column_description} has splits that need float64, so a tool that rounds X to float32 "
        "would misread them. Fit on that column shifted or scaled to fit float32."
    )


def warn_about_float64_splits(tests: NDArray[np.int32], tool: str) -> None:
    if (tests & INSEPARABLE_IN_FLOAT32).any():
        warnings.warn(
            "A few splits lie between values that are equal in float32. A tool that rounds X to "
            f"float32, as {tool} does, sends both the same way. Fit on float32 for an exact match.",
            stacklevel=3,
        )


def make_sklearn_view(
    trees: Trees,
    schema: Schema,
    criterion: str,
    float64_columns: frozenset[int] | None = None,
    votes: bool = False,
) -> Tree | UnsupportedTreeProxy:
    """Return the only tree in `trees` as a `Tree`, or as a proxy if tools would misread it.

    `float64_columns` are the columns that need float64, if determined over an ensemble. With
    `votes`, each leaf assigns probability 1 to its majority class.
    """
    tests = _get_split_tests(trees)
    used_features = set(np.unique(tests >> FEATURE_SHIFT).tolist())
    if recoded_features := used_features & schema.recoded_columns:
        column = min(recoded_features)
        content_description = (
            "categories" if trees.n_levels[column] else "dates, times or very large integers"
        )
        error_message = (
            f"{schema.describe_column(column)} holds {content_description}, whose splits are not "
            "thresholds on its own numbers, so a tool that reads scikit-learn's trees would "
            "misread them. Print the tree with rules(), or fit on that column encoded as plain "
            "numbers."
        )
        return UnsupportedTreeProxy(
            _build_sklearn_tree(trees, criterion, votes, False), error_message, has_thresholds=False
        )
    if float64_features := used_features & (
        find_float64_columns(trees) if float64_columns is None else float64_columns
    ):
        error_message = format_float64_message(schema.describe_column(min(float64_features)))
        return UnsupportedTreeProxy(
            _build_sklearn_tree(trees, criterion, votes, False), error_message, has_thresholds=True
        )
    warn_about_float64_splits(tests, "shap")
    return _build_sklearn_tree(trees, criterion, votes, True)
