"""Boruta-style feature selection: compare each feature with permuted copies, its *shadows*."""

import math
import warnings
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
import scipy.stats
from numpy.random import RandomState
from numpy.typing import ArrayLike, NDArray
from sklearn.base import clone, is_classifier
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval, StrOptions
lazy from matplotlib.axes import Axes

from bagwood.data import Schema, Table, encode_groups, read_unsupervised_weights, split_outputs
from bagwood.data.column import ColumnType
from bagwood.data.frame_columns import read_column, to_column_like
from bagwood.data.indexing import EncodedInput, take_subset
from bagwood.data.targets import look_like_classes
from bagwood.estimators.bagging.input_converters import PassthroughConverter
from bagwood.estimators.base.docstrings import document_estimator
from bagwood.estimators.base.estimator import BaseModel, FittedState
from bagwood.estimators.base.parameters import BAGGING_CONSTRAINTS
from bagwood.estimators.base.sampler_factory import uses_row_sampling
from bagwood.estimators.forest.random_forest import RandomForestClassifier, RandomForestRegressor
from bagwood.estimators.forest.supervised_forest import BaseSupervisedForest
from bagwood.estimators.oob.evaluator import unscale_losses
from bagwood.inspection.formatting import BLUE, GRAY, MAX_FEATURES_SHOWN, get_feature_names
from bagwood.inspection.importance import Importances, get_loss_name

_MIN_ROWS = 4
_MAX_SPLIT_FEATURES = 150  # Caps max_features, unless sqrt(n_columns) is larger.


@dataclass(frozen=True, repr=False, eq=False)
class SelectionResult(Importances):
    """The importances of a `NoiseFilter`. The standard deviation is over its rounds."""

    pvalues: NDArray[np.float64]
    kept: NDArray[np.bool_]

    def _get_bar_colors(self, top_features: NDArray[np.intp]) -> list[str]:
        return [BLUE if kept else GRAY for kept in self.kept[top_features]]

    def _get_extra_columns(self, top_features: NDArray[np.intp]) -> dict[str, list[str]]:
        return {
            "p-value": [f"{pvalue:.2g}" for pvalue in self.pvalues[top_features]],
            "kept": ["yes" if kept else "no" for kept in self.kept[top_features]],
        }


def _is_classification_target(output: Any) -> bool:
    column = read_column(to_column_like(output), "y")
    if column.kind is not ColumnType.NUMBER:
        return True
    return look_like_classes(
        np.unique(column.get_observed_values()).real, len(column.get_missing_row_mask())
    )


def _append_shadow_features(
    schema: Schema, table: Table, donor_rows: NDArray[np.intp]
) -> EncodedInput:
    doubled_schema = schema.take([*range(schema.n_features)] * 2)
    blocks = [table.values, table.values[donor_rows]]
    values = scipy.sparse.hstack(blocks, format="csr") if table.is_sparse else np.hstack(blocks)
    return EncodedInput(doubled_schema, Table(values, doubled_schema.n_levels), keeps_names=False)


def _sample_donor_rows(
    groups: NDArray, active_rows: NDArray[np.intp], rng: np.random.Generator
) -> NDArray:
    """Return the donor row of each row's shadow features.

    All rows of a group take donors from one group, which preserves within-group similarity.
    """
    _, group_indices, group_sizes = np.unique(
        groups[active_rows], return_inverse=True, return_counts=True
    )
    rows_by_group = active_rows[group_indices.argsort(kind="stable")]
    group_starts = group_sizes.cumsum() - group_sizes
    donor_groups = rng.permutation(len(group_sizes))[group_indices]
    donor_rows = np.arange(len(groups))
    donor_rows[active_rows] = rows_by_group[
        group_starts[donor_groups] + rng.integers(group_sizes[donor_groups])
    ]
    return donor_rows


def _compute_pvalues(feature_scores: NDArray, shadow_scores: NDArray) -> NDArray[np.float64]:
    """Return a p-value for each feature. Both arguments have shape (n_rounds, n_features).

    A feature with a spurious correlation to the target has it in every round, so outscoring its
    shadow each time is not evidence. Each shadow score is instead one sample from the null
    distribution. All are pooled, each divided by the root mean square of its feature's other shadow
    scores.
    """
    squares = np.square(shadow_scores / (np.abs(shadow_scores).max() or 1))
    # Two pseudo-observations of the mean keep a rarely used column from scoring high.
    sums = squares.sum(axis=0) + (2 * squares.mean() or 1)
    null_distribution = np.sort(
        shadow_scores / np.sqrt((sums - squares) / (len(squares) + 1)), axis=None
    )
    scores = feature_scores.mean(axis=0) / np.sqrt(sums / (len(squares) + 2))
    return (1 + len(null_distribution) - null_distribution.searchsorted(scores)) / (
        1 + len(null_distribution)
    )


@document_estimator(
    {
        "estimator": (
            "bagwood forest or None",
            "The forest to judge by. None is a random forest: a classifier if y holds text or at "
            "most 10 whole numbers that recur, and otherwise a regressor.",
        ),
        "alpha": (
            "float",
            "The false discovery rate: the mean share of the kept features that may be noise.",
        ),
        "n_rounds": (
            'int or "auto"',
            'How many forests to grow, each with new shadows. "auto" is 1 / alpha, and at least '
            "20: with fewer, a lone real feature could not be kept.",
        ),
        "n_jobs": ("int or None", "For the forest, if `estimator` is None."),
        "random_state": ("int, RandomState or None", "Seeds the shadows and the forests."),
    },
    {
        "support_ : ndarray of shape (n_features,)": "Which features are kept.",
        "pvalues_ : ndarray of shape (n_features,)": "The chance that noise would score as high.",
        "scores_ : ndarray of shape (n_features,)": "Mean out-of-bag permutation importance.",
        "importances_ : Importances": "All of that, as a table that prints and plots.",
    },
)
class NoiseFilter(SelectorMixin, BaseModel):
    """Boruta-style selection of the features that are more important than permuted copies.

    Each round appends a permuted copy (a shadow feature) of every column, fits a forest on both,
    and computes out-of-bag permutation importance. Redundant informative features are all selected.
    """

    __metadata_request__fit: ClassVar[dict[str, Any]] = {"groups": False}
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "estimator": [BaseSupervisedForest, None],
        "alpha": [Interval(Real, 0, 1, closed="neither")],
        "n_rounds": [Interval(Integral, 2, None, closed="left"), StrOptions({"auto"})],
    } | {name: BAGGING_CONSTRAINTS[name] for name in ("n_jobs", "random_state")}

    estimator: Any
    alpha: float
    n_rounds: Any
    support_: NDArray[np.bool_]
    importances_: SelectionResult

    def __init__(
        self,
        estimator: Any = None,
        *,
        alpha: float = 0.05,
        n_rounds: int | str = "auto",
        n_jobs: int | None = None,
        random_state: int | RandomState | None = None,
    ) -> None:
        self._store_parameters(locals())

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Test each feature's significance. The arguments are those of a forest's `fit`."""
        self._validate_params()
        outputs = split_outputs(y)
        y = outputs[0] if len(outputs) == 1 else y
        forest = self._make_forest(outputs)
        weights = read_unsupervised_weights(sample_weight)
        schema, table = forest._learn_table(X, weights)
        table.check_finite(slice(None))  # Checked here, so that errors include the column names.
        if table.n_rows < _MIN_ROWS:
            raise ValueError(
                f"NoiseFilter needs {_MIN_ROWS} or more rows. Got n_samples={table.n_rows}."
            )
        if self.estimator is None:
            n_columns = 2 * schema.n_features
            max_features = min(
                math.ceil(n_columns / 3), max(_MAX_SPLIT_FEATURES, math.isqrt(n_columns))
            )
            forest.set_params(max_features=max_features)
        rows = np.arange(table.n_rows)
        group_indices = rows if groups is None else encode_groups(groups, table.n_rows)
        active_rows = rows if weights is None else rows[weights > 0]
        rng = np.random.default_rng(self._draw_seed())
        feature_indices = np.arange(2 * schema.n_features, dtype=np.int32)

        def run_round() -> tuple[NDArray, float]:
            augmented_input = _append_shadow_features(
                schema, table, _sample_donor_rows(group_indices, active_rows, rng)
            )
            seed = int(rng.integers(2**31))
            forest.set_params(random_state=seed).fit(augmented_input, y, weights, groups)
            evaluator = forest._trial_on(augmented_input, y, weights, groups)
            return evaluator.compute_importances(feature_indices, 1, seed)[
                0
            ], evaluator.encoded_targets.scale

        n_rounds = max(20, math.ceil(1 / self.alpha)) if self.n_rounds == "auto" else self.n_rounds
        scores, scales = zip(*(run_round() for _ in range(n_rounds)), strict=True)
        feature_scores, shadow_scores = np.hsplit(np.array(scores), 2)
        pvalues = _compute_pvalues(feature_scores, shadow_scores)
        kept = scipy.stats.false_discovery_control(pvalues) <= self.alpha
        means, stds = (
            unscale_losses(statistic, scales[0])
            for statistic in (feature_scores.mean(axis=0), feature_scores.std(axis=0))
        )
        loss = get_loss_name(is_classifier(forest))
        result = SelectionResult(get_feature_names(schema), means, stds, loss, pvalues, kept)
        fitted_state = FittedState(Schema(schema.column_names, schema.kinds, {}))
        self._set_fitted_state(
            fitted_state, support_=kept, pvalues_=pvalues, scores_=means, importances_=result
        )
        return self

    def _make_forest(self, outputs: list[Any]) -> Any:
        if self.estimator is None:
            is_classification = all(map(_is_classification_target, outputs))
            forest_class = RandomForestClassifier if is_classification else RandomForestRegressor
            return forest_class(min_samples_leaf=3, n_jobs=self._n_jobs)
        forest = clone(self.estimator).set_params(oob_score=False, warm_start=False)
        if getattr(forest, "monotonic_cst", None) is not None:
            forest.set_params(monotonic_cst=np.tile(forest.monotonic_cst, 2))
        # Without bootstrap, each fit would also need an auxiliary forest for out-of-bag rows.
        return forest if uses_row_sampling(forest) else forest.set_params(bootstrap=True)

    def _get_support_mask(self) -> NDArray[np.bool_]:
        return self.support_

    def transform(self, X: Any) -> Any:
        """Return the selected columns of `X`. A dataframe stays a dataframe, with its dtypes."""
        schema = self._require_fitted().schema
        adapter = schema.open(X, type(self).__name__)
        if not self.support_.any():
            warnings.warn(
                "No features were selected: none beats its shuffled copies. Raise alpha, or fit on "
                "more rows.",
                stacklevel=2,
            )
        converted_X = PassthroughConverter(schema, keeps_frames=True).convert_source(X, adapter)
        return take_subset(converted_X, columns=np.flatnonzero(self.support_))

    def plot(self, ax: Axes | None = None, max_features: int = MAX_FEATURES_SHOWN) -> Axes:
        """Draw a bar chart of the top features: blue if selected, and gray if not."""
        self._require_fitted()
        return self.importances_.plot(ax, max_features)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.required = True
        tags.target_tags.multi_output = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
