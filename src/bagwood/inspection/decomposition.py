"""Result types of `bias_variance`, for one estimator and for several."""

from dataclasses import dataclass

import numpy as np
lazy from matplotlib.axes import Axes

from bagwood.inspection.formatting import (
    BLUE,
    GRAY,
    ORANGE,
    format_text_table,
    make_number_formatter,
    prepare_bar_axes,
)

_COMPONENT_COLORS = BLUE, ORANGE, GRAY  # Bias, variance, noise.


@dataclass(frozen=True, repr=False)
class Decomposition:
    """An estimator's expected loss on a new row, as components that sum to `error`.

    Attributes
    ----------
    name : str
    loss : "squared" or "0-1"
    bias : float
        The loss of the estimator's main prediction: its mean, or its most frequent class. For
        squared loss, this is the bias squared. It includes the noise if that is unknown.
    variance : float
        The loss due to variation in the training set. For 0-1 loss it is the net variance, which
        may be negative: where the main prediction is wrong, deviating from it can be correct.
    noise : float or None
        The loss due to noise in y, if `truth` was given.
    n_fits : int
    n_training_rows : int
        The mean size of a training set. The components apply to that size.
    from_fresh_draws : bool
        Whether the training sets came from `draw`. If not, 0-1 loss may overstate the bias.
    """

    name: str
    loss: str
    bias: float
    variance: float
    noise: float | None
    n_fits: int
    n_training_rows: int
    from_fresh_draws: bool

    @property
    def error(self) -> float:
        """The mean squared error, or the error rate."""
        return self.bias + self.variance + (self.noise or 0)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the components as a stacked bar, on `ax` or on a new figure."""
        return Comparison({self.name: self}).plot(ax)

    def __repr__(self) -> str:
        return repr(Comparison({self.name: self}))

    def _get_components(self) -> dict[str, float]:
        bias, variance = (
            ("bias²", "variance") if self.loss == "squared" else ("bias", "net variance")
        )
        if self.noise is None:
            return {f"{bias} + noise": self.bias, variance: self.variance}
        return {bias: self.bias, variance: self.variance, "noise": self.noise}

    def _format_caption(self) -> str:
        loss = "Squared error" if self.loss == "squared" else "0-1 loss"
        return f"{loss}, from {self.n_fits:,} fits on {self.n_training_rows:,} rows each"


class Comparison(dict[str, Decomposition]):
    """A `Decomposition` for each estimator name, all from the same training sets."""

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw a stacked bar for each estimator, on `ax` or on a new figure.

        Negative components extend to the left.
        """
        ax = prepare_bar_axes(ax, list(self), 0.4)
        first_result = self._first_result
        positions = np.arange(len(self))
        left_edges, right_edges = np.zeros((2, len(self)))
        for component, color in zip(
            first_result._get_components(), _COMPONENT_COLORS, strict=False
        ):
            values = np.array([result._get_components()[component] for result in self.values()])
            starts = np.where(values < 0, left_edges, right_edges)
            ax.barh(positions, values, 0.65, starts, color=color, label=component)
            left_edges = left_edges + values.clip(max=0)
            right_edges = right_edges + values.clip(min=0)
        for position, result in enumerate(self.values()):
            ax.text(
                right_edges[position], position, f" {self._format_value(result.error)}", va="center"
            )
        # Includes space for the total labels.
        ax.set_xlim(left_edges.min(), 1.13 * right_edges.max() or 1)
        ax.set_xlabel(first_result._format_caption())
        ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
        return ax

    def __repr__(self) -> str:
        if not self:
            return super().__repr__()
        first_result = self._first_result
        rows = [
            [name, *map(self._format_value, [*result._get_components().values(), result.error])]
            for name, result in self.items()
        ]
        lines = [
            first_result._format_caption(),
            format_text_table([["", *first_result._get_components(), "error"], *rows]),
        ]
        if first_result.noise is None:
            lines.append("The bias includes the noise in y. To tell them apart, pass truth.")
        if first_result.loss != "squared" and not first_result.from_fresh_draws:
            lines.append("The fits share one data set, so some variance may pass for bias.")
        return "\n".join(lines)

    @property
    def _first_result(self) -> Decomposition:
        return next(iter(self.values()))

    def _format_value(self, value: float) -> str:
        """Format `value` with the decimals that give the smallest error three digits."""
        min_error = min((result.error for result in self.values() if result.error > 0), default=1)
        return make_number_formatter(min_error)(value)
