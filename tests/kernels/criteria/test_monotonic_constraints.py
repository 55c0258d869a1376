import numpy as np
import pytest

import reference
from bagwood.engine.prediction.predict import predict_means
from reference import grow_trees, make_noisy_dataset, make_table

MONOTONIC_CST = (1, -1, 0, 0)
CASES = [
    ("squared_error", {}),
    ("squared_error", {"max_leaves": 12}),
    ("gini", {"max_bins": None}),
    ("poisson", {"random_splits": True}),
    ("absolute_error", {}),
]


@pytest.mark.parametrize(("criterion", "settings"), CASES)
@pytest.mark.parametrize("seed", [0, 3, 6])
def test_constrained_predictions_are_monotonic(criterion, settings, seed):
    X, y = make_noisy_dataset(seed, criterion, 400)
    X[:, 1] -= y / y.std() / 2
    trees = grow_trees(X, y, criterion, n_trees=1, signs=MONOTONIC_CST, **settings).trees
    for column in (0, 1):
        sweep = np.repeat(X[:60], 50, axis=0)
        sweep[:, column] = np.tile(np.linspace(-4, 4, 50), 60)
        predictions = predict_means(trees, make_table(sweep), None, False).reshape(60, 50, -1)[
            :, :, -1
        ]
        steps = np.diff(predictions) * MONOTONIC_CST[column]
        assert steps.min() == 0 < steps.max()


@pytest.mark.parametrize(("criterion", "settings"), [("gini", {"max_bins": None}), CASES[-1]])
@pytest.mark.parametrize("sign", [-1, 1])
def test_root_selects_best_split_satisfying_constraint(criterion, settings, sign):
    rng = np.random.default_rng(0)
    X, ones = rng.normal(size=(100, 1)), np.ones(100)
    y = np.cos(2 * X[:, 0]) + rng.normal(size=100) / 2
    y, center = (
        (y > 0) * 1 if criterion == "gini" else y,
        np.mean if criterion == "gini" else np.median,
    )
    trees = grow_trees(
        X, y, criterion, signs=(sign,), max_depth=1, bootstrap=False, **settings
    ).trees
    splits = [
        s for s in reference.iterate_splits(X, ones) if sign * (center(y[~s]) - center(y[s])) >= 0
    ]
    best = max(reference.compute_gain(criterion, y, ones, split) for split in splits)
    left = next(reference.iterate_nodes(trees, 0, X))[3]
    assert reference.compute_gain(criterion, y, ones, left) == pytest.approx(best, rel=1e-5)
