"""The record of `Trees`: arrays for the splits and for the leaves, without derivable data."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagwood.data import Schema
from bagwood.engine.grower.forest import MAX_CLASSES
from bagwood.engine.grower.isolation import compute_isolation_max_depth
from bagwood.engine.grower.strategy_selection import MAX_ROWS
from bagwood.engine.tree.kernel_arguments import find_categorical_columns
from bagwood.engine.tree.trees import Trees
from bagwood.kernels.tree import deserialization
from bagwood.kernels.tree.layout import (
    CATEGORY_ORDER,
    FEATURE_SHIFT,
    FIRST_ANNOTATION,
    FIRST_NODE,
    FIRST_WORD,
    LEAF_ENTRY,
    MULTIWAY_SPLIT,
    N_STARTS,
    NO_COLUMN,
    NODE,
    NODE_ANNOTATION,
    ROW_COUNT_SHIFT,
    SPLIT_TYPE_MASK,
    TreeArrays,
)
from bagwood.storage.model_file.codec.array_fields import (
    ArrayField,
    make_finite_field,
    make_float_field,
    make_index_field,
)
from bagwood.storage.model_file.codec.fields import (
    IntegerField,
    ListField,
    OptionalField,
    Record,
    require_condition,
)
from bagwood.storage.model_file.records.schema import check_text_encoders

_ERROR_MESSAGES = {
    deserialization.INVALID_CHILD: "its nodes don't form trees",
    deserialization.INVALID_SPLIT_TYPE: "a split is of the wrong kind for its column",
    deserialization.INVALID_CATEGORY_LIST: "a split's list of levels is out of range",
    deserialization.INVALID_LEAF: "a leaf's class or shares are out of range",
}
_PROBABILITY_TOLERANCE = 1e-9
_MAX_CATEGORY_RANK_BITS = 24  # Fixed-depth traversal reads a category rank from four bytes.


def _pack_trees(trees: Trees) -> dict[str, Any]:
    """Return the fields of the `TREES` record for `trees`."""
    nodes, weights, leaf_entries, orders, category_data, annotations, starts = trees.arrays
    is_split = nodes["child"] > 0
    split_ids = np.flatnonzero(is_split)
    leaf_ids = np.flatnonzero(~is_split)
    splits = nodes.take(split_ids)
    leaves = nodes.take(leaf_ids)
    left_children = split_ids + splits["child"]
    weights_are_sums = not (
        splits["test"] & SPLIT_TYPE_MASK == MULTIWAY_SPLIT
    ).any() and np.array_equal(
        weights[split_ids], weights[left_children] + weights[left_children + 1]
    )
    annotated_nodes = annotations["node"] + starts[:-1, FIRST_NODE].repeat(
        np.diff(starts[:, FIRST_ANNOTATION])
    )
    # Sorted node ids can be delta-encoded as small integers.
    order = annotated_nodes.argsort(kind="stable")
    annotations, has_value = annotations.take(order), annotations["column"].take(order) != NO_COLUMN
    return {
        "counts": np.diff(starts, axis=0),
        "is_split": np.packbits(is_split, bitorder="little"),
        "thresholds": splits["value"],
        "features": splits["test"] >> FEATURE_SHIFT,
        "flags": splits["test"] & (1 << FEATURE_SHIFT) - 1,
        "children": splits["child"],
        "split_weights": None if weights_are_sums else weights[split_ids],
        "values": leaves["value"],
        "sizes": -(leaves["test"] >> ROW_COUNT_SHIFT),
        "weights": weights.take(leaf_ids),
        "words": category_data,
        **{f"share_{name}": leaf_entries[name] for name in ("value", "column", "remaining")},
        **{f"order_{name}": orders[name] for name in ("salt", "start", "bits", "hashed")},
        "note_steps": np.diff(annotated_nodes[order], prepend=0),
        "note_impurities": annotations["impurity"],
        "note_columns": annotations["column"] if has_value.any() else None,
        "note_values": annotations["value"][has_value],
    }


def _make_int32_field(axis: str, minimum: int = 0, below: int | str | None = None) -> ArrayField:
    return ArrayField(np.int32, axis, minimum=minimum, below=below)


# Reading returns the packed arrays. The parent record has the schema, and calls `unpack_trees`.
TREES = Record(
    SimpleNamespace,
    {
        "n_classes": IntegerField(maximum=MAX_CLASSES),
        "output_starts": ListField(IntegerField(maximum=MAX_CLASSES), into=tuple),
        # For each tree, the lengths of its nodes, leaf entries, category data and annotations.
        "counts": make_index_field(None, 4, below=2**31),
        "is_split": ArrayField(np.uint8, None),
        "thresholds": make_float_field("splits", minimum=-np.inf),
        "features": _make_int32_field("splits", below="features"),
        "flags": make_index_field("splits", below=1 << FEATURE_SHIFT, dtype=np.uint8),
        "children": _make_int32_field("splits", minimum=1),
        "split_weights": OptionalField(make_float_field("splits", minimum=0)),
        "values": make_finite_field("leaves"),
        "sizes": _make_int32_field("leaves", below=MAX_ROWS + 1),
        "weights": make_float_field("leaves", minimum=0),
        "words": ArrayField(np.uint32, None),
        "share_value": make_finite_field("shares"),
        "share_column": _make_int32_field("shares"),
        "share_remaining": _make_int32_field("shares", below=MAX_CLASSES),
        "order_salt": ArrayField(np.uint64, "orders"),
        "order_start": make_index_field("orders", below=2**31),
        "order_bits": _make_int32_field("orders", below=32),
        "order_hashed": _make_int32_field("orders", below=2),
        "note_steps": make_index_field("notes", below=2**31),
        "note_impurities": make_float_field("notes"),
        "note_columns": OptionalField(_make_int32_field("notes", minimum=NO_COLUMN)),
        "note_values": make_float_field(None),
    },
    take=_pack_trees,
)


def _build_structured_array(
    dtype: np.dtype, packed_arrays: SimpleNamespace, prefix: str
) -> NDArray:
    """Return a structured array of `dtype` from the arrays named `{prefix}_{field name}`."""
    columns = {name: getattr(packed_arrays, f"{prefix}_{name}") for name in dtype.names or ()}
    records = np.empty(len(next(iter(columns.values()))), dtype)
    for name, column in columns.items():
        records[name] = column
    return records


def _check_outputs(n_classes: int, output_starts: tuple[int, ...]) -> None:
    if output_starts:
        is_ascending = (
            len(output_starts) > 2 and output_starts[0] == 0 and (np.diff(output_starts) > 0).all()
        )
        require_condition(
            is_ascending and output_starts[-1] == (n_classes or len(output_starts) - 1),
            "its outputs don't add up",
        )


def _compute_order_ends(orders: NDArray, n_categories: NDArray, n_trees: int) -> NDArray:
    """Return the end offset in the category data of the reads of each category order.

    The shape is (n_trees, n_categorical_columns). Reads extend one 32-bit word past an order's end.
    """
    category_counts = n_categories[n_categories > 0]
    require_condition(
        len(orders) == n_trees * len(category_counts),
        "its orders don't match its categorical columns",
    )
    orders = orders.reshape(n_trees, len(category_counts))
    return orders["start"] + (category_counts * orders["bits"] >> 5) + 2


def _unpack_annotations(
    packed_arrays: SimpleNamespace, starts: NDArray, n_value_columns: int
) -> NDArray:
    annotations = np.zeros(len(packed_arrays.note_steps), NODE_ANNOTATION)
    has_annotations = packed_arrays.counts[:, FIRST_ANNOTATION] > 0
    n_nodes, n_annotations = packed_arrays.counts[has_annotations][
        :, [FIRST_NODE, FIRST_ANNOTATION]
    ].T
    roots, first_annotations = starts[:-1][has_annotations][:, [FIRST_NODE, FIRST_ANNOTATION]].T
    # Ascending within each tree.
    nodes = packed_arrays.note_steps.cumsum() - roots.repeat(n_annotations)
    is_in_bounds = (nodes[first_annotations] >= 0) & (
        nodes[first_annotations + n_annotations - 1] < n_nodes
    )
    require_condition(is_in_bounds.all(), "a note is on no node")
    annotations["node"], annotations["impurity"], annotations["column"] = (
        nodes,
        packed_arrays.note_impurities,
        NO_COLUMN,
    )
    if (columns := packed_arrays.note_columns) is not None:
        has_value = columns != NO_COLUMN
        require_condition(
            np.count_nonzero(has_value) == len(packed_arrays.note_values),
            "its notes lack their values",
        )
        is_uniform_per_tree = np.array_equal(
            has_value, has_value[first_annotations].repeat(n_annotations)
        )
        require_condition(
            is_uniform_per_tree and columns.max(initial=0) < n_value_columns,
            "a note is on no output",
        )
        annotations["column"], annotations["value"][has_value] = columns, packed_arrays.note_values
    return annotations


def unpack_trees(
    packed_arrays: SimpleNamespace, schema: Schema, is_multiway: bool = False
) -> Trees:
    """Validate `packed_arrays` and return their `Trees`. `is_multiway` is for ID3 and C4.5."""
    check_text_encoders(schema)
    _check_outputs(packed_arrays.n_classes, packed_arrays.output_starts)
    counts = packed_arrays.counts
    n_categories = schema.n_levels
    n_classes = packed_arrays.n_classes
    starts = np.zeros((len(counts) + 1, N_STARTS), np.intp)
    counts.cumsum(axis=0, out=starts[1:])
    n_nodes = len(packed_arrays.thresholds) + len(packed_arrays.values)
    totals = [
        n_nodes,
        *map(len, (packed_arrays.share_value, packed_arrays.words, packed_arrays.note_steps)),
    ]
    require_condition(
        n_nodes and starts[-1].tolist() == totals, "its trees don't add up to its lists"
    )
    require_condition(
        len(packed_arrays.is_split) == (n_nodes + 7) // 8, "is_split has the wrong length"
    )
    is_split = np.unpackbits(packed_arrays.is_split, count=n_nodes, bitorder="little")
    require_condition(
        np.count_nonzero(is_split) == len(packed_arrays.thresholds),
        "is_split marks too many or too few",
    )

    n_value_columns = (
        packed_arrays.output_starts[-1]
        if packed_arrays.output_starts
        else n_classes
        if n_classes > 2
        else 1
    )
    require_condition(
        packed_arrays.share_column.max(initial=0) < n_value_columns,
        "a share is for no class or output",
    )
    require_condition(is_multiway or packed_arrays.sizes.min(initial=1) > 0, "a leaf has no rows")
    require_condition(
        not packed_arrays.output_starts or packed_arrays.values.max(initial=-1) < 0,
        "a leaf lacks its outputs",
    )
    if n_classes == 2 and n_value_columns == 1:
        min_value = packed_arrays.values.min()
        max_value = packed_arrays.values.max()
        require_condition(
            min_value >= -_PROBABILITY_TOLERANCE and max_value <= 1 + _PROBABILITY_TOLERANCE,
            "a leaf's share is not from 0 to 1",
        )
    orders = _build_structured_array(CATEGORY_ORDER, packed_arrays, "order")
    order_ends = _compute_order_ends(orders, n_categories, len(counts))
    is_used = orders["bits"].reshape(order_ends.shape) > 0
    require_condition(
        (order_ends * is_used <= counts[:, [FIRST_WORD]]).all(),
        "an order reaches beyond its tree's words",
    )

    leaf_entries = _build_structured_array(LEAF_ENTRY, packed_arrays, "share")
    annotations = _unpack_annotations(packed_arrays, starts, n_value_columns)
    nodes = np.empty(n_nodes, NODE)
    weights = np.empty(n_nodes)
    arrays = TreeArrays(
        nodes, weights, leaf_entries, orders, packed_arrays.words, annotations, starts
    )
    fields = vars(packed_arrays) | {"marks": is_split}
    if packed_arrays.split_weights is None:
        fields["split_weights"] = np.empty(0)
    packed = deserialization.PackedNodes._make(
        fields[name] for name in deserialization.PackedNodes._fields
    )
    limits = deserialization.TreeFormatLimits(
        n_categories, n_value_columns if n_value_columns > 1 or n_classes == 1 else 0, is_multiway
    )
    if error_code := deserialization.unpack_nodes(
        packed, limits, find_categorical_columns(n_categories), arrays
    ):
        raise ValueError(_ERROR_MESSAGES[error_code])
    return Trees(arrays, n_categories, n_classes, packed_arrays.output_starts)


def check_isolation_trees(trees: Trees) -> None:
    """Raise ValueError unless `trees` satisfy the invariants of the isolation kernels.

    The kernels require shallow trees and read every category order. The bitset scorer also requires
    nodes in breadth-first order.
    """
    arrays = trees.arrays
    roots = trees.node_starts[:-1]
    require_condition(
        trees.n_value_columns == 1 and not trees.n_classes, "isolation trees have one output"
    )
    sample_sizes = arrays.weights[roots]
    require_condition(
        sample_sizes.min() >= 1 and sample_sizes.max() <= MAX_ROWS,
        "a tree drew no rows, or too many",
    )
    # A categorical split can have an extra split above it, for categories unseen by the tree.
    max_depth = compute_isolation_max_depth(int(sample_sizes.max())) * (
        2 if len(arrays.orders) else 1
    )
    require_condition(trees.depths.max() <= max_depth, "a tree is too deep")
    if not len(arrays.orders):
        splits = np.flatnonzero(arrays.nodes["child"])
        left_children = splits + arrays.nodes["child"][splits]
        breadth_first_children = 2 * np.arange(len(splits)) + roots.searchsorted(
            splits, side="right"
        )
        require_condition(
            (left_children == breadth_first_children).all(), "its nodes aren't in levels"
        )
        return
    order_ends = _compute_order_ends(arrays.orders, trees.n_levels, len(trees))
    orders = arrays.orders
    are_orders_supported = (orders["bits"] <= _MAX_CATEGORY_RANK_BITS).all() and not orders[
        "hashed"
    ].any()
    n_words = np.diff(arrays.starts[:, [FIRST_WORD]], axis=0)
    is_in_bounds = (order_ends <= n_words).all() and n_words.max() < 2**26  # Bit offsets are int32.
    require_condition(
        are_orders_supported and is_in_bounds, "an order is not that of an isolation tree"
    )
