import numpy as np
import pytest

import reference
from bagwood.engine.tree.impurity import compute_impurity_importances
from reference import CRITERIA, grow_trees, make_noisy_dataset


@pytest.mark.parametrize("criterion", [*CRITERIA, "absolute_error", "poisson"])
@pytest.mark.parametrize("seed", range(3))
def test_importance_is_mean_normalized_impurity_decrease(criterion, seed):
    X, y = make_noisy_dataset(seed, criterion)
    weights = np.random.default_rng(seed).uniform(0.5, 2, len(y))
    grown = grow_trees(X, y, criterion, n_trees=3, weights=weights, min_rows_leaf=2, max_features=2)
    decreases = np.zeros((3, X.shape[1]))
    for tree, tree_weights in enumerate(grown.weights):
        for index, _, rows, left in reference.iterate_nodes(grown.trees, tree, X):
            if left is not None:
                feature = grown.trees.tree(tree)[0][index]["test"] >> reference.FEATURE_SHIFT
                decrease = reference.compute_decrease(criterion, y[rows], tree_weights[rows], left)
                decreases[tree, feature] += tree_weights[rows].sum() * decrease
    expected = (decreases / decreases.sum(axis=1, keepdims=True)).mean(axis=0)
    np.testing.assert_allclose(
        compute_impurity_importances(grown.trees, [criterion] * len(grown.trees), 2),
        expected,
        rtol=1e-9,
    )
