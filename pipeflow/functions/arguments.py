"""Turns a model's JSON into a function's types. Nothing is coerced: "false" is not a boolean.

Each type is read once, into a function that checks a value.
"""

import json
import logging
import math
from collections.abc import Callable, Collection, Iterable
from datetime import date, datetime, time
from decimal import Decimal
from functools import partial
from itertools import count, repeat
from types import NoneType
from typing import Any, get_args
from uuid import UUID

from pipeflow.functions import schemas
from pipeflow.functions.pydantic_types import Schema, is_pydantic
from pipeflow.functions.schemas import Field, alternatives, bare, base_of, choices_of
from pipeflow.functions.tools import BAD_ARGUMENTS, ToolError

# However much is wrong with a call, its error result stays short.
MOST_PROBLEMS = 5

Check = Callable[[Any], Any]


class _UnfitError(Exception):
    """Each problem is a path within the value, and what is wrong there."""

    def __init__(self, problem: str = "", *, inside: Iterable[tuple[str, str]] = ()) -> None:
        self.problems = [("", problem)] if problem else list(inside)


def arguments_check(fields: Collection[Field], others: Any, reserved: Collection[str]) -> Check:
    """`others` is the type of any `**kwargs`, which take no name that is `reserved`."""
    check = _fields_check(fields, None if others is None else _check_for(others), reserved)

    def checked(arguments: dict[str, Any]) -> Any:
        try:
            return check(arguments)
        except _UnfitError as error:
            told = [f"{path[1:101]} {problem}" for path, problem in error.problems[:MOST_PROBLEMS]]
            raise ToolError(f"{BAD_ARGUMENTS}: {'; '.join(told)}.") from None

    return checked


def _check_for(kind: Any) -> Check:
    if is_pydantic(kind := schemas.annotated(kind)):
        validator, inner = schemas.validator_for(kind)
        if inner is None:
            return partial(_validated, _shape_check(validator.schema), validator.from_json)
        check = _check_for(inner)
        return lambda value: _validated(_unchecked, validator.from_python, check(value))
    base, parts = base_of(kind := bare(kind)), get_args(kind)
    if base in _SCALARS:
        return _SCALARS[base]
    if choices := choices_of(kind):
        return partial(_choice, choices)
    if len(members := alternatives(kind)) > 1:
        # The types that take most go last, so that `str | date` can give a date.
        in_order = sorted(members, key=lambda each: bare(each) in (str, float, Any))
        return partial(_union, [_check_for(each) for each in in_order])
    if places := schemas.places_of(kind):
        return partial(_tuple, [_check_for(each) for each in places])
    if base in schemas.ARRAYS:
        return partial(_array, schemas.ARRAYS[base], repeat(_check_for(parts[0] if parts else Any)))
    if base in schemas.MAPPINGS:
        return partial(_mapping, *map(_check_for, parts or (str, Any)))
    if schemas.is_record(kind):
        return partial(_record, kind, _fields_check(schemas.fields_of(kind)))
    return _unchecked  # `Any` and `object`: no other type has a schema


def _unchecked(value: Any) -> Any:
    return value


def _shape_check(schema: Schema | bool) -> Check:
    """Refuses what pydantic would coerce or drop: `true` for a number, or an unknown field."""
    if not isinstance(schema, dict):
        return _unchecked
    if "anyOf" in schema:
        return partial(_union, [_shape_check(each) for each in schema["anyOf"]])
    if "prefixItems" in schema and schema.get("minItems") == len(schema["prefixItems"]):
        return partial(_tuple, [_shape_check(each) for each in schema["prefixItems"]])
    if schema.get("type") == "array":
        return partial(_array, list, repeat(_shape_check(schema["items"])))
    if schema.get("type") == "object":
        checks = {key: _shape_check(each) for key, each in schema.get("properties", {}).items()}
        others = schema.get("additionalProperties", "properties" not in schema)
        return _object_check(
            checks, schema.get("required", ()), _shape_check(others) if others else None
        )
    if schema.get("format") == "date-time":
        return _SCALARS[datetime]
    kinds = (kind for kind, plain in schemas.SCALARS.items() if plain["type"] == schema.get("type"))
    return next(map(_SCALARS.get, kinds), None) or _unchecked


def _validated(check_shape: Check, validate: Check, value: Any) -> Any:
    check_shape(value)
    try:
        return validate(value)
    except ToolError as error:
        raise _UnfitError(f"was refused: {error}") from None
    except ValueError as error:
        found: Any = error  # pydantic's `ValidationError`
        raise _UnfitError(inside=map(_problem_in, found.errors()[:MOST_PROBLEMS])) from None


def _problem_in(error: dict[str, Any]) -> tuple[str, str]:
    path = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in error["loc"][1:])
    if isinstance(cause := error.get("ctx", {}).get("error"), Exception):
        return path, _not_allowed("A validator", cause)
    return path, f"was refused: {error['msg'][:200]}"


def _not_allowed(who: str, error: Exception) -> str:
    """A validator's text was not meant for the model."""
    logging.getLogger("pipeflow").warning("%s refused a value", who, exc_info=error)
    return "has a value that is not allowed"


def _each(path: str, parts: Iterable[tuple[Any, Any, Check]]) -> list[Any]:
    """Check each (key, value, check), or raise all their problems. A key goes into `path`."""
    results, found = [], []
    for key, value, check in parts:
        try:
            results.append(check(value))
        except _UnfitError as error:
            found += [(path.format(key) + rest, problem) for rest, problem in error.problems]
    if found:
        raise _UnfitError(inside=found)
    return results


def _fields_check(
    fields: Collection[Field], others: Check | None = None, reserved: Collection[str] = ()
) -> Check:
    checks = {each.key: _check_for(each.kind) for each in fields}
    required = [each.key for each in fields if each.is_required]
    names = {each.alias: each.name for each in fields if each.alias}
    defaults = {each.name: each.make_default for each in fields if each.make_default}
    check = _object_check(checks, required, others, {*reserved, *names.values()})

    def checked(value: Any) -> dict[str, Any]:
        given = {names.get(key, key): item for key, item in check(value).items()}
        return given | {name: make() for name, make in defaults.items() if name not in given}

    return checked if names or defaults else check


def _object_check(
    checks: dict[str, Check],
    required: Collection[str],
    others: Check | None,
    reserved: Collection[str] = (),
) -> Check:
    def checked(value: Any) -> dict[str, Any]:
        _exactly(value, dict, "an object")
        wrong = [(name, "is missing", _refuse) for name in required if name not in value]
        given = []
        for name, item in value.items():
            if check := checks.get(name, None if name in reserved else others):
                given.append((name, item, check))
            else:
                wrong.append((name, "is unknown", _refuse))
        return dict(zip(value, _each(".{}", [*wrong, *given]), strict=True))

    return checked


def _refuse(problem: Any) -> Any:
    raise _UnfitError(problem)


def _record(kind: type, check: Check, value: Any) -> Any:
    fields = check(value)
    try:
        return kind(**fields)
    except ToolError as error:
        raise _UnfitError(f"was refused: {error}") from None
    except (TypeError, ValueError) as error:
        raise _UnfitError(_not_allowed(kind.__name__, error)) from None


def _array(kind: type, checks: Iterable[Check], value: Any) -> Any:
    return kind(_each("[{}]", zip(count(), _exactly(value, list, "an array"), checks)))


def _tuple(checks: list[Check], value: Any) -> Any:
    if len(_exactly(value, list, "an array")) != len(checks):
        raise _UnfitError(f"must have {len(checks)} items")
    return _array(tuple, checks, value)


def _mapping(keys: Check, items: Check, value: Any) -> Any:
    names = _each("'s key {!r}", zip(_exactly(value, dict, "an object"), value, repeat(keys)))
    return dict(zip(names, _each(".{}", zip(value, value.values(), repeat(items))), strict=True))


def _choice(choices: list[tuple[Any, Any]], value: Any) -> Any:
    for written, choice in choices:
        if written == value and isinstance(written, bool) == isinstance(value, bool):
            return choice
    options = (json.dumps(written, ensure_ascii=False) for written, _ in choices)
    raise _UnfitError(f"must be one of {', '.join(options)}")


def _union(checks: list[Check], value: Any) -> Any:
    failures = []
    for check in checks:
        try:
            return check(value)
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


def _scalar(expected: str, types: tuple[type, ...], convert: Check) -> Check:
    def checked(value: Any) -> Any:
        try:
            if type(value) in types:
                return convert(value)
        except (ValueError, ArithmeticError):
            pass
        raise _UnfitError(f"must be {expected}")

    return checked


def _only_if(is_fine: bool, value: Any) -> Any:
    if not is_fine:
        raise ValueError
    return value


def _finite(number: float | Decimal) -> Any:
    return _only_if(math.isfinite(number), number)


_SCALARS: dict[type, Check] = {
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
}
