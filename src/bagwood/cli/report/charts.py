"""The reports' charts, as SVG images in data URLs."""

import base64
import io
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from bagwood.cli.modeling.oob_score import OOBScore
from bagwood.cli.report.partial_dependence import PartialDependence
from bagwood.inspection.formatting import BLUE, GRAY, ORANGE, truncate_label

_STYLE: Any = {
    "axes.prop_cycle": cycler(color=[BLUE, ORANGE, "#009e73", "#cc79a7", "#56b4e9"]),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "svg.fonttype": "none",  # Browser fonts have glyphs that matplotlib's fonts lack.
    "svg.hashsalt": "bagwood",
    "text.parse_math": False,
}
_MAX_SCATTER_POINTS = 1500
_N_BINS = 10


def render_chart(
    plot: Callable[..., object], *data: Any, width: float = 5, height: float = 3.2
) -> str:
    """Call `plot(axes, *data)`, and return the figure as an SVG data URL."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((width, height), layout="constrained")
        image = io.BytesIO()
        plot(figure.subplots(), *data)
        figure.savefig(image, format="svg", metadata=dict.fromkeys(["Creator", "Date"]))
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def plot_calibration(ax: Axes, score: OOBScore, labels: list[str]) -> None:
    """Plot observed against predicted values, in bins of rows with similar predictions."""
    predicted = score.outputs
    observed = score.y
    axis_labels = ("Mean prediction", "Mean true value")
    if len(labels) == 2:
        predicted = predicted[:, 1]
        axis_labels = (
            f"Predicted probability of {truncate_label(labels[1])}",
            "Observed frequency",
        )
    elif labels:
        predicted, observed = predicted.max(axis=1), predicted.argmax(axis=1) == observed
        axis_labels = "Probability of the predicted class", "Observed accuracy"
    edges = np.linspace(0, 1, _N_BINS + 1)[1:-1]
    bins = np.digitize(predicted, edges if labels else np.quantile(predicted, edges))
    bin_counts = np.bincount(bins)
    x, y = (
        np.bincount(bins, values)[bin_counts > 0] / bin_counts[bin_counts > 0]
        for values in (predicted, observed)
    )
    diagonal = (0, 1) if labels else (min(x.min(), y.min()), max(x.max(), y.max()))
    ax.plot(diagonal, diagonal, color=GRAY, linewidth=1)
    ax.plot(x, y, color=BLUE, linewidth=1)
    ax.scatter(x, y, 10 + 60 * bin_counts[bin_counts > 0] / bin_counts.max(), BLUE, zorder=3)
    ax.set(xlabel=axis_labels[0], ylabel=axis_labels[1])


def plot_residuals(ax: Axes, score: OOBScore) -> None:
    rows = np.random.default_rng(0).permutation(len(score.y))[:_MAX_SCATTER_POINTS]
    ax.axhline(0, color=GRAY, linewidth=1)
    predictions = score.outputs[rows]
    ax.plot(predictions, score.y[rows] - predictions, ".", color=BLUE, markersize=4, alpha=0.4)
    ax.set(xlabel="Prediction", ylabel="Residual (true value - prediction)")


def _plot_dependence(ax: Axes, dependence: PartialDependence, limits: tuple[float, float]) -> None:
    values = dependence.values
    if values.dtype.kind == "m":
        values = values / np.timedelta64(1, "h")
        ax.set_xlabel("Hour")
    elif values.dtype.kind == "M":
        ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=2, maxticks=6))
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    if dependence.is_categorical:
        names = [truncate_label(value, 14) for value in values.tolist()]
        values = np.arange(len(names))
        tick_style: Any = (
            {"rotation": 30, "ha": "right"} if max(map(len, names)) * len(names) > 24 else {}
        )
        ax.set_xticks(values, names, **tick_style)
        ax.set_xlim(-0.5, len(names) - 0.5)
    style = "o" if dependence.is_categorical else ".-"
    lines = [ax.plot(values, means, style)[0] for means in dependence.means.values()]
    ax.update_datalim([(0, limits[0]), (0, limits[1])], updatex=False)
    first_label, *other_labels = dependence.means
    if other_labels:
        names = [truncate_label(name, 14) for name in dependence.means]
        legend_style: Any = {"loc": (0, 1), "ncols": 5 if sum(map(len, names)) < 12 else 2}
        ax.legend(
            lines, names, fontsize="x-small", frameon=False, columnspacing=0.8, **legend_style
        )
    ax.set_ylabel(
        "Probability"
        if other_labels
        else f"Probability of {truncate_label(first_label, 20)}"
        if first_label
        else "Prediction"
    )


def render_dependences(dependence_by_feature: dict[str, PartialDependence]) -> dict[str, str]:
    """Return a data URL for each feature's partial dependence plot, on a shared y scale."""
    means = np.concatenate(
        [
            line
            for dependence in dependence_by_feature.values()
            for line in dependence.means.values()
        ]
    )
    figure_size = {"width": 3.3, "height": 2.4}
    limits = (means.min(), means.max())
    return {
        name: render_chart(_plot_dependence, dependence, limits, **figure_size)
        for name, dependence in dependence_by_feature.items()
    }


def plot_anomaly_scores(ax: Axes, scores: np.ndarray, threshold: float) -> None:
    counts, edges = np.histogram(scores, 60)
    colors = [ORANGE if edge > threshold else BLUE for edge in (edges[:-1] + edges[1:]) / 2]
    ax.bar(edges[:-1], counts, np.diff(edges), align="edge", color=colors)
    ax.axvline(threshold, color=GRAY, linewidth=1)
    ax.set(xlabel="Anomaly score", ylabel="Rows")
