"""Format a single tree as nested rules, with the user's column and category names."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_scalar

from bagwood.data import Schema
from bagwood.engine.tree.trees import Trees
from bagwood.estimators.base.estimator import BaseTreeModel
from bagwood.estimators.tree.value_formatting import ColumnFormatter, format_decimal, format_name
from bagwood.kernels.tree import layout
from bagwood.kernels.tree.category_orders import list_category_ranks

_INDENT = "|   "
# Deeper lines state their depth, so that the text of a chain isn't quadratic in size.
_MAX_INDENT_DEPTH = 24
_LEAF_DIGITS = 5

# For each categorical feature that an ancestor splits on: the (start, stop) range of the tree's
# category order that reaches the node.
_CategoryRanges = Mapping[int, tuple[int, int]]


@dataclass(frozen=True)
class _ConditionFormatter:
    """Formats the condition that leads to each child of a split."""

    trees: Trees
    schema: Schema
    digits: int | None
    max_categories: int | None
    show_missing: bool

    def format_split(
        self, node_index: int, category_ranges: _CategoryRanges
    ) -> list[tuple[str, _CategoryRanges]]:
        value, test, _ = self.trees.arrays.nodes[node_index].item()
        feature = test >> layout.FEATURE_SHIFT
        split_type = test & layout.SPLIT_TYPE_MASK
        column = self._make_column_formatter(feature)
        missing_side = test & layout.MISSING_RIGHT
        child_ranges = [category_ranges, category_ranges]
        if split_type == layout.MULTIWAY_SPLIT:
            return [
                (f"{column.name} = {column.format_category(category)}", category_ranges)
                for category in self._get_category_list(value)
            ]
        if math.isinf(value):
            sides = ["is not missing"] * 2
            sides[missing_side] = "is missing"
            return [(f"{column.name} {side}", category_ranges) for side in sides]
        if split_type == layout.CATEGORY_LIST_SPLIT:
            entries = self._get_category_list(value)
            sides = [
                self._format_category_set(column, entries[entries & 1 == side] >> 1)
                for side in (0, 1)
            ]
        elif split_type == layout.CATEGORY_RANK_SPLIT:
            categories, category_ranks = self._category_orders[feature]
            start, stop = category_ranges.get(feature, (0, len(categories)))
            boundary = min(max(int(category_ranks.searchsorted(value, "right")), start), stop)
            sides = [
                self._format_category_set(column, side_categories)
                for side_categories in (categories[start:boundary], categories[boundary:stop])
            ]
            child_ranges = [
                {**category_ranges, feature: child_range}
                for child_range in ((start, boundary), (boundary, stop))
            ]
        elif column.is_boolean:
            sides = ["= False", "= True"]
        else:
            threshold = column.format_threshold(value, bool(test & layout.INEXACT_IN_FLOAT32))
            sides = [f"<= {threshold}", f"> {threshold}"]
        if self.show_missing:
            side = sides[missing_side]
            sides[missing_side] = "is missing" if side == "in {}" else f"{side} or missing"
        return [
            (f"{column.name} {side}", ranges)
            for side, ranges in zip(sides, child_ranges, strict=True)
        ]

    def _make_column_formatter(self, feature: int) -> ColumnFormatter:
        names = self.schema.column_names
        column_type = self.schema.kinds[feature]
        name = f"feature_{feature}" if names is None else format_name(names[feature])
        encoder = self.schema.encoders.get(feature)
        return ColumnFormatter(
            name, column_type, encoder, feature in self.schema.booleans, self.digits
        )

    def _get_category_list(self, value: float) -> NDArray:
        category_data = self.trees.arrays.words[int(value) :]
        return category_data[1 : 1 + category_data[0]]

    def _format_category_set(self, column: ColumnFormatter, categories: NDArray) -> str:
        if len(categories) == 1:
            return f"= {column.format_category(categories[0])}"
        category_names = [
            column.format_category(category)
            for category in np.sort(categories[: self.max_categories])
        ]
        if len(category_names) < len(categories):
            category_names.append(f"... {len(categories) - len(category_names):,} more")
        return f"in {{{', '.join(category_names)}}}"

    @functools.cached_property
    def _category_orders(self) -> dict[int, tuple[NDArray, NDArray]]:
        """By feature: the categories seen in training, in the tree's order, and their ranks."""
        orders = {}
        for order_index in np.flatnonzero(self.trees.arrays.orders["bits"]).tolist():
            feature = int(self.trees.categories.features[order_index])
            category_ranks = np.empty(self.trees.n_levels[feature])
            list_category_ranks(self.trees.arrays, order_index, category_ranks)
            categories = np.argsort(category_ranks, kind="stable")[
                : np.count_nonzero(~np.isnan(category_ranks))
            ]
            orders[feature] = categories, category_ranks[categories]
        return orders


@dataclass(frozen=True)
class _LeafFormatter:
    """Formats the prediction of a leaf."""

    trees: Trees
    classes: Sequence[NDArray] | None  # One array per output; None for regression.
    digits: int | None

    def format_leaf(self, node_index: int) -> str:
        columns = self._get_leaf_values(node_index)
        annotations = []
        if self.classes is None:
            predictions = [
                format_decimal(columns.get(output, 0.0), digits)
                for output, digits in enumerate(self._digits_by_output)
            ]
        else:
            predictions = []
            start = 0
            for classes in self.classes:
                output_columns = sorted(
                    column for column in columns if 0 <= column - start < len(classes)
                )
                best_column = max(output_columns, key=columns.__getitem__)
                predictions.append(format_name(classes[best_column - start]))
                annotations.append(_format_percentage(columns[best_column]))
                start += len(classes)
        prediction = predictions[0] if len(predictions) == 1 else f"[{', '.join(predictions)}]"
        return f"{prediction} ({', '.join([*annotations, _format_weight(self.trees, node_index)])})"

    def _get_leaf_values(self, node_index: int) -> dict[int, float]:
        """Return a leaf's values by output or class column. Omitted columns are 0."""
        trees = self.trees
        value = float(self.trees.arrays.nodes[node_index]["value"])
        if trees.n_outputs == 1:
            if trees.n_classes == 0:
                return {0: value}
            if trees.n_classes == 2:
                return {0: 1 - value, 1: value}
            if value >= 0:
                return {int(value): 1.0}
        leaf_entries = trees.arrays.shares[int(-1 - value) :]
        node_entries = leaf_entries[: leaf_entries[0]["remaining"] + 1]
        return dict(
            zip(node_entries["column"].tolist(), node_entries["value"].tolist(), strict=True)
        )

    @functools.cached_property
    def _digits_by_output(self) -> list[int]:
        """Significant digits per output that distinguish the leaves, whatever their offset."""
        if self.digits:
            return [self.digits] * self.trees.n_outputs
        nodes = self.trees.arrays.nodes
        leaf_entries = self.trees.arrays.shares
        if self.trees.n_outputs == 1:
            return [_choose_digit_count(nodes["value"][nodes["child"] == 0])]
        outputs = range(self.trees.n_outputs)
        return [
            _choose_digit_count(leaf_entries["value"][leaf_entries["column"] == output])
            for output in outputs
        ]


def _choose_digit_count(values: NDArray) -> int:
    if len(values) == 0 or values.min() == values.max():
        return 2 * _LEAF_DIGITS
    return _LEAF_DIGITS + max(0, int(math.log10(np.abs(values).max() / np.ptp(values))))


def _format_percentage(probability: float) -> str:
    """Format `probability` as a percentage. Only a pure leaf is rounded to 100%."""
    return "100%" if probability >= 1 else f"{min(probability, 0.99):.0%}"


def _format_weight(trees: Trees, node_index: int) -> str:
    weight = float(trees.arrays.weights[node_index])
    return f"n={format_decimal(round(weight, 2) if weight >= 1 else float(f'{weight:.2g}'))}"


def _count_leaves(trees: Trees, node_index: int) -> int:
    nodes = trees.arrays.nodes
    n_leaves = 0
    stack = [node_index]
    while stack:
        node_index = stack.pop()
        value, test, child = nodes[node_index].item()
        if child:
            is_multiway = test & layout.SPLIT_TYPE_MASK == layout.MULTIWAY_SPLIT
            n_children = int(trees.arrays.words[int(value)]) if is_multiway else 2
            stack.extend(range(node_index + child, node_index + child + n_children))
        n_leaves += not child
    return n_leaves


def _iterate_rule_lines(
    condition_formatter: _ConditionFormatter, leaf_formatter: _LeafFormatter, max_depth: int | None
) -> Iterator[str]:
    trees = condition_formatter.trees
    stack: list[tuple[int, int, str, _CategoryRanges]] = [(0, 0, "always", {})]
    while stack:
        node_index, depth, condition, category_ranges = stack.pop()
        indent = _INDENT * min(depth - 1, _MAX_INDENT_DEPTH)
        if depth - 1 > _MAX_INDENT_DEPTH:
            indent += f"[{depth}] "
        child = int(trees.arrays.nodes[node_index]["child"])
        if child == 0:
            yield f"{indent}{condition}: {leaf_formatter.format_leaf(node_index)}"
        elif depth == max_depth:
            summary = (
                f"{_count_leaves(trees, node_index):,} leaves, {_format_weight(trees, node_index)}"
            )
            yield f"{indent}{condition}: ... ({summary})"
        else:
            if depth:
                yield indent + condition
            branches = list(
                enumerate(
                    condition_formatter.format_split(node_index, category_ranges),
                    node_index + child,
                )
            )
            stack.extend(
                (child_index, depth + 1, *branch) for child_index, branch in reversed(branches)
            )


def format_rules(
    trees: Trees,
    schema: Schema,
    classes: NDArray | list[NDArray] | None,
    *,
    max_depth: int | None = None,
    digits: int | None = None,
    max_categories: int | None = 8,
    show_missing: bool = True,
) -> str:
    """Return one line per branch of the only tree in `trees`.

    `classes` is None for regression, and a list for multi-output. `RulesMixin.rules` describes the
    options.
    """
    limits = {"max_depth": max_depth, "digits": digits, "max_categories": max_categories}
    for name, limit in limits.items():
        if limit is not None:
            check_scalar(limit, name, Integral, min_val=1)
    digits = digits and int(digits)
    condition_formatter = _ConditionFormatter(trees, schema, digits, max_categories, show_missing)
    leaf_formatter = _LeafFormatter(
        trees, [classes] if isinstance(classes, np.ndarray) else classes, digits
    )
    return "\n".join(_iterate_rule_lines(condition_formatter, leaf_formatter, max_depth))


class RulesMixin(BaseTreeModel):
    """Adds the `rules` method to a single-tree model."""

    _frees_gil: ClassVar[bool] = True  # Lets bagging fit such members on threads.
    _uses_fractional_rows: ClassVar[bool] = False  # If True, missing values go to all branches.

    def rules(
        self,
        max_depth: int | None = None,
        *,
        digits: int | None = None,
        max_categories: int | None = 8,
        show_missing: bool = True,
    ) -> str:
        """Return the tree as printable nested rules, one line per branch.

        A leaf shows its prediction, the probability of that class, and `n`, its training weight.

        Parameters
        ----------
        max_depth : int or None, default=None
            Summarize the subtrees below this depth.
        digits : int or None, default=None
            Round thresholds and predictions to this many significant digits. By default a
            threshold has as many as it needs, and a prediction about five.
        max_categories : int or None, default=8
            The maximum number of categories to list per set. The rest are counted.
        show_missing : bool, default=True
            Mark the side of each split that takes missing values and unlisted categories. ID3 and
            C4.5 have no such side.
        """
        state = self._require_fitted()
        return format_rules(
            state.trees,
            state.schema,
            getattr(self, "classes_", None),
            max_depth=max_depth,
            digits=digits,
            max_categories=max_categories,
            show_missing=show_missing and not self._uses_fractional_rows,
        )
