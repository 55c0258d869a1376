"""Convert the columns of a prediction file to the types that they had in training."""

import datetime as dt
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from bagwood.cli.common.messages import UserError, quote_text
from bagwood.cli.common.options import ReadOptions
from bagwood.cli.parsing.dates import are_iso_dates, parse_dates_by_order, parse_times
from bagwood.cli.parsing.missing_values import MaskedTextColumn, MissingValueMasker
from bagwood.cli.parsing.numbers import (
    are_integers,
    are_unformatted_numbers,
    find_unparsable_values,
    parse_numbers,
)
from bagwood.cli.parsing.parse_settings import ParseSettings
from bagwood.cli.parsing.parsed_table import get_column_type
from bagwood.cli.parsing.row_batch import (
    NO_SEPARATOR,
    DecimalMark,
    RawColumn,
    RowBatch,
    RowLocator,
    TextColumn,
    normalize_text,
)
from bagwood.cli.parsing.type_inference import TypeInferrer

if TYPE_CHECKING:
    from bagwood.data import Schema

_COLUMN_TYPE_NAMES = {
    "NUMBER": "numbers",
    "TEXT": "categories",
    "DATE": "dates",
    "DURATION": "times",
    "TIME": "times of day",
}
_BOOLEAN_VALUES = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0"], False),
}


@dataclass
class _FeatureConversion:
    name: str
    source_name: str  # The column's name in the file.
    column_type: str | None  # None until known.
    category_codes: dict[str, int] = field(default_factory=dict)
    has_unseen_categories: bool = False


class _InvalidValueError(Exception):
    """A value is invalid for its column's type. `args` is (row index, value, remedy)."""


class BatchConverter:
    """Converts the batches of one file, in order."""

    def __init__(
        self,
        schema: Schema,
        sources: dict[str, str],
        parse_settings: ParseSettings,
        options: ReadOptions,
        separator: str | None,
    ) -> None:
        self._features = []
        for index, (name, source) in enumerate(sources.items()):
            column_type = _COLUMN_TYPE_NAMES.get(
                schema.kinds[index].name, parse_settings.kinds.get(name)
            )
            column_type = (
                "booleans" if index in schema.booleans and column_type == "numbers" else column_type
            )
            categories = getattr(schema.encoders.get(index), "code_of", {})
            self._features.append(_FeatureConversion(name, source, column_type, categories))
        self.as_text = [
            feature.source_name for feature in self._features if feature.column_type != "numbers"
        ]
        self._literal_columns = {*parse_settings.as_written, *options.categorical}
        self._percent_columns = set(parse_settings.percent)
        self._is_from_python = not parse_settings.kinds
        self._missing = MissingValueMasker([*parse_settings.missing, *options.missing])
        # A file with a different separator may also have a different decimal mark.
        decimal = (
            parse_settings.decimal
            if separator in (parse_settings.separator, NO_SEPARATOR)
            else None
        )
        self._inferrer = TypeInferrer(options, separator, decimal, parse_settings.orders)
        self._reported_notes: set[str] = set()

    @property
    def decimal(self) -> DecimalMark | None:
        return self._inferrer.decimal

    def convert_batch(self, batch: RowBatch) -> tuple[dict[str, np.ma.MaskedArray], list[str]]:
        """Return the model's columns from `batch`, and the notes that are new."""
        prepared = {f.name: self._prepare_column(f, batch) for f in self._features}
        numeric = {
            f.name: column
            for f in self._features
            if f.column_type in ("numbers", None)
            and isinstance(column := prepared[f.name], MaskedTextColumn)
        }
        self._inferrer.resolve_decimal_mark(numeric, batch.decimal)
        columns = {}
        for feature in self._features:
            try:
                columns[feature.name] = self._convert_column(
                    feature, prepared[feature.name], batch.locate_row
                )
            except _InvalidValueError as error:
                row, value, remedy = error.args
                raise UserError(
                    f"{batch.locate_row(row)} has {quote_text(value)} in column "
                    f"{quote_text(feature.source_name)}, which held "
                    f"{feature.column_type} in training. "
                    f"Correct that value, or name it with --missing{remedy}."
                ) from None
        notes = [*self._inferrer.notes, *self._missing.iterate_new_notes(list(columns))]
        notes = [note for note in dict.fromkeys(notes) if note not in self._reported_notes]
        self._reported_notes.update(notes)
        self._inferrer.notes.clear()
        return columns, notes

    def _prepare_column(
        self, feature: _FeatureConversion, batch: RowBatch
    ) -> MaskedTextColumn | np.ma.MaskedArray:
        """Mask the missing values of `feature`. A typed column of another type becomes text."""
        cells: RawColumn = batch.columns[feature.source_name]
        if not isinstance(cells, TextColumn):
            if np.ma.is_masked(cells):
                self._missing.record_marker(batch.null_marker, feature.name)
            cells = self._missing.mask_values(feature.name, cells, batch.decimal)
            if feature.column_type in (None, _get_conversion_type(cells)) or _is_same_scale(
                cells, feature.column_type
            ):
                return cells
            cells = _format_as_text(cells, feature.category_codes)
        if feature.column_type is None and cells.is_literal:
            feature.column_type = "categories"
        if feature.column_type != "categories":
            return self._missing.mask_text(feature.name, cells._replace(is_literal=False))
        is_exact = feature.name in self._literal_columns or (
            cells.is_literal and self._is_from_python
        )
        return self._missing.mask_text(feature.name, cells, not is_exact, feature.category_codes)

    def _convert_column(
        self,
        feature: _FeatureConversion,
        column: MaskedTextColumn | np.ma.MaskedArray,
        locate_row: RowLocator,
    ) -> np.ma.MaskedArray:
        values = column
        if isinstance(values, MaskedTextColumn):
            parsed = self._parse_column(feature, values, locate_row)
            values = self._missing.mask_values(feature.name, parsed, self.decimal)
        if feature.column_type is None and values.count():
            feature.column_type = _get_conversion_type(values)
        if feature.column_type == "numbers":
            if (is_infinite := np.isinf(values.filled(0))).any():
                raise _InvalidValueError(row := is_infinite.argmax(), str(values[row]), "")
            if values.count():
                self._check_unit(
                    feature, isinstance(column, MaskedTextColumn) and column.has_percentages()
                )
        return _to_times_of_day(values) if feature.column_type == "times of day" else values

    def _parse_column(
        self, feature: _FeatureConversion, column: MaskedTextColumn, locate_row: RowLocator
    ) -> np.ma.MaskedArray:
        values = column.values
        remedy = ""
        match feature.column_type:
            case None:
                return self._inferrer.infer_column(feature.name, column, locate_row)
            case "categories":
                values = _match_categories(values, feature.category_codes)
                self._check_categories(feature, values)
                return column._replace(values=values).to_categorical()
            case "numbers":
                decimal_mark = self._inferrer.decimal or "point"
                if not (invalid_values := find_unparsable_values(values, decimal_mark)):
                    return column.expand_to_rows(parse_numbers(values, decimal_mark))
                if not find_unparsable_values(
                    invalid_values, "comma" if decimal_mark == "point" else "point"
                ):
                    remedy = (
                        f". The decimal mark was taken to be a {decimal_mark}; --decimal overrides"
                    )
                elif all(value.lower() in _BOOLEAN_VALUES for value in values):
                    return column.expand_to_rows(
                        np.array([_BOOLEAN_VALUES[v.lower()] for v in values], np.int64)
                    )
            case "booleans":
                if not (
                    invalid_values := [
                        value for value in values if value.lower() not in _BOOLEAN_VALUES
                    ]
                ):
                    return column.expand_to_rows(
                        np.array([_BOOLEAN_VALUES[v.lower()] for v in values], bool)
                    )
            case _:
                if feature.column_type == "dates":
                    parsed = self._inferrer.read_dates(feature.name, values)
                    if order := self._inferrer.orders.get(feature.name):
                        remedy = f". Dates were taken to be {order}; --dates overrides"
                else:
                    parsed = parse_times(values)
                if not (invalid_values := np.array(values, object)[np.isnat(parsed)].tolist()):
                    return column.expand_to_rows(parsed)
        raise _InvalidValueError(*column.find_first_row(invalid_values), remedy)

    def _check_categories(self, feature: _FeatureConversion, values: list[str]) -> None:
        """Add one note on unseen categories, which reveals a format change such as 7 for 007."""
        if feature.category_codes and not feature.has_unseen_categories:
            if (
                unseen_value := next(
                    (value for value in values if value not in feature.category_codes), None
                )
            ) is None:
                return
            feature.has_unseen_categories = True
            self._inferrer.notes.append(
                f"Column {quote_text(feature.source_name)} has categories that training lacked, "
                f"such as {quote_text(unseen_value)}. They count as missing."
            )

    def _check_unit(self, feature: _FeatureConversion, has_percentages: bool) -> None:
        """Add a note if percent signs differ from training: a workbook stores 12% as 0.12."""
        if not self._is_from_python and has_percentages != (feature.name in self._percent_columns):
            context = (
                "here, but not in training" if has_percentages else "in training, but not here"
            )
            self._inferrer.notes.append(
                f"Column {quote_text(feature.source_name)} has percent signs {context}. "
                "Check its unit, as 12% is read as 12."
            )


def _get_conversion_type(values: np.ndarray) -> str:
    return "booleans" if values.dtype == bool else get_column_type(values)


def _is_same_scale(values: np.ndarray, column_type: str | None) -> bool:
    return (_get_conversion_type(values), column_type) in (
        ("booleans", "numbers"),
        ("times", "times of day"),
    )


def _format_as_text(values: np.ma.MaskedArray, categories: Collection[str]) -> TextColumn:
    """Format typed `values` as text, using the equal item of `categories` if there is one."""
    distinct, codes = np.unique(values.compressed(), return_inverse=True)
    names = list(categories)
    if distinct.dtype.kind == "M":
        distinct = distinct.astype("datetime64[us]")
        texts = list(map(str, distinct.tolist()))
        names = [name for name in names if are_iso_dates([name])]
        parsed_categories = parse_dates_by_order(names)["day-first"].tolist()
    elif distinct.dtype.kind == "m":
        distinct = distinct.astype("timedelta64[us]")
        texts = list(map(str, distinct.tolist()))
        parsed_categories = parse_times(names).tolist()
    else:
        texts = [str(value).lower().removesuffix(".0") for value in distinct]
        names = [
            name
            for name in names
            if distinct.dtype != bool and are_unformatted_numbers([name], "point")
        ]
        parsed_categories = list(map(_parse_numeral, names))
    category_by_value = dict(zip(parsed_categories, names, strict=True))
    keys = map(_parse_numeral, texts) if distinct.dtype.kind in "iuf" else distinct.tolist()
    texts = [
        text if text in categories else category_by_value.get(key, text)
        for text, key in zip(texts, keys, strict=True)
    ]
    all_codes = np.full(len(values), -1)
    all_codes[~np.ma.getmaskarray(values)] = codes
    return TextColumn(texts, all_codes)


def _parse_numeral(numeral: str) -> float:
    return int(numeral) if are_integers([numeral]) else float(numeral)


def _match_categories(values: list[str], categories: dict[str, int]) -> list[str]:
    """Map `values` to known `categories` that differ only in normalization or boolean format."""
    if not (unknown := [value for value in values if value not in categories]) or not categories:
        return values
    category_by_value = dict(zip(normalize_text(categories), categories, strict=True))
    renamed = {
        v: category_by_value.get(normalized, v)
        for v, normalized in zip(unknown, normalize_text(unknown), strict=True)
    }
    if _are_boolean_categories(list(categories)):
        category_by_boolean = {
            _BOOLEAN_VALUES[category.lower()]: category for category in categories
        }
        renamed |= {
            v: category_by_boolean[_BOOLEAN_VALUES[v.lower()]]
            for v in unknown
            if v.lower() in _BOOLEAN_VALUES
        }
    return [renamed.get(value, value) for value in values]


def _are_boolean_categories(categories: Sequence[str]) -> bool:
    return len(categories) == 2 and {
        _BOOLEAN_VALUES.get(category.lower()) for category in categories
    } == {
        True,
        False,
    }


def _to_times_of_day(durations: np.ma.MaskedArray) -> np.ma.MaskedArray:
    """Convert `durations` to `datetime.time` objects, as NumPy has no time-of-day dtype."""
    microseconds = durations.filled(np.timedelta64(0, "us")).astype("timedelta64[us]")
    if (is_out_of_range := microseconds.view(np.int64) // 86_400_000_000 != 0).any():
        raise _InvalidValueError(row := is_out_of_range.argmax(), str(microseconds[row].item()), "")
    times = [(dt.datetime.min + duration).time() for duration in microseconds.tolist()]
    return np.ma.array(np.array(times, dtype=object), mask=np.ma.getmaskarray(durations))
