"""Reads a call's arguments by the tool's schema, where a model sent the right content in the wrong shape.

Sending such a call back would cost another model call, and small models repeat the mistake. Only what has one
clear meaning is read, and the result is validated like any other arguments.
"""

import ast
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from hal_engine.core.text import MAX_JSON_DEPTH, JsonObject, parse_json

_WRAPPERS = ("arguments", "args", "input", "kwargs", "parameters", "params", "properties")
"""The keys under which models nest the arguments, having seen them in the description of a tool."""

_WORDS_FOR_NOTHING = ("", "null", "none", "undefined")
_MAX_LITERAL_CHARS = 20_000
_TYPE_NAMES: dict[type, set[str]] = {
    dict: {"object"},
    list: {"array"},
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    type(None): {"null"},
}


def read_arguments(
    given: JsonObject, schema: JsonObject, check: Callable[[JsonObject], str | None]
) -> JsonObject:
    """The arguments as the model meant them. Those that pass `check` are returned as they are."""

    def is_valid(arguments: JsonObject) -> bool:
        # A validator of the tool's own may raise at a shape that it never expected.
        with suppress(Exception):
            return check(arguments) is None
        return False

    if is_valid(given):
        return given
    reader = _Reader(schema)
    meant = reader.read(reader.at_right_level(given), schema)
    if not isinstance(meant, dict):
        return given
    # The tool's own validators may accept more than its schema says, and then they decide the meaning.
    for name in schema.get("properties", ()):
        if name in given and meant.get(name, ...) != given[name]:
            restored = meant | {name: given[name]}
            meant = restored if is_valid(restored) else meant
    return meant


class _Reader:
    def __init__(self, root: JsonObject) -> None:
        self._root = root

    def at_right_level(self, given: JsonObject) -> Any:
        """Unwrap arguments that are nested too deep, or wrap the fields of a tool's only parameter."""
        properties = self._properties(self._root)
        if not given or given.keys() & properties.keys():
            return given
        if len(given) == 1 and (key := next(iter(given))) in _WRAPPERS:
            return given[key]
        if len(properties) == 1:
            ((name, schema),) = properties.items()
            if given.keys() <= self._properties(schema).keys():
                return {name: given}
        return given

    def read(self, value: Any, schema: object, depth: int = MAX_JSON_DEPTH) -> Any:
        """The first reading of the value that the schema allows, or else the value itself."""
        choices = list(self._choices(schema))
        for reading in _readings(value, choices) if depth else ():
            fitting = [choice for choice in choices if _fits(reading, choice)]
            if fitting and isinstance(reading, dict):
                return self._read_object(reading, fitting, depth - 1)
            if fitting and isinstance(reading, list):
                leading, others = fitting[0].get("prefixItems", ()), fitting[0].get("items")
                return [
                    self.read(item, leading[index] if index < len(leading) else others, depth - 1)
                    for index, item in enumerate(reading)
                ]
            if fitting:
                return reading
        return value

    def _read_object(self, given: JsonObject, choices: list[JsonObject], depth: int) -> JsonObject:
        schema = max(choices, key=lambda choice: len(given.keys() & choice.get("properties", {}).keys()))
        properties = schema.get("properties", {})
        missing = {_letters(name): name for name in properties if name not in given}
        meant = {}
        for key, value in given.items():
            name = key if key in properties else missing.pop(_letters(key), key)
            described = properties.get(name, schema.get("additionalProperties"))
            is_optional = name in properties and name not in schema.get("required", ())
            if name == "" and not value:  # Some models cannot write an object without a key.
                continue
            if is_optional and _is_nothing(value) and not self._allows(value, described):
                continue
            meant[name] = self.read(value, described, depth)
        return meant

    def _allows(self, value: object, schema: object) -> bool:
        return any(_fits(value, choice) for choice in self._choices(schema))

    def _properties(self, schema: object) -> JsonObject:
        choices = self._choices(schema)
        return {name: each for choice in choices for name, each in choice.get("properties", {}).items()}

    def _choices(self, schema: object, followed: tuple[str, ...] = ()) -> Iterator[JsonObject]:
        """The alternatives that a schema offers, with references followed."""
        if not isinstance(schema, dict):
            yield {}
        elif reference := schema.get("$ref"):
            if reference not in followed:
                yield from self._choices(self._look_up(reference), (*followed, reference))
        elif "properties" not in schema and (inner := _alternatives(schema)):
            for each in inner:
                yield from self._choices(each, followed)
        else:
            yield schema

    def _look_up(self, reference: str) -> object:
        found: object = self._root
        for key in reference.split("/")[1:]:
            found = found.get(key) if isinstance(found, dict) else None
        return found


def _alternatives(schema: JsonObject) -> list[object]:
    """An `allOf` with one member is how older generators put a description beside a reference."""
    combined = schema.get("allOf", [])
    return list(schema.get("anyOf") or schema.get("oneOf") or (combined if len(combined) == 1 else ()))


def _readings(value: Any, choices: list[JsonObject]) -> Iterator[Any]:
    """What a value may mean, the plainest meaning first."""
    yield value
    if isinstance(value, str):
        options = [option for choice in choices for option in choice.get("enum", ())]
        alike = [option for option in options if str(option).casefold() == value.strip().casefold()]
        if len(alike) == 1:
            yield alike[0]
        with suppress(ValueError):
            yield from _readings(_decode(value.strip()), choices)
        # Text with a separator may be several items, and text with a bracket is a list that is broken.
        if not (_is_nothing(value) or value.lstrip().startswith(("[", "{")) or {*value} & {*",;\n"}):
            yield [value]
    elif isinstance(value, list):
        if len(value) == 1:
            yield value[0]
    elif value is not None:
        if type(value) is int:
            yield str(value)
        yield [value]


def _decode(text: str) -> object:
    """The value that a text spells in JSON, or else in Python. Raises ValueError if it spells none."""
    with suppress(ValueError):
        return parse_json(text, strict=False)
    if len(text) > _MAX_LITERAL_CHARS or not text.startswith(("[", "{", "True", "False", "None")):
        raise ValueError
    try:
        return parse_json(json.dumps(ast.literal_eval(text)))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError from error


def _fits(value: object, schema: JsonObject) -> bool:
    """Whether a value is of the kind that a schema describes. The tool's check looks at the rest."""
    if "enum" in schema or "const" in schema:
        return any(
            type(value) is type(each) and value == each
            for each in schema.get("enum") or [schema.get("const")]
        )
    if value == "" and (schema.get("minLength") or schema.keys() & {"format", "pattern"}):
        return False
    allowed = schema.get("type")
    names = {"integer", "number"} if type(value) is float and value.is_integer() else _TYPE_NAMES[type(value)]
    return allowed is None or any(
        name in names for name in (allowed if isinstance(allowed, list) else [allowed])
    )


def _is_nothing(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _WORDS_FOR_NOTHING)


def _letters(name: str) -> str:
    """What `orderId`, `Order-ID` and `order_id` have in common."""
    return "".join(filter(str.isalnum, name)).casefold()
