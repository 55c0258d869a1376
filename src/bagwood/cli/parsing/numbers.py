"""Parse numbers with decimal marks, thousands separators, currency symbols and percent signs."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from bagwood.cli.parsing.row_batch import DecimalMark


def _compile_number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    space = "'\u2019 \u202f\u2009"
    lakhs = rf"[1-9]\d?(?:{thousands}\d\d)+{thousands}\d{{3}}"
    integer_part = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands}{space}]\d{{3}})+|{lakhs})"
    digits = rf"(?:{integer_part}(?:{decimal}\d*)?|{decimal}\d+)(?:[eE][+-]?\d+)?"
    symbol = "(?:[$€£¥₹] *)?"
    amount = rf"{symbol}{digits}(?:[ \u202f]?[%€$£])?"
    negative = rf"{symbol}(?:[-\u2212]{amount}|\({amount}\))|{amount}-"
    no_words = r"(?=[^:/A-DF-Za-df-z]*+\z)"  # Rules out most text quickly.
    return re.compile(rf"{no_words}(?:\+?{amount}|{negative})|[+-]?(?i:inf|infinity)", re.ASCII)


_FORMATTED_NUMBER: dict[DecimalMark, re.Pattern[str]] = {
    "point": _compile_number_pattern(r"\.", ","),
    "comma": _compile_number_pattern(",", r"\."),
}
# One match over a whole column is several times faster than one for each value.
_ALL_PLAIN: dict[DecimalMark, re.Pattern[str]] = {
    "point": re.compile(r"(?:-?\d++(?:\.\d++)?(?:[eE][+-]?\d++)?\0)*+", re.ASCII),
    "comma": re.compile(r"(?:-?\d++(?:,\d++)?(?:[eE][+-]?\d++)?\0)*+", re.ASCII),
}
_ALL_INTEGERS = re.compile(r"(?:-?\d{1,19}\0)*+", re.ASCII)
_DECORATION = re.compile(r"[^0-9.eE+-]")


def are_unformatted_numbers(values: Sequence[str], decimal_mark: DecimalMark) -> bool:
    """Return whether all `values` are numbers without symbols or thousands separators."""
    return _match_all(_ALL_PLAIN[decimal_mark], values)


def are_integers(values: Sequence[str]) -> bool:
    return _match_all(_ALL_INTEGERS, values)


def are_zero_padded_codes(values: Sequence[str]) -> bool:
    """Return whether `values` are zero-padded codes of equal length, such as 007 and 120."""
    return (
        len(set(map(len, values))) == 1
        and len(values[0]) > 1
        and any(value[0] == "0" for value in values)
        and all(map(str.isdecimal, values))
    )


def find_unparsable_values(values: Sequence[str], decimal_mark: DecimalMark) -> list[str]:
    """Return the `values` that don't parse as numbers with `decimal_mark`."""
    if are_unformatted_numbers(values, decimal_mark):
        return []
    is_number = _FORMATTED_NUMBER[decimal_mark].fullmatch
    return [value for value in values if not is_number(value)]


def has_decimal_mark(value: str) -> bool:
    return "." in value or "," in value


def parse_numbers(values: Sequence[str], decimal_mark: DecimalMark) -> np.ndarray:
    """Parse `values`, which must all be valid, as int64 if possible, else as float64."""
    if are_integers(values):
        integers = list(map(int, values))
        if max(map(abs, integers), default=0) < 2**63:
            return np.array(integers, dtype=np.int64)  # float64 would round large integers.
    normalized_values: Iterable[str] = values
    if decimal_mark == "comma":
        normalized_values = (value.replace(".", "").replace(",", ".") for value in values)
    return np.fromiter(map(_to_float, normalized_values), np.float64, len(values))


def _to_float(value: str) -> float:
    try:
        return float(value)
    except ValueError:
        is_negative = value.endswith(("-", ")"))
        digits = _DECORATION.sub("", value.removesuffix("-").replace("\u2212", "-"))
        return -float(digits) if is_negative else float(digits)


def _match_all(pattern: re.Pattern[str], values: Sequence[str]) -> bool:
    joined = "\0".join([*values, ""])
    return pattern.fullmatch(joined) is not None and joined.count("\0") == len(values)
