"""Arrays of per-row feature contributions, with table and plot output."""

from typing import Any, Self

import numpy as np
import scipy.stats
from numpy.typing import NDArray
lazy import shap
lazy from matplotlib import colormaps
lazy from matplotlib.axes import Axes

from bagwood.inspection.feature_values import FeatureValues
from bagwood.inspection.formatting import (
    BLUE,
    GRAY,
    MAX_FEATURES_SHOWN,
    ORANGE,
    format_text_table,
    format_truncation_note,
    make_number_formatter,
    prepare_bar_axes,
    truncate_label,
)

_MAX_PLOTTED_FEATURES = 12
_MAX_POINTS_PER_FEATURE = 2000
_MAX_PRINTED_COLUMNS = 6
_MAX_PRINTED_ROWS = 10
_MAX_CAUSES = 3


class Attributions(np.ndarray):
    """Base class of contribution arrays.

    Indexing and arithmetic return plain ndarrays, because the names would no longer apply.
    """

    feature_names: list[str]
    output_names: list[str]
    base_values: Any
    _cells: FeatureValues

    @classmethod
    def of(
        cls, values: NDArray, base_values: Any, cells: FeatureValues, output_names: list[str]
    ) -> Self:
        attributions = np.asarray(values).view(cls)
        attributions.feature_names = cells.names
        attributions.output_names = output_names
        attributions.base_values = base_values
        attributions._cells = cells
        return attributions

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, Attributions) and self.base is None and self.shape == source.shape:
            vars(self).update(vars(source))  # A copy keeps the attributes.

    @property
    def _has_names(self) -> bool:
        """False for views that NumPy creates internally, such as a transpose."""
        return "_cells" in vars(self)

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array if array is self else np.asarray(array)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self._has_names:
            return np.asarray(self).__reduce_ex__(protocol)
        return self.of, (np.asarray(self), self.base_values, self._cells, self.output_names)

    def __repr__(self) -> str:
        return self._format_table() if self._has_names else repr(np.asarray(self))

    def __str__(self) -> str:
        return self._format_table() if self._has_names else str(np.asarray(self))

    def _format_table(self) -> str:
        raise NotImplementedError

    def _plot_row(
        self,
        ax: Axes | None,
        row: int,
        values: NDArray,
        base_value: float,
        output_description: str,
        max_features: int,
    ) -> Axes:
        top_features = np.argsort(-np.abs(values), kind="stable")[:max_features]
        names = [self._cells.describe_value(row, feature) for feature in top_features.tolist()]
        contributions = values[top_features]
        if len(top_features) < len(values):
            names.append(f"{len(values) - len(top_features):,} more")
            contributions = np.append(contributions, values.sum() - contributions.sum())
        ax = prepare_bar_axes(ax, names)
        format_number = make_number_formatter(np.abs(contributions).max())
        colors = [ORANGE if contribution > 0 else BLUE for contribution in contributions]
        bars = ax.barh(np.arange(len(contributions)), contributions, 0.7, color=colors)
        ax.bar_label(bars, list(map(format_number, contributions)), padding=3, fontsize="small")
        ax.axvline(0, color=GRAY, linewidth=1)
        ax.use_sticky_edges = False
        ax.margins(x=0.18)
        prediction = base_value + values.sum()
        range_text = f"from {format_number(base_value)} on average to {format_number(prediction)}"
        ax.set_xlabel(
            f"Row {row % len(self):,}: {output_description}, {range_text}", parse_math=False
        )
        return ax


class ShapValues(Attributions):
    """SHAP values of shape (n_samples, n_features), plus an axis for classes or outputs.

    Attributes
    ----------
    feature_names : list of str
    output_names : list of str
        The names along the last axis, if the array is 3-D.
    base_values : float or ndarray
        The mean prediction over the training rows. The SHAP values are relative to it.
    """

    def plot(
        self,
        ax: Axes | None = None,
        *,
        row: int | None = None,
        output: int | str = -1,
        max_features: int = _MAX_PLOTTED_FEATURES,
    ) -> Axes:
        """Draw a beeswarm plot of the top features, or a bar chart for one `row`.

        Points are colored by feature value. `output` is the class or output to show: its index, or
        its name in `output_names`.
        """
        values = np.asarray(self)
        base_value = self.base_values
        output_description = "prediction"
        if self.output_names:
            if isinstance(output, str):
                if output not in self.output_names:
                    raise ValueError(f"output={output!r} is not one of {self.output_names}.")
                output = self.output_names.index(output)
            values = values[..., output]
            base_value = base_value[output]
            output_description = f"prediction for {truncate_label(self.output_names[output])}"
        if row is not None:
            return self._plot_row(
                ax, row, values[row], base_value, output_description, max_features
            )
        top_features = np.argsort(-np.abs(values).mean(axis=0), kind="stable")[
            :max_features
        ].tolist()
        ax = prepare_bar_axes(
            ax,
            [truncate_label(self.feature_names[feature]) for feature in top_features],
            pitch=0.36,
        )
        rng = np.random.default_rng(0)
        rows = rng.permutation(len(values))[:_MAX_POINTS_PER_FEATURE]
        y_positions = [
            position + _compute_beeswarm_offsets(values[rows, feature], rng)
            for position, feature in enumerate(top_features)
        ]
        points = ax.scatter(
            values[np.ix_(rows, top_features)].T,
            np.array(y_positions),
            s=7,
            c=np.array([self._compute_normalized_ranks(feature, rows) for feature in top_features]),
            cmap=colormaps["viridis"].with_extremes(bad=GRAY),
            vmin=0,
            vmax=1,
            linewidths=0,
            plotnonfinite=True,
        )
        colorbar = ax.figure.colorbar(points, ax=ax, ticks=[0, 1], aspect=40)
        colorbar.set_ticklabels(["low", "high"])
        colorbar.set_label("Feature's value (grey: category or missing)", labelpad=-14)
        ax.axvline(0, color=GRAY, linewidth=1, zorder=0)
        ax.set_xlabel(f"What it adds to a row's {output_description}", parse_math=False)
        return ax

    def to_shap(self) -> Any:
        """Return a `shap.Explanation` for shap's plots. Its data contains category codes."""
        table = self._cells.table
        return shap.Explanation(
            np.asarray(self),
            np.array([self.base_values] * len(self)),
            table.values.toarray() if table.is_sparse else table.values,
            feature_names=self.feature_names,
            output_names=self.output_names or None,
        )

    def _compute_normalized_ranks(
        self, feature: int, rows: NDArray[np.intp]
    ) -> NDArray[np.float64]:
        """Return the ranks of `feature` in `rows`, in [0, 1]. NaN if categorical or missing."""
        column = self._cells.get_column(feature, rows)
        if self._cells.schema.n_levels[feature] or np.isnan(column).all():
            return np.full(len(rows), np.nan)
        ranks = scipy.stats.rankdata(column, nan_policy="omit")
        ranks -= np.nanmin(ranks)
        return ranks / (np.nanmax(ranks) or 1)

    def _format_table(self) -> str:
        mean_magnitudes = np.abs(np.asarray(self)).mean(axis=0).reshape(len(self.feature_names), -1)
        column_titles = list(map(truncate_label, self.output_names))
        if not 1 < len(column_titles) <= _MAX_PRINTED_COLUMNS:
            mean_magnitudes = mean_magnitudes.mean(axis=1, keepdims=True)
            column_titles = ["mean"]
        top_features = np.argsort(-mean_magnitudes.sum(axis=1), kind="stable")[:MAX_FEATURES_SHOWN]
        format_number = make_number_formatter(mean_magnitudes.max() / 10)
        rows = [
            [
                truncate_label(self.feature_names[feature]),
                *map(format_number, mean_magnitudes[feature]),
            ]
            for feature in top_features
        ]
        caption = f"Mean size of the SHAP values, an array of shape {self.shape}"
        truncation_note = format_truncation_note(
            len(top_features), len(mean_magnitudes), "features"
        )
        return "\n".join(
            [caption, format_text_table([["", *column_titles], *rows]), *truncation_note]
        )


def _compute_beeswarm_offsets(values: NDArray, rng: np.random.Generator) -> NDArray[np.float64]:
    """Return a random vertical offset for each of `values`, scaled by the local density."""
    bins = ((values - values.min()) / (np.ptp(values) or 1) * 40).astype(np.intp)
    bin_counts = np.bincount(bins)
    return np.sqrt((bin_counts[bins] - 1) / bin_counts.max()) * rng.uniform(-0.4, 0.4, len(values))


class AnomalyCauses(Attributions):
    """Feature contributions to the anomaly score, of shape (n_samples, n_features).

    Attributes
    ----------
    feature_names : list of str
    base_values : float
        The score at the average path length. The contributions are relative to it.
    """

    def causes(self, row: int, most: int = _MAX_CAUSES) -> list[str]:
        """Return the feature values that most increase the score of `row`, largest first.

        There are at most `most`, each formatted like "age = 212".
        """
        values = self[row]
        top_features = np.argsort(-values, kind="stable")[:most].tolist()
        return [
            self._cells.describe_value(row, feature)
            for feature in top_features
            if values[feature] > max(values.max() / 10, 0)
        ]

    def plot(
        self,
        ax: Axes | None = None,
        *,
        row: int | None = None,
        max_features: int = _MAX_PLOTTED_FEATURES,
    ) -> Axes:
        """Draw a bar chart of the top features of `row` (default: the most anomalous row)."""
        row = int(self.sum(axis=1).argmax()) if row is None else row
        return self._plot_row(ax, row, self[row], self.base_values, "anomaly score", max_features)

    def _format_table(self) -> str:
        scores = self.base_values + self.sum(axis=1)
        top_rows = np.argsort(-scores, kind="stable")[:_MAX_PRINTED_ROWS].tolist()
        rows = [[f"{row:,}", f"{scores[row]:.3f}", ", ".join(self.causes(row))] for row in top_rows]
        caption = f"The most abnormal rows, from an array of shape {self.shape}"
        return f"{caption}\n{format_text_table([['row', 'score', 'isolated by'], *rows], n_text=3)}"
