"""Replies that no vendor should send. The scripts in tests/fuzz look for more."""

import json

import pytest

from hal_engine import Text, ToolCall
from hal_engine.core.messages import Usage
from hal_engine.core.text import MAX_JSON_DEPTH
from hal_engine.testing import Play
from tests.support.vendors import anthropic, openai_chat, vertex
from tests.support.vendors.readers import READERS, encoded, outcome

BODY = {"model": "claude-haiku-4-5", "messages": []}


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def played(name, play):
    steps, ending = READERS[name][0]().render(play, BODY)
    return encoded(name, steps + ending)


@pytest.mark.parametrize("name", READERS)
async def test_a_count_of_tokens_can_neither_refund_a_budget_nor_overflow_it(name):
    reads = played(name, Play([Text("Hi")], usage=Usage(10**30, -5)))
    parts, usage, ending = await outcome(name, reads)
    assert (parts[0].text, usage, ending) == ("Hi", Usage(2**31 - 1, 0), "stop")


@pytest.mark.parametrize("depth", range(MAX_JSON_DEPTH - 3, MAX_JSON_DEPTH + 2))
@pytest.mark.parametrize("field", ["extra_content", "reasoning_details"])
async def test_what_a_server_wants_back_is_stored_or_refused_at_every_depth(field, depth):
    event, levels_around = {
        "extra_content": (openai_chat.fragment(0, "1", "f", "{}", extra_content=nested(depth)), 1),
        "reasoning_details": (openai_chat.delta(reasoning_details=[nested(depth)]), 2),
    }[field]
    parts, _, ending = await outcome("chat", encoded("chat", [event, *openai_chat.ending()]))
    if depth + levels_around <= MAX_JSON_DEPTH:
        assert parts[0].echo
    else:
        assert "not in the expected format" in ending


async def test_half_a_character_in_any_field_is_mended():
    call = {"type": "tool_use", "id": "\ud83d", "name": "f", "input": {}}
    events = [
        *anthropic.block(0, {"type": "thinking", "thinking": "\ud83d", "signature": "\ud83d"}),
        *anthropic.block(1, {"type": "text", "text": "\ud83d"}, {"text": "\ude00"}),
        *anthropic.block(2, call),
        *anthropic.block(3, {"type": "\ud83d"}),
        *anthropic.ending(),
    ]
    (thinking, *rest), _, ending = await outcome("anthropic", encoded("anthropic", events))
    assert (thinking.text, rest, ending) == ("\ufffd", [Text("😀"), ToolCall("f", {}, "\ufffd")], "stop")


@pytest.mark.parametrize("name", ["anthropic", "vertex"])
async def test_arguments_that_come_as_an_object_are_safe_at_any_depth(name):
    events = {
        "anthropic": [
            *anthropic.block(0, {"type": "tool_use", "name": "f", "input": "X"}),
            *anthropic.ending(),
        ],
        "vertex": [vertex.event({"functionCall": {"name": "f", "args": "X"}}, reason="STOP")],
    }[name]
    for depth in range(850, 1001):
        deep = b'{"a":' * depth + b"1" + b"}" * depth
        parts, _, ending = await outcome(name, [read.replace(b'"X"', deep) for read in encoded(name, events)])
        assert "nests deeper" in parts[0].problem if parts else "not in the expected format" in ending
