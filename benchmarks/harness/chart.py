"""Plot bagwood's speedups: a row for each forest and subject, and a point for each task."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator

from harness import report
from harness.standings import SpeedupsByTask

PEERS = {
    "equal": ("than the fastest peer of equal accuracy", "#1b7837", -0.19),
    "sklearn": ("than scikit-learn", "#8a8f98", 0.19),
}
TICKS = [0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500]


def draw(groups: dict[str, SpeedupsByTask], path: Path) -> None:
    """Save the fit and predict panels to `path`, whose suffix selects the format."""
    figure = Figure(figsize=(10, 1.6 + 0.85 * len(groups)), dpi=150, layout="constrained")
    panels = figure.subplots(1, 2, sharey=True, gridspec_kw={"wspace": 0.08})
    for axes, job in zip(panels, ("fit", "predict"), strict=True):
        _style_axes(axes, f"{job.capitalize()}: times faster")
        for group_index, standings in enumerate(groups.values()):
            speedups = [getattr(task_speedups, job) for task_speedups in standings.values()]
            for peer, (label, color, shift) in PEERS.items():
                ratios = np.array([getattr(speedup, peer) for speedup in speedups])
                _draw_strip(
                    axes,
                    ratios[ratios > 0],
                    group_index + shift,
                    color,
                    "" if group_index else label,
                )
    names = [f"{name}\n{len(standings)} tasks" for name, standings in groups.items()]
    panels[0].set_yticks(range(len(groups)), names)
    panels[0].set_ylim(len(groups) - 0.5, -0.6)
    figure.legend(
        *panels[0].get_legend_handles_labels(),
        title="A dot for each task, and a bar at their geometric mean",
        loc="outside lower center",
        ncols=2,
        frameon=False,
    )
    figure.savefig(path)


def _style_axes(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", weight="bold")
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(FixedLocator(TICKS))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.grid(axis="x", color="#e6e6e6")
    axes.set_axisbelow(True)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[:].set_visible(False)


def _draw_strip(axes: Axes, ratios: np.ndarray, height: float, color: str, label: str) -> None:
    if not len(ratios):
        return
    mean = report.geometric_mean(ratios)
    axes.scatter(ratios, np.full(len(ratios), height), 26, color, alpha=0.55, lw=0, label=label)
    axes.vlines(mean, height - 0.09, height + 0.09, "black", linewidth=2)
    axes.text(mean, height - 0.1, f"{mean:.1f}x", ha="center", va="bottom", size=9, weight="bold")
