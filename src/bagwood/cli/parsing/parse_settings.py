"""The parse settings of the training file, which are reused to parse later files."""

from dataclasses import dataclass, field
from typing import Any, Self

from bagwood.cli.common.messages import UserError
from bagwood.cli.parsing.dates import DATE_ORDERS, DateOrder
from bagwood.cli.parsing.row_batch import DecimalMark

_COLUMN_TYPES = ("numbers", "dates", "times", "categories", "booleans")


@dataclass
class ParseSettings:
    """How the training file was parsed. Fields are JSON values, and their names are file keys."""

    kinds: dict[str, str] = field(default_factory=dict)
    as_written: list[str] = field(default_factory=list)  # Columns where "NA" is a category.
    percent: list[str] = field(default_factory=list)  # Columns where 12% was parsed as 12.
    missing: list[str] = field(default_factory=list)
    orders: dict[str, DateOrder] = field(default_factory=dict)
    decimal: DecimalMark | None = None
    separator: str | None = None
    header: bool = True

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        """Validate `stored`, which is untrusted. Unknown keys, from later versions, are ignored."""
        if not isinstance(stored, dict):
            raise _make_corruption_error("habits")
        known_fields = {key: value for key, value in stored.items() if key in _VALIDATORS}
        for key, value in known_fields.items():
            if not _VALIDATORS[key](value):
                raise _make_corruption_error(key)
        return cls(**known_fields)


def _is_string_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _is_choice_mapping(value: Any, choices: tuple[str, ...]) -> bool:
    return isinstance(value, dict) and all(item in choices for item in value.values())


_VALIDATORS = {
    "kinds": lambda value: _is_choice_mapping(value, _COLUMN_TYPES),
    "as_written": _is_string_list,
    "percent": _is_string_list,
    "missing": _is_string_list,
    "orders": lambda value: _is_choice_mapping(value, DATE_ORDERS),
    "decimal": lambda value: value in (None, "point", "comma"),
    "separator": lambda value: isinstance(value, str | None),
    "header": lambda value: isinstance(value, bool),
}


def _make_corruption_error(key: str) -> UserError:
    return UserError(f"The model file is damaged: its parse setting {key!r} is invalid.")
