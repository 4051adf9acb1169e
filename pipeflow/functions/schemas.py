"""Python types as JSON Schema, with no references, which some providers don't follow."""

import dataclasses
import inspect
import math
import typing
from collections import abc
from collections.abc import Iterable
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin
from uuid import UUID

import attrs

Schema = dict[str, Any]

SCALARS: dict[type, Schema] = {
    str: {"type": "string"},
    int: {"type": "integer"},
    float: {"type": "number"},
    bool: {"type": "boolean"},
    NoneType: {"type": "null"},
    Decimal: {"type": "number"},
    date: {"type": "string", "format": "date"},
    time: {"type": "string", "format": "time"},
    datetime: {"type": "string", "format": "date-time"},
    UUID: {"type": "string", "format": "uuid"},
}
# Each type that is a JSON array, and the class that its value gets.
ARRAYS: dict[type, type] = {
    **{kind: kind for kind in (list, tuple, set, frozenset)},
    **dict.fromkeys((abc.Sequence, abc.Collection, abc.Iterable), list),
    abc.Set: frozenset,
}
MAPPINGS = (dict, abc.Mapping)


@attrs.frozen
class Field:
    """A function's parameter, or a field of an attrs class, a dataclass or a TypedDict."""

    name: str
    kind: Any
    is_required: bool
    default: Any = None
    description: str = ""


def bare(kind: Any) -> Any:
    """Without the wrappers that make no difference to a value."""
    if get_origin(kind) in (Annotated, Required, NotRequired):
        return bare(get_args(kind)[0])
    if isinstance(kind, typing.NewType):
        return bare(kind.__supertype__)
    return bare(kind.__value__) if type(kind).__name__ == "TypeAliasType" else kind


def base_of(kind: Any) -> Any:
    return get_origin(kind) or kind


def alternatives(kind: Any) -> tuple[Any, ...]:
    kind = bare(kind)
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def choices_of(kind: Any) -> list[tuple[Any, Any]]:
    """Each value of a Literal or an Enum, in JSON and in Python. Other types have none."""
    is_enum = isinstance(kind, type) and issubclass(kind, Enum)
    members = list(kind) if is_enum else get_args(kind) if get_origin(kind) is Literal else ()
    return [(each.value if isinstance(each, Enum) else each, each) for each in members]


def places_of(kind: Any) -> tuple[Any, ...]:
    """The item types of a tuple with a fixed length. Other types have none."""
    return get_args(kind) if get_origin(kind) is tuple and ... not in get_args(kind) else ()


def is_record(kind: Any) -> bool:
    return isinstance(kind, type) and (
        attrs.has(kind) or dataclasses.is_dataclass(kind) or hasattr(kind, "__required_keys__")
    )


@lru_cache(maxsize=256)
def fields_of(record: Any) -> list[Field]:
    hints = typing.get_type_hints(record, include_extras=True)
    if issubclass(record, dict):
        # `__required_keys__` can't see these two marks in an annotation that is a string.
        marks = {Required: True, NotRequired: False}
        return [
            Field(name, kind, marks.get(get_origin(kind), name in record.__required_keys__))
            for name, kind in hints.items()
        ]
    if attrs.has(record):
        hints = {
            each.alias: hints.get(each.name, each.type or Any) for each in attrs.fields(record)
        }
    return [
        Field(name, hints.get(name, Any), each.default is each.empty, each.default)
        for name, each in inspect.signature(record).parameters.items()
    ]


def object_schema(fields: Iterable[Field], path: str = "", within: tuple[Any, ...] = ()) -> Schema:
    properties = {}
    for each in fields:
        schema = properties[each.name] = schema_of(each.kind, path + each.name, within)
        if each.description:
            schema.setdefault("description", each.description)
        default = each.default.value if isinstance(each.default, Enum) else each.default
        if type(default) in (str, int, bool) or (type(default) is float and math.isfinite(default)):
            schema["default"] = default
    required = [each.name for each in fields if each.is_required]
    return {"type": "object", "properties": properties} | (
        {"required": required} if required else {}
    )


def schema_of(kind: Any, path: str, within: tuple[Any, ...] = ()) -> Schema:
    """`path` names the parameter in errors, and `within` has the types that led here."""
    if kind in within:
        raise TypeError(f"the type of {path!r} contains itself")
    schema = _bare_schema(bare(kind), path, (*within, kind))
    if get_origin(kind) in (Required, NotRequired):
        kind = get_args(kind)[0]
    if notes := [each for each in getattr(kind, "__metadata__", ()) if isinstance(each, str)]:
        schema["description"] = " ".join(notes)
    return schema


def _bare_schema(kind: Any, path: str, within: tuple[Any, ...]) -> Schema:
    def of(part: Any) -> Schema:
        return schema_of(part, path, within)

    base, parts = base_of(kind), get_args(kind)
    if kind in (Any, object):
        return {}
    if base in SCALARS:
        return dict(SCALARS[base])
    if len(members := alternatives(kind)) > 1:
        return {"anyOf": [of(each) for each in members]}
    if values := [value for value, _ in choices_of(kind)]:
        if (types := {type(each) for each in values}) <= {str, int, float, bool, NoneType}:
            return (SCALARS[types.pop()] if len(types) == 1 else {}) | {"enum": values}
    elif places := [of(each) for each in places_of(kind)]:
        # `items` too, because OpenAI rejects an array without it.
        is_uniform = all(each == places[0] for each in places)
        items = {"items": places[0]} if is_uniform else {"prefixItems": places, "items": {}}
        return {"type": "array", **items, "minItems": len(places), "maxItems": len(places)}
    elif base in ARRAYS:
        item = parts[0] if parts else Any
        if issubclass(ARRAYS[base], abc.Set) and base_of(bare(item)).__hash__ is None:
            raise TypeError(f"the items of {path!r} can't be in a set: use a list")
        return {"type": "array", "items": of(item)}
    elif base in MAPPINGS:
        keys, items = map(of, parts or (str, Any))
        if keys.get("type", "string") != "string":
            raise TypeError(f"the keys of {path!r} must be strings, as they are in JSON")
        names = {"propertyNames": keys} if "enum" in keys else {}
        return {"type": "object", **names, "additionalProperties": items or True}
    elif is_record(kind):
        try:
            return object_schema(fields_of(kind), f"{path}.", within)
        except NameError as error:
            raise TypeError(f"a type inside {path!r} can't be found: {error}") from None
    raise TypeError(
        f"{path!r} is of type {inspect.formatannotation(kind)}, which a model can't write in JSON. "
        "Change the type, or fix its value with functools.partial"
    )
