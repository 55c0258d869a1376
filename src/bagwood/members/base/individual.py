"""The individual backend: fits and calls the members of any learner one at a time."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import config_context, get_config
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import (
    ElasticNet,
    Lasso,
    LinearRegression,
    LogisticRegression,
    Ridge,
    RidgeClassifier,
)
from sklearn.naive_bayes import BernoulliNB, ComplementNB, GaussianNB, MultinomialNB
from sklearn.svm import SVC, SVR
from sklearn.tree._classes import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreeClassifier,
    ExtraTreeRegressor,
)
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import has_fit_parameter

from bagwood.members.base.fit_task import FitTask, MemberSpec
from bagwood.members.base.fitted_members import FittedMembers, PredictionRequest
from bagwood.members.base.member_fit import MemberFitArguments, MemberFitter
from bagwood.members.base.member_predict import MemberCaller, MemberEntry
from bagwood.parallel.executor import current_executor
from bagwood.parallel.thread_limits import map_with_thread_limits
from bagwood.parallel.threads import make_slices

_MAX_BATCH_COUNTS = 2**24  # Members times rows: the sample counts sent to a process at once.
_MIN_FIT_SECONDS_FOR_PROCESSES = 4.0  # Starting processes takes one or two seconds.
_WARMUP_SECONDS = 0.5  # Precedes that decision, since imports may slow the first fit.
_MAX_GROUPS = 16  # Groups of members whose predictions are summed separately.
_MIN_PREDICT_SECONDS_FOR_PROCESSES = 0.2  # For processes that a fit has already started.
_MIN_MEMBER_SECONDS_FOR_THREADS = 0.002  # A faster prediction is mostly Python code.

# Other learners may learn from rows of weight 0, which would then not be out of bag.
_IGNORE_ZERO_WEIGHT_TARGETS = {
    *(LinearRegression, Ridge, RidgeClassifier, Lasso, ElasticNet, LogisticRegression),
    *(GaussianNB, MultinomialNB, ComplementNB, BernoulliNB, SVC, SVR),
    *(DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeClassifier, ExtraTreeRegressor),
}


def is_meta_estimator(learner: Any) -> bool:
    """Return whether `learner` contains other estimators, as a pipeline does."""
    return any(hasattr(value, "fit") for value in learner.get_params().values())


def releases_gil(learner: Any) -> bool:
    """Return whether members can run on threads.

    libsvm has one global random state, but uses it only for probability estimates.
    """
    is_svm = type(learner) in (SVC, SVR) and getattr(learner, "probability", False) is not True
    return is_svm or getattr(learner, "_frees_gil", False)


def _create_fitter(task: FitTask, params: Mapping[str, Any]) -> MemberFitter:
    learner = task.recipe.learner
    classes = task.recipe.classes
    # With routing, a wrapper may refuse weights.
    is_routed = is_meta_estimator(learner) and get_config()["enable_metadata_routing"]
    may_share_table = type(learner) in _IGNORE_ZERO_WEIGHT_TARGETS and getattr(
        learner, "copy_X", True
    )
    return MemberFitter(
        task.X,
        task.y if classes is None else classes[task.y],
        params,
        task.n_classes,
        accepts_weights=has_fit_parameter(learner, "sample_weight") and not is_routed,
        accepts_unsampled_rows=may_share_table and not task.is_disjoint,
    )


def _make_fit_arguments(task: FitTask, index: int) -> MemberFitArguments:
    spec = task.recipe
    sample_counts = task.compute_sample_counts(slice(index, index + 1))[0]
    member_index = int(spec.numbers[index])
    random_state = int(spec.states[index])
    return MemberFitArguments(
        spec.get_member_factory(index),
        member_index,
        random_state,
        sample_counts,
        spec.get_features(index),
    )


def _fit_in_processes(task: FitTask, fitter: MemberFitter, members: range) -> Iterator[list[Any]]:
    """Fit `members` on joblib's backend, which limits BLAS threads and stops workers on error."""
    batch_size = min(math.ceil(len(members) / task.n_threads), _MAX_BATCH_COUNTS // len(task.y) + 1)
    return Parallel(task.n_threads, return_as="generator")(
        delayed(fitter.fit_batch)([_make_fit_arguments(task, index) for index in members[batch]])
        for batch in make_slices(len(members), batch_size)
    )


def _fit_remote_slice(
    task: FitTask, params: Mapping[str, Any], config: Any, members: slice, n_threads: int
) -> list[Any]:
    """Fit `members` on a remote worker, whose process is already running."""
    with config_context(**config):
        fitter = _create_fitter(task, params)
        indices = range(len(task.recipe))[members]
        n_threads = n_threads if releases_gil(task.recipe.learner) else 1
        with map_with_thread_limits(
            lambda index: fitter.fit(_make_fit_arguments(task, index)), indices, n_threads
        ) as results:
            return list(results)


def fit_individually(
    task: FitTask, params: Mapping[str, Any], has_explicit_n_jobs: bool
) -> IndividualMembers:
    """Fit each member of `task` individually, on threads if the learner releases the GIL.

    Other learners use processes: they would contend for the GIL, and some share a random state.
    """
    fitter = _create_fitter(task, params)
    n_members = len(task.recipe)
    fitted: list[Any] = []
    can_use_threads = releases_gil(task.recipe.learner)
    if executor := current_executor.get():
        shared_arguments = replace(task, progress=int), params, get_config()
        for members in executor.map_members(_fit_remote_slice, shared_arguments, n_members):
            fitted += members
            task.progress(len(members))

    def fit_member(index: int) -> Any:
        return fitter.fit(_make_fit_arguments(task, index))

    is_parallel = task.n_threads > 1 and (can_use_threads or has_explicit_n_jobs)
    fit_start = time.perf_counter()
    while len(fitted) < n_members and not is_parallel:
        member_start = time.perf_counter()
        fitted.append(fit_member(len(fitted)))
        task.progress(1)
        now = time.perf_counter()
        is_slow = (now - member_start) * (n_members - len(fitted)) > _MIN_FIT_SECONDS_FOR_PROCESSES
        is_parallel = task.n_threads > 1 and is_slow and now - fit_start > _WARMUP_SECONDS
    remaining = range(len(fitted), n_members)
    if len(remaining) > 1 and not can_use_threads:
        for members in _fit_in_processes(task, fitter, remaining):
            fitted += members
            task.progress(len(members))
    else:
        with map_with_thread_limits(fit_member, remaining, task.n_threads) as results:
            for member in results:
                fitted.append(member)
                task.progress(1)
    return IndividualMembers(task.recipe, fitted, task.y.shape[1] if task.y.ndim > 1 else 1)


@dataclass
class IndividualMembers(FittedMembers):
    """Members that are stored as a list of fitted estimators."""

    recipe: MemberSpec
    fitted: list[Any]
    n_outputs: int = 1

    def build_estimators(self) -> list[Any]:
        return self.fitted

    def _make_entry(self, index: int) -> MemberEntry:
        spec = self.recipe
        member = self.fitted[index]
        is_placeholder = (
            type(member) is DummyClassifier and type(spec.learner) is not DummyClassifier
        )
        member_index = int(spec.numbers[index])
        return MemberEntry(member, index, member_index, spec.get_features(index), is_placeholder)

    def predict_member(self, index: int, X: Any, request: PredictionRequest) -> NDArray[np.float64]:
        return MemberCaller(X, request, self.recipe.classes, self.n_outputs).sum_predictions(
            [self._make_entry(index)]
        )

    def predict_members(self, X: Any, request: PredictionRequest) -> NDArray[np.float64]:
        member_start = time.perf_counter()
        first_prediction = self.predict_member(0, X, request)
        other_indices = range(1, len(self.fitted))
        n_workers = (
            request.n_threads
            if time.perf_counter() - member_start > _MIN_MEMBER_SECONDS_FOR_THREADS
            else 1
        )
        with map_with_thread_limits(
            lambda index: self.predict_member(index, X, request), other_indices, n_workers
        ) as predictions:
            return np.stack([first_prediction, *predictions], axis=1)

    def sum_predictions(self, X: Any, request: PredictionRequest) -> NDArray[np.float64]:
        caller = MemberCaller(X, request, self.recipe.classes, self.n_outputs)
        first_entry, *other_entries = map(self._make_entry, range(len(self.fitted)))
        member_start = time.perf_counter()
        sums = caller.sum_predictions([first_entry])
        seconds = time.perf_counter() - member_start
        n_workers = (
            request.n_threads
            if seconds > _MIN_MEMBER_SECONDS_FOR_THREADS and not request.params
            else 1
        )
        # The groups, and therefore the rounding, are independent of the number of workers.
        groups = list(
            itertools.batched(other_entries, len(other_entries) // _MAX_GROUPS + 1, strict=False)
        )
        may_use_processes = request.has_explicit_n_jobs and not releases_gil(self.recipe.learner)
        if (
            n_workers > 1
            and may_use_processes
            and seconds * len(other_entries) > _MIN_PREDICT_SECONDS_FOR_PROCESSES
        ):
            worker_slices = make_slices(len(groups), math.ceil(len(groups) / n_workers))
            totals = Parallel(n_workers)(
                delayed(caller.sum_groups)(groups[worker_slice]) for worker_slice in worker_slices
            )
            return sum(itertools.chain.from_iterable(totals), sums)
        with map_with_thread_limits(caller.sum_predictions, groups, n_workers) as partial_sums:
            return sum(partial_sums, sums)
