"""Has pydantic describe and check its own types. Only the application ever imports it."""

import json
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Annotated, Any, get_args, get_origin

Schema = dict[str, Any]

_PACKAGES = {"pydantic", "pydantic_core", "annotated_types"}
_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames", "contentSchema", "not")
_SEVERAL_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems")
_NAMED_SCHEMAS = ("properties", "patternProperties")


def is_pydantic(kind: Any) -> bool:
    """Whether it is a model or one of pydantic's types, or has a limit or a `Field` on it."""
    if get_origin(kind) is Annotated:
        return any(map(_is_pydantics, get_args(kind)))
    return _is_pydantics(get_origin(kind) or kind)


def _modules_of(*things: Any) -> Iterator[str]:
    """Where each class, or the class of each object, and its bases come from."""
    for thing in things:
        kind = thing if isinstance(thing, type) else type(thing)
        yield from (each.__module__ for each in kind.__mro__)


def _is_pydantics(thing: Any) -> bool:
    if any(name.partition(".")[0] in _PACKAGES for name in _modules_of(thing)):
        return True
    kind = thing if isinstance(thing, type) else type(thing)
    has_hook = hasattr(kind, "__get_pydantic_core_schema__")
    return is_model(kind) or (has_hook and "pydantic" in sys.modules)


@lru_cache(maxsize=256)
def is_model(kind: type) -> bool:
    """A `BaseModel`, or one of pydantic's dataclasses."""
    return hasattr(kind, "__pydantic_decorators__")


def is_field(value: Any) -> bool:
    names = (each.__name__ for each in type(value).__mro__)
    return "FieldInfo" in names and _is_pydantics(value)


class Validator:
    """A model with `kind` as its one field: only there does all of a `Field` take effect."""

    def __init__(self, kind: Any) -> None:
        pydantic = sys.modules.get("pydantic")
        is_old = any(name.startswith("pydantic.v1") for name in _modules_of(kind, *get_args(kind)))
        if pydantic is None or is_old or not hasattr(pydantic, "TypeAdapter"):
            raise TypeError("only pydantic 2 can check it, and only once it is imported")
        try:
            body = {"__annotations__": {"it": kind}, "__module__": __name__}
            model: Any = type("Argument", (pydantic.BaseModel,), body)
        except (TypeError, RuntimeError) as error:
            raise TypeError(str(error).partition("\n")[0]) from error
        self._model, field = model, model.model_fields["it"]
        self.is_required: bool = field.is_required()
        self.alias: str | None = field.validation_alias or field.alias
        if not isinstance(self.alias, str | None):
            raise TypeError("a parameter's alias must be one name")

    def default(self) -> Any:
        return vars(self._model())["it"]

    @cached_property
    def schema(self) -> Schema:
        try:
            whole = self._model.model_json_schema()
        except (TypeError, RuntimeError) as error:
            raise TypeError(str(error).partition("\n")[0]) from error
        if not whole["properties"]:
            raise TypeError("it has no schema")
        plain: Schema = _plain(*whole["properties"].values(), definitions=whole.get("$defs", {}))
        return plain

    def from_json(self, value: Any) -> Any:
        """Raises pydantic's `ValidationError`, which is a `ValueError`."""
        return vars(self._model.model_validate_json(json.dumps({self.alias or "it": value})))["it"]

    def from_python(self, value: Any) -> Any:
        return vars(self._model.model_validate({self.alias or "it": value}))["it"]


def _plain(schema: Any, *, definitions: Mapping[str, Schema], within: tuple[str, ...] = ()) -> Any:
    """Without references and titles, and in the keywords that providers agree on."""
    if not isinstance(schema, dict):
        return schema

    def plain(part: Any, *entered: str) -> Any:
        return _plain(part, definitions=definitions, within=(*within, *entered))

    result: Schema = {}
    if name := schema.get("$ref", "").rpartition("/")[2]:
        if name in within:
            raise TypeError("it contains itself")
        result = plain(definitions[name], name)
    for keyword, value in schema.items():
        if keyword in _ONE_SCHEMA:
            result[keyword] = plain(value)
        elif keyword in _SEVERAL_SCHEMAS:
            result["anyOf" if keyword == "oneOf" else keyword] = [plain(each) for each in value]
        elif keyword in _NAMED_SCHEMAS:
            result[keyword] = {key: plain(each) for key, each in value.items()}
        elif keyword == "const":
            result["enum"] = [value]
        elif keyword not in ("$ref", "title", "discriminator"):
            result[keyword] = value
    if result.get("type") == "array":
        result.setdefault("items", {})  # OpenAI rejects an array without it
    return result


def dumped(model: Any) -> Any:
    """As its own serializers write it."""
    kind: type = type(model)
    adapter = _adapter_for(kind)
    try:
        return adapter.dump_python(model, mode="json", by_alias=False)
    except ValueError:  # it holds an object that pydantic has no JSON for
        return adapter.dump_python(model, by_alias=False)


@lru_cache(maxsize=256)
def _adapter_for(kind: type) -> Any:
    return sys.modules["pydantic"].TypeAdapter(kind)
