"""Arguments in the shapes that models really send."""

from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, BeforeValidator

from hal_engine import Hooks, MockProvider, ToolCall, ToolRegistry, User, create_hal_engine


class Address(BaseModel):
    city: str
    zip_code: str = ""
    parent: "Address | None" = None


tools = ToolRegistry()


@tools.tool
def send(
    to: Address,
    tags: list[str] | None = None,
    speed: Literal["slow", "fast"] = "slow",
    note: str = "",
    kilos: int = 1,
    words: Annotated[list[str], BeforeValidator(lambda text: text.split())] = (),
):
    return to.city


@tools.tool
def locate(address: Address): ...


tools.register(
    name="count",
    description="",
    input_schema={
        "type": "object",
        "properties": {
            "n": {"type": "integer"},
            "all": {"type": "boolean"},
            "ids": {"type": "array", "items": {"type": "integer"}},
            "label": {"type": "string", "pattern": "^a"},
        },
        "additionalProperties": False,
    },
    handler=lambda arguments, context: arguments,
)
SEND, LOCATE, COUNT = tools
OSLO = {"to": {"city": "Oslo"}}


@pytest.mark.parametrize(
    ("tool", "sent", "meant"),
    [
        (SEND, {"to": '{"city": "Oslo"}'}, OSLO),
        (SEND, {"to": '"{\\"city\\": \\"Oslo\\"}"'}, OSLO),
        (SEND, {"to": "{'city': 'Oslo'}"}, OSLO),
        (SEND, {"to": [{"city": ["Oslo"]}]}, OSLO),
        (SEND, {"to": {"City": "Oslo", "zipCode": 150}}, {"to": {"city": "Oslo", "zip_code": "150"}}),
        (
            SEND,
            {"to": {"city": "a", "parent": '{"city": "b"}'}},
            {"to": {"city": "a", "parent": {"city": "b"}}},
        ),
        (SEND, {"arguments": OSLO}, OSLO),
        (SEND, {"input": '{"to": {"city": "Oslo"}}'}, OSLO),
        (SEND, OSLO | {"tags": '["a", "b"]'}, OSLO | {"tags": ["a", "b"]}),
        (SEND, OSLO | {"tags": "a"}, OSLO | {"tags": ["a"]}),
        (SEND, OSLO | {"tags": "null", "speed": "", "kilos": None}, OSLO),
        (SEND, OSLO | {"speed": "Fast", "note": '{"a": 1}'}, OSLO | {"speed": "fast", "note": '{"a": 1}'}),
        (SEND, OSLO | {"tags": "a", "note": "null"}, OSLO | {"tags": ["a"], "note": "null"}),
        (SEND, OSLO | {"tags": "a", "words": "b c"}, OSLO | {"tags": ["a"], "words": "b c"}),
        (LOCATE, {"city": "Oslo"}, {"address": {"city": "Oslo"}}),
        (COUNT, {"n": "21", "all": "True", "ids": ["1", 2]}, {"n": 21, "all": True, "ids": [1, 2]}),
        (COUNT, {"ids": "7", "label": ""}, {"ids": [7]}),
        (COUNT, {"": {}}, {}),
    ],
)
def test_what_has_one_meaning_is_read(tool, sent, meant):
    assert tool.read(sent) == meant
    assert tool.check(meant) is None


@pytest.mark.parametrize(
    ("tool", "sent"),
    [
        (SEND, {"to": "Oslo"}),
        (SEND, {"to": None}),
        (SEND, OSLO | {"tags": "a, b"}),
        (SEND, OSLO | {"tags": '["a", "b"'}),
        (SEND, OSLO | {"note": 1.1}),
        (SEND, OSLO | {"note": True}),
        (SEND, OSLO | {"colour": "red"}),
        (COUNT, {"n": "1.5"}),
        (COUNT, {"n": "1,000"}),
        (COUNT, {"n": "NaN"}),
        (COUNT, {"n": True}),
        (COUNT, {"all": 1}),
        (COUNT, {"ids": "[" * 10_000}),
        (COUNT, {"ids": "[__import__('os').getpid()]"}),
    ],
)
def test_what_could_mean_several_things_is_refused(tool, sent):
    assert tool.check(tool.read(sent))


KEYS = st.sampled_from(["to", "city", "parent", "tags", "n", "ids", "input", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.text("[]{}\"':,1aNone", max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.dictionaries(KEYS, VALUES, max_size=3), st.sampled_from([SEND, LOCATE, COUNT]))
def test_valid_arguments_are_never_changed(sent, tool):
    meant = tool.read(sent)
    assert isinstance(meant, dict)
    if not tool.check(sent):
        assert meant == sent
    if not tool.check(meant):
        assert tool.read(meant) == meant


@pytest.mark.parametrize(
    ("text", "arguments"),
    [("null", {}), ('"{\\"n\\": 1}"', {"n": 1}), ('{"note": "a\nb"}', {"note": "a\nb"})],
)
def test_the_text_of_a_call_is_read_as_servers_write_it(text, arguments):
    assert ToolCall.parse("send", text) == ToolCall("send", arguments)


async def test_hooks_see_what_the_tool_will_get():
    seen = []
    model = MockProvider([ToolCall("send", {"to": '{"city": "Oslo"}'}), "Sent."])
    hooks = Hooks(before_tool_call=lambda event: seen.append(event.arguments))
    async with create_hal_engine(provider=model, tools=tools, orchestrator={"hooks": hooks}) as engine:
        (call,) = (await (await engine.create_session(User("ada"))).run_turn("Send it.")).tool_calls
    assert (seen, call.result) == ([OSLO], "Oslo")
