"""Derives a tool's schema from a typed function, and reads a call's arguments by it."""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import docstring_parser
import msgspec
from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.alias_generators import to_snake
from pydantic.json_schema import GenerateJsonSchema

from hal_engine.core.errors import ConfigError
from hal_engine.core.text import JsonObject
from hal_engine.core.tool import ToolContext
from hal_engine.tools.problems import describe


class _WithoutTitles(GenerateJsonSchema):
    """Titles repeat the names, and cost tokens on every call."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def default_schema(self, schema: Any) -> dict[str, Any]:
        """JSON has no infinity, so a request that held such a default could not be sent."""
        described = super().default_schema(schema)
        if isinstance(default := described.get("default"), float) and not math.isfinite(default):
            del described["default"]
        return described


def _declaration(function: Callable[..., object]) -> tuple[Callable[..., object], set[str]]:
    """What names and documents a callable, and the parameters that partials have already filled."""
    filled: set[str] = set()
    while isinstance(function, partial):
        filled.update(function.keywords)
        function = function.func
    return function, filled


def _hints(parameters: list[inspect.Parameter], code: Callable[..., object]) -> dict[str, Any]:
    """Of these parameters alone: another annotation may name a type that only a type checker imports."""
    annotations = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    names = getattr(code, "__globals__", None) or getattr(inspect.getmodule(code), "__dict__", {})
    return get_type_hints(SimpleNamespace(__annotations__=annotations), names, include_extras=True)


def _merge_defaults(given: object, complete: object) -> object:
    """The given value, with the keys that only the meant one has, at any depth."""
    if isinstance(given, dict) and isinstance(complete, dict):
        return complete | {key: _merge_defaults(value, complete.get(key)) for key, value in given.items()}
    if isinstance(given, list) and isinstance(complete, list) and len(given) == len(complete):
        return [*map(_merge_defaults, given, complete)]
    return given


class Signature:
    """A typed function, seen as a tool."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        self._context_names: list[str] = []
        declared, filled = _declaration(function)
        self.name: str = getattr(declared, "__name__", None) or to_snake(type(declared).__name__)
        code = inspect.unwrap(declared)
        code = code if inspect.isroutine(code) or inspect.isclass(code) else type(code).__call__
        if inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code):
            raise ConfigError(
                f"Tool {self.name}: return a result, and use context.progress() in place of yield."
            )
        is_object = not hasattr(declared, "__name__")
        documented = code if is_object and code.__doc__ else declared
        docstring = docstring_parser.parse(inspect.getdoc(documented) or "")
        self.description = (docstring.description or "").strip()
        try:
            parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in filled]
            descriptions = {param.arg_name: param.description for param in docstring.params}
            fields = self._fields(parameters, _hints(parameters, code), descriptions)
            self._model = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
            self.schema = self._model.model_json_schema(schema_generator=_WithoutTitles)
        except (PydanticUserError, NameError, TypeError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise ConfigError(f"Tool {self.name}: no schema can be derived: {cause}") from None
        del self.schema["title"]

    def _fields(
        self, parameters: list[inspect.Parameter], hints: dict[str, Any], descriptions: dict[str, str | None]
    ) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for parameter in parameters:
            name = parameter.name
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"{parameter} cannot be passed by name")
            if name not in hints:
                raise TypeError(f"{name} needs a type annotation")
            if any(ToolContext in (hint, get_origin(hint)) for hint in (hints[name], *get_args(hints[name]))):
                self._context_names.append(name)
                continue
            described: dict[str, Any] = {"description": descriptions[name]} if descriptions.get(name) else {}
            default = ... if parameter.default is parameter.empty else parameter.default
            # The prefix lets a parameter share its name with an attribute of BaseModel, such as `json`.
            fields[f"argument_{name}"] = (Annotated[hints[name], Field(alias=name, **described)], default)
        return fields

    def _parse(self, arguments: JsonObject) -> dict[str, object]:
        parsed = self._model.model_validate_json(msgspec.json.encode(arguments))
        return {name.removeprefix("argument_"): value for name, value in parsed}

    def check(self, arguments: JsonObject) -> str | None:
        try:
            self._parse(arguments)
        except ValidationError as error:
            return describe(error)
        return None

    def interpret(self, arguments: JsonObject) -> JsonObject:
        parsed = self._model.model_validate_json(msgspec.json.encode(arguments))
        return dict(parsed.model_dump(mode="json", by_alias=True, warnings=False, fallback=str))

    def with_defaults(self, arguments: JsonObject) -> JsonObject:
        """Add every default that JSON can express exactly. The arguments that were given stay as they are."""
        parsed = self._model.model_validate_json(msgspec.json.encode(arguments))
        for name, value in parsed.model_dump(
            mode="json", by_alias=True, warnings=False, fallback=str
        ).items():
            completed = arguments | {name: _merge_defaults(arguments.get(name, value), value)}
            with suppress(ValueError):
                if self._parse(completed)[name] == getattr(parsed, f"argument_{name}"):
                    arguments = completed
        return arguments

    def bind(self, arguments: JsonObject, context: ToolContext) -> Callable[[], object]:
        return partial(
            self._function, **self._parse(arguments), **dict.fromkeys(self._context_names, context)
        )
