"""Out-of-bag error as a function of the number of members."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from matplotlib.axes import Axes

from bagwood.estimators.oob.evaluator import OOBEvaluator, unscale_losses
from bagwood.inspection.formatting import (
    BLUE,
    GRAY,
    format_text_table,
    make_number_formatter,
    prepare_axes,
)
from bagwood.inspection.model_access import make_oob_evaluator


@dataclass(frozen=True, repr=False, eq=False)
class Curve:
    """The out-of-bag error of the first n members, for each n.

    Attributes
    ----------
    n_estimators : ndarray of shape (n_members,)
        1, 2, 3, ...
    errors : ndarray of shape (n_members,)
    n_rows : ndarray of shape (n_members,)
        The number of rows in each error: those that are out of bag for any of the n members.
    loss : "share of wrong labels" or "mean squared error"
    """

    n_estimators: NDArray[np.intp]
    errors: NDArray[np.float64]
    n_rows: NDArray[np.intp]
    loss: str

    @classmethod
    def of(cls, trial: OOBEvaluator) -> Curve:
        losses, n_rows = trial.compute_running_losses()
        loss = "share of wrong labels" if trial.fit_targets.n_classes else "mean squared error"
        return cls(
            np.arange(1, len(losses) + 1),
            unscale_losses(losses, trial.encoded_targets.scale),
            n_rows,
            loss,
        )

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the curve, on `ax` or on a new figure."""
        ax = prepare_axes(ax)
        final_error = self.errors[-1]
        ax.axhline(final_error, color=GRAY, linewidth=1)
        ax.plot(self.n_estimators, self.errors, color=BLUE, marker="o", markevery=[-1])
        final_point = self.n_estimators[-1], final_error
        ax.annotate(
            make_number_formatter(final_error)(final_error),
            final_point,
            (0, 7),
            textcoords="offset points",
            ha="right",
        )
        ax.set(xlabel="Members", ylabel=f"Out-of-bag {self.loss}")
        ax.set_xlim(left=0)
        ax.set_ylim(bottom=0)
        ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        return ax

    def __repr__(self) -> str:
        n_members = len(self.errors)
        format_number = make_number_formatter(self.errors[-1])
        member_counts = [
            leading_digit * 10**power
            for power in range(len(str(n_members)))
            for leading_digit in (1, 2, 5)
        ]
        rows = [
            [
                f"{member_count:,}",
                format_number(self.errors[member_count - 1]),
                f"{self.n_rows[member_count - 1]:,}",
            ]
            for member_count in [
                *(member_count for member_count in member_counts if member_count < n_members),
                n_members,
            ]
        ]
        return (
            f"Out-of-bag {self.loss}\n{format_text_table([['members', 'error', 'rows'], *rows], 0)}"
        )


def oob_curve(
    model: Any,
    X: Any,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Curve:
    """Compute the out-of-bag error for every ensemble size, in one pass over the members.

    A row is predicted by the members for which it is out of bag, about a third of them. The curve
    at n members therefore estimates the test error of about n / 3 members, and converges later than
    the test error.

    Parameters
    ----------
    model : fitted forest or bagged model
        `oob_score=True` is not required.
    X, y : the model's training data
        Other data is rejected.
    sample_weight, groups : array-like, default=None
        The values passed to `fit`. Used only for a forest whose trees are fitted on every row,
        such as extra trees, to regrow the auxiliary bootstrapped forest.

    Returns
    -------
    Curve
        It has `n_estimators` and `errors`, prints as a table, and has `plot`.
    """
    return Curve.of(make_oob_evaluator("oob_curve", model, X, y, sample_weight, groups))
