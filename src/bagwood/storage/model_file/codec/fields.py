"""The field types that declare the model file's format. Each converts a value to and from JSON.

Reading validates. Lengths that must be equal share a *size name*: the first field that reads it
binds its value for the rest of the record, and for the records nested in that record.
"""

import abc
import collections
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from numpy.typing import NDArray

type Json = Any
_MAX_DEPTH = 100


def require_condition(condition: object, message: str) -> None:
    """Raise ValueError with `message` unless `condition` is true."""
    if not condition:
        raise ValueError(message)


def require_type(data: Json, expected_type: type) -> Json:
    """Return `data` if its type is exactly `expected_type`, and otherwise raise ValueError."""
    if type(data) is not expected_type:
        raise ValueError(f"expected {expected_type.__name__}, but found {reprlib.repr(data)}")
    return data


@dataclass
class WriteContext:
    """The data that is collected outside the JSON document while a model is serialized."""

    # The keys are pool dtype names.
    arrays_by_dtype: dict[str, list[NDArray]] = field(default_factory=dict)
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    skops_objects: list[Any] = field(default_factory=list)
    shared: dict[int, tuple[int, Any]] = field(default_factory=dict)  # id(): (record id, object).


@dataclass
class ReadContext:
    """The state of deserializing one JSON document."""

    read_pool: Callable[[str], NDArray]
    skops_objects: list[Any]
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    shared: dict[int, Any] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    path: list[str | int] = field(default_factory=list)  # The location that errors report.

    def bind_size(self, name: str, size: int) -> None:
        """Bind the size `name` to `size`. Raise ValueError if it is bound to another value."""
        if (expected_size := self.sizes.setdefault(name, size)) != size:
            raise ValueError(f"it has {size:,} {name}, but should have {expected_size:,}")

    def read_child(self, key: str | int, child_field: Field, data: Json) -> Any:
        """Read `data` with `child_field`, with `key` appended to `path`."""
        self.path.append(key)
        require_condition(len(self.path) < _MAX_DEPTH, "it nests too deeply")
        value = child_field.read(data, self)
        self.path.pop()
        return value


class Field(abc.ABC):
    """A type in the model file: how to serialize a value, and to read and validate it."""

    @abc.abstractmethod
    def write(self, value: Any, context: WriteContext) -> Json: ...

    @abc.abstractmethod
    def read(self, data: Json, context: ReadContext) -> Any: ...


@dataclass
class PrimitiveField(Field):
    """A JSON primitive, optionally restricted to `choices`."""

    value_type: type
    choices: Iterable[Any] | None = None

    def write(self, value: Any, context: WriteContext) -> Json:
        return self.value_type(value)

    def read(self, data: Json, context: ReadContext) -> Any:
        require_type(data, self.value_type)
        if self.choices is not None and data not in self.choices:
            raise ValueError(f"{reprlib.repr(data)} is not one of {list(self.choices)}")
        return data


BOOLEAN = PrimitiveField(bool)
TEXT = PrimitiveField(str)


@dataclass
class IntegerField(Field):
    """An integer in a closed range. If `size` is set, the value binds that size name."""

    minimum: float = 0
    maximum: float = 2**63 - 1
    size: str | None = None

    def write(self, value: Any, context: WriteContext) -> Json:
        return int(value)

    def read(self, data: Json, context: ReadContext) -> int:
        if not self.minimum <= require_type(data, int) <= self.maximum:
            raise ValueError(
                f"{reprlib.repr(data)} is not from {self.minimum:,} to {self.maximum:,}"
            )
        if self.size:
            context.bind_size(self.size, data)
        return data


@dataclass
class FloatField(Field):
    """A float. JSON has no infinity or NaN, so those are stored as strings."""

    minimum: float | None = None
    maximum: float = math.inf

    def write(self, value: Any, context: WriteContext) -> Json:
        return float(value) if math.isfinite(value) else str(float(value))

    def read(self, data: Json, context: ReadContext) -> float:
        value = float(data) if data in ("nan", "inf", "-inf") else require_type(data, float)
        if self.minimum is not None and not self.minimum <= value <= self.maximum:
            raise ValueError(f"{value} is not from {self.minimum} to {self.maximum}")
        return value


@dataclass
class UniqueStringsField(Field):
    """A list of distinct strings. `size` names its length, and `into` converts it."""

    size: str | None = None
    into: Callable[[list[str]], Any] = list

    def write(self, value: Any, context: WriteContext) -> Json:
        return list(value)

    def read(self, data: Json, context: ReadContext) -> Any:
        require_condition(set(map(type, require_type(data, list))) <= {str}, "expected only text")
        require_condition(len(set(data)) == len(data), "a name occurs twice")
        if self.size:
            context.bind_size(self.size, len(data))
        return self.into(data)


@dataclass
class OptionalField(Field):
    value_field: Field

    def write(self, value: Any, context: WriteContext) -> Json:
        return None if value is None else self.value_field.write(value, context)

    def read(self, data: Json, context: ReadContext) -> Any:
        return None if data is None else self.value_field.read(data, context)


@dataclass
class ListField(Field):
    """A list whose items have one type. `size` names its length, and `into` converts it."""

    item_field: Field
    size: str | None = None
    into: Callable[[list[Any]], Any] = list
    min_length: int = 0

    def write(self, value: Any, context: WriteContext) -> Json:
        return [self.item_field.write(item, context) for item in value]

    def read(self, data: Json, context: ReadContext) -> Any:
        require_condition(len(require_type(data, list)) >= self.min_length, "the list is too short")
        if self.size:
            context.bind_size(self.size, len(data))
        return self.into(
            [context.read_child(index, self.item_field, item) for index, item in enumerate(data)]
        )


@dataclass
class MappingField(Field):
    """A dict with string keys, whose values have one type. `size` names its length."""

    value_field: Field
    size: str | None = None

    def write(self, value: Any, context: WriteContext) -> Json:
        return {name: self.value_field.write(item, context) for name, item in value.items()}

    def read(self, data: Json, context: ReadContext) -> dict[str, Any]:
        require_type(data, dict)
        if self.size:
            context.bind_size(self.size, len(data))
        return {
            name: context.read_child(name, self.value_field, item) for name, item in data.items()
        }


@dataclass
class Record(Field):
    """An object, stored as a JSON object without the fields that are None.

    The keys of `fields` are part of the format. If an attribute is renamed, add it to
    `attribute_names`. If the class changes in another way, adapt `take` and `make`.
    """

    kind: Any  # The class of the object.
    fields: dict[str, Field]
    _: KW_ONLY
    # Maps a file key to the name of its attribute and constructor keyword, where they differ.
    attribute_names: Mapping[str, str] = field(default_factory=dict)
    # Returns the fields that are not attributes of the object, by file key.
    take: Callable[[Any], Mapping[str, Any]] | None = None
    # Builds the object from the fields, if the constructor does not accept them.
    make: Callable[..., Any] | None = None
    check: Callable[[Any], object] | None = None
    # Returns sizes to bind in the parent record.
    sizes: Callable[[Any], Mapping[str, int]] | None = None
    has_isolated_sizes: bool = False  # If True, the parent's sizes are not inherited.
    # If True, the parent's sizes are not inherited, and each object is written only once.
    is_shared: bool = False
    # Returns whether the record can store an object. None accepts every instance of the class.
    supports_value: Callable[[Any], bool] | None = None

    def get_attribute_name(self, key: str) -> str:
        """Return the name of the attribute and constructor keyword for the file key `key`."""
        return self.attribute_names.get(key, key)

    def write(self, value: Any, context: WriteContext) -> Json:
        if self.is_shared and id(value) in context.shared:
            return {"same_as": context.shared[id(value)][0]}
        computed_fields = self.take(value) if self.take else {}
        data = {}
        for key, child_field in self.fields.items():
            if key in computed_fields:
                child_value = computed_fields[key]
            else:
                child_value = getattr(value, self.get_attribute_name(key))
            if (serialized := child_field.write(child_value, context)) is not None:
                data[key] = serialized
        if self.is_shared:
            data["id"] = len(context.shared)
            context.shared[id(value)] = data["id"], value
        return data

    def read(self, data: Json, context: ReadContext) -> Any:
        if "same_as" in require_type(data, dict) and self.is_shared:
            value = context.shared.get(require_type(data["same_as"], int))
            require_condition(
                type(value) is self.kind, "it refers to no earlier record of its type"
            )
        else:
            value = self._build_object(data, context)
        for name, size in self.sizes(value).items() if self.sizes else ():
            context.bind_size(name, size)
        return value

    def _build_object(self, data: Json, context: ReadContext) -> Any:
        if unknown_keys := data.keys() - self.fields.keys() - {"type", "id"}:
            raise ValueError(f"it has the unknown field {reprlib.repr(min(unknown_keys))}")
        parent_sizes = context.sizes
        context.sizes = {} if self.has_isolated_sizes or self.is_shared else parent_sizes.copy()
        fields = {
            self.get_attribute_name(key): context.read_child(key, child_field, data.get(key))
            for key, child_field in self.fields.items()
        }
        context.sizes = parent_sizes
        value = (self.make or self.kind)(**fields)
        if self.check:
            self.check(value)
        if self.is_shared:
            context.shared[require_type(data.get("id"), int)] = value
        return value


class UnionField(Field):
    """A union of records, tagged by "type". `others` is the tag for unsupported values."""

    def __init__(self, records: Mapping[str, Record], others: str | None = None) -> None:
        self.records: dict[str, Field] = {}
        self.classes: dict[type, tuple[str, Record]] = {}
        self._fallback_tag = others
        self.add_records(records)

    def add_records(self, records: Mapping[str, Record]) -> None:
        self.records |= records
        self.classes |= {record.kind: (tag, record) for tag, record in records.items()}

    def write(self, value: Any, context: WriteContext) -> Json:
        tag, record = self.classes.get(type(value), (None, None))
        if record is None or (record.supports_value and not record.supports_value(value)):
            tag = self._fallback_tag
        if tag is None:
            raise TypeError(f"A model file has no record for {type(value).__name__}.")
        return {"type": tag} | self.records[tag].write(value, context)

    def read(self, data: Json, context: ReadContext) -> Any:
        tag = require_type(data, dict).get("type")
        if type(tag) is not str or tag not in self.records:
            raise ValueError(f"the type {reprlib.repr(tag)} doesn't belong here")
        return self.records[tag].read(data, context)
