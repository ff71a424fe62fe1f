from __future__ import annotations

import enum
import functools
import json
import math
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING, Annotated, Literal

import pytest
from pydantic import BaseModel, Field
from typing_extensions import Doc

from hal_engine import ConfigError, ToolContext, ToolRegistry, User

if TYPE_CHECKING:
    from sqlite3 import Connection

CONTEXT = ToolContext(User("ada"), "session", "call")


class Seat(enum.Enum):
    AISLE = "aisle"


class Guest(BaseModel):
    name: str


@dataclass
class Bag:
    kilos: float


def registered(function, **options):
    tools = ToolRegistry()
    tools.tool(function, **options)
    return next(iter(tools))


def book(
    guest: Guest,
    bags: list[Bag],
    day: date,
    seat: Seat,
    context: ToolContext,
    fare: Literal["low", "high"] = "low",
    json: str | None = None,
    legs: Annotated[int, Field(ge=1)] = 1,
    stops: int = Field(0, le=2, description="At most."),
    price: float = math.inf,
) -> Connection:
    """Book a flight.

    Args:
        day: When to leave.
    """
    return guest, bags, day, seat, context, fare, json, legs, stops, price


BOOKING = {"guest": {"name": "Ada"}, "bags": [{"kilos": 2}], "day": "2030-01-02", "seat": "aisle"}


def test_annotations_and_the_docstring_give_the_schema():
    spec = registered(book).spec
    properties = json.loads(json.dumps(spec.input_schema, allow_nan=False))["properties"]
    assert (spec.name, spec.description) == ("book", "Book a flight.")
    assert spec.input_schema["required"] == ["guest", "bags", "day", "seat"]
    assert properties["day"] == {"type": "string", "format": "date", "description": "When to leave."}
    assert properties["stops"] == {"type": "integer", "maximum": 2, "default": 0, "description": "At most."}
    assert "context" not in properties


def test_the_function_gets_values_of_the_types_that_it_names():
    given = (Guest(name="Ada"), [Bag(2)], date(2030, 1, 2), Seat.AISLE, CONTEXT)
    assert registered(book).bind(BOOKING, CONTEXT)() == (*given, "low", None, 1, 0, math.inf)


@pytest.mark.parametrize(
    "change", [{"day": "soon"}, {"fare": "free"}, {"legs": 0}, {"stops": 3}, {"context": 1}, {"guest": {}}]
)
def test_a_wrong_argument_is_named(change):
    assert registered(book).check(BOOKING | change).startswith(next(iter(change)))


def look_up(database: Connection, day: date) -> str:
    """Find a day."""
    return f"{database} {day.year}"


class LookUp:
    """Find a day."""

    def __call__(self, day: date) -> str:
        return look_up("main", day)

    def look_up(self, day: date) -> str:
        """Find a day."""
        return self(day)


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(look_up, "main"),
        functools.partial(look_up, database="main"),
        LookUp(),
        LookUp().look_up,
        functools.cache(LookUp().look_up),
    ],
)
def test_any_callable_is_a_tool_and_the_model_cannot_change_what_it_has_bound(function):
    tool = registered(function)
    assert (tool.spec.name, tool.spec.description) == ("look_up", "Find a day.")
    assert list(tool.spec.input_schema["properties"]) == ["day"]
    assert tool.bind({"day": "2030-01-02"}, CONTEXT)() == "main 2030"
    assert tool.check({"day": "2030-01-02", "database": "other"})


def untyped(city): ...
def variadic(*cities: str): ...
def opaque(lock: LookUp): ...
def yields():
    yield


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (untyped, {}, "city needs a type annotation"),
        (variadic, {}, "cannot be passed by name"),
        (opaque, {}, "no schema can be derived"),
        (look_up, {}, "'Connection' is not defined"),
        (yields, {}, "in place of yield"),
        ("weather", {}, "takes a function"),
        (book, {"name": "book a flight"}, "up to 64 letters"),
        (book, {"retries": -1}, "retries"),
        (book, {"needs_aproval": True}, "needs_aproval"),
        (book, {"example_prompts": "Book it"}, "example_prompts"),
    ],
)
def test_a_bad_declaration_fails_at_registration(function, options, cause):
    with pytest.raises(ConfigError, match=cause):
        registered(function, **options)


def register(tools, schema):
    tools.register(name="convert", description="", input_schema=schema, handler=lambda arguments, context: 1)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "objekt"}, "not a valid JSON Schema"),
        ({"type": "string"}, '"type": "object"'),
        ({"type": "object", "default": {1}}, "is not JSON"),
        ({"type": "object", "properties": {"a": {"pattern": "("}}}, "not a valid JSON Schema"),
        ({"type": "object", "properties": {"a": {"$ref": "#/$defs/gone"}}}, "not inside it"),
        ({"type": "object", "properties": {"a": {"$ref": "other.json"}}}, "not inside it"),
        ({"type": "object", "properties": {"a": {"$dynamicRef": "other.json"}}}, "not inside it"),
    ],
)
def test_a_bad_json_schema_fails_at_registration(schema, cause):
    with pytest.raises(ConfigError, match=cause):
        register(ToolRegistry(), schema)


def test_a_json_schema_follows_its_own_references_and_keeps_its_name():
    tools = ToolRegistry()
    schema = {
        "type": "object",
        "properties": {"a": {"$ref": "#/$defs/n"}},
        "$defs": {"n": {"type": "number"}},
    }
    register(tools, schema)
    [tool] = tools
    assert tool.check({"a": 1}) is None
    assert tool.check({"a": "1"}).startswith("$.a")
    with pytest.raises(ConfigError, match="already registered"):
        register(tools, schema)


@pytest.mark.parametrize(
    ("described", "valid", "invalid"),
    [
        ({"pattern": r"^\p{L}+$"}, "Åsa", "A1"),
        ({"pattern": r"^(?<year>\d{4})$"}, "2030", "30"),
        ({"pattern": r"^[\w-.]+$"}, "a-b.c", "a b"),
        ({"pattern": r"^(?P<python>a)\Z"}, "a", "b"),
        ({"patternProperties": {r"^\p{Lu}": {"type": "integer"}}}, {"É": 1}, {"É": "x"}),
        ({"patternProperties": {r"^\p{Lu}": {}}, "additionalProperties": False}, {"É": 1}, {"é": 1}),
        ({"minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"maximum": 5, "exclusiveMaximum": False}, 5, 6),
        ({"items": [{"type": "string"}], "additionalItems": False}, ["a"], ["a", "b"]),
        ({"properties": {"b": {"required": True}}}, {"b": 1}, {}),
        ({"type": "integer", "required": None, "description": None}, 1, "x"),
    ],
)
def test_javascript_patterns_and_older_drafts_are_still_enforced(described, valid, invalid):
    tools = ToolRegistry()
    register(tools, {"type": "object", "properties": {"a": described}})
    [tool] = tools
    assert tool.check({"a": valid}) is None
    assert tool.check({"a": invalid}).startswith("$.a")


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    day: When to\n        leave.",
        "Keyword Args:\n\n    day (date): When to\n        leave.",
        "Parameters\n----------\nday : date\n    When to\n    leave.",
        ":param day: When to\n    leave.\n:type day: date",
        "@param day: When to\n    leave.",
    ],
)
@pytest.mark.parametrize(
    "rest", ["Returns:\n    Cents.\n\nNever for refunds.", "Notes\n-----\nSlow.", "Be brief"]
)
def test_all_of_a_docstring_reaches_the_model_once(section, rest):
    def find(day: date): ...

    find.__doc__ = f"Find a day.\n\n{section}\n\n{rest}"
    spec = registered(find).spec
    assert spec.description == f"Find a day.\n\n{rest}"
    assert spec.input_schema["properties"]["day"]["description"].split() == ["When", "to", "leave."]


@pytest.mark.parametrize(
    "section", ["Args:\n    day - When.", "Args:\n    - day: When.", "Args:\nday: When."]
)
def test_a_section_that_cannot_be_parsed_stays_in_the_description(section):
    def find(day: date): ...

    find.__doc__ = f"Find a day.\n\n{section}"
    assert "When." in registered(find).spec.description


@dataclass
class Window:
    hours: int
    """How long it is open."""


def test_text_in_annotations_reaches_the_model():
    def deliver(
        city: Annotated[str, "The city."],
        window: Window,
        floor: Annotated[int, Doc("The floor.")] | None = None,
        code: Annotated[str, Field(description="The code.")] = "",
    ) -> Annotated[int, "Cents."]:
        """Deliver.

        Args:
            code: Four digits.
        """

    spec = registered(deliver).spec
    described = {name: each.get("description") for name, each in spec.input_schema["properties"].items()}
    assert described == {
        "city": "The city.",
        "window": None,
        "floor": "The floor.",
        "code": "The code.\nFour digits.",
    }
    assert spec.description == "Deliver.\n\nReturns: Cents."
    assert "How long it is open." in json.dumps(spec.input_schema)


@pytest.mark.parametrize(
    "annotation", ["ToolContext", "hal_engine.ToolContext[Shop]", "Optional[ToolContext]"]
)
def test_the_context_may_be_imported_for_type_checkers_only(annotation):
    module = {"__name__": "shop"}
    exec(f"def who(context: {annotation!r}): return context", module)
    assert registered(module["who"]).bind({}, CONTEXT)() is CONTEXT
