"""Python types as JSON Schema, with no references, which some providers don't follow."""

import dataclasses
import inspect
import math
import typing
from collections import abc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin
from uuid import UUID

import attrs

from pipeflow.functions.pydantic_types import Schema, Validator, is_field, is_pydantic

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
    # From a pydantic `Field`: its name in JSON, and the default, which Python would not fill in.
    alias: str | None = None
    make_default: Callable[[], Any] | None = None

    @property
    def key(self) -> str:
        return self.alias or self.name


def field_of(name: str, kind: Any, default: Any, description: str = "") -> Field:
    """`default` is `inspect.Parameter.empty` if there is none."""
    if is_field(default):
        kind, default = Annotated[kind, default], inspect.Parameter.empty
    is_required = default is inspect.Parameter.empty
    if not any(map(is_field, getattr(kind, "__metadata__", ()))):
        return Field(name, kind, is_required, default, description)
    validator, _ = validator_for(kind, name)
    make_default = validator.default if is_required and not validator.is_required else None
    is_required &= validator.is_required
    return Field(name, kind, is_required, default, description, validator.alias, make_default)


def validator_for(kind: Any, path: str = "") -> tuple[Validator, Any]:
    """For a type that `is_pydantic`, with any type inside it that is not pydantic's to read.

    It knows no attrs classes, so of those and their like it checks only the limits put on them.
    """
    inner = None
    if get_origin(kind) is Annotated and _holds_record(bare(kind)):
        inner, bases = bare(kind), (base_of(bare(each)) for each in alternatives(kind))
        outline = (each if each in (*ARRAYS, *MAPPINGS, NoneType) else Any for each in bases)
        kind = Annotated[Union[*outline], *kind.__metadata__]
    with _about(path):
        return Validator(kind), inner


def _holds_record(kind: Any) -> bool:
    return (is_record(kind) and not is_pydantic(kind)) or any(map(_holds_record, get_args(kind)))


@contextmanager
def _about(path: str) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise TypeError(f"the type of {path!r} won't do: {error}") from error


def annotated(kind: Any) -> Any:
    """Without the wrappers that make no difference to a value, but for one `Annotated`."""
    if get_origin(kind) is Annotated:
        inner = annotated(kind.__origin__)
        return kind if inner is kind.__origin__ else Annotated[inner, *kind.__metadata__]
    if get_origin(kind) in (Required, NotRequired):
        return annotated(get_args(kind)[0])
    if isinstance(kind, typing.NewType):
        return annotated(kind.__supertype__)
    return annotated(kind.__value__) if type(kind).__name__ == "TypeAliasType" else kind


def bare(kind: Any) -> Any:
    return kind.__origin__ if get_origin(kind := annotated(kind)) is Annotated else kind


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
        field_of(name, hints.get(name, Any), each.default)
        for name, each in inspect.signature(record).parameters.items()
    ]


def object_schema(fields: Iterable[Field], path: str = "", within: tuple[Any, ...] = ()) -> Schema:
    properties = {}
    for each in fields:
        schema = properties[each.key] = schema_of(each.kind, path + each.name, within)
        if each.description and get_origin(each.kind) is Annotated:
            schema.setdefault("description", each.description)
        elif each.description:  # a model's docstring says what it is, and this what it is for
            schema["description"] = f"{each.description} {schema.get('description', '')}".strip()
        default = each.default.value if isinstance(each.default, Enum) else each.default
        if type(default) in (str, int, bool) or (type(default) is float and math.isfinite(default)):
            schema["default"] = default
    required = [each.key for each in fields if each.is_required]
    return {"type": "object", "properties": properties} | (
        {"required": required} if required else {}
    )


def schema_of(kind: Any, path: str, within: tuple[Any, ...] = ()) -> Schema:
    """`path` names the parameter in errors, and `within` has the types that led here."""
    if kind in within:
        raise TypeError(f"the type of {path!r} contains itself")
    within, kind = (*within, kind), annotated(kind)
    if is_pydantic(kind):
        schema = _pydantic_schema(kind, path, within)
    else:
        schema = _bare_schema(bare(kind), path, within)
    if notes := [each for each in getattr(kind, "__metadata__", ()) if isinstance(each, str)]:
        schema["description"] = " ".join(notes)
    return schema


def _pydantic_schema(kind: Any, path: str, within: tuple[Any, ...]) -> Schema:
    validator, inner = validator_for(kind, path)
    with _about(path):
        schema = validator.schema
    return schema if inner is None else _with_limits(schema_of(inner, path, within), schema)


def _with_limits(schema: Schema, outline: Schema) -> Schema:
    if len(members := schema.get("anyOf", ())) == len(outline.get("anyOf", ())) > 0:
        schema["anyOf"] = list(map(_with_limits, members, outline["anyOf"]))
    return outline | schema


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
