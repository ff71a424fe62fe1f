import asyncio

import pytest

from hal_engine import HalError, Question, ToolCall, ToolRegistry, User
from tests.support.vendors.openai_chat import OpenAIChatServer

ADA = User("ada")


@pytest.fixture
def embed(serve):
    async def start(script=None, **settings):
        server = await serve(script, **settings)
        return await server.engine.create_session(ADA), server

    return start


async def test_a_turn_can_be_iterated_stopped_and_awaited(embed):
    chat, _ = await embed([["Once", asyncio.Event()]])
    turn = await chat.start_turn("Tell me", id="one")
    async for frame in turn:
        if getattr(frame, "delta", None):
            await turn.stop()
    result = await turn
    assert (frame.status, result.status, result.text) == ("stopped", "stopped", "Once")
    assert await chat.run_turn("Tell me", id="one") == result


async def test_a_reopened_session_goes_on_after_a_decision_and_an_answer(embed):
    tools = ToolRegistry()
    tools.tool(lambda: Question("Which?", ["a", "b"], multiple=True), name="pick", needs_approval=True)
    chat, server = await embed([ToolCall("pick"), "Both."], tools=tools)
    waiting = await chat.run_turn("Go")
    [call] = waiting.tool_calls
    assert (waiting.status, call.status) == ("waiting", "awaiting_approval")
    chat = await server.engine.get_session(ADA, chat.id)
    asked = await (await chat.decide(call.id, "allow"))
    assert (asked.status, asked.tool_calls[0].question.text) == ("waiting", "Which?")
    done = await (await chat.answer(call.id, ["a", "b"]))
    assert (done.turn_id, done.text, done.tool_calls[0].result) == (waiting.turn_id, "Both.", "a\nb")


async def test_only_its_owner_reopens_a_session(embed):
    chat, server = await embed()
    for user, id, code in [
        (User("bob"), chat.id, "FORBIDDEN"),
        (User("ada", "other"), chat.id, "FORBIDDEN"),
        (ADA, "\0\ud800", "NOT_FOUND"),
    ]:
        with pytest.raises(HalError) as refusal:
            await server.engine.get_session(user, id)
        assert refusal.value.code == code


async def test_a_turn_overrides_the_prompt_and_the_provider_for_itself_alone(embed):
    async with OpenAIChatServer(lambda body: body["model"]) as vendor:
        provider = vendor.settings(routes=[{"name": "big", "provider": vendor.settings(model="large")}])
        prompt = {"identity": "{{a}} {{b}}", "variables": {"a": 1, "b": 2}}
        chat, _ = await embed(provider=provider, prompt=prompt)
        changes = {"variables": {"b": 3}, "responseGuidelines": "Rhyme."}
        assert (await chat.run_turn("Hi", prompt=changes, provider="big")).text == "large"
        assert (await chat.run_turn("Hi", prompt={"system": "Mine."})).text == "test"
        await chat.run_turn("Hi")
    assert [body["messages"][0]["content"] for body in vendor.requests] == ["1 3\n\nRhyme.", "Mine.", "1 2"]


@pytest.mark.parametrize(
    ("prompt", "override", "cause"),
    [
        ({}, {"provider": "big"}, "provider.routes"),
        ({}, {"prompt": {"identiy": "x"}}, "identity"),
        ({}, {"prompt": {"variables": 3}}, "variables"),
        ({}, {"prompt": {"identity": "{{who}}"}}, "has no value"),
        ({"system": "Mine."}, {"prompt": {"language": "Welsh"}}, "can only replace it"),
    ],
)
async def test_a_bad_override_is_refused_before_anything_is_stored(embed, prompt, override, cause):
    chat, _ = await embed(prompt=prompt)
    with pytest.raises(HalError, match=cause):
        await chat.run_turn("Hi", **override)
    assert await chat.entries() == []
