"""The out-of-bag error of a fitted model, and of a constant baseline."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bagwood.cli.common.messages import (
    UserError,
    format_count,
    format_significant_digits,
    quote_text,
)
from bagwood.cli.common.reporter import Reporter


@dataclass(frozen=True)
class OOBScore:
    """Out-of-bag predictions and their error: the error rate, or the root mean squared error."""

    y: np.ndarray  # The targets of the rows that are out of bag for some member.
    outputs: np.ndarray  # Predictions, or (n_rows, n_classes) probabilities.
    n_unscored: int

    @classmethod
    def from_model(cls, model: Any, y: np.ndarray, evaluator: Any = None) -> OOBScore:
        """Score `model`; `y` has targets or class indices. `evaluator` is used if it stores no
        out-of-bag predictions.
        """
        is_classification = hasattr(model, "classes_")
        outputs = getattr(
            model, "oob_decision_function_" if is_classification else "oob_prediction_", None
        )
        if outputs is None:
            outputs = (
                evaluator.compute_means() if is_classification else evaluator.compute_means()[:, 0]
            )
        is_scored = ~np.isnan(outputs.reshape(len(y), -1)[:, 0])
        if not is_scored.any():
            raise UserError("No row is out of bag, so the error is undefined. Increase --trees.")
        return cls(y[is_scored], outputs[is_scored], int(np.count_nonzero(~is_scored)))

    @property
    def is_classification(self) -> bool:
        return self.outputs.ndim == 2

    @property
    def baseline_prediction(self) -> Any:
        return np.bincount(self.y).argmax() if self.is_classification else self.y.mean()

    @property
    def error(self) -> float:
        return self._compute_error(
            self.outputs.argmax(axis=1) if self.is_classification else self.outputs
        )

    @property
    def baseline_error(self) -> float:
        return self._compute_error(self.baseline_prediction)

    @property
    def relative_error(self) -> float:
        """The error rate or squared error, as a fraction of the baseline's."""
        ratio = self.error / (self.baseline_error or np.nan)
        return ratio if self.is_classification else ratio**2

    def _compute_error(self, predictions: Any) -> float:
        if self.is_classification:
            return float(np.mean(predictions != self.y))
        # `hypot` avoids overflow and underflow of the squares.
        return float(np.hypot.reduce(predictions - self.y) / np.sqrt(len(self.y)))

    def format_error(self, error: float) -> str:
        return (
            f"{error:.2%}" if self.is_classification else f"RMSE {format_significant_digits(error)}"
        )

    def describe_baseline(self, labels: list[str]) -> str:
        if self.is_classification:
            return f"always predicting {quote_text(labels[self.baseline_prediction])}"
        return "always predicting the mean"

    def report_summary(self, labels: list[str], reporter: Reporter) -> None:
        if self.n_unscored:
            reporter.report_notes(
                [f"The error omits {format_count(self.n_unscored, 'row')} never out of bag."]
            )
        error = self.format_error(self.error)
        oob_score = 1 - (self.error if self.is_classification else self.relative_error)
        if self.is_classification:
            error += " of rows misclassified"
        elif self.baseline_error:
            error += f" (R² {oob_score:.3f})"
        reporter.print_hint()
        metric = "error rate" if self.is_classification else "rmse"
        reporter.print_status(
            "Error", f"{error}, out of bag", metric=metric, error=self.error, oob_score=oob_score
        )
        baseline = f"{self.format_error(self.baseline_error)} by {self.describe_baseline(labels)}"
        reporter.print_status("Baseline", baseline, baseline_error=self.baseline_error)
