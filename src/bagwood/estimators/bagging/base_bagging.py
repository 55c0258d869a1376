"""The base class of `BaggingClassifier` and `BaggingRegressor`."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import clone
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import (
    MetadataRouter,
    MethodMapping,
    _raise_for_params,
    process_routing,
)

from bagwood.data import Schema
from bagwood.data.input_adapters import make_input_adapter
from bagwood.data.table import check_lengths
from bagwood.engine.prediction.member_predictor import MemberPredictor
from bagwood.engine.sampling.in_bag_mask import compute_in_bag_mask
from bagwood.engine.sampling.sampler import RowSampler, SimpleSampler
from bagwood.engine.sampling.seeds import Seeds
from bagwood.estimators.bagging.fitting import MemberFitRequest
from bagwood.estimators.bagging.input_converters import InputConverter
from bagwood.estimators.bagging.member_predictor import BaggingMemberPredictor
from bagwood.estimators.bagging.state import BaggingState, MemberGroup
from bagwood.estimators.base.ensemble import BaseEnsembleModel, to_member_random_state
from bagwood.estimators.base.fit_targets import FitTargets
from bagwood.estimators.base.parameters import count_member_features
from bagwood.estimators.base.progress import show_progress_bar
from bagwood.estimators.base.sampler_factory import make_row_sampler, uses_row_sampling
from bagwood.estimators.oob.attributes import compute_oob_attributes, compute_oob_statistics
from bagwood.estimators.oob.auto_n_estimators import estimate_required_members, grow_until_converged
from bagwood.estimators.oob.data_checksum import compute_data_checksum, make_data_mismatch_error
from bagwood.estimators.oob.evaluator import OOBEvaluator, collect_active_rows
from bagwood.members.base.fit_task import FitTask, MemberSpec
from bagwood.members.base.fitted_members import PredictionMethod, PredictionRequest
from bagwood.members.base.member_predict import count_rows
from bagwood.parallel.threads import count_threads
lazy from bagwood.estimators.bagging.named_learners import create_named_learner
lazy from bagwood.members.base.member_fit import shuffle_sampled_rows


class BaseBagging(BaseEnsembleModel):
    # Otherwise a search that routes `groups` to its splitter would require a request here too.
    __metadata_request__fit: ClassVar[dict[str, Any]] = {"groups": False}

    estimator: Any
    max_features: float
    bootstrap: bool
    bootstrap_features: bool
    sampling: str | None
    oob_score: bool | Callable[..., float]
    warm_start: bool
    n_jobs: int | None
    verbose: int
    _fitted: BaggingState
    _validate_targets: Callable[[Any, Any], FitTargets]

    @property
    def _learner(self) -> Any:
        learner = "cart" if self.estimator is None else self.estimator
        return (
            create_named_learner(learner, self._is_classification)
            if isinstance(learner, str)
            else learner
        )

    @property
    def _is_classification(self) -> bool:
        return hasattr(type(self), "predict_proba")

    @property
    def _method(self) -> PredictionMethod:
        """The members' method that the ensemble's `predict` calls."""
        return "predict_proba" if self._is_classification and not self._votes else "predict"

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        **fit_params: Any,
    ) -> Self:
        """Fit the members. If this fails or is interrupted, the estimator is unchanged.

        Parameters
        ----------
        X : array, sparse matrix, dataframe, list of rows or dict of columns
            Of shape (n_samples, n_features). It may contain whatever `estimator` accepts. A named
            learner accepts numbers, text, categories, booleans, dates and missing values.
        y : array-like of shape (n_samples,)
            A regressor also takes shape (n_samples, n_outputs).
        sample_weight : array-like of shape (n_samples,), default=None
            Rows are sampled in proportion to their weight. Rows of weight 0 are ignored.
        groups : array-like of shape (n_samples,), default=None
            Rows with the same value are sampled together, and are out of bag together.
        **fit_params
            Passed to the members' `fit`, if metadata routing is enabled.

        Returns
        -------
        self
        """
        params = self._route_params("fit", "fit", fit_params)
        self._check_parameters(sample_weight)
        n_kept = self._count_kept_members()
        if n_kept == self.n_estimators:
            return self
        fit_targets = self._validate_targets(y, sample_weight).attach_groups(groups)
        source = (
            self._fitted.schema.open(X, type(self).__name__) if n_kept else make_input_adapter(X)
        )
        check_lengths(source.n_rows, len(fit_targets.y))
        schema = self._fitted.schema if n_kept else Schema.from_column_names(source)
        seed = self._draw_seed()
        inputs = {}
        data_checksum = None
        learner_name = self.estimator if isinstance(self.estimator, str) else None
        has_explicit_n_jobs = self.n_jobs is not None
        n_threads = count_threads(self.n_jobs)

        def add_members(previous_state: BaggingState | None, n_members: int) -> BaggingState:
            nonlocal data_checksum
            spec = self._plan(
                fit_targets, source.n_columns, seed, range(len(previous_state or ()), n_members)
            )
            with show_progress_bar("Members", len(spec), bool(self.verbose)) as advance:
                task = FitTask(spec, X, fit_targets.y, None, n_threads, advance)
                fit_result = MemberFitRequest(
                    task,
                    learner_name,
                    source,
                    schema,
                    fit_targets.sample_weight,
                    params,
                    has_explicit_n_jobs,
                ).fit()
            inputs[fit_result.groups[0].reader] = fit_result.inputs
            if data_checksum is None:  # X is converted identically in every round of "auto".
                data_checksum = compute_data_checksum(fit_result.inputs, fit_targets, n_threads)
            new_groups = (replace(group, data_print=data_checksum) for group in fit_result.groups)
            member_groups = (*(previous_state.parts if previous_state else ()), *new_groups)
            return BaggingState(schema, member_groups, fit_targets.n_classes, fit_targets.n_outputs)

        previous_state = self._fitted if n_kept else None
        attributes = fit_targets.fitted_attributes
        if self.n_estimators == "auto":
            inputs |= self._convert_training_inputs(X, fit_targets) if previous_state else {}
            bagging_state = grow_until_converged(
                previous_state,
                add_members,
                lambda bagging_state: estimate_required_members(
                    self._trial(bagging_state, inputs, fit_targets)
                ),
            )
        else:
            bagging_state = add_members(previous_state, self.n_estimators)
        if self.oob_score:
            statistics = compute_oob_statistics(self._trial(bagging_state, inputs, fit_targets))
            attributes |= compute_oob_attributes(
                statistics, fit_targets, self.oob_score, self._votes
            )
        self._set_fitted_state(bagging_state, **attributes)
        return self

    def _check_parameters(self, sample_weight: ArrayLike | None) -> None:
        if isinstance(self.estimator, type):
            raise TypeError(f"estimator must be an instance: write {self.estimator.__name__}().")
        self._validate_params()
        if self.oob_score and not (self.bootstrap or (self.sampling and uses_row_sampling(self))):
            raise ValueError(
                "Out of bag estimation only available if bootstrap=True, or with a `sampling` "
                "that leaves rows out of bag."
            )
        if self.n_estimators == "auto" and not uses_row_sampling(self):
            raise ValueError(
                "n_estimators='auto' evaluates the members on out-of-bag rows. Set "
                "bootstrap=True or max_samples, or pass an integer n_estimators."
            )
        if self.oob_score and self.warm_start:
            raise ValueError("Out of bag estimate only available if warm_start=False")
        if sample_weight is not None and not self.bootstrap and self.sampling != "disjoint":
            warnings.warn(
                f"When fitting {type(self).__name__} with sample_weight it is recommended to use "
                "bootstrap=True. Without it, no row can count more than once.",
                stacklevel=3,
            )

    def _plan(
        self,
        fit_targets: FitTargets,
        n_features: int,
        seed: int,
        member_indices: range,
        sampling: RowSampler | None = None,
    ) -> MemberSpec:
        """Return the `MemberSpec` of the members `member_indices`."""
        seeds = Seeds.from_seed(seed, member_indices.stop)
        sampling = sampling or make_row_sampler(
            self, fit_targets, bool(self.bootstrap), int(seeds.draws[0])
        )
        seeds = seeds._replace(draws=sampling.derive_member_seeds(seeds.draws)).select_trees(
            slice(member_indices.start, None)
        )
        n_member_features = count_member_features(self.max_features, n_features)
        features = None
        if n_member_features < n_features or self.bootstrap_features:
            feature_sampler = SimpleSampler(
                n_features, n_member_features, None, bool(self.bootstrap_features)
            )
            features = list(
                np.sort(feature_sampler.draw_rows(seeds.thresholds), axis=1).astype(np.intp)
            )
        return MemberSpec(
            clone(self._learner),
            numbers=np.array(member_indices),
            states=np.array(list(map(to_member_random_state, seeds.splits))),
            overrides={},
            features=features,
            sampling=sampling,
            seeds=seeds.draws,
            classes=np.arange(fit_targets.n_classes) if fit_targets.n_classes else None,
        )

    def _make_request(
        self, method: PredictionMethod, params: dict[str, Any] | None = None
    ) -> PredictionRequest:
        return PredictionRequest(
            method, count_threads(self.n_jobs), None, params or {}, self.n_jobs is not None
        )

    def _panel(self, X: Any, votes: bool) -> MemberPredictor:
        bagging_state = self._require_fitted()
        request = self._make_request(
            "predict_proba" if self._is_classification and not votes else "predict"
        )
        return BaggingMemberPredictor(
            bagging_state, bagging_state.convert_input(X, type(self).__name__), request
        )

    def _trial(
        self,
        bagging_state: BaggingState,
        inputs: dict[InputConverter, Any],
        fit_targets: FitTargets,
        sampler: RowSampler | None = None,
    ) -> OOBEvaluator:
        """Return the `OOBEvaluator`.

        `sampler` replaces the members' if `inputs` is a row subset.
        """
        predictor = BaggingMemberPredictor(bagging_state, inputs, self._make_request(self._method))
        specs = [group.members.recipe for group in bagging_state.parts]
        sampler_seed_pairs = [(sampler or spec.sampling, spec.seeds) for spec in specs]
        in_bag_mask = np.vstack(
            [
                compute_in_bag_mask(*sampler_and_seeds, predictor.n_threads)
                for sampler_and_seeds in sampler_seed_pairs
            ]
        )
        order = np.argsort(np.concatenate([group.places for group in bagging_state.parts]))
        return OOBEvaluator(
            predictor,
            fit_targets,
            in_bag_mask[order],
            collect_active_rows(sampling for sampling, _ in sampler_seed_pairs),
        )

    def _convert_training_inputs(
        self, X: Any, fit_targets: FitTargets
    ) -> dict[InputConverter, Any]:
        """Return the converted `X`. Raise if it or `fit_targets` differs from the training data."""
        bagging_state = self._require_fitted()
        inputs = bagging_state.convert_input(X, type(self).__name__)
        # Kernels rely on the number of prediction columns, which a checksum doesn't guarantee.
        if (bagging_state.n_classes, bagging_state.n_outputs) != (
            fit_targets.n_classes,
            fit_targets.n_outputs,
        ):
            raise make_data_mismatch_error(self)
        n_threads = count_threads(self.n_jobs)
        checksums = {
            converter: compute_data_checksum(converted, fit_targets, n_threads)
            for converter, converted in inputs.items()
        }
        for group in bagging_state.parts:
            row_counts = group.members.recipe.sampling.n_rows, count_rows(inputs[group.reader])
            if group.data_print != checksums[group.reader] or set(row_counts) != {
                len(fit_targets.y)
            }:
                raise make_data_mismatch_error(self)
        return inputs

    def _trial_on(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> OOBEvaluator:
        """Return an `OOBEvaluator` after `fit`. The samplers already contain weights and groups."""
        bagging_state = self._require_fitted()
        fit_targets = self._validate_targets(y, None)
        return self._trial(
            bagging_state, self._convert_training_inputs(X, fit_targets), fit_targets
        )

    def _route_params(self, caller: str, callee: str, params: dict[str, Any]) -> dict[str, Any]:
        """Return the items of `params` that the members request through metadata routing."""
        if not params:
            return {}
        _raise_for_params(params, self, caller)
        return dict(process_routing(self, caller, **params).estimator[callee])

    def _resolve_member_method(self, requested: PredictionMethod) -> PredictionMethod:
        return requested if hasattr(self._learner, requested) else "predict"

    def _average_predictions(
        self, X: Any, caller: str, method: PredictionMethod, params: dict[str, Any]
    ) -> NDArray:
        bagging_state = self._require_fitted()
        routed_params = (
            self._route_params(caller, self._resolve_member_method(method), params)
            if params
            else {}
        )
        inputs = bagging_state.convert_input(X, type(self).__name__)
        return bagging_state.sum_predictions(
            inputs, self._make_request(method, routed_params)
        ) / len(bagging_state)

    def set_params(self, **params: Any) -> Self:
        """Set any of the parameters that `get_params` lists."""
        learner = params.get("estimator", self.estimator)
        nested_keys = [key for key in params if key.startswith("estimator__")]
        if nested_keys and isinstance(learner, str | None):
            raise ValueError(
                f"Cannot set {nested_keys[0]!r}: estimator={learner!r} has no parameters. "
                "Pass an estimator object instead."
            )
        return super().set_params(**params)

    def get_metadata_routing(self) -> MetadataRouter:
        """Return the router that maps this estimator's methods to the members' methods."""
        mapping = MethodMapping().add(caller="fit", callee="fit")
        mapping.add(caller="decision_function", callee="decision_function")
        for caller in ("predict", "predict_proba", "predict_log_proba"):
            mapping.add(caller=caller, callee=self._resolve_member_method(self._method))
        router = MetadataRouter(owner=self).add_self_request(self)
        return router.add(estimator=self._learner, method_mapping=mapping)

    @property
    def estimator_(self) -> Any:
        """The unfitted base estimator."""
        return self._require_fitted().parts[-1].members.recipe.learner

    def _make_members(self) -> list[Any]:
        return self._fitted.collect_by_member(MemberGroup.iter_estimators)

    @property
    def estimators_samples_(self) -> list[NDArray[np.int32]]:
        """The row indices that each member sampled, with repeats. Regenerated on each access."""

        def resample_rows(group: MemberGroup) -> list[NDArray]:
            spec = group.members.recipe
            sorted_rows = map(np.sort, spec.sampling.draw_rows(spec.seeds))
            return list(map(shuffle_sampled_rows, sorted_rows, spec.states.tolist(), strict=True))

        return self._require_fitted().collect_by_member(resample_rows)

    @property
    def estimators_features_(self) -> list[NDArray[np.intp]]:
        """The ascending column indices that each member sampled. Its X has only these columns."""
        bagging_state = self._require_fitted()
        all_features = np.arange(bagging_state.schema.n_features)
        return bagging_state.collect_by_member(
            lambda group: (
                [all_features] * len(group.places) if group.features is None else group.features
            )
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        if hasattr(self.estimator, "__sklearn_tags__"):
            learner_tags = get_tags(self.estimator).input_tags
            tags.input_tags.allow_nan, tags.input_tags.sparse = (
                learner_tags.allow_nan,
                learner_tags.sparse,
            )
        elif self.estimator in ("id3", "c4.5"):
            tags.input_tags.sparse = False
        return tags
