"""The isolation forest (Liu, Ting and Zhou 2008): few random splits isolate an outlier."""

import warnings
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import sklearn.ensemble
from numpy.random import RandomState
from numpy.typing import ArrayLike, NDArray
from sklearn.base import OutlierMixin
from sklearn.utils._param_validation import Interval, StrOptions

from bagwood.data import Schema, Table, read_unsupervised_weights
from bagwood.engine.grower.isolation import (
    compute_isolation_max_depth,
    grow_isolation_forest,
    remap_to_sampled_features,
    sample_tree_features,
)
from bagwood.engine.prediction.isolation import AnomalyScorer
from bagwood.engine.sampling.sampler import SimpleSampler
from bagwood.engine.sampling.seeds import Seeds
from bagwood.engine.tree.parameters import TreeParameters
from bagwood.estimators.base.docstrings import N_TREES_DOC, document_estimator
from bagwood.estimators.base.ensemble import BaseTreeEnsemble, to_member_random_state
from bagwood.estimators.base.estimator import TreeState
from bagwood.estimators.base.parameters import (
    COUNT_OR_FRACTION,
    ENSEMBLE_CONSTRAINTS,
    FOREST_REGRESSOR_CONSTRAINTS,
    count_member_features,
)
from bagwood.estimators.base.progress import show_progress_bar
from bagwood.estimators.oob.mixins import MemberPredictionMixin
from bagwood.estimators.tree.base_decision_tree import MemberTreeState
from bagwood.estimators.tree.decision_tree import ExtraTreeRegressor
from bagwood.estimators.tree.sklearn_tree import find_float64_columns

_AUTO_MAX_SAMPLES = 256
_AUTO_OFFSET = -0.5


class _IsolationFitRecord(NamedTuple):
    """The samplers and seeds that regenerate the rows and features of one `fit` call."""

    samples: SimpleSampler
    features: SimpleSampler
    seeds: Seeds


@dataclass
class _IsolationForestState(TreeState):
    batches: tuple[_IsolationFitRecord, ...]

    @property
    def scorer(self) -> AnomalyScorer:
        return self.get_or_compute("scorer", lambda: AnomalyScorer(self.trees))

    @property
    def cached_members(self) -> list[ExtraTreeRegressor]:
        """The member estimators built so far. A warm start keeps the same objects."""
        return self.get_or_compute("cached_members", list)


@sklearn.ensemble.IsolationForest.register
@document_estimator(
    parameters=N_TREES_DOC
    | {
        "max_samples": (
            '"auto", int or float',
            'The sample size of each tree. "auto" is min(256, n_samples); a float is a fraction '
            "of the rows. The maximum depth is ceil(log2(sample size)).",
        ),
        "contamination": (
            '"auto" or float',
            'The fraction of the training rows to label as outliers. "auto" labels each row whose '
            "`anomaly_score` is above 0.5.",
        ),
        "max_features": (
            "int or float",
            "The number or fraction of features sampled for each tree.",
        ),
        "bootstrap": ("bool", "Whether rows are sampled with replacement."),
        "warm_start": (
            "bool",
            "Whether `fit` keeps the existing trees and adds more, up to `n_estimators`. The "
            "columns and categories are those of the first fit.",
        ),
    },
    attributes={
        "estimators_features_ : list of ndarray": (
            "The feature indices of each member, which are the columns of its X."
        ),
        "max_samples_ : int": "The sample size of each tree.",
        "offset_ : float": ("The threshold on `score_samples` below which a row is an outlier."),
    },
)
class IsolationForest(OutlierMixin, MemberPredictionMixin, BaseTreeEnsemble):
    """Anomaly detection with random trees, which score how easily a row is isolated.

    Each tree splits a small sample at random until its rows are isolated. A row with extreme
    values, rare categories or an unusual combination of both has a short path.
    """

    _takes_infinity = True
    _parameter_constraints: ClassVar[dict[str, Any]] = ENSEMBLE_CONSTRAINTS | {
        "max_samples": [StrOptions({"auto"}), *COUNT_OR_FRACTION],
        "contamination": [StrOptions({"auto"}), Interval(Real, 0, 0.5, closed="right")],
        "max_features": COUNT_OR_FRACTION,
        "bootstrap": ["boolean"],
        "categorical_features": FOREST_REGRESSOR_CONSTRAINTS["categorical_features"],
        "random_state": ["random_state"],
    }

    max_samples: str | float
    contamination: str | float
    max_features: float
    bootstrap: bool
    n_jobs: int | None
    random_state: int | RandomState | None
    verbose: int
    max_samples_: int
    offset_: float
    _fitted: _IsolationForestState

    def __init__(
        self,
        *,
        n_estimators: int = 100,
        max_samples: str | float = "auto",
        contamination: str | float = "auto",
        max_features: float = 1.0,
        bootstrap: bool = False,
        categorical_features: Any = "auto",
        n_jobs: int | None = None,
        random_state: int | RandomState | None = None,
        verbose: int = 0,
        warm_start: bool = False,
    ) -> None:
        self._store_parameters(locals())

    def fit(self, X: Any, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Grow the trees. If this fails or is interrupted, the estimator is unchanged.

        Parameters
        ----------
        X : array, sparse matrix, dataframe, list of rows or dict of columns
            Of shape (n_samples, n_features). It may contain numbers, infinity, text, categories,
            booleans, dates and missing values.
        y : ignored
        sample_weight : array-like of shape (n_samples,), default=None
            Rows are sampled in proportion to their weight. Rows with weight 0 are excluded.

        Returns
        -------
        self
        """
        self._fit(X, sample_weight)
        return self

    def fit_predict(
        self, X: Any, y: object = None, sample_weight: ArrayLike | None = None
    ) -> NDArray[np.intp]:
        """Fit on `X` and return `predict(X)`, converting and scoring `X` only once."""
        table, scores = self._fit(X, sample_weight)
        return self._label_outliers(
            -self._fitted.scorer(table, self.n_jobs) if scores is None else scores
        )

    def _fit(self, X: Any, sample_weight: ArrayLike | None) -> tuple[Table, NDArray | None]:
        """Fit, and return the table and its `score_samples`, or None if `offset_` needs none."""
        self._validate_params()
        n_kept = self._count_kept_members()
        weights = read_unsupervised_weights(sample_weight)
        schema, table = self._learn_table(X, weights)
        if n_kept == self.n_estimators:
            state = self._fitted
        else:
            state = self._extend_forest(schema, table, weights, n_kept)
        offset = _AUTO_OFFSET
        scores = None
        if not isinstance(self.contamination, str):
            scores = -state.scorer(table, self.n_jobs)
            active_scores = scores if weights is None else scores[weights > 0]
            offset = np.percentile(active_scores, 100 * float(self.contamination))
        self._set_fitted_state(
            state, max_samples_=state.batches[-1].samples.n_draws, offset_=offset
        )
        return table, scores

    def _extend_forest(
        self, schema: Schema, table: Table, weights: NDArray | None, n_kept: int
    ) -> _IsolationForestState:
        """Return the `n_kept` existing trees, extended to a total of `n_estimators`."""
        sample_size = self._resolve_sample_size(
            table.n_rows if weights is None else np.count_nonzero(weights)
        )
        record = _IsolationFitRecord(
            SimpleSampler(table.n_rows, sample_size, weights, replace=bool(self.bootstrap)),
            SimpleSampler(schema.n_features, self._count_features(schema.n_features), None, False),
            Seeds.from_seed(self._draw_seed(), self.n_estimators).select_trees(slice(n_kept, None)),
        )
        with show_progress_bar(
            "Trees", self.n_estimators - n_kept, bool(self.verbose)
        ) as advance_progress:
            trees = grow_isolation_forest(table, *record, self.n_jobs, advance_progress)
        state = _IsolationForestState(schema, trees, (record,))
        if n_kept:
            state = self._fitted.concatenate(state)
            state.cached_members.extend(self._fitted.cached_members)
        return state

    def _resolve_sample_size(self, n_rows: Any) -> int:
        if isinstance(self.max_samples, str):
            return int(min(_AUTO_MAX_SAMPLES, n_rows))
        if not isinstance(self.max_samples, Integral):
            return max(1, int(float(self.max_samples) * n_rows))
        if self.max_samples > n_rows:
            warnings.warn(
                f"max_samples ({self.max_samples}) is greater than the total number of samples "
                f"({n_rows}). max_samples will be set to n_samples for estimation.",
                stacklevel=5,
            )
        return min(int(self.max_samples), int(n_rows))

    def _count_features(self, n_features: int) -> int | None:
        """Return the number of features sampled per tree, or None if all are used."""
        n_sampled_features = count_member_features(self.max_features, n_features)
        return None if n_sampled_features == n_features else n_sampled_features

    def anomaly_score(self, X: Any) -> NDArray[np.float64]:
        """Return the paper's score, 2 ** (-E[h(x)] / c(m)), in [0, 1]. Higher is more abnormal.

        h(x) is a row's path length in a tree, and c(m) the average path length for m sampled rows.
        """
        table = self._read(X)[1]
        return self._fitted.scorer(table, self.n_jobs)

    def score_samples(self, X: Any) -> NDArray[np.float64]:
        """Return the negative of `anomaly_score`. Lower is more abnormal."""
        return -self.anomaly_score(X)

    def decision_function(self, X: Any) -> NDArray[np.float64]:
        """Return `score_samples` minus `offset_`. The result is negative for outliers."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> NDArray[np.intp]:
        """Return -1 for each outlier and 1 for each inlier."""
        return self._label_outliers(self.score_samples(X))

    def _label_outliers(self, scores: NDArray[np.float64]) -> NDArray[np.intp]:
        return np.where(scores < self.offset_, -1, 1)

    @property
    def estimators_samples_(self) -> list[NDArray[np.int32]]:
        """The row indices sampled for each tree, regenerated from its seed."""
        records = self._require_fitted().batches
        return [rows for record in records for rows in record.samples.draw_rows(record.seeds.draws)]

    @property
    def estimators_features_(self) -> list[NDArray[np.intp]]:
        """The ascending feature indices of each tree. A member's X has only these columns."""

        def sample_features() -> list[NDArray[np.intp]]:
            feature_matrices = (
                sample_tree_features(record.features, record.seeds)
                for record in self._fitted.batches
            )
            return [
                features
                for feature_matrix in feature_matrices
                for features in feature_matrix.astype(np.intp)
            ]

        return self._require_fitted().get_or_compute("features", sample_features)

    @property
    def estimator(self) -> ExtraTreeRegressor:
        max_depth = (
            compute_isolation_max_depth(self.max_samples_) if self.__sklearn_is_fitted__() else None
        )
        return ExtraTreeRegressor(max_features=1, max_depth=max_depth)

    def _make_members(self) -> list[Any]:
        """Return a regression tree per member, which predicts a row's path length."""
        state = self._fitted
        members = list(self._fitted.cached_members)
        float64_columns = list(find_float64_columns(state.trees))
        ensemble_feature_names = state.schema.column_names or range(state.schema.n_features)
        member_seeds = [(record, seed) for record in state.batches for seed in record.seeds.splits]
        for index in range(len(members), len(member_seeds)):
            (record, seed) = member_seeds[index]
            features = self.estimators_features_[index]
            max_depth = compute_isolation_max_depth(record.samples.n_draws or 1)
            member = self.estimator.set_params(
                max_depth=max_depth, random_state=to_member_random_state(seed)
            )
            member_state = MemberTreeState(
                state.schema.take(features.tolist()),
                remap_to_sampled_features(state.trees.select_trees([index]), features),
                TreeParameters(
                    "squared_error", random_splits=True, max_features=1, max_depth=max_depth
                ),
                fine_columns=frozenset(np.flatnonzero(np.isin(features, float64_columns)).tolist()),
                titles=tuple(ensemble_feature_names[feature] for feature in features.tolist()),
            )
            member._set_fitted_state(member_state, n_outputs_=1, max_features_=1)
            members.append(member)
        state.cached_members[:] = members
        return members
