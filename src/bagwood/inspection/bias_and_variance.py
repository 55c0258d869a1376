"""Bias-variance decomposition of an estimator's expected loss."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.random import RandomState
from numpy.typing import ArrayLike, NDArray
from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils._param_validation import Interval, StrOptions, validate_parameter_constraints
from sklearn.utils.validation import has_fit_parameter

from bagwood.estimators.base.estimator import draw_seed
from bagwood.inspection.decomposition import Comparison, Decomposition
from bagwood.inspection.losses import DecomposableLoss, SquaredLoss, ZeroOneLoss
from bagwood.inspection.replicates import (
    Dataset,
    Replicate,
    generate_independent_replicates,
    generate_three_fold_replicates,
    generate_two_fold_replicates,
)
from bagwood.members.base.seeding import clone_with_seed

_CONSTRAINTS = {
    "loss": [StrOptions({"auto", SquaredLoss.name, ZeroOneLoss.name})],
    "draw": [callable, None],
    "n_rounds": [Interval(Integral, 2, None, closed="left")],
    "random_state": ["random_state"],
}


def bias_variance(
    estimator: Any,
    X: Any,
    y: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    truth: ArrayLike | Callable[[Any], ArrayLike] | None = None,
    test: tuple[Any, ArrayLike] | None = None,
    draw: Callable[[np.random.Generator], tuple[Any, ArrayLike]] | None = None,
    loss: str = "auto",
    n_rounds: int = 20,
    random_state: int | RandomState | None = None,
) -> Any:
    """Decompose an estimator's expected loss into bias, variance and noise (Domingos 2000).

    Each round splits the rows into three folds, fits a clone of the estimator on each, and tests it
    on the other two. The result therefore applies to training sets of a third of the rows; see
    `test` and `draw` for larger ones. Without `truth`, the bias includes the noise in y.

    For squared loss each component is an unbiased estimate, so a small one may be negative. For 0-1
    loss only their sum is unbiased: with few rounds, or without `draw`, some variance may be
    attributed to bias.

    Parameters
    ----------
    estimator : estimator or pipeline, or a dict or list of those
        Several are compared on the same training sets. Each fit gets a different `random_state`,
        which overrides the estimator's.
    X : array, sparse matrix, dataframe, or any other input that the estimator accepts
    y : array-like of shape (n_samples,)
    groups : array-like of shape (n_samples,), default=None
        Rows of a group stay in one fold. Also passed to the estimator's `fit`, if it accepts them.
    truth : array-like or callable, default=None
        The noiseless target of each test row, or a function that gives those from the test rows'
        X. For classes, it is the most likely label.
    test : (X_test, y_test), default=None
        A held-out test set. Each round then fits on the two halves of X.
    draw : callable, default=None
        Given a NumPy `Generator`, it returns a new training set `(X, y)`. Each round then fits on
        two of those, and X and y serve only for testing.
    loss : "auto", "squared" or "0-1", default="auto"
        "auto" is 0-1 loss for a classifier, and else squared loss.
    n_rounds : int, default=20
        More rounds reduce the variance of the estimates.
    random_state : int, RandomState or None, default=None

    Returns
    -------
    Decomposition, or for several estimators a Comparison, which is a dict of those by name
        Both print as a table, and have `plot`.
    """
    # A decorator would attribute an estimator's invalid parameter to this function.
    validate_parameter_constraints(_CONSTRAINTS, locals(), "bias_variance")
    estimators = _name_estimators(estimator)
    loss_function = _select_loss(loss, estimators)
    targets = loss_function.read(y)
    test_set = dataset = Dataset.from_arrays(X, y, groups)
    generate_replicates = functools.partial(generate_three_fold_replicates, dataset)
    if draw is not None:
        if test is not None or groups is not None:
            raise ValueError("With draw, X and y are the test set. Leave out test and groups.")
        generate_replicates = functools.partial(generate_independent_replicates, draw, test_set)
    elif test is not None:
        test_set = Dataset.from_pair(test, "test")
        generate_replicates = functools.partial(generate_two_fold_replicates, dataset, test_set)
        targets = loss_function.read(test_set.y)
    noiseless_targets = None if truth is None else _read_truth(truth, test_set, loss_function)

    rng = np.random.default_rng(draw_seed(random_state))
    training_sizes = []
    predictions = np.empty((len(estimators), n_rounds, 2, test_set.n_rows), targets.dtype)
    for round_index in range(n_rounds):
        for replicate in generate_replicates(rng):
            seed = int(rng.integers(2**31))
            for model_predictions, (name, model) in zip(
                predictions, estimators.items(), strict=True
            ):
                try:
                    model_predictions[round_index, replicate.prediction_mask] = loss_function.read(
                        _fit_and_predict(model, replicate, seed)
                    )
                except Exception as error:
                    error.add_note(f"Raised by {name}, fitted on {replicate.train.n_rows:,} rows.")
                    raise
            training_sizes.append(replicate.train.n_rows)

    results = Comparison()
    is_independent = draw is not None
    for model_predictions, name in zip(predictions, estimators, strict=True):
        components = loss_function.decompose(
            model_predictions, targets, noiseless_targets, all_independent=is_independent
        )
        results[name] = Decomposition(
            name,
            loss_function.name,
            *components,
            len(training_sizes),
            round(np.mean(training_sizes)),
            is_independent,
        )
    return results if _is_estimator_collection(estimator) else results.popitem()[1]


def _is_estimator_collection(estimator: Any) -> bool:
    return isinstance(estimator, Mapping | list | tuple)


def _name_estimators(estimator: Any) -> dict[str, Any]:
    if isinstance(estimator, Mapping):
        named_estimators = {str(name): model for name, model in estimator.items()}
    else:
        models: Sequence[Any] = estimator if _is_estimator_collection(estimator) else [estimator]
        named_estimators = {}
        occurrences = Counter[str]()
        for model in models:
            name = type(model[-1] if isinstance(model, Pipeline) else model).__name__
            occurrences[name] += 1
            named_estimators[
                name if occurrences[name] == 1 else f"{name} ({occurrences[name]})"
            ] = model
    if not named_estimators:
        raise ValueError("estimator is empty. Pass at least one.")
    for model in named_estimators.values():
        if not (hasattr(model, "fit") and hasattr(model, "predict")):
            raise TypeError(f"Expected an estimator with fit and predict. Got {model!r}.")
    return named_estimators


def _select_loss(loss: str, estimators: dict[str, Any]) -> DecomposableLoss:
    if loss == "auto":
        classifier_flags = set(map(is_classifier, estimators.values()))
        if len(classifier_flags) > 1:
            raise ValueError("estimator mixes classifiers and regressors. Compare one kind.")
        loss = ZeroOneLoss.name if classifier_flags.pop() else SquaredLoss.name
    return ZeroOneLoss() if loss == ZeroOneLoss.name else SquaredLoss()


def _read_truth(truth: Any, test_set: Dataset, loss_function: DecomposableLoss) -> NDArray:
    try:
        values = loss_function.read(truth(test_set.X) if callable(truth) else truth)
    except ValueError as error:
        error.add_note("Raised while reading truth, which takes the form of y.")
        raise
    if len(values) != test_set.n_rows:
        raise ValueError(
            f"truth has {len(values):,} values, but needs one for each of the "
            f"{test_set.n_rows:,} test rows."
        )
    return values


def _fit_and_predict(estimator: Any, replicate: Replicate, seed: int) -> Any:
    model = clone_with_seed(estimator, seed)
    train = replicate.train
    takes_groups = train.groups is not None and has_fit_parameter(model, "groups")
    model.fit(train.X, train.y, **({"groups": train.groups} if takes_groups else {}))
    return model.predict(replicate.X_test)
