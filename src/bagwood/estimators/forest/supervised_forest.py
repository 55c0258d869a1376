"""Base classes of supervised forests, with their out-of-bag estimates."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bagwood.engine.prediction.member_predictor import TreeMemberPredictor
from bagwood.engine.sampling.in_bag_mask import compute_in_bag_mask
from bagwood.engine.sampling.seeds import Seeds
from bagwood.estimators.base.classifier import BaseTreeClassifier
from bagwood.estimators.base.fit_targets import FitTargets
from bagwood.estimators.base.folds import make_fold_masks
from bagwood.estimators.base.parameters import (
    FOREST_CLASSIFIER_CONSTRAINTS,
    FOREST_REGRESSOR_CONSTRAINTS,
)
from bagwood.estimators.base.regressor import BaseTreeRegressor
from bagwood.estimators.base.sampler_factory import uses_row_sampling
from bagwood.estimators.forest.base_forest import BaseForest
from bagwood.estimators.oob.attributes import (
    calibrate_predictions,
    compute_oob_attributes,
    compute_oob_statistics,
)
from bagwood.estimators.oob.auto_n_estimators import (
    MIN_AUTO_ESTIMATORS,
    estimate_required_members,
    grow_until_converged,
)
from bagwood.estimators.oob.conformal import Calibration
from bagwood.estimators.oob.data_checksum import (
    compute_data_checksum,
    compute_weights_checksum,
    make_data_mismatch_error,
)
from bagwood.estimators.oob.evaluator import OOBEvaluator, collect_active_rows
from bagwood.estimators.oob.mixins import PredictionIntervalMixin, PredictionSetMixin
from bagwood.estimators.tree.base_cart import CARTState, FitInputs
from bagwood.parallel.threads import count_threads

N_FOLDS = 5
MAX_TREES_PER_FOLD = 32
# With this many rows, coverage has a standard error of 0.3 percentage points.
_TARGET_CALIBRATION_ROWS = 10_000


class BaseSupervisedForest(BaseForest):
    # Otherwise a search that routes `groups` to its splitter would need an explicit request here.
    __metadata_request__fit: ClassVar[dict[str, Any]] = {"groups": False}

    oob_score: bool | Callable[[NDArray, NDArray], float]
    sampling: str | None

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Grow the forest. If this fails or is interrupted, the estimator is unchanged.

        Parameters
        ----------
        X : array, sparse matrix, dataframe, list of rows or dict of columns
            Of shape (n_samples, n_features). It may contain numbers, text, categories, booleans,
            dates and missing values.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array-like of shape (n_samples,), default=None
            With `bootstrap`, rows are sampled in proportion to their weight; without it, the
            weights apply within each tree. Rows with weight 0 are excluded.
        groups : array-like of shape (n_samples,), default=None
            Rows with the same value are sampled together, and are out of bag together.

        Returns
        -------
        self
        """
        self._check_parameters()
        n_kept = self._count_kept_members()
        if n_kept == self.n_estimators and (not self.oob_score or hasattr(self, "oob_score_")):
            return self
        fit_inputs = self._validate_fit_inputs(X, y, sample_weight, groups)
        kept_state = self._fitted if n_kept else None
        seed = self._draw_seed()
        self._check_out_of_bag(fit_inputs.fit_targets)
        fit_targets = fit_inputs.fit_targets
        attributes = fit_inputs.fitted_attributes
        data_checksum = compute_data_checksum(
            fit_inputs.table, fit_targets, count_threads(self.n_jobs)
        )
        needs_oob_rows = self.oob_score or self.n_estimators == "auto"
        if (
            needs_oob_rows
            and kept_state
            and not _matches_training_data(kept_state, data_checksum, fit_targets)
        ):
            raise ValueError(
                "The existing trees were grown on other rows, so the out-of-bag rows are unknown. "
                "Set oob_score=False and a number for n_estimators, or warm_start=False."
            )
        state = _attach_checksums(
            self._grow_required_trees(fit_inputs, seed, kept_state),
            kept_state,
            data_checksum,
            compute_weights_checksum(fit_targets),
        )
        if self.oob_score:
            statistics = compute_oob_statistics(self._trial(fit_inputs, state))
            fold_calibration = None
            if _was_fitted_without_sampling(state):
                fold_calibration = self._calibrate_on_folds(fit_inputs, seed, len(state))
            attributes |= compute_oob_attributes(
                statistics, fit_targets, self.oob_score, self._votes, fold_calibration
            )
        self._set_fitted_state(state, **attributes)
        return self

    def _grow_required_trees(
        self, fit_inputs: FitInputs, seed: int, kept_state: CARTState | None
    ) -> CARTState:
        extend_forest = functools.partial(self._extend_forest, fit_inputs, seed)
        if self.n_estimators != "auto":
            return extend_forest(kept_state, self.n_estimators)
        if uses_row_sampling(self):
            return grow_until_converged(
                kept_state,
                extend_forest,
                lambda state: estimate_required_members(self._trial(fit_inputs, state)),
            )
        pilot_state = self._grow(
            fit_inputs, Seeds.from_seed(seed, MIN_AUTO_ESTIMATORS), 0, is_auxiliary=True
        )
        n_required = max(
            estimate_required_members(self._trial(fit_inputs, pilot_state)), MIN_AUTO_ESTIMATORS
        )
        return extend_forest(kept_state, max(n_required, len(kept_state or ())))

    def _check_parameters(self) -> None:
        self._validate_params()
        if not self.bootstrap and self.max_samples is not None and self.sampling is None:
            raise ValueError(  # scikit-learn's wording, which callers may match.
                "`max_sample` cannot be set if `bootstrap=False`. "
                "Either switch to `bootstrap=True` or set `max_sample=None`. "
                f"Got max_samples={self.max_samples}. To draw without replacement, pass "
                "sampling='uniform' too."
            )
        if self.oob_score and not uses_row_sampling(self) and not self._random_splits:
            raise ValueError("Out of bag estimation only available if bootstrap=True")

    def _check_out_of_bag(self, fit_targets: FitTargets) -> None:
        output_starts = fit_targets.output_starts
        if self.oob_score and output_starts and np.diff(output_starts).max() > 2:
            raise ValueError(
                "The type of target cannot be used to compute OOB estimates: y has several "
                "outputs, and one has more than two classes."
            )

    def _trial(self, fit_inputs: FitInputs, state: CARTState) -> OOBEvaluator:
        """Return the out-of-bag evaluator of `state`.

        Trees fitted on all rows have no out-of-bag rows, so an auxiliary forest is evaluated
        instead.
        """
        if _was_fitted_without_sampling(state):
            seeds = Seeds(*np.concatenate([record.seeds for record in state.batches], axis=1))
            state = self._grow(fit_inputs, seeds, 0, is_auxiliary=True)
        return self._make_evaluator_for_trees(fit_inputs, state)

    def _make_evaluator_for_trees(self, fit_inputs: FitInputs, state: CARTState) -> OOBEvaluator:
        records = state.batches
        n_threads = count_threads(self.n_jobs)
        in_bag_mask = np.vstack(
            [
                compute_in_bag_mask(record.sampling, record.seeds.draws, n_threads)
                for record in records
            ]
        )
        predictor = TreeMemberPredictor(state.trees, fit_inputs.table, self._votes, n_threads)
        return OOBEvaluator(
            predictor,
            fit_inputs.fit_targets,
            in_bag_mask,
            collect_active_rows(record.sampling for record in records),
        )

    def _calibrate_on_folds(
        self, fit_inputs: FitInputs, seed: int, n_trees: int
    ) -> Calibration | None:
        """Calibrate on small forests that each hold out one fold. Return None without folds.

        Bootstrapped auxiliary trees vary more than trees fitted on the same rows, so calibrating on
        them would give too little coverage.
        """
        fit_targets = fit_inputs.fit_targets
        fold_states = []
        weights = 1.0 if fit_targets.sample_weight is None else fit_targets.sample_weight
        folds = make_fold_masks(fit_targets, fit_targets.is_active, N_FOLDS, seed)
        for fold_index, fold_mask in enumerate(
            folds[: N_FOLDS * _TARGET_CALIBRATION_ROWS // fit_inputs.n_present + 1]
        ):
            fold_inputs = fit_inputs._replace(
                fit_targets=replace(fit_targets, sample_weight=~fold_mask * weights)
            )
            seeds = Seeds.from_seed(seed + fold_index, min(n_trees, MAX_TREES_PER_FOLD))
            fold_states.append(self._grow(fold_inputs, seeds, 0))
        if not fold_states:
            return None
        statistics = compute_oob_statistics(
            self._make_evaluator_for_trees(fit_inputs, fold_states[0].concatenate(*fold_states[1:]))
        )
        return calibrate_predictions(statistics, fit_targets, self._votes)

    def _trial_on(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> OOBEvaluator:
        """Return an out-of-bag evaluator for a fitted forest, given its training data.

        `sample_weight` and `groups` are needed only to grow an auxiliary forest.
        """
        state = self._require_fitted()
        table = self._read(X)[1]
        fit_targets = self._validate_targets(y, sample_weight).attach_groups(groups)
        data_checksum = compute_data_checksum(table, fit_targets, count_threads(self.n_jobs))
        if table.n_rows != len(fit_targets.y) or not _matches_training_data(
            state, data_checksum, fit_targets
        ):
            raise make_data_mismatch_error(self)
        has_same_weights = state.batches[-1].weights_print == compute_weights_checksum(fit_targets)
        if _was_fitted_without_sampling(state) and (
            uses_row_sampling(self) or not has_same_weights
        ):
            raise ValueError(
                f"This {type(self).__name__} was fitted on all rows, so out-of-bag estimates use "
                "an auxiliary forest. That requires the same sample_weight, groups and parameters "
                "as in fit."
            )
        n_active_rows = state.batches[-1].sampling.n_present
        return self._trial(
            FitInputs(state.schema, table, fit_targets, state.settings, n_active_rows), state
        )


def _attach_checksums(
    state: CARTState, kept_state: CARTState | None, data_checksum: int, weights_checksum: int
) -> CARTState:
    """Return `state` with the checksums set on the fit records that `kept_state` lacks."""
    old_records = kept_state.batches if kept_state else ()
    new_records = state.batches[len(old_records) :]
    updated_records = (
        record._replace(data_print=data_checksum, weights_print=weights_checksum)
        for record in new_records
    )
    return replace(state, batches=(*old_records, *updated_records))


def _matches_training_data(state: CARTState, data_checksum: int, fit_targets: FitTargets) -> bool:
    data_signatures = {(record.sampling.n_rows, record.data_print) for record in state.batches}
    # Kernels rely on the number of value columns, which a checksum doesn't guarantee.
    trees = state.trees
    has_same_outputs = (trees.n_classes, trees.output_starts) == (
        fit_targets.n_classes,
        fit_targets.output_starts,
    )
    return has_same_outputs and data_signatures == {(len(fit_targets.y), data_checksum)}


def _was_fitted_without_sampling(state: CARTState) -> bool:
    return all(record.sampling.n_draws is None for record in state.batches)


class BaseForestClassifier(BaseTreeClassifier, PredictionSetMixin, BaseSupervisedForest):
    _parameter_constraints: ClassVar[dict[str, Any]] = FOREST_CLASSIFIER_CONSTRAINTS


class BaseForestRegressor(BaseTreeRegressor, PredictionIntervalMixin, BaseSupervisedForest):
    _parameter_constraints: ClassVar[dict[str, Any]] = FOREST_REGRESSOR_CONSTRAINTS
