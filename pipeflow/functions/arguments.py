"""Turns a model's JSON into a function's types. Nothing is coerced: "false" is not a boolean."""

import json
import logging
import math
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from functools import lru_cache
from types import NoneType
from typing import Any, get_args
from uuid import UUID

from cattrs import BaseConverter

from pipeflow.functions import schemas
from pipeflow.functions.schemas import Field, alternatives, bare, base_of, choices_of
from pipeflow.functions.tools import ToolError

# However much is wrong with a call, its error result stays short.
MOST_PROBLEMS = 5


class _UnfitError(Exception):
    """Each problem is a path within the value, and what is wrong there."""

    def __init__(self, problem: str = "", *, inside: Iterable[tuple[str, str]] = ()) -> None:
        self.problems = [("", problem)] if problem else list(inside)


def checked_arguments(
    arguments: dict[str, Any], fields: Collection[Field], others: Any, reserved: Collection[str]
) -> dict[str, Any]:
    if others is not None:
        names = arguments.keys() - reserved - {each.name for each in fields}
        fields = [*fields, *(Field(name, others, False) for name in arguments if name in names)]
    try:
        return _fields(arguments, fields)
    except _UnfitError as error:
        told = [f"{path[1:101]} {problem}" for path, problem in error.problems[:MOST_PROBLEMS]]
        raise ToolError(f"Bad arguments, so it did not run: {'; '.join(told)}.") from None


def _structure(value: Any, kind: Any) -> Any:
    return _hook_for(kind := bare(kind))(value, kind)


@lru_cache(maxsize=1024)  # cattrs's own cache has no limit, and each call may make new types
def _hook_for(kind: Any) -> Callable[[Any, Any], Any]:
    if choices_of(kind):  # cattrs would take an enum of strings for a string
        return _choice
    return _converter.get_structure_hook(kind, cache_result=False)


def _each(parts: Iterable[tuple[str, Any, Any]], *problems: tuple[str, str]) -> list[Any]:
    """Structure each (path, value, type), or raise their problems together with those given."""
    results, found = [], list(problems)
    for path, value, kind in parts:
        try:
            results.append(_structure(value, kind))
        except _UnfitError as error:
            found += [(path + rest, problem) for rest, problem in error.problems]
    if found:
        raise _UnfitError(inside=found)
    return results


def _fields(value: Any, fields: Collection[Field]) -> dict[str, Any]:
    kinds = {each.name: each.kind for each in fields}
    given = [name for name in _exactly(value, dict, "an object") if name in kinds]
    missing = [each.name for each in fields if each.is_required and each.name not in value]
    results = _each(
        ((f".{name}", value[name], kinds[name]) for name in given),
        *((f".{name}", "is missing") for name in missing),
        *((f".{name}", "is unknown") for name in value if name not in kinds),
    )
    return dict(zip(given, results, strict=True))


def _record(value: Any, kind: Any) -> Any:
    fields = _fields(value, schemas.fields_of(kind))
    try:
        return kind(**fields)
    except ToolError as error:
        raise _UnfitError(f"was refused: {error}") from None
    except (TypeError, ValueError):  # from a validator, whose text was not meant for the model
        logging.getLogger("pipeflow").warning("%s refused a value", kind.__name__, exc_info=True)
        raise _UnfitError("has a value that is not allowed") from None


def _array(value: Any, kind: Any) -> Any:
    count = len(_exactly(value, list, "an array"))
    kinds = schemas.places_of(kind) or (get_args(kind) or (Any,))[:1] * count
    if len(kinds) != count:
        raise _UnfitError(f"must have {len(kinds)} items")
    items = _each((f"[{at}]", item, kinds[at]) for at, item in enumerate(value))
    return schemas.ARRAYS[base_of(kind)](items)


def _mapping(value: Any, kind: Any) -> Any:
    keys, items = get_args(kind) or (str, Any)
    names = _each((f"'s key {key!r}", key, keys) for key in _exactly(value, dict, "an object"))
    values = _each((f".{key}", item, items) for key, item in value.items())
    return dict(zip(names, values, strict=True))


def _choice(value: Any, kind: Any) -> Any:
    for written, choice in choices_of(kind):
        if written == value and isinstance(written, bool) == isinstance(value, bool):
            return choice
    options = (json.dumps(written, ensure_ascii=False) for written, _ in choices_of(kind))
    raise _UnfitError(f"must be one of {', '.join(options)}")


def _union(value: Any, kind: Any) -> Any:
    failures = []
    # The types that take most go last, so that `str | date` can give a date.
    for member in sorted(alternatives(kind), key=lambda each: bare(each) in (str, float, Any)):
        try:
            return _structure(value, member)
        except _UnfitError as error:
            failures.append(error.problems)
    if close := [each for each in failures if each[0][0] or not each[0][1].startswith("must be")]:
        closest = min(close, key=len)  # it has the shape of this member
        raise _UnfitError(inside=closest)
    raise _UnfitError(
        " or ".join(problems[0][1] for problems in failures).replace("or must be", "or")
    )


def _exactly(value: Any, kind: type, expected: str) -> Any:
    if type(value) is not kind:
        raise _UnfitError(f"must be {expected}")
    return value


def _scalar(expected: str, types: tuple[type, ...], convert: Callable[[Any], Any]) -> Any:
    def structure(value: Any, _: Any) -> Any:
        if type(value) in types:
            with suppress(ValueError, ArithmeticError):
                return convert(value)
        raise _UnfitError(f"must be {expected}")

    return structure


def _only_if(is_fine: bool, value: Any) -> Any:
    if not is_fine:
        raise ValueError
    return value


def _finite(number: float | Decimal) -> Any:
    return _only_if(math.isfinite(number), number)


_converter = BaseConverter()
for _kind, _hook in {
    str: _scalar("a string", (str,), str),
    bool: _scalar("true or false", (bool,), bool),
    NoneType: _scalar("null", (NoneType,), lambda _: None),
    int: _scalar("an integer", (int, float), lambda n: _only_if(n == int(n), int(n))),
    float: _scalar("a number", (int, float), lambda n: _finite(float(n))),
    Decimal: _scalar("a number", (int, float, str), lambda n: _finite(Decimal(str(n)))),
    UUID: _scalar("a UUID", (str,), UUID),
    date: _scalar("a date, as YYYY-MM-DD", (str,), date.fromisoformat),
    time: _scalar("a time, as HH:MM:SS", (str,), time.fromisoformat),
    datetime: _scalar(
        "a date and time, as YYYY-MM-DDTHH:MM:SS",
        (str,),
        lambda text: datetime.fromisoformat(_only_if(":" in text, text)),  # or it is midnight
    ),
}.items():
    _converter.register_structure_hook(_kind, _hook)
_converter.register_structure_hook_func(lambda kind: kind is object, lambda value, _: value)
_converter.register_structure_hook_func(lambda kind: len(alternatives(kind)) > 1, _union)
_converter.register_structure_hook_func(lambda kind: base_of(kind) in schemas.ARRAYS, _array)
_converter.register_structure_hook_func(lambda kind: base_of(kind) in schemas.MAPPINGS, _mapping)
_converter.register_structure_hook_func(schemas.is_record, _record)
