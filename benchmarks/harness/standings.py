"""Compute bagwood's speedups from the libraries' times, and compare them with the targets."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

from harness import report
from harness.contest import Result

SCORE_TOLERANCE = 0.005  # In accuracy or R².
NOTE = (
    "Ratios say how many times faster bagwood is, and the fastest peer is taken anew for each. "
    f"† marks a peer that scores more than {SCORE_TOLERANCE} below bagwood. The ratio that follows "
    "is then to the fastest peer that doesn't, or else to the one that scores best."
)
COLUMNS = [
    f"{job}: {peer}" for job in ("Fit", "Predict") for peer in ("scikit-learn", "fastest peer")
]


class Speedup(NamedTuple):
    """bagwood's speedups at fit or predict. NaN where a required library did not run."""

    sklearn: float = math.nan
    fastest: float = math.nan
    equal: float = math.nan  # Over the fastest peer of equal accuracy.
    fastest_name: str = ""
    equal_name: str = ""

    @classmethod
    def of(cls, results: dict[str, Result], job: str) -> Self:
        """Compare the times of "fit" or "predict"."""
        seconds = {name: getattr(result, job) for name, result in results.items()}
        bagwood_seconds = seconds.pop("bagwood", None)
        ratios = {
            name: time / bagwood_seconds
            for name, time in seconds.items()
            if bagwood_seconds and time > 0
        }
        if not ratios:
            return cls()
        scores = {name: results[name].score for name in ratios}
        min_score = min(results["bagwood"].score - SCORE_TOLERANCE, max(scores.values()))
        fastest = min(ratios, key=ratios.get)
        equal = min((name for name in ratios if scores[name] >= min_score), key=ratios.get)
        sklearn = ratios.get("scikit-learn", math.nan)
        return cls(sklearn, ratios[fastest], ratios[equal], fastest, equal)

    def cells(self) -> list[str]:
        """Format the speedups over scikit-learn and over the fastest peers."""
        peers = f"{report.format_ratio(self.fastest)} {self.fastest_name}".strip()
        if self.equal_name != self.fastest_name:
            peers += f"†, {report.format_ratio(self.equal)} {self.equal_name}"
        return [report.format_ratio(self.sklearn), peers]


class TaskSpeedups(NamedTuple):
    """bagwood's fit and predict speedups on one task."""

    fit: Speedup
    predict: Speedup

    @classmethod
    def of(cls, results: dict[str, Result]) -> Self:
        """Compare bagwood with the others."""
        return cls(Speedup.of(results, "fit"), Speedup.of(results, "predict"))

    def cells(self) -> list[str]:
        """Format the figures, as in `COLUMNS`."""
        return [*self.fit.cells(), *self.predict.cells()]


type SpeedupsByTask = dict[str, TaskSpeedups]  # By task.


def format_mean_cells(task_speedups: SpeedupsByTask) -> list[str]:
    """Format the geometric means, as in `COLUMNS`."""
    cells = []
    for speedups in zip(*task_speedups.values(), strict=True):
        ratios = zip(
            *((speedup.sklearn, speedup.fastest, speedup.equal) for speedup in speedups),
            strict=True,
        )
        sklearn, fastest, equal = (
            report.format_ratio(report.geometric_mean(values)) for values in ratios
        )
        cells += [sklearn, fastest if fastest == equal else f"{fastest}†, {equal}"]
    return cells


def print_verdicts(title: str, task_speedups: SpeedupsByTask) -> None:
    """Print the geometric means and the worst cases, beside their targets."""
    fits, predictions = zip(*task_speedups.values(), strict=True)
    mean = report.geometric_mean

    def print_peer_target(
        name: str, summary: Callable, speedups: tuple[Speedup, ...], minimum: float
    ) -> None:
        fastest = summary([speedup.fastest for speedup in speedups])
        print_target_row(
            name,
            summary([speedup.equal for speedup in speedups]),
            minimum,
            report.format_ratio(fastest),
        )

    columns = ["Figure", "At any score", "At equal score", "Target", "Verdict"]
    report.print_table_header(f"{title}: targets", "", columns)
    print_target_row(
        "Fit: scikit-learn, geometric mean", mean([speedup.sklearn for speedup in fits]), 18
    )
    print_peer_target("Fit: fastest peer, geometric mean", mean, fits, 4)
    print_peer_target("Fit: fastest peer, worst case", min, fits, 2)
    print_peer_target("Predict: fastest peer, geometric mean", mean, predictions, 3)
    print_peer_target("Predict: fastest peer, worst case", min, predictions, 1)


def print_target_row(name: str, ratio: float, minimum: float, any_score: str = "") -> None:
    """Add a row to the table of verdicts."""
    verdict = report.format_verdict(ratio, low=minimum)
    report.print_row(name, any_score, report.format_ratio(ratio), f"at least {minimum:g}x", verdict)
