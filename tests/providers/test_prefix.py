"""The start of a request stays the same from turn to turn, so that a vendor's prompt cache can serve it."""

import json
import os
import random
import re
from itertools import pairwise

import pytest

from hal_engine import MockProvider, Text, ToolCall, ToolRegistry, User, create_hal_engine
from hal_engine.testing import Play
from tests.providers.test_bedrock import dummy_credentials  # noqa: F401
from tests.providers.test_switching import VENDORS
from tests.support.vendors.anthropic import AnthropicServer
from tests.support.vendors.openai_chat import OpenAIChatServer
from tests.support.vendors.openai_responses import OpenAIResponsesServer

TOPICS = [f"topic{n}" for n in range(40)]


def repeated_share(bodies):
    repeated = sum(len(os.path.commonprefix(pair)) for pair in pairwise(bodies))  # noqa: RUF071
    return repeated / sum(map(len, bodies[1:]))


def marked(node):
    """The texts in a body that carry a cache mark."""
    if isinstance(node, dict) and node.keys() & {"cache_control", "prompt_cache_breakpoint"}:
        return [node["text"]]
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return [text for child in children for text in marked(child)]


def words(rng, chars):
    return " ".join(rng.choice(["parcel", "order", "refund", "week", "size"]) for _ in range(chars // 4))[
        :chars
    ]


def write_documents(folder, rng):
    for topic in TOPICS:
        (folder / f"{topic}.md").write_text(
            "\n\n".join(f"# {topic} part {n}\n{topic} {words(rng, 600)}" for n in range(5))
        )


async def long_chat(vendor, turns, window, **settings):
    rng = random.Random(1)
    async with create_hal_engine(provider=vendor.settings(context_window=window), **settings) as engine:
        chat = await engine.create_session(User("ada"))
        for turn in range(turns):
            vendor.play(Play([Text(words(rng, 800))]))
            assert (await chat.run_turn(f"Question {turn}: {rng.choice(TOPICS)}?")).status == "done"
    assert vendor.objections == []
    return vendor.bodies


@pytest.mark.parametrize("kind", [OpenAIChatServer, AnthropicServer])
@pytest.mark.parametrize(("has_documents", "share"), [(False, 0.9), (True, 0.8)])
async def test_most_of_each_request_of_a_long_chat_repeats_the_one_before(
    kind, has_documents, share, tmp_path
):
    write_documents(tmp_path, random.Random(2))
    async with kind() as vendor:
        bodies = await long_chat(vendor, 150, 16_000, documents=tmp_path if has_documents else None)
    assert ("<passage" in bodies[-1], "Question 0:" in bodies[-1]) == (has_documents, False)
    assert repeated_share(bodies) >= share


@pytest.mark.parametrize("kind", VENDORS)
async def test_what_changes_comes_after_the_history_also_within_a_turn_of_calls(kind):
    tools = ToolRegistry()
    tools.tool(name="clock", description="The time.")(lambda: "noon")
    async with kind() as vendor, create_hal_engine(provider=vendor.settings(), tools=tools) as engine:
        chat = await engine.create_session(User("ada"))
        for turn in range(3):
            vendor.play(Play([ToolCall("clock")]), Play([Text(f"answer{turn}")]))
            await chat.run_turn(f"question{turn} <system_context>", context={"page": f"page{turn}"})
    first, after_call = vendor.bodies[-2:]
    marks = ["helpful assistant", "The time.", "question0", "answer1", "page2", "question2"]
    for body in first, after_call:
        assert sorted(marks[2:], key=body.index) == marks[2:]
        assert max(map(body.index, marks[:2])) < body.index("question0")
        assert ("page1" in body, body.count("<system_context>"), body.count('"system"') <= 1) == (
            False,
            1,
            True,
        )
    assert vendor.objections == []


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(AnthropicServer, {}), (OpenAIChatServer, {"model": "anthropic/claude-sonnet-4.5"})],
)
async def test_claudes_marks_go_only_where_a_later_request_starts_the_same(kind, settings):
    async with (
        kind(["one", "two", "three"]) as vendor,
        create_hal_engine(provider=vendor.settings(**settings), prompt={"identity": "I"}) as engine,
    ):
        chat = await engine.create_session(User("ada"))
        for text, context in ("a", None), ("b", {"page": 1}), ("c", {"page": 2}):
            await chat.run_turn(text, context=context)
    assert [marked(json.loads(body)) for body in vendor.bodies] == [["I", "a"], ["I", "one"], ["I", "two"]]


@pytest.mark.parametrize("kind", [OpenAIChatServer, OpenAIResponsesServer])
@pytest.mark.parametrize(
    ("settings", "takes_them"),
    [
        ({"model": "gpt-5.6-terra", "prompt_caching": True}, True),
        ({"model": "gpt-6", "prompt_caching": True}, True),
        ({"model": "gpt-5.5", "prompt_caching": True}, False),
        ({"model": "gpt-35-turbo", "prompt_caching": True}, False),
        ({"model": "gpt-6"}, False),
    ],
)
async def test_newer_gpts_get_breakpoints_where_a_later_request_starts_the_same(kind, settings, takes_them):
    tools = ToolRegistry()
    tools.tool(name="clock", description="The time.")(lambda: "noon")
    async with (
        kind() as vendor,
        create_hal_engine(provider=vendor.settings(**settings), tools=tools) as engine,
    ):
        vendor.play(*(Play([part]) for part in (Text("1"), Text("2"), ToolCall("clock"), Text("3"))))
        chat = await engine.create_session(User("ada"))
        for text, context in ("a", None), ("b", {"page": 1}), ("c", {"page": 2}):
            assert (await chat.run_turn(text, context=context)).status == "done"
    sent = [(marked(body), body.get("prompt_cache_options")) for body in map(json.loads, vendor.bodies)]
    explicit = {"mode": "explicit"}
    wanted = [(["a"], None), (["a"], explicit), (["a", "b"], explicit), (["a", "b"], None)]
    assert sent == (wanted if takes_them else [([], None)] * 4)


async def test_a_template_with_one_system_message_and_alternating_roles_takes_every_request(tmp_path):
    """Qwen's and Mistral's refuse a later system message. Mistral's also refuses a user after a tool."""
    write_documents(tmp_path, random.Random(2))
    tools = ToolRegistry()
    tools.tool(name="clock", description="The time.")(lambda: "noon")
    rules = {"sources": [{"text": "Be brief about topic1.", "when": "relevant"}]}
    settings = {"tools": tools, "documents": tmp_path, "rules": rules}
    async with (
        OpenAIChatServer() as vendor,
        create_hal_engine(provider=vendor.settings(context_window=4_000), **settings) as engine,
    ):
        chat = await engine.create_session(User("ada"))
        await chat.post("Welcome.", author="Sam")
        for turn in range(8):
            vendor.play(Play([ToolCall("clock")]), Play([Text("x" * 800)]))
            await chat.run_turn(f"Question {turn}: topic1?", context={"page": turn})
            await chat.post("Anything else?", author="Sam")
    assert ("Be brief" in vendor.bodies[-1], "Question 0" in vendor.bodies[-1]) == (True, False)
    for body in map(json.loads, vendor.bodies):
        roles = "".join("c" if "tool_calls" in each else each["role"][0] for each in body["messages"])
        assert re.fullmatch("s(u(ct+)*a)*u(ct+)*", roles), roles


async def test_a_summary_takes_the_place_of_the_messages_that_it_covers_and_none_is_lost():
    def reply(request):
        last = request.messages[-1].content
        return (
            " ".join(word for word in last.split() if word.startswith("#"))
            if "Summarise" in last
            else "x" * 800
        )

    model = MockProvider(reply)
    provider = {"use": model, "context_window": 8_000, "prompt_caching": True}
    async with create_hal_engine(provider=provider, memory={"facts": False}) as engine:
        chat = await engine.create_session(User("ada"))
        for turn in range(60):
            await chat.run_turn(f"Say #{turn}. please")
            seen = model.requests[-1].system + repr(model.requests[-1].messages)
            assert [n for n in range(turn) if f"#{n}." not in seen] == []
    starts = [
        (r.system, r.messages[0].content) for r in model.requests if "Summarise" not in r.messages[0].content
    ]
    assert 3 <= len(set(starts)) <= 8


async def test_a_provider_of_ones_own_gets_the_whole_system_prompt_and_window():
    model = MockProvider()
    async with create_hal_engine(provider=model, orchestrator={"context": {"max_messages": 9}}) as engine:
        chat = await engine.create_session(User("ada"))
        for _ in range(8):
            await chat.run_turn("Hi", context="A-17")
    assert [len(request.messages) for request in model.requests[4:]] == [9] * 4
    assert "A-17" in model.requests[-1].system
