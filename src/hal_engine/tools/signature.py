"""Derives a tool's schema from a typed function, and reads a call's arguments by it."""

import inspect
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import msgspec
from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.alias_generators import to_snake
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticUndefined

from hal_engine.core.errors import ConfigError
from hal_engine.core.text import JsonObject
from hal_engine.core.tool import ToolContext
from hal_engine.tools.docstring import read_docstring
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


def _resolve(annotation: object, code: Callable[..., object]) -> Any:
    """One annotation as a type. It is resolved alone, since another may name a type that is not imported."""
    names = getattr(code, "__globals__", None) or getattr(inspect.getmodule(code), "__dict__", {})
    holder = SimpleNamespace(__annotations__={"value": annotation})
    try:
        return get_type_hints(holder, names, include_extras=True)["value"]
    except NameError as error:
        if re.search(r"\bToolContext\b", str(annotation)):  # It is in no schema, so its name is enough.
            return ToolContext
        raise NameError(f"{error}. Import or define it in the function's module, at run time") from None


def _annotated_texts(hint: object) -> Iterator[str]:
    """What the author wrote inside `Annotated`: plain text, a `Doc`, or a `Field` with a description."""
    if get_origin(hint) in (Union, UnionType):
        for member in get_args(hint):
            yield from _annotated_texts(member)
    elif get_origin(hint) is Annotated:
        for extra in get_args(hint)[1:]:
            text = getattr(extra, "documentation", None) or getattr(extra, "description", extra)
            if isinstance(text, str):
                yield inspect.cleandoc(text)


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
        try:
            signature = inspect.signature(function)
            self.description, descriptions = read_docstring(
                inspect.getdoc(documented) or "", {*signature.parameters, *filled}
            )
            with suppress(Exception):  # The type of the result is in no schema, so it need not resolve.
                for text in _annotated_texts(_resolve(signature.return_annotation, code)):
                    self.description = f"{self.description}\n\nReturns: {text}".strip()
            parameters = [p for p in signature.parameters.values() if p.name not in filled]
            fields = self._fields(parameters, code, descriptions)
            config = ConfigDict(extra="forbid", defer_build=True)
            self._model = create_model("Arguments", __config__=config, **fields)
            # This is for nested types. Set any earlier, it makes pydantic search the stack for our source.
            self._model.model_config["use_attribute_docstrings"] = True
            self._model.model_rebuild()
            self.schema = self._model.model_json_schema(schema_generator=_WithoutTitles)
        except (PydanticUserError, NameError, TypeError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise ConfigError(f"Tool {self.name}: no schema can be derived: {cause}") from None
        del self.schema["title"]

    def _fields(
        self, parameters: list[inspect.Parameter], code: Callable[..., object], descriptions: dict[str, str]
    ) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for parameter in parameters:
            name = parameter.name
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"{parameter} cannot be passed by name")
            if parameter.annotation is parameter.empty:
                raise TypeError(f"{name} needs a type annotation")
            hint = _resolve(parameter.annotation, code)
            if any(ToolContext in (each, get_origin(each)) for each in (hint, *get_args(hint))):
                self._context_names.append(name)
                continue
            default = ... if parameter.default is parameter.empty else parameter.default
            texts = [*_annotated_texts(hint), descriptions.get(name)]
            if isinstance(default, FieldInfo):
                texts.append(default.description)
                hint, default = Annotated[hint, default], PydanticUndefined
            description = "\n".join(dict.fromkeys(filter(None, texts))) or None
            # The prefix lets a parameter share its name with an attribute of BaseModel, such as `json`.
            fields[f"argument_{name}"] = (
                Annotated[hint, Field(alias=name, description=description)],
                default,
            )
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
