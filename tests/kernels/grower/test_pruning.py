"""Compare pruning and impurity limits with reference pruning of a fully grown tree."""

import numpy as np
import pytest

import reference
from bagwood.engine.prediction.decision_paths import derive_node_values
from bagwood.engine.prediction.predict import predict_means
from bagwood.engine.tree.impurity import derive_tree_impurities, make_impurity_measure
from bagwood.engine.tree.parameters import TreeParameters
from bagwood.engine.tree.pruning import compute_pruning_path
from reference import REGRESSION_CRITERIA, grow_trees, iterate_in_bag_nodes

CASES = [("gini", 1), ("entropy", 1), ("gain_ratio", 1), ("gini", 2), ("entropy", 2)]
CASES += [(criterion, n_outputs) for criterion in REGRESSION_CRITERIA for n_outputs in (1, 2)]
pytestmark = [
    pytest.mark.parametrize(("criterion", "n_outputs"), CASES),
    pytest.mark.parametrize("seed", range(2)),
]


@pytest.fixture
def problem(criterion, n_outputs, seed):
    """Return X, y and a grow function. One column and unequal weights prevent tied splits."""
    X, y = reference.make_noisy_dataset(seed, criterion, 90, 2, n_outputs=n_outputs)
    rng = np.random.default_rng(seed)
    X, weights = X[:, :1] + rng.normal(size=(90, 1)), rng.uniform(0.5, 2, 90)

    def grown(**limits):
        return grow_trees(
            X, y, criterion, n_trees=1, weights=weights, max_bins=None, min_rows_leaf=2, **limits
        )

    return X, y, grown


def compute_risks_and_children(grown, X, y, criterion):
    nodes, total = grown.trees.arrays.nodes, grown.weights.sum()
    risks = {
        index: reference.compute_impurity(criterion, y_node, weights) * weights.sum() / total
        for _, index, _, _, y_node, weights, _ in iterate_in_bag_nodes(grown, X, y)
    }
    lefts = {index: index + int(nodes["child"][index]) for index in risks if nodes["child"][index]}
    return risks, {index: (left, left + 1) for index, left in lefts.items()}


def compute_leaf_risks(grown, X, y, criterion):
    risks, children = compute_risks_and_children(grown, X, y, criterion)
    return [risk for index, risk in risks.items() if index not in children]


@pytest.mark.parametrize(("max_leaves", "least"), [(2, 0), (7, 0), (None, 0.01), (9, 0.004)])
def test_leaf_and_decrease_limits_match_best_first_growth(problem, criterion, max_leaves, least):
    X, y, grown = problem
    risks, children = compute_risks_and_children(grown(), X, y, criterion)
    decreases = {
        node: risks[node] - risks[left] - risks[right] for node, (left, right) in children.items()
    }
    leaves = {0}
    while len(leaves) != max_leaves and (
        splittable := [n for n in leaves if decreases.get(n, -1) >= least]
    ):
        best = max(splittable, key=decreases.get)
        leaves ^= {best, *children[best]}
    actual = compute_leaf_risks(grown(max_leaves=max_leaves, min_decrease=least), X, y, criterion)
    assert sorted(actual) == pytest.approx(sorted(risks[leaf] for leaf in leaves))


def test_cost_complexity_pruning_gives_minimum_cost_subtree(problem, criterion):
    X, y, grown = problem
    unpruned = grown()
    risks, children = compute_risks_and_children(unpruned, X, y, criterion)

    def compute_min_cost(node, alpha):
        split = (
            sum(compute_min_cost(child, alpha) for child in children[node])
            if node in children
            else np.inf
        )
        return min(risks[node] + alpha, split)

    alphas, impurities = compute_pruning_path(unpruned.trees, TreeParameters(criterion, False, 1))
    assert impurities[-1] == pytest.approx(risks[0])
    for alpha, impurity in list(zip(alphas, impurities, strict=True))[:0:-3]:
        if alpha > 1e-9:
            actual = compute_leaf_risks(grown(ccp_alpha=alpha), X, y, criterion)
            assert sum(actual) == pytest.approx(impurity)
            assert sum(actual) + alpha * len(actual) == pytest.approx(compute_min_cost(0, alpha))


@pytest.mark.parametrize("limits", [{}, {"max_depth": 3}, {"ccp_alpha": 0.01}])
def test_node_size_impurity_and_value_match_reference(problem, criterion, limits):
    X, y, make = problem
    grown = make(**limits)
    trees, (values, sizes) = grown.trees, derive_node_values(grown.trees, 0)
    impurities = derive_tree_impurities(
        trees.get_annotated_tree(0), make_impurity_measure(trees, criterion), 1
    ).node_impurities
    for _, index, _, X_node, y_node, weights, left in iterate_in_bag_nodes(grown, X, y):
        assert sizes[index] == len(y_node)
        assert impurities[index] == pytest.approx(
            reference.compute_impurity(criterion, y_node, weights)
        )
        columns = y_node.reshape(len(y_node), -1)
        if criterion == "absolute_error":
            assert np.average(abs(columns - values[index]), 0, weights).mean() == pytest.approx(
                impurities[index]
            )
            continue
        if criterion not in REGRESSION_CRITERIA:
            columns = np.hstack([np.eye(y.max() + 1)[labels] for labels in columns.T])
        means = np.average(columns, 0, weights)
        assert values[index] == pytest.approx(means[-trees.n_value_columns :])
        if left is None:
            predicted = predict_means(trees, reference.make_table(X_node[:1]), None, False)
            assert predicted.ravel() == pytest.approx(means)
