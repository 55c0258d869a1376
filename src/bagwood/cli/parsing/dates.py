"""Parse dates, times of day and durations in common text formats."""

import datetime as dt
import functools
import re
from collections.abc import Sequence
from typing import Literal

import numpy as np

from bagwood.cli.parsing.row_batch import TextColumn

type DateOrder = Literal["day-first", "month-first"]
DATE_ORDERS: tuple[DateOrder, DateOrder] = ("day-first", "month-first")

_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6},? )?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_MONTH_NAME = r"(?P<name>[a-z]{3,9})\.?"
_DAY = r"(?P<day>\d\d?)"
_ORDINAL_DAY = rf"{_DAY}(?:st|nd|rd|th|\.)?"
_DATE_PATTERNS = [
    re.compile(day, re.ASCII | re.IGNORECASE)
    for day in (
        rf"(?P<year>\d{{4}})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark){_DAY}",
        rf"(?P<first>\d\d?)(?P<mark>[-/])(?P<second>\d\d?)(?P=mark){_YEAR}",
        # A two-digit year requires zero padding, because 1.2.10 is more likely a version.
        rf"(?=\d\d\.\d\d|.{{3,5}}\.\d{{4}})(?P<first>\d\d?)\.(?P<second>\d\d?)\.{_YEAR}",
        rf"{_WEEKDAY}{_ORDINAL_DAY}[- /]{_MONTH_NAME},?[- /]{_YEAR}",
        rf"{_WEEKDAY}{_MONTH_NAME} {_ORDINAL_DAY},? (?P<year>\d{{4}})",
        r"(?P<year>\d{4})-(?P<month>0[1-9]|1[0-2])",
    )
]
_BEFORE_CLOCK = re.compile(r"[ T](?=\d\d?(?::| ?[aApP][mM]))", re.ASCII)
_CLOCK = re.compile(
    r"(\d\d?)(?::([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?|60))?|(?= ?[ap]m))[ \u202f]?(?:([ap])\.?m\.?)?"
    r" ?(?:z|utc|gmt)?(?:([+-])(\d\d):?(\d\d)?)?",
    re.ASCII | re.IGNORECASE,
)
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    variant: number
    for number, name in enumerate(_MONTHS.split(), start=1)
    for variant in (name, name[:3])
} | {"sept": 9}
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d.*)?", re.ASCII)
_TIME = re.compile(
    r"(?:\d{1,5} days? )?(?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?", re.ASCII
)
_DOTTED_TIME = re.compile(r"(?:[01]\d|2[0-3])\.[0-5]\d\.[0-5]\d", re.ASCII)
_DURATION = re.compile(
    r"(?:(-?\d{1,5}) days?,? )?(\d{1,6})[:.]([0-5]\d)(?:[:.]([0-5]\d(?:\.\d+)?))?"
    r"(?:[ \u202f]?([ap])m)?",
    re.ASCII | re.IGNORECASE,
)
_MICROSECONDS_PER_MINUTE = 60_000_000
_MICROSECONDS_PER_DAY = 24 * 60 * _MICROSECONDS_PER_MINUTE
_NAT = np.iinfo(np.int64).min


def looks_like_date(value: str) -> bool:
    return _match_day(_split_date_time(value)[0]) is not None


def are_iso_dates(values: Sequence[str]) -> bool:
    return all(map(_ISO.fullmatch, values))


def parse_dates_by_order(values: Sequence[str]) -> dict[DateOrder, np.ndarray]:
    """Parse `values` under each date order. Offsets are converted to UTC; failures are NaT."""
    # Parse dates and times separately: each has far fewer distinct values than their pairs.
    pairs = list(map(_split_date_time, values))
    days, clocks = (
        TextColumn.from_cells([pair[pair_index] for pair in pairs]) for pair_index in (0, 1)
    )
    times = np.array(list(map(_parse_clock, clocks.values)), np.int64).view("m8[us]")[clocks.codes]
    return {
        order: np.array([_parse_day(day, order) for day in days.values], "M8[us]")[days.codes]
        + times
        for order in DATE_ORDERS
    }


def are_times(values: Sequence[str]) -> bool:
    if all(map(_DOTTED_TIME.fullmatch, values)):  # 10.03.04 may be a date; 18.00.00 can't be.
        return all(np.isnat(dates).any() for dates in parse_dates_by_order(values).values())
    return all(map(_TIME.fullmatch, values))


def parse_times(values: Sequence[str]) -> np.ndarray:
    """Parse `values` as durations or times since midnight. Failures are NaT."""
    microseconds = [
        int(match[1] or 0) * _MICROSECONDS_PER_DAY + _to_microseconds(*match.groups()[1:])
        if match
        else _NAT
        for match in map(_DURATION.fullmatch, values)
    ]
    return np.array(microseconds, dtype=np.int64).view("m8[us]")


def _split_date_time(value: str) -> tuple[str, str]:
    """Split `value` into date text and time text, which defaults to "0:00"."""
    if not (boundary := _BEFORE_CLOCK.search(value)):
        return value, "0:00"
    return value[: boundary.start()].removesuffix(" at").rstrip(", "), value[boundary.end() :]


@functools.lru_cache(maxsize=2**14)
def _match_day(day: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.fullmatch(day) for pattern in _DATE_PATTERNS)), None)


def _parse_day(text: str, order: DateOrder) -> dt.date | None:
    if not (match := _match_day(text)):
        return None
    groups = match.groupdict()
    day = groups.get("day", "1")
    month = groups.get("month", "0")
    if "name" in groups:
        month = _MONTH_NUMBERS.get(groups["name"].lower(), 0)
    elif "first" in groups:
        day, month = match.group("first", "second")[:: 1 if order == "day-first" else -1]
    year = int(groups["year"])
    if len(groups["year"]) == 2:
        year += 2000 if year < 69 else 1900  # POSIX's rule.
    try:
        return dt.date(year, int(month), int(day))
    except ValueError:
        return None


def _parse_clock(text: str) -> int:
    if not (match := _CLOCK.fullmatch(text)):
        return _NAT
    hours, minutes, seconds, meridiem, sign, offset_hours, offset_minutes = match.groups()
    if (time := _to_microseconds(hours, minutes, seconds, meridiem)) > _MICROSECONDS_PER_DAY:
        return _NAT
    offset = (60 * int(offset_hours or 0) + int(offset_minutes or 0)) * _MICROSECONDS_PER_MINUTE
    return time + offset if sign == "-" else time - offset


def _to_microseconds(
    hours: str, minutes: str | None, seconds: str | None, meridiem: str | None
) -> int:
    hour = int(hours) % 12 + 12 * (meridiem in "pP") if meridiem else int(hours)
    second = float((seconds or "0").replace(",", "."))
    return (60 * hour + int(minutes or 0)) * _MICROSECONDS_PER_MINUTE + round(second * 1e6)
