"""Base classes of regressors: target validation and prediction."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import RegressorMixin

from bagwood.data import read_regression_targets, read_weights
from bagwood.engine.prediction.decision_paths import compute_partial_dependence
from bagwood.engine.prediction.predict import predict_means
from bagwood.estimators.base.estimator import BaseModel, BaseTreeModel
from bagwood.estimators.base.fit_targets import FitTargets
from bagwood.parallel.threads import count_threads


def check_poisson_targets(min_target: float, max_targets: NDArray) -> None:
    """Raise ValueError unless the targets are valid for the Poisson criterion.

    `max_targets` has the maximum of each output over the rows with a positive weight.
    """
    if min_target < 0:
        raise ValueError(
            "Some value(s) of y are negative which is not allowed for Poisson regression."
        )
    if not np.all(max_targets > 0):
        raise ValueError(
            "Sum of y is not strictly positive which is necessary for Poisson regression. "
            "If y is not positive in any row, choose a criterion other than Poisson."
        )


class BaseRegressor(RegressorMixin, BaseModel):
    def _validate_targets(self, y: ArrayLike, sample_weight: ArrayLike | None) -> FitTargets:
        outputs = [read_regression_targets(output) for output in self._split_outputs(y)]
        if self._starts_warm:
            self._check_outputs(len(outputs))
        is_single_output = len(outputs) == 1
        weights = read_weights(sample_weight, len(outputs[0]))
        targets = outputs[0] if is_single_output else np.column_stack(outputs)
        if getattr(self, "criterion", None) == "poisson":
            active_targets = targets if weights is None else targets[weights > 0]
            check_poisson_targets(targets.min(), active_targets.max(axis=0))
        return FitTargets(
            targets, weights, output_starts=() if is_single_output else (*range(len(outputs) + 1),)
        )


class BaseTreeRegressor(BaseRegressor, BaseTreeModel):
    def predict(self, X: Any) -> NDArray[np.float64]:
        """Predict the mean, over the trees, of the value of the leaf that each row reaches.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
        """
        return predict_means(*self._read(X), self._n_jobs, vote=False)

    def _compute_partial_dependence_recursion(self, grid: Any, target_features: Any) -> NDArray:
        """Return the partial dependence on `grid`, for scikit-learn's `partial_dependence`."""
        state = self._require_fitted()
        features = np.asarray(target_features)
        points = np.column_stack(
            list(map(state.schema.read_values, features.tolist(), grid.T, strict=True))
        )
        means = compute_partial_dependence(
            state.trees, features, points, count_threads(self._n_jobs)
        )
        return means.T if state.trees.output_starts else means[:, 0]
