"""What a cases file may hold."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self, get_origin

from pydantic import Field, NonNegativeInt, StringConstraints, field_validator, model_validator

from hal_engine.config.section import Section
from hal_engine.core.text import JsonObject

MAX_REPEAT = 1_000

_Text = Annotated[str, StringConstraints(min_length=1)]
Approval = Literal["allow", "deny", "wait"]


class _Part(Section):
    @classmethod
    def _expand(cls, value: object) -> object:
        """Where a list belongs, one item may be given in its place."""
        if not isinstance(value, Mapping):
            return value
        lists = {
            spelling
            for name, field in cls.model_fields.items()
            for spelling in (name, field.alias)
            if get_origin(field.annotation) is list
        }
        return {
            key: [item] if key in lists and not isinstance(item, list | None) else item
            for key, item in value.items()
        }


class ExpectedCall(_Part):
    name: _Text
    arguments: JsonObject = {}
    """The call must have these, and may have more."""
    times: NonNegativeInt | None = None

    @classmethod
    def _expand(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value


class Expect(_Part):
    contains: list[_Text] = []
    not_contains: list[_Text] = []
    matches: list[_Text] = []
    calls: list[ExpectedCall] = []
    not_calls: list[_Text] = []
    in_order: bool = False
    judge: list[_Text] = []

    @property
    def forbids_calls(self) -> bool:
        """Whether the case says `calls: []`."""
        return "calls" in self.model_fields_set and not self.calls

    @field_validator("matches")
    @classmethod
    def _compile(cls, patterns: list[str]) -> list[str]:
        for pattern in patterns:
            try:
                re.compile(pattern)
            except (re.error, OverflowError) as error:
                raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
        return patterns


class Message(_Part):
    content: _Text
    context: Any = None
    expect: Expect = Expect()

    @classmethod
    def _expand(cls, value: object) -> object:
        is_text = isinstance(value, str | int) and not isinstance(value, bool)
        return {"content": value} if is_text else value


class Result(_Part):
    """What one call of a tool gives."""

    tool: _Text
    arguments: JsonObject = {}
    """The result is only for a call that has these."""
    returns: Any = None
    error: _Text | None = None
    display: str | None = None
    suppress_response: bool = False

    @model_validator(mode="after")
    def _has_one_outcome(self) -> Self:
        if ("returns" in self.model_fields_set) == (self.error is not None):
            raise ValueError("give either returns or error")
        return self


class ClientTool(_Part):
    name: _Text
    description: str = ""
    input_schema: JsonObject = {"type": "object"}


class Case(_Part):
    name: _Text
    note: str = ""
    user: _Text | None = None
    tenant: _Text | None = None
    scopes: list[_Text] = []
    claims: JsonObject = {}
    agent: _Text | None = None
    context: Any = None
    metadata: JsonObject = {}
    client_tools: list[ClientTool] = []
    messages: list[Message] = Field(min_length=1)
    tools: dict[str, Any] = {}
    results: list[Result] = []
    allow: list[_Text] = []
    approvals: dict[str, Approval | Annotated[list[Approval], Field(min_length=1)]] = {}
    expect: Expect = Expect()
    repeat: int | None = Field(default=None, ge=1, le=MAX_REPEAT)
    min_pass_rate: float = Field(default=1, gt=0, le=1)

    def expectations(self) -> Iterator[tuple[str, Expect]]:
        """Each group of checks, with its key."""
        for index, message in enumerate(self.messages):
            yield f"messages[{index}].expect", message.expect
        yield "expect", self.expect

    def named_tools(self) -> Iterator[tuple[str, str, bool]]:
        """Each place that names a tool: its key, the name, and whether that may be a pattern."""
        yield from ((f"tools.{name}", name, False) for name in self.tools)
        yield from ((f"results[{i}].tool", each.tool, False) for i, each in enumerate(self.results))
        yield from ((f"allow[{i}]", pattern, True) for i, pattern in enumerate(self.allow))
        yield from ((f"approvals.{name}", name, False) for name in self.approvals)
        for key, expect in self.expectations():
            yield from ((f"{key}.calls[{i}]", call.name, False) for i, call in enumerate(expect.calls))
            yield from ((f"{key}.not_calls[{i}]", each, True) for i, each in enumerate(expect.not_calls))


class Cases(_Part):
    cases: list[Case] = Field(min_length=1)


def includes(actual: object, wanted: object) -> bool:
    """Whether a JSON value is the wanted one. An object may have more keys, at any depth."""
    if isinstance(wanted, dict) and isinstance(actual, dict):
        return all(key in actual and includes(actual[key], each) for key, each in wanted.items())
    if isinstance(wanted, list) and isinstance(actual, list):
        return len(actual) == len(wanted) and all(map(includes, actual, wanted))
    return actual == wanted and isinstance(actual, bool) == isinstance(wanted, bool)
