"""Rank a table's rows by anomaly score, and explain the highest."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.table import Column

from bagwood.cli.common.messages import (
    escape_control_characters,
    format_count,
    translate_library_errors,
)
from bagwood.cli.common.reporter import Reporter
from bagwood.cli.modeling.prediction_columns import OutputColumns, compute_outlier_columns
from bagwood.inspection import explain_anomalies

_MAX_PLAUSIBLE_OUTLIER_FRACTION = 0.15  # Flagging more rows prints a note.


@dataclass(frozen=True)
class OutlierRow:
    row: int  # The 1-based row number in the table.
    ids: dict[str, str]
    score: float
    causes: list[str]


@dataclass(frozen=True)
class OutlierRanking:
    columns: OutputColumns
    threshold: float
    top: list[OutlierRow]


def rank_outliers(
    model: Any, X: OutputColumns, ids: OutputColumns, n_top: int, reporter: Reporter
) -> OutlierRanking:
    """Score the rows of `X`, and report the `n_top` most anomalous with their explanations."""
    with translate_library_errors():
        score_columns = compute_outlier_columns(model, X)
    scores = score_columns["anomaly_score"]
    outlier_count = int(score_columns["is_outlier"].sum())
    rows = np.argsort(-scores, kind="stable")[:n_top]
    explanations = explain_anomalies(model, {name: column[rows] for name, column in X.items()})
    top = [
        OutlierRow(
            row + 1,
            {name: str(ids[name][row]) for name in ids},
            scores[row],
            explanations.causes(index),
        )
        for index, row in enumerate(rows.tolist())
    ]
    summary = f"{format_count(outlier_count, 'row')} ({outlier_count / len(scores):.1%})"
    summary += f" above a score of {-model.offset_:.3f}"
    reporter.print_status("Outliers", summary, outliers=outlier_count, threshold=-model.offset_)
    if model.contamination == "auto" and outlier_count > _MAX_PLAUSIBLE_OUTLIER_FRACTION * len(
        scores
    ):
        reporter.report_notes(
            ["The outlier fraction is implausibly high. To set it, pass --contamination."]
        )
    columns = [
        Column("Row", justify="right"),
        *(Column(escape_control_characters(name)) for name in ids),
    ]
    reporter.print_table(
        [*columns, Column("Score", no_wrap=True), Column("Isolated by", overflow="fold")],
        (
            [
                str(outlier.row),
                *outlier.ids.values(),
                f"{outlier.score:.3f}",
                ", ".join(outlier.causes),
            ]
            for outlier in top
        ),
        top=[vars(outlier_row) for outlier_row in top],
    )
    return OutlierRanking(score_columns, -model.offset_, top)
