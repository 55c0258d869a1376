"""Field types for values of any type, such as parameters and class labels."""

import datetime as dt
import decimal
import enum
import fractions
import math
import uuid
import zoneinfo
from collections.abc import Callable, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import sklearn.metrics
from numpy.typing import NDArray

from bagwood.storage.model_file.codec.array_fields import ArrayField
from bagwood.storage.model_file.codec.fields import (
    BOOLEAN,
    TEXT,
    Field,
    FloatField,
    IntegerField,
    Json,
    ListField,
    OptionalField,
    PrimitiveField,
    ReadContext,
    Record,
    UnionField,
    WriteContext,
    require_condition,
)
from bagwood.storage.model_file.codec.skops_objects import SkopsField

METRICS = {
    name: getattr(sklearn.metrics, name)
    for name in sklearn.metrics.__all__
    if name.endswith(("_score", "_error", "_loss", "_deviance", "_corrcoef"))
}


def get_metric_name(function: Any) -> str | None:
    """Return the name of `function` if it is in `METRICS`, and otherwise None."""
    name = getattr(function, "__name__", "")
    return name if METRICS.get(name) is function else None


class _AnyValueField(UnionField):
    """Any value. JSON primitives and lists are stored directly, and others with a type tag."""

    def write(self, value: Any, context: WriteContext) -> Json:
        value_type = type(value)
        if (
            value is None
            or value_type in (bool, int, str)
            or (value_type is float and math.isfinite(value))
        ):
            return value
        if isinstance(value, enum.StrEnum | enum.IntEnum):
            return value.value
        if value_type is list:
            return [self.write(item, context) for item in value]
        if isinstance(value, Mapping):
            value = dict(value)
        elif nw.dependencies.is_into_series(value) or nw.dependencies.is_pandas_index(value):
            value = np.asarray(value)
        if tag := _infer_type_tag(value):
            return {"type": tag} | self.records[tag].write(value, context)
        return super().write(value, context)

    def read(self, data: Json, context: ReadContext) -> Any:
        if type(data) is list:
            return [context.read_child(index, self, item) for index, item in enumerate(data)]
        return super().read(data, context) if type(data) is dict else data


def _infer_type_tag(value: Any) -> str | None:
    """Return the type tag of a NumPy value, a pandas value or a metric, and otherwise None."""
    if isinstance(value, np.generic):
        return "scalar"
    if isinstance(value, np.ndarray):
        return {"O": "objects", "T": "strings", "g": "long_floats"}.get(value.dtype.char, "array")
    if type(value).__module__.partition(".")[0] == "pandas":
        return tag if (tag := f"pandas.{type(value).__name__}") in VALUE.records else None
    return "metric" if callable(value) and get_metric_name(value) else None


def _make_value_record(
    value_type: Any, field: Field, take: Callable[[Any], Any], make: Callable[[Any], Any]
) -> Record:
    """Return a record with the single field "value", which `take` extracts and `make` converts."""
    return Record(
        value_type,
        {"value": field},
        take=lambda x: {"value": take(x)},
        make=lambda value: make(value),
    )


def _make_object_array(shape: list[int], items: list[Any]) -> NDArray[np.object_]:
    require_condition(len(shape) <= 2, "it has too many axes")
    return np.fromiter(items, object, len(items)).reshape(shape)


def _make_timestamp_record(value_type: Any, parse: Callable[[str], Any]) -> Record:
    def make(text: str, zone: str | None) -> Any:
        return parse(text) if zone is None else parse(text).astimezone(zoneinfo.ZoneInfo(zone))

    return Record(
        value_type,
        {"text": TEXT, "zone": OptionalField(TEXT)},
        take=lambda timestamp: {
            "text": timestamp.isoformat(),
            "zone": getattr(timestamp.tzinfo, "key", None),
        },
        make=make,
    )


def _import_pandas() -> Any:
    try:
        import pandas
    except ImportError as error:
        raise ValueError("its labels are pandas objects, so install pandas") from error
    return pandas


def _make_random_state(key: NDArray, position: int, has_normal: bool, normal: float) -> Any:
    require_condition(key[1:].any(), "its key would give only zeros")
    state = np.random.RandomState(0)
    state.set_state(("MT19937", key, position, has_normal, normal))
    return state


_ANY_INTEGER = IntegerField(-math.inf, math.inf)
_ANY_ARRAY = ArrayField(None, ..., kinds="biufcSUMm")
_RANDOM_STATE_FIELDS = {
    "key": ArrayField(np.uint32, 624),
    "position": IntegerField(maximum=624),
    "has_normal": BOOLEAN,
    "normal": FloatField(),
}

# Estimators contain values and can be values, so the modules that declare estimators register them
# in both unions.
VALUE = _AnyValueField({}, others="skops")
ESTIMATOR = UnionField({}, others="skops")
VALUE.records["skops"] = ESTIMATOR.records["skops"] = SkopsField()
VALUE.add_records(
    {
        "float": _make_value_record(float, FloatField(), float, float),
        "bytes": _make_value_record(bytes, TEXT, bytes.hex, bytes.fromhex),
        "decimal": _make_value_record(decimal.Decimal, TEXT, str, decimal.Decimal),
        "uuid": _make_value_record(uuid.UUID, TEXT, str, uuid.UUID),
        "fraction": Record(
            fractions.Fraction, {"numerator": _ANY_INTEGER, "denominator": _ANY_INTEGER}
        ),
        "tuple": _make_value_record(tuple, ListField(VALUE), list, tuple),
        "set": _make_value_record(set, ListField(VALUE), list, set),
        "dict": _make_value_record(dict, ListField(ListField(VALUE)), dict.items, dict),
        "slice": _make_value_record(
            slice, ListField(VALUE), lambda s: (s.start, s.stop, s.step), lambda s: slice(*s)
        ),
        "range": _make_value_record(
            range,
            ListField(IntegerField(-(2**26), 2**26)),
            lambda r: (r.start, r.stop, r.step),
            lambda r: range(*r),
        ),
        "date": _make_value_record(dt.date, TEXT, dt.date.isoformat, dt.date.fromisoformat),
        "time": _make_value_record(dt.time, TEXT, dt.time.isoformat, dt.time.fromisoformat),
        "datetime": _make_timestamp_record(dt.datetime, dt.datetime.fromisoformat),
        "timedelta": Record(
            dt.timedelta, dict.fromkeys(("days", "seconds", "microseconds"), _ANY_INTEGER)
        ),
        "pandas.Timestamp": _make_timestamp_record(
            None, lambda text: _import_pandas().Timestamp(text)
        ),
        "pandas.Timedelta": _make_value_record(
            None,
            _ANY_ARRAY,
            lambda span: span.to_numpy(),
            lambda a: _import_pandas().Timedelta(a[()]),
        ),
        "pandas.Interval": Record(
            None,
            {"left": VALUE, "right": VALUE, "closed": TEXT},
            make=lambda **fields: _import_pandas().Interval(**fields),
        ),
        "pandas.Period": Record(
            None,
            {"ordinal": _ANY_INTEGER, "freq": TEXT},
            take=lambda period: {"freq": period.freqstr},
            make=lambda **fields: _import_pandas().Period(**fields),
        ),
        "long_floats": _make_value_record(
            None, ListField(TEXT), list, lambda texts: np.array(texts, np.longdouble)
        ),
        "array": _make_value_record(None, _ANY_ARRAY, np.asarray, np.asarray),
        "scalar": _make_value_record(
            None, ArrayField(None, kinds=_ANY_ARRAY.kinds), np.asarray, lambda a: a[()]
        ),
        "strings": _make_value_record(
            None, ListField(TEXT), list, lambda texts: np.array(texts, "T")
        ),
        "objects": Record(
            None,
            {"shape": ListField(IntegerField(maximum=2**26)), "items": ListField(VALUE)},
            take=lambda array: {"items": array.ravel()},
            make=_make_object_array,
        ),
        "metric": _make_value_record(
            None, PrimitiveField(str, METRICS), get_metric_name, METRICS.__getitem__
        ),
        "random_state": Record(
            np.random.RandomState,
            _RANDOM_STATE_FIELDS,
            take=lambda state: dict(zip(_RANDOM_STATE_FIELDS, state.get_state()[1:], strict=True)),
            make=_make_random_state,
            supports_value=lambda state: (
                state.get_state(legacy=False)["bit_generator"] == "MT19937"
            ),
        ),
    }
)


class LabelsField(Field):
    """A non-empty 1-D array of any dtype. `size` names its length."""

    def __init__(self, size: str | None = None) -> None:
        self.size = size

    def write(self, value: Any, context: WriteContext) -> Json:
        return VALUE.write(value, context)

    def read(self, data: Json, context: ReadContext) -> NDArray:
        labels = VALUE.read(data, context)
        require_condition(
            type(labels) is np.ndarray and labels.ndim == 1 and len(labels), "expected a vector"
        )
        if self.size:
            context.bind_size(self.size, len(labels))
        return labels
