"""Print Markdown, a line at a time, so that a long run shows its rows as they finish."""

import math
import os
import platform
import textwrap
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from harness import older_python

PACKAGES = ["bagwood", "scikit-learn", "scikit-learn-intelex", "fastforest", "ydf", "treelite"]
PACKAGES += ["numba", "numpy"]


class Estimate(NamedTuple):
    """A measured value and its standard error."""

    value: float
    error: float

    @classmethod
    def mean(cls, samples: Sequence[float] | np.ndarray) -> Self:
        """Estimate a mean. One sample gives no standard error."""
        std = np.std(samples, ddof=1) if len(samples) > 1 else math.nan
        return cls(float(np.mean(samples)), float(std / len(samples) ** 0.5))

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ± {self.error:{spec.lstrip('+')}}"


def machine(threads: int) -> None:
    """Print the hardware and the versions."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu_info = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    processor = cpu_info.get("model name") or platform.processor() or platform.machine()
    vectors = [name for name in ("avx2", "avx512f") if name in cpu_info.get("flags", "").split()]
    hardware = [processor, *vectors, f"{os.process_cpu_count()} cores", f"{threads} threads"]
    print_paragraph(
        f"{', '.join(hardware)}. {platform.system()} {platform.machine()}, "
        f"Python {platform.python_version()}, {format_versions(PACKAGES)}."
    )


def _get_installed_versions() -> dict[str, str]:
    return {package.name: package.version for package in metadata.distributions()}


def format_versions(packages: Sequence[str]) -> str:
    """Name each package with its version, in whichever environment has it."""
    installed = older_python.call(_get_installed_versions) | _get_installed_versions()
    return ", ".join(f"{name} {installed.get(name, 'not installed')}" for name in packages)


def print_paragraph(text: str) -> None:
    """Print wrapped text."""
    print(f"\n{textwrap.fill(text, 100, break_on_hyphens=False)}", flush=True)


def print_table_header(title: str, note: str, columns: list[str], labels: int = 1) -> None:
    """Print a table header. The first `labels` columns are text, and the rest are numeric."""
    print(f"\n### {title}")
    if note:
        print_paragraph(note)
    print()
    print_row(*columns)
    print("|" + "---|" * labels + "--:|" * (len(columns) - labels), flush=True)


def print_row(*cells: object) -> None:
    """Print one row of the current table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def format_ratio(ratio: float) -> str:
    """Format a ratio."""
    return "-" if math.isnan(ratio) else f"{ratio:.2f}x"


def format_verdict(value: float, low: float = -math.inf, high: float = math.inf) -> str:
    """Return the verdict on whether `value` is between `low` and `high`."""
    if math.isnan(value):
        return "not measured"
    return "met" if low <= value <= high else "MISSED"


def geometric_mean(ratios: Sequence[float] | np.ndarray) -> float:
    """Return the geometric mean of `ratios`."""
    return float(np.exp(np.mean(np.log(ratios))))


def print_targets(title: str, ratios: list[tuple[str, float, float]]) -> None:
    """Print a table of (name, ratio, minimum acceptable ratio)."""
    print_table_header(title, "", ["Figure", "Measured", "Target", "Verdict"])
    for name, ratio, minimum in ratios:
        print_row(
            name, format_ratio(ratio), f"at least {minimum:g}x", format_verdict(ratio, low=minimum)
        )
