"""Out-of-bag permutation importance (Breiman 2001)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.random import RandomState
from numpy.typing import ArrayLike, NDArray
from sklearn.utils._param_validation import Interval, validate_parameter_constraints
lazy from matplotlib.axes import Axes

from bagwood.estimators.base.estimator import draw_seed
from bagwood.estimators.oob.evaluator import OOBEvaluator, unscale_losses
from bagwood.inspection.formatting import (
    BLUE,
    GRAY,
    MAX_FEATURES_SHOWN,
    format_text_table,
    format_truncation_note,
    get_feature_names,
    make_number_formatter,
    prepare_bar_axes,
    truncate_label,
)
from bagwood.inspection.model_access import make_oob_evaluator

_CONSTRAINTS = {
    "feature_groups": [Mapping, None],
    "n_repeats": [Interval(Integral, 1, None, closed="left")],
    "max_samples": [Interval(Integral, 2, None, closed="left"), None],
    "random_state": ["random_state"],
}


@dataclass(frozen=True, repr=False, eq=False)
class Importances:
    """Permutation importances: the increase in a member's out-of-bag loss for each feature.

    Attributes
    ----------
    feature_names : list of str
        In the order of X's columns. A group has the position of its first column.
    importances_mean : ndarray of shape (n_features,)
        The mean over the members. An uninformative feature scores about 0, possibly below.
    importances_std : ndarray of shape (n_features,)
        The standard deviation over the members.
    loss : "Brier score" or "mean squared error"
    """

    feature_names: list[str]
    importances_mean: NDArray[np.float64]
    importances_std: NDArray[np.float64]
    loss: str

    @staticmethod
    def of(trial: OOBEvaluator, names: list[str], *how: Any) -> Importances:
        """Build the result from an `OOBEvaluator`. `how` is forwarded to its importance method."""
        means, stds = (
            unscale_losses(values, trial.encoded_targets.scale)
            for values in trial.compute_importances(*how)
        )
        return Importances(names, means, stds, get_loss_name(trial.fit_targets.n_classes))

    def ranking(self) -> NDArray[np.intp]:
        """Return the feature indices in descending order of importance."""
        return np.argsort(-self.importances_mean, kind="stable")

    def plot(self, ax: Axes | None = None, max_features: int = MAX_FEATURES_SHOWN) -> Axes:
        """Draw a bar chart of the top features, with error bars of one standard deviation."""
        top_features = self.ranking()[:max_features]
        ax = prepare_bar_axes(
            ax, [truncate_label(self.feature_names[index]) for index in top_features]
        )
        means = self.importances_mean[top_features]
        stds = self.importances_std[top_features]
        error_bar_options: dict[str, Any] = {
            "xerr": stds,
            "error_kw": {"ecolor": "#333333", "linewidth": 1},
        }
        ax.barh(
            np.arange(len(top_features)),
            means,
            0.7,
            color=self._get_bar_colors(top_features),
            **error_bar_options,
        )
        ax.axvline(0, color=GRAY, linewidth=1)
        ax.set_xlabel(self._format_caption(), loc="right")
        ax.locator_params("x", nbins=5)
        return ax

    def __repr__(self) -> str:
        top_features = self.ranking()[:MAX_FEATURES_SHOWN]
        format_number = make_number_formatter(self.importances_mean.max() / 10)
        columns = {
            "": [truncate_label(self.feature_names[index]) for index in top_features],
            "mean": list(map(format_number, self.importances_mean[top_features])),
            "std": list(map(format_number, self.importances_std[top_features])),
        } | self._get_extra_columns(top_features)
        table = format_text_table([list(columns), *zip(*columns.values(), strict=True)])
        truncation_note = format_truncation_note(
            len(top_features), len(self.feature_names), "features"
        )
        return "\n".join([self._format_caption(), table, *truncation_note])

    def _format_caption(self) -> str:
        return f"Rise in out-of-bag {self.loss} when shuffled"

    def _get_bar_colors(self, top_features: NDArray[np.intp]) -> list[str]:
        return [BLUE] * len(top_features)

    def _get_extra_columns(self, top_features: NDArray[np.intp]) -> dict[str, list[str]]:
        return {}


def get_loss_name(n_classes: int) -> str:
    return "Brier score" if n_classes else "mean squared error"


def oob_importance(
    model: Any,
    X: Any,
    y: ArrayLike,
    *,
    feature_groups: Mapping[str, Sequence[str | int]] | None = None,
    n_repeats: int = 1,
    max_samples: int | None = None,
    random_state: int | RandomState | None = 0,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Importances:
    """Compute permutation importance on each member's out-of-bag rows.

    Unlike `feature_importances_`, it is not biased toward high-cardinality features. The loss is
    the mean squared error or, for classification, the Brier score: half the squared error of the
    class probabilities, which for a fully grown tree equals its error rate.

    Parameters
    ----------
    model : fitted forest or bagged model
        `oob_score=True` is not required.
    X, y : the model's training data
        Other data is rejected.
    feature_groups : dict, default=None
        Columns to permute together, by name or index, as in {"place": ["lat", "lon"]}. Every
        other column is permuted separately. Group columns that are redundant with each other.
    n_repeats : int, default=1
        The number of permutations for each member.
    max_samples : int, default=None
        The maximum number of out-of-bag rows, sampled separately for each member. None uses all.
    random_state : int, RandomState or None, default=0
    sample_weight, groups : array-like, default=None
        The values passed to `fit`. Used only for a forest whose trees are fitted on every row,
        such as extra trees, to regrow the auxiliary bootstrapped forest.

    Returns
    -------
    Importances
        It has `importances_mean` and `importances_std`, prints as a table, and has `plot`.
    """
    validate_parameter_constraints(_CONSTRAINTS, locals(), "oob_importance")
    evaluator = make_oob_evaluator("oob_importance", model, X, y, sample_weight, groups)
    names, group_indices = _group_columns(
        get_feature_names(model._fitted.schema), feature_groups or {}
    )
    return Importances.of(
        evaluator, names, group_indices, n_repeats, draw_seed(random_state), max_samples
    )


def _group_columns(names: list[str], groups: Mapping[str, Any]) -> tuple[list[str], NDArray]:
    """Return the group names, and each column's group index."""
    first_columns = np.arange(len(names))
    group_names = list(names)
    grouped_indices = set[int]()
    index_by_key: dict[Any, int] = {
        key: index for index, name in enumerate(names) for key in (index, name)
    }
    for group_name, group_columns in groups.items():
        columns = (
            [group_columns]
            if isinstance(group_columns, str) or not np.iterable(group_columns)
            else list(group_columns)
        )
        unknown = [
            key for key in columns if key not in index_by_key or isinstance(key, bool | np.bool_)
        ]
        if unknown or not columns:
            cause = f"X has no column {unknown[0]!r}" if unknown else "it is empty"
            raise ValueError(f"feature_groups can't take the group {group_name!r}: {cause}.")
        column_indices = {index_by_key[key] for key in columns}
        if duplicates := column_indices & grouped_indices:
            raise ValueError(
                f"feature_groups has the column {names[min(duplicates)]!r} in two groups. Make a "
                "call "
                "for each grouping."
            )
        grouped_indices |= column_indices
        first_columns[list(column_indices)], group_names[min(column_indices)] = (
            min(column_indices),
            str(group_name),
        )
    unique_first_columns, group_indices = np.unique(first_columns, return_inverse=True)
    return [
        group_names[first_column] for first_column in unique_first_columns
    ], group_indices.astype(np.int32)
