"""Diagnostics of a fitted model: out-of-bag error, feature importances and target leakage."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.table import Column

import bagwood
from bagwood.cli.common.messages import quote_text, translate_library_errors
from bagwood.cli.common.reporter import Reporter, show_spinner
from bagwood.cli.modeling.oob_score import OOBScore
from bagwood.cli.modeling.prediction_columns import to_model_input
from bagwood.cli.modeling.training_data import TrainingData
from bagwood.cli.parsing.parsed_table import get_column_type
from bagwood.estimators.base.estimator import draw_seed
from bagwood.estimators.oob.evaluator import OOBEvaluator
from bagwood.inspection import Importances
from bagwood.inspection.formatting import MAX_FEATURES_SHOWN, make_number_formatter
from bagwood.inspection.model_access import make_oob_evaluator

_BAR_WIDTH = 20
# Rows evaluated per member. Non-tree learners predict them again for each feature.
_MAX_ROWS_PER_TREE = 2000
_MAX_ROWS_PER_LEARNER = 100
_MAX_LEAK_CANDIDATES = 5
_LEAK_ROWS = 5000
_LEAK_TREES = 20
_MAX_LEAK_ERROR_FRACTION = 0.02  # A feature leaks if it leaves at most this much baseline error.
_MIN_LEAK_ROWS = 30


@dataclass(frozen=True)
class ModelDiagnostics:
    model: Any
    training_data: TrainingData
    evaluator: OOBEvaluator
    score: OOBScore
    importances: Importances
    leaks: list[str]


def make_training_evaluator(model: Any, training_data: TrainingData) -> OOBEvaluator:
    """Return the out-of-bag evaluator of `model` on its `training_data`."""
    with show_spinner("Evaluating"), translate_library_errors():
        return make_oob_evaluator(
            "report",
            model,
            to_model_input(model, training_data.X),
            training_data.decoded_y,
            None,
            training_data.groups,
        )


def diagnose_model(
    model: Any, training_data: TrainingData, evaluator: OOBEvaluator, reporter: Reporter
) -> ModelDiagnostics:
    """Compute and report the out-of-bag score, permutation importances and target leakage."""
    n_rows = (
        _MAX_ROWS_PER_TREE
        if hasattr(model, "apply") or model.estimator == "cart"
        else _MAX_ROWS_PER_LEARNER
    )
    names = list(training_data.X)
    with show_spinner("Measuring importance"), translate_library_errors():
        columns = np.arange(len(names), dtype=np.int32)
        importances = Importances.of(evaluator, names, columns, 1, draw_seed(0), n_rows)
        leak_candidates = [names[index] for index in importances.ranking()[:_MAX_LEAK_CANDIDATES]]
        leaks = [name for name in leak_candidates if _has_target_leakage(name, training_data)]
    score = OOBScore.from_model(model, training_data.y, evaluator)
    reporter.json_fields["leaks"] = leaks
    reporter.report_notes(
        f"Possible target leakage: {quote_text(name)} alone predicts the target. "
        "If it is unavailable at prediction time, exclude it with --drop."
        for name in leaks
    )
    score.report_summary(training_data.labels, reporter)
    _report_importances(importances, training_data, reporter)
    return ModelDiagnostics(model, training_data, evaluator, score, importances, leaks)


def _has_target_leakage(name: str, training_data: TrainingData) -> bool:
    """Return whether a small forest on the column `name` alone predicts almost perfectly."""
    if len(training_data.y) < _MIN_LEAK_ROWS:
        return False
    rows = np.random.default_rng(0).permutation(len(training_data.y))[:_LEAK_ROWS]
    y = training_data.y[rows]
    forest_class = bagwood.RandomForestRegressor
    if training_data.task == "classification":
        y, forest_class = np.unique(y, return_inverse=True)[1], bagwood.RandomForestClassifier
    forest = forest_class(_LEAK_TREES, oob_score=True, random_state=0, n_jobs=1)
    return (
        OOBScore.from_model(forest.fit({name: training_data.X[name][rows]}, y), y).relative_error
        <= _MAX_LEAK_ERROR_FRACTION
    )


def _report_importances(
    importances: Importances, training_data: TrainingData, reporter: Reporter
) -> None:
    names = importances.feature_names
    means = importances.importances_mean
    stds = importances.importances_std
    order = importances.ranking().tolist()
    format_value = make_number_formatter(means.max() / 10)
    rows = []
    for index in order[:MAX_FEATURES_SHOWN]:
        bar_length = (
            round(_BAR_WIDTH * means[index] / means.max())
            if 0 < means[index] <= means.max() < np.inf
            else 0
        )
        column_type = get_column_type(training_data.X[names[index]])
        rows.append(
            [
                names[index],
                column_type,
                format_value(means[index]),
                format_value(stds[index]),
                reporter.bar_character * bar_length,
            ]
        )
    if len(order) > MAX_FEATURES_SHOWN:
        rows.append([f"({len(order) - MAX_FEATURES_SHOWN:,} more)"])
    columns = [
        Column("Feature", overflow="fold"),
        Column("Type", no_wrap=True),
        Column("Importance", justify="right", no_wrap=True),
        Column("Std", justify="right", no_wrap=True),
        Column("", overflow="crop", style="green", no_wrap=True),
    ]
    importance_records = [
        {"feature": names[index], "mean": means[index], "std": stds[index]} for index in order
    ]
    reporter.print_table(columns, rows, importances=importance_records)
    reporter.print_hint(
        f"Permutation importance: the increase in out-of-bag {importances.loss} when a column "
        "is shuffled."
    )
