"""Reference ID3 and C4.5: recursive growth, then collapsing, then pruning.

A node's cases are a dict from row to weight.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from scipy.optimize import brentq
from scipy.stats import entropy, norm

TIE_TOLERANCE, WEIGHT_TOLERANCE = 1e-10, 1e-6


@dataclass
class Node:
    cases: dict
    feature: int | None = None
    threshold: float | None = None
    children: dict = field(default_factory=dict)  # Keyed by category, or by x > threshold.

    @property
    def weight(self):
        return sum(self.cases.values())

    def select_branch(self, x):
        value = x[self.feature]
        if math.isnan(value):
            return None
        return int(value if self.threshold is None else value > self.threshold)


def merge_cases(*groups):
    return dict(sum(map(Counter, groups), Counter()))


def _compute_entropy(weights):
    total = sum(weights)
    return -sum(w / total * math.log2(w / total) for w in weights if w > 0)


def estimate_errors(weight, errors, confidence):
    if errors < 1:
        zero_error_estimate = weight * (1 - confidence ** (1 / weight))
        return zero_error_estimate + errors * (
            max(estimate_errors(weight, 1, confidence), 1) - zero_error_estimate
        )
    error_rate, z = (errors + 0.5) / weight, norm.isf(confidence)
    if error_rate >= 1:
        return weight
    return weight * brentq(
        lambda p: p - error_rate - z * math.sqrt(p * (1 - p) / weight), error_rate, 1
    )


class ReferenceMultiwayTree:
    def __init__(self, X, category_counts, y, weights, method):
        self.X, self.n_levels, self.y, self.method = X, category_counts, y, method
        self.cases = {row: weight for row, weight in enumerate(weights) if weight > 0}
        self.columns = [{x for x in X[list(self.cases), f] if x == x} for f in range(X.shape[1])]
        is_low_cardinality = [
            not category_counts[f] or len(column) < 2 or len(column) < 0.3 * sum(weights)
            for f, column in enumerate(self.columns)
        ]
        self.averaged = (
            is_low_cardinality if any(is_low_cardinality) else [True] * len(is_low_cardinality)
        )
        self.root, self.n_raised = self.grow(self.cases, 0), 0
        if method.is_c45:
            self.collapse(self.root)
        if method.confidence:
            self.prune(self.root)

    def sum_class_weights(self, cases):
        totals = Counter()
        for row, weight in cases.items():
            totals[self.y[row]] += weight
        return totals

    def count_errors(self, cases):
        return sum(cases.values()) - max(self.sum_class_weights(cases).values())

    def group_cases(self, node, cases):
        """Return the cases with a known value by branch, and the cases with a missing value."""
        groups = {}
        for row, weight in cases.items():
            groups.setdefault(node.select_branch(self.X[row]), {})[row] = weight
        missing = groups.pop(None, {})
        return dict(sorted(groups.items())), missing

    def partition_cases(self, node, cases, initial_weights=()):
        groups, missing = self.group_cases(node, cases)
        weights = merge_cases(
            {key: sum(branch_cases.values()) for key, branch_cases in groups.items()},
            dict(initial_weights),
        )
        total = sum(weights.values())
        return {
            key: groups.get(key, {}) | {row: w * weights[key] / total for row, w in missing.items()}
            for key in sorted(weights)
        }

    def evaluate_split(self, node):
        """Return the gain, split entropy and branch weights of the split at `node`."""
        groups, missing = self.group_cases(node, node.cases)
        sizes, known = (
            [sum(branch_cases.values()) for branch_cases in groups.values()],
            merge_cases(*groups.values()),
        )
        gain = sum(sizes) * _compute_entropy(self.sum_class_weights(known).values())
        for size, branch_cases in zip(sizes, groups.values(), strict=True):
            gain -= size * _compute_entropy(self.sum_class_weights(branch_cases).values())
        return gain / node.weight, _compute_entropy([*sizes, sum(missing.values())]), sizes

    def find_best_split(self, cases, feature):
        """Return (gain, split entropy, node) for `feature`, or None if no split is allowed."""
        c45, minimum = self.method.is_c45, self.method.min_cases
        if self.n_levels[feature]:
            gain, split_entropy, sizes = self.evaluate_split(node := Node(cases, feature))
            is_allowed = sum(size >= minimum - WEIGHT_TOLERANCE for size in sizes) >= 2
            return (gain, split_entropy, node) if is_allowed else None
        values, best, n_thresholds = self.X[list(cases), feature], None, 0
        for low, high in pairwise(np.unique(values[~np.isnan(values)])):
            threshold = (low + high) / 2
            if c45:
                threshold = max(x for x in self.columns[feature] if x <= threshold)
            gain, split_entropy, sizes = self.evaluate_split(
                node := Node(cases, feature, threshold)
            )
            min_branch_weight = (
                min(0.1 * sum(sizes) / len(self.sum_class_weights(self.cases)), 25) if c45 else 0
            )
            if min(sizes) >= max(minimum, min_branch_weight) - WEIGHT_TOLERANCE:
                n_thresholds += 1
                best = (
                    (gain, split_entropy, node)
                    if best is None or gain > best[0] + TIE_TOLERANCE
                    else best
                )
        if best and c45:
            gain = best[0] - math.log2(n_thresholds) / sum(cases.values())
            return (gain, *best[1:]) if gain > TIE_TOLERANCE else None
        return best

    def grow(self, cases, depth):
        node = Node(cases)
        if len(self.sum_class_weights(cases)) == 1 or depth == self.method.max_depth:
            return node
        splits = [s for f in range(self.X.shape[1]) if (s := self.find_best_split(cases, f))]
        scores, best = [(gain, split) for gain, _, split in splits], -1
        if self.method.is_c45:
            gains = [gain for gain, _, split in splits if self.averaged[split.feature]]
            minimum, best = np.mean(gains) - 1e-3 if gains else np.inf, 0
            scores = [
                (gain / split_entropy, split)
                for gain, split_entropy, split in splits
                if gain >= minimum
            ]
        for score, split in scores:
            if score > best + TIE_TOLERANCE:
                best, node = score, split
        if node.feature is not None:
            parts = self.partition_cases(node, cases)
            node.children = {
                key: self.grow(branch_cases, depth + 1) for key, branch_cases in parts.items()
            }
        return node

    def list_leaves(self, node):
        return [x for child in node.children.values() for x in self.list_leaves(child)] or [node]

    def collapse(self, node):
        if (
            sum(self.count_errors(x.cases) for x in self.list_leaves(node))
            >= self.count_errors(node.cases) - 1e-3
        ):
            node.children = {}
        for child in node.children.values():
            self.collapse(child)

    def estimate_subtree_errors(self, node, extra_cases):
        """Return the estimated errors of the subtree at `node` with `extra_cases` added."""
        if not node.children:
            cases = merge_cases(node.cases, extra_cases)
            return estimate_errors(
                sum(cases.values()), self.count_errors(cases), self.method.confidence
            )
        weights = {key: child.weight for key, child in node.children.items()}
        parts = self.partition_cases(node, extra_cases, weights)
        return sum(
            self.estimate_subtree_errors(node.children.get(k, Node({})), branch_cases)
            for k, branch_cases in parts.items()
        )

    def redistribute_cases(self, node, cases):
        node.cases = cases
        if node.children:
            parts = self.partition_cases(node, cases)
            node.children = {key: node.children.get(key, Node({})) for key in parts}
            for key, branch_cases in parts.items():
                self.redistribute_cases(node.children[key], branch_cases)

    def prune(self, node):
        if not node.children:
            return
        children = list(node.children.values())
        for child in children:
            self.prune(child)
        as_tree, as_leaf = (
            self.estimate_subtree_errors(node, {}),
            self.estimate_subtree_errors(Node(node.cases), {}),
        )
        top, raised = max(child.weight for child in children), np.inf
        heaviest = [child for child in children if child.weight >= top - WEIGHT_TOLERANCE][-1]
        if self.method.raise_subtrees:
            others = merge_cases(*(child.cases for child in children if child is not heaviest))
            raised = self.estimate_subtree_errors(heaviest, others)
        if as_leaf <= min(as_tree, raised) + 0.1:
            node.children = {}
        elif raised <= as_tree + 0.1:
            self.n_raised += 1
            node.feature, node.threshold = heaviest.feature, heaviest.threshold
            node.children = heaviest.children
            self.redistribute_cases(node, node.cases)
            self.prune(node)

    def list_nodes(self):
        """Return the nodes in breadth-first order."""
        nodes = [self.root]
        for node in nodes:
            nodes.extend(node.children.values())
        return nodes

    def predict(self, x, n_classes, node=None):
        node = node or self.root
        if not node.children:
            return (
                np.array([self.sum_class_weights(node.cases)[k] for k in range(n_classes)])
                / node.weight
            )
        if node.select_branch(x) in node.children:
            return self.predict(x, n_classes, node.children[node.select_branch(x)])
        predictions = [c.weight * self.predict(x, n_classes, c) for c in node.children.values()]
        return sum(predictions) / node.weight

    def compute_decreases(self):
        def compute_information(node):
            return node.weight * entropy(list(self.sum_class_weights(node.cases).values()), base=2)

        decreases = np.zeros(self.X.shape[1])
        for node in self.list_nodes():
            if node.children:
                child_information = sum(map(compute_information, node.children.values()))
                decreases[node.feature] += compute_information(node) - child_information
        return decreases
