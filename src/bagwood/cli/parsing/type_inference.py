"""Infer from all rows whether a text column is numeric, dates, times or categorical."""

import numpy as np

from bagwood.cli.common.messages import UserError, quote_text
from bagwood.cli.common.options import ReadOptions
from bagwood.cli.parsing.dates import (
    DateOrder,
    are_iso_dates,
    are_times,
    looks_like_date,
    parse_dates_by_order,
    parse_times,
)
from bagwood.cli.parsing.missing_values import MaskedTextColumn
from bagwood.cli.parsing.numbers import (
    are_unformatted_numbers,
    are_zero_padded_codes,
    find_unparsable_values,
    has_decimal_mark,
    parse_numbers,
)
from bagwood.cli.parsing.row_batch import DecimalMark, RowLocator

# A column is numeric, or dates, if at least this fraction of its distinct values parses.
_MIN_PARSABLE_FRACTION = 0.8


class TypeInferrer:
    """Infers column types for one file. The decimal mark and date orders are fixed once used."""

    def __init__(
        self,
        options: ReadOptions,
        separator: str | None,
        default_decimal: DecimalMark | None = None,
        default_orders: dict[str, DateOrder] | None = None,
    ) -> None:
        """`default_decimal` and `default_orders` come from training, and resolve ambiguity."""
        self.decimal: DecimalMark | None = options.decimal
        self.orders: dict[str, DateOrder] = {}
        self.notes: list[str] = []
        self._requested_order = options.dates
        self._default_decimal = default_decimal or ("point" if separator in (",", None) else None)
        self._default_orders = default_orders or {}

    def resolve_decimal_mark(
        self, columns: dict[str, MaskedTextColumn], detected_mark: DecimalMark | None
    ) -> None:
        """Set `decimal`, if unset, to `detected_mark` or the mark that parses the most values."""
        if self.decimal:
            return
        self.decimal = detected_mark or self._infer_decimal(columns)
        if self.decimal == "comma":
            self.notes.append("Read the comma as the decimal mark.")

    def _infer_decimal(self, columns: dict[str, MaskedTextColumn]) -> DecimalMark | None:
        point_margin = 0
        ambiguous_example = None
        for name, column in columns.items():
            if not (
                values_with_mark := [value for value in column.values if has_decimal_mark(value)]
            ):
                continue
            invalid_with_point = find_unparsable_values(column.values, "point")
            non_numeric_count = len(find_unparsable_values(invalid_with_point, "comma"))
            if _is_mostly_parsable(len(column.values) - non_numeric_count, column):
                point_margin += len(find_unparsable_values(column.values, "comma")) - len(
                    invalid_with_point
                )
                if not non_numeric_count:
                    ambiguous_example = (
                        ambiguous_example
                        or f"{quote_text(min(values_with_mark))} in column {quote_text(name)}"
                    )
        if point_margin:
            return "point" if point_margin > 0 else "comma"
        if ambiguous_example and not self._default_decimal:
            raise UserError(
                f"{ambiguous_example} may hold a decimal mark or a thousands mark. "
                "Pass --decimal point or --decimal comma."
            )
        return self._default_decimal if ambiguous_example else None

    def read_dates(self, name: str, values: list[str]) -> np.ndarray:
        """Parse `values` in the day and month order that fails least. Failures become NaT."""
        dates = parse_dates_by_order(values)
        if order := self._requested_order or self.orders.get(name):
            self.orders[name] = order
            return dates[order]
        order, other_order = sorted(dates, key=lambda order: np.isnat(dates[order]).sum())
        is_different = dates[order].view(np.int64) != dates[other_order].view(np.int64)
        if not is_different.any():
            return dates[order]
        if not np.isnat(dates[other_order]).any():
            if name not in self._default_orders:
                raise UserError(
                    f"{quote_text(min(np.array(values, object)[is_different]))} in column "
                    f"{quote_text(name)} may start with the day or the month. "
                    "Pass --dates day-first or --dates month-first."
                )
            order = self._default_orders[name]
        self.orders[name] = order
        return dates[order]

    def infer_column(
        self, name: str, column: MaskedTextColumn, locate_row: RowLocator
    ) -> np.ma.MaskedArray:
        """Parse `column` as its inferred type. Call `resolve_decimal_mark` first."""
        values = column.values
        if not values:
            return column.to_categorical()
        if are_times(values):
            return column.expand_to_rows(parse_times(values))
        if are_zero_padded_codes(values):
            return self._fall_back_to_categories(name, column, "it has leading zeros")
        decimal_mark = self.decimal or "point"
        if not are_unformatted_numbers(values, decimal_mark) and (
            are_iso_dates(values) or _are_mostly_dates(values)
        ):
            return self._parse_date_column(name, column, locate_row)
        if not (invalid_values := find_unparsable_values(values, decimal_mark)):
            return column.expand_to_rows(parse_numbers(values, decimal_mark))
        numeric_count = len(values) - len(
            find_unparsable_values(invalid_values, "comma" if decimal_mark == "point" else "point")
        )
        if _is_mostly_parsable(numeric_count, column):
            only_mark_differs = numeric_count == len(values)
            type_description = (
                f"numbers, read with a decimal {decimal_mark}" if only_mark_differs else "numbers"
            )
            raise _make_mixed_column_error(
                name, type_description, *column.find_first_row(invalid_values), locate_row
            )
        if 2 * numeric_count >= len(values):
            cause = f"it has text like {quote_text(min(invalid_values))} beside its numbers"
            return self._fall_back_to_categories(name, column, cause)
        return column.to_categorical()

    def _parse_date_column(
        self, name: str, column: MaskedTextColumn, locate_row: RowLocator
    ) -> np.ma.MaskedArray:
        dates = self.read_dates(name, column.values)
        if not (invalid_values := np.array(column.values, object)[np.isnat(dates)].tolist()):
            return column.expand_to_rows(dates)
        if self._requested_order or _is_mostly_parsable(len(dates) - len(invalid_values), column):
            raise _make_mixed_column_error(
                name, "dates", *column.find_first_row(invalid_values), locate_row
            )
        return self._fall_back_to_categories(
            name, column, f"{quote_text(min(invalid_values))} is not a date"
        )

    def _fall_back_to_categories(
        self, name: str, column: MaskedTextColumn, cause: str
    ) -> np.ma.MaskedArray:
        self.notes.append(f"Read {quote_text(name)} as categories, as {cause}.")
        return column.to_categorical()


def _is_mostly_parsable(parsable_count: int, column: MaskedTextColumn) -> bool:
    return parsable_count >= _MIN_PARSABLE_FRACTION * len(column.values)


def _are_mostly_dates(values: list[str]) -> bool:
    remaining_failures = (1 - _MIN_PARSABLE_FRACTION) * len(values)
    for value in values:
        remaining_failures -= not looks_like_date(value)
        if remaining_failures <= 1e-9:
            return False
    return True


def _make_mixed_column_error(
    name: str, type_description: str, row: int, value: str, locate_row: RowLocator
) -> UserError:
    return UserError(
        f"Column {quote_text(name)} holds {type_description}, but also {quote_text(value)} "
        f"({locate_row(row).lower()}). "
        "Correct that value, name it with --missing, or name the column with --categorical "
        "or --drop."
    )
