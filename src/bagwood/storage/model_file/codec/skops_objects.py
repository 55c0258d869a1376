"""Serialization with skops, for objects that have no record. Loading requires `trusted`."""

from collections.abc import Iterable
from typing import Any

from bagwood.storage.model_file.codec.fields import (
    Field,
    Json,
    ReadContext,
    WriteContext,
    require_condition,
    require_type,
)

type TrustedTypes = Iterable[str | type] | None


class SkopsField(Field):
    """An object that is stored as an index into the list that skops serializes."""

    def write(self, value: Any, context: WriteContext) -> Json:
        context.skops_objects.append(value)
        return {"index": len(context.skops_objects) - 1}

    def read(self, data: Json, context: ReadContext) -> Any:
        index = require_type(data.get("index"), int)
        require_condition(
            0 <= index < len(context.skops_objects), "it refers to no object from skops"
        )
        return context.skops_objects[index]


def _get_qualified_name(type_or_name: Any) -> str:
    return (
        type_or_name
        if isinstance(type_or_name, str)
        else f"{type_or_name.__module__}.{type_or_name.__name__}"
    )


def _get_type_names(objects: list[Any]) -> set[str]:
    """Return the qualified names of the types of `objects`. Functions and types give their own."""
    return {
        _get_qualified_name(item if hasattr(item, "__qualname__") else type(item))
        for item in objects
    }


def _is_bagwood_name(name: str) -> bool:
    return name.startswith("bagwood.")


def _import_skops(names: Iterable[str]) -> Any:
    try:
        import skops.io
    except ImportError as error:
        raise ValueError(
            f"The model holds {', '.join(sorted(names))}, which only skops can store. "
            "Install it with: pip install 'bagwood[skops]'"
        ) from error
    return skops.io


def dump_skops_objects(objects: list[Any]) -> tuple[bytes, list[str]]:
    """Return `objects` serialized with skops, and the type names that `load` must trust."""
    names = _get_type_names(objects)
    skops = _import_skops(names)
    try:
        content = skops.dumps(objects)
        untrusted_names = set(skops.get_untrusted_types(data=content))
    except Exception as error:
        raise TypeError(f"skops can't store {', '.join(sorted(names))}: {error}") from error
    if any(map(_is_bagwood_name, untrusted_names)):
        raise TypeError(
            f"A bagwood model is inside one of {', '.join(sorted(names))}, where loading could not "
            "check it. Only a Pipeline or another bagwood model may hold one."
        )
    return content, sorted(names | untrusted_names)


def check_trust(names: list[str], trusted: TrustedTypes) -> None:
    """Raise ValueError unless every type in `names` is in `trusted`.

    This includes scikit-learn's types, because nothing validates the indices in their arrays.
    """
    if untrusted := sorted(set(names) - set(map(_get_qualified_name, trusted or ()))):
        raise ValueError(
            "it holds objects that bagwood can't check. If you trust the file's author and "
            f"these types, load it with trusted={untrusted}, or give the command --trust for each"
        )


def load_skops_objects(content: bytes, names: list[str]) -> list[Any]:
    require_condition(
        not any(map(_is_bagwood_name, names)), "it asks skops to build bagwood's own objects"
    )
    skops = _import_skops(names)
    try:
        objects = skops.loads(content, trusted=names)
    except Exception as error:
        raise ValueError(f"skops can't load {', '.join(names)} ({error})") from error
    require_condition(
        type(objects) is list and _get_type_names(objects) <= set(names),
        "it holds types that it doesn't list",
    )
    return objects
