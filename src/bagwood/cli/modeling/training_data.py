"""Build training data from a table: with a target, or without one for `outliers` and `embed`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bagwood.cli.common.messages import UserError, format_count, format_label, quote_text
from bagwood.cli.common.options import ReadOptions, Task
from bagwood.cli.common.reporter import Reporter, show_spinner
from bagwood.cli.io.read_table import read_file
from bagwood.cli.modeling.features import FeatureColumns, select_features
from bagwood.cli.modeling.model_io import CommandMetadata
from bagwood.cli.parsing.parsed_table import ParsedTable, find_column, get_column_type
from bagwood.data.encoders import fit_category_encoder
from bagwood.data.targets import look_like_classes


@dataclass(frozen=True)
class TrainingData:
    features: FeatureColumns
    y: np.ndarray  # For classification, indices into `classes`.
    classes: np.ndarray  # Empty for regression.
    groups: np.ndarray | None
    target: str
    task: Task
    reason: str  # Why `task` was chosen, for the status line.
    notes: list[str]

    @property
    def X(self) -> dict[str, np.ma.MaskedArray]:
        return self.features.columns

    @property
    def labels(self) -> list[str]:
        return list(map(format_label, self.classes))

    @property
    def decoded_y(self) -> np.ndarray:
        """The target passed to `fit`: original labels, so that the model predicts those."""
        return self.classes[self.y] if len(self.classes) else self.y

    def report_summary(self, reporter: Reporter) -> None:
        reporter.report_notes(self.notes)
        self.features.report_summary(reporter)
        json_fields = {"target": self.target, "task": self.task, "rows_used": len(self.y)}
        reporter.print_status(
            "Task", f"{self.task} of {quote_text(self.target)}, {self.reason}", **json_fields
        )


def _encode_labels(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like `np.unique(y, return_inverse=True)`, but avoids its slow sort of strings."""
    if y.dtype != object:
        return np.unique(y, return_inverse=True)
    encoder = fit_category_encoder(y)
    return np.array(encoder.levels, object), encoder.encode(y).astype(np.intp)


def build_training_data(
    table: ParsedTable, target: str, task: Task | None, groups: str | None = None
) -> TrainingData:
    """Split `table` into target and features, drop unlabeled rows and empty columns, and resolve
    `task`.
    """
    target = find_column(table.columns, target)
    groups = groups and find_column(table.columns, groups)
    has_target = ~np.ma.getmaskarray(table.columns[target])
    y = table.columns[target].compressed()
    values, codes = _encode_labels(y)
    if len(values) < 2:
        description = f"only {quote_text(str(values[0]))}" if len(values) else "no values"
        raise UserError(
            f"The target {quote_text(target)} holds {description}, but needs two distinct values."
        )

    task, reason = (task, "as asked") if task else _infer_task(values, len(y))
    if task == "regression" and get_column_type(y) != "numbers":
        raise UserError(
            f"Regression needs numbers, but the target {quote_text(target)} holds "
            f"{get_column_type(y)}, such as {quote_text(str(values[0]))}."
        )
    if task == "classification" and not _has_repeated_values(values, len(y)):
        raise UserError(
            f"The target {quote_text(target)} has {len(values):,} different values in "
            f"{format_count(len(y), 'row')}, too many to be classes. Is it an id or free text?"
        )

    features = select_features(table, [target, groups or target], has_target)
    notes = features.notes
    if len(y) < len(has_target):
        notes = [
            f"Left out {format_count(len(has_target) - len(y), 'row')} with no target.",
            *notes,
        ]
    if task == "regression":
        values = values[:0]
        codes = y.astype(np.float64)
    elif values.dtype.kind == "f" and (values % 1).any():  # Classes must be integers or text.
        values, codes = _encode_labels(y.astype(str).astype(object))
    group_values = table.columns[groups][has_target] if groups else None
    if groups and np.ma.is_masked(group_values):
        raise UserError(f"Some rows have no value in {quote_text(groups)}. Give each row a group.")
    return TrainingData(features, codes, values, group_values, target, task, reason, notes)


def _infer_task(values: np.ndarray, n_rows: int) -> tuple[Task, str]:
    if get_column_type(values) != "numbers":
        return "classification", f"as it holds {len(values):,} different labels"
    is_integer = bool(np.all(values == np.round(values)))
    reason = f"as it holds {len(values):,} different {'whole ' if is_integer else ''}numbers"
    if not _has_repeated_values(values, n_rows):
        return "regression", reason
    if look_like_classes(values, n_rows):
        return "classification", f"{reason} (--task regression overrides)"
    return "regression", f"{reason} (--task classification overrides)"


def _has_repeated_values(values: np.ndarray, n_rows: int) -> bool:
    """Return whether the distinct `values` average at least two rows each, as classes must."""
    return 2 * len(values) <= n_rows


def read_unlabeled_table(
    file: Path, read_options: ReadOptions, ids: Sequence[str], reporter: Reporter
) -> tuple[ParsedTable, FeatureColumns, CommandMetadata]:
    """Read `file` without a target. The `ids` columns are copied to the output, not features."""
    with show_spinner("Reading"):
        table = read_file(file, read_options, verbatim=ids)
    table.report_summary(reporter)
    features = select_features(table, list(table.verbatim))
    reporter.report_notes(features.notes)
    features.report_summary(reporter)
    return (
        table,
        features,
        CommandMetadata.from_fit(table, read_options, [*table.verbatim, *features.ids]),
    )
