"""Render the HTML reports from Jinja templates."""

from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from bagwood.atomic_write import replace_atomically
from bagwood.cli.common.messages import quote_text, translate_library_errors
from bagwood.cli.common.reporter import Reporter, show_spinner
from bagwood.cli.modeling.oob_score import OOBScore
from bagwood.cli.report import charts
from bagwood.cli.report.partial_dependence import compute_partial_dependence
from bagwood.inspection import Curve
from bagwood.inspection.formatting import truncate_label
lazy from bagwood.cli.modeling.diagnostics import ModelDiagnostics
lazy from bagwood.cli.modeling.outlier_ranking import OutlierRanking

_MAX_CLASSES = 12
_N_IMPORTANCES = 12
_N_DEPENDENCES = 6
_SUMMARY_LABELS = ("Read", "Features", "Task", "Model")


class ConfusionMatrix(NamedTuple):
    labels: list[str]
    counts: list[list[int]]  # A row for each true class.
    row_fractions: list[list[float]]  # `counts`, normalized by row.


def _compute_confusion_matrix(score: OOBScore, labels: list[str]) -> ConfusionMatrix:
    """Return the confusion matrix, merging classes beyond the `_MAX_CLASSES` most frequent."""
    top_classes = np.sort(np.argsort(-np.bincount(score.y, minlength=len(labels)))[:_MAX_CLASSES])
    names = [truncate_label(labels[index]) for index in top_classes]
    matrix_indices = np.full(len(labels), len(top_classes))
    matrix_indices[top_classes] = np.arange(len(top_classes))
    if len(top_classes) < len(labels):
        names.append(f"{len(labels) - len(top_classes):,} others")
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (matrix_indices[score.y], matrix_indices[score.outputs.argmax(axis=1)]), 1)
    row_fractions = counts / counts.sum(axis=1, keepdims=True).clip(1)
    return ConfusionMatrix(names, counts.tolist(), row_fractions.tolist())


def _render_page(template: str, path: Path, reporter: Reporter, **context: Any) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    summary_lines = [(label, text) for label, text in reporter.lines if label in _SUMMARY_LABELS]
    notes = [text for label, text in reporter.lines if label == "Note"]
    page = templates.get_template(template).render(
        summary_lines=summary_lines, notes=notes, **context
    )
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="backslashreplace")
    reporter.print_status("Wrote", f"the report to {quote_text(str(path))}", report=str(path))


def write_model_page(diagnostics: ModelDiagnostics, path: Path, reporter: Reporter) -> None:
    model = diagnostics.model
    training_data = diagnostics.training_data
    score = diagnostics.score
    importances = diagnostics.importances
    labels = training_data.labels
    top_features = [
        importances.feature_names[index] for index in importances.ranking()[:_N_DEPENDENCES]
    ]
    with show_spinner("Drawing the report"), translate_library_errors():
        curve = Curve.of(diagnostics.evaluator)
        dependences = {
            truncate_label(name): compute_partial_dependence(model, training_data, name)
            for name in top_features
        }
        chart_urls = {
            "curve": charts.render_chart(curve.plot),
            "calibration": charts.render_chart(charts.plot_calibration, score, labels),
            "residuals": None if labels else charts.render_chart(charts.plot_residuals, score),
            "importance": charts.render_chart(importances.plot, _N_IMPORTANCES),
            "dependences": charts.render_dependences(dependences),
        }
    _render_page(
        "model.html",
        path,
        reporter,
        target=truncate_label(training_data.target),
        score=score,
        baseline=score.describe_baseline(labels),
        confusion=_compute_confusion_matrix(score, labels) if labels else None,
        leaks=list(map(truncate_label, diagnostics.leaks)),
        **chart_urls,
    )


def write_outlier_page(outliers: OutlierRanking, path: Path, reporter: Reporter) -> None:
    scores = outliers.columns["anomaly_score"]
    _render_page(
        "outliers.html",
        path,
        reporter,
        outliers=outliers,
        n_rows=len(scores),
        outlier_count=int(outliers.columns["is_outlier"].sum()),
        histogram=charts.render_chart(
            charts.plot_anomaly_scores, scores, outliers.threshold, width=10, height=2.6
        ),
    )
