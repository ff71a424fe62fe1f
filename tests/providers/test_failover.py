import asyncio
from contextlib import AsyncExitStack

import pytest

from hal_engine import (
    ConfigError,
    HalError,
    MockProvider,
    Text,
    ToolCall,
    ToolRegistry,
    User,
    create_hal_engine,
)
from hal_engine.core.errors import ProviderError
from hal_engine.providers.wrappers import failover
from hal_engine.testing import Play
from tests.support.vendors.openai_chat import OpenAIChatServer, delta, ending, fragment

PNG = ("cat.png", b"\x89PNG\r\n\x1a\n")


@pytest.fixture
async def connect():
    """`chat, vendor = await connect(*replies, **provider_settings)`"""
    async with AsyncExitStack() as stack:

        async def start(*replies, **settings):
            vendor = await stack.enter_async_context(OpenAIChatServer(replies))
            engine = await stack.enter_async_context(create_hal_engine(provider=vendor.settings(**settings)))
            return await engine.create_session(User("ada")), vendor

        yield start


@pytest.fixture
def waits(monkeypatch):
    """The pauses between attempts, which are recorded and not made."""
    seen = []

    async def sleep(seconds):
        seen.append(seconds)

    monkeypatch.setattr(failover, "sleep", sleep)
    return seen


async def test_a_retry_waits_as_long_as_the_vendor_asks_or_else_backs_off(connect, waits):
    failures = Play(status=429, retry_after=7), Play(status=503), Play([], ending="overloaded")
    chat, vendor = await connect(*failures, "At last", retries=3)
    assert (await chat.run_turn("Hi")).text == "At last"
    assert len(vendor.requests) == 4
    assert (waits[0], 0.5 <= waits[1] <= 1, 1 <= waits[2] <= 2) == (7, True, True)


@pytest.mark.parametrize(
    ("play", "attempts", "code", "text"),
    [
        (Play(status=503), 3, "SERVICE_UNAVAILABLE", ""),
        (Play(status=400), 1, "UPSTREAM_ERROR", ""),
        (Play(status=429, retry_after=31), 1, "RATE_LIMITED", ""),
        (Play([Text("Half")], ending="early"), 1, "UPSTREAM_ERROR", "Half"),
    ],
)
async def test_retries_are_bounded_and_never_follow_a_begun_reply(connect, waits, play, attempts, code, text):
    chat, vendor = await connect(*[play] * 5, retries=2)
    result = await chat.run_turn("Hi")
    assert (len(vendor.requests), result.error.code, result.text) == (attempts, code, text)


async def test_fallbacks_are_asked_in_order_until_a_reply_begins(connect):
    events, last = [], MockProvider(["Third"])
    async with OpenAIChatServer([Play(status=500)]) as second:
        chat, _ = await connect(
            Play(status=403),
            Play([Text("Half")], ending="early"),
            fallbacks=[second.settings(model="second"), last],
            on_fallback=events.append,
        )
        assert (await chat.run_turn("Hi")).text == "Third"
        assert ((result := await chat.run_turn("Again")).status, result.text) == ("failed", "Half")
    assert [(e.user.id, e.failed, e.next, e.error.code) for e in events] == [
        ("ada", "openai:test", "openai:second", "UPSTREAM_ERROR"),
        ("ada", "openai:second", "MockProvider", "SERVICE_UNAVAILABLE"),
    ]


async def test_a_user_without_a_key_does_not_get_the_fallback(connect):
    def refuse(user):
        raise HalError("FORBIDDEN", "Add your key first.")

    chat, _ = await connect(api_key=refuse, fallbacks=["mock"])
    assert (await chat.run_turn("Hi")).error.message == "Add your key first."


async def test_a_model_that_does_not_begin_is_left_for_the_fallback(connect):
    chat, vendor = await connect(
        Play([], ending="silent"), first_chunk_timeout_seconds=0.5, fallbacks=[MockProvider(["Next"])]
    )
    assert (await chat.run_turn("Hi")).text == "Next"
    await vendor.abandoned.wait()


async def test_a_model_that_falls_silent_fails_the_turn_and_keeps_its_text(connect):
    chat, vendor = await connect(Play([Text("Half")], ending="silent"), idle_timeout_seconds=0.1, retries=2)
    result = await chat.run_turn("Hi")
    assert (result.error.code, result.text, len(vendor.requests)) == ("TIMEOUT", "Half", 1)
    await vendor.abandoned.wait()


async def test_long_arguments_are_no_silence(connect):
    ticks = [asyncio.Event() for _ in range(12)]
    slow = [step for tick in ticks for step in (tick, fragment(arguments=" "))]
    script = [delta(content="On it"), fragment(0, "1", "f", "{}"), *slow, *ending("tool_calls")]
    chat, _ = await connect(script, "Done", idle_timeout_seconds=0.8)
    turn = await chat.start_turn("Hi")
    for tick in ticks:
        await asyncio.sleep(0.1)
        tick.set()
    assert (await turn).status == "done"


async def test_routes_choose_by_name_then_by_size_or_need(connect):
    def route(text, **conditions):
        return {"provider": MockProvider(lambda request: text), **conditions}

    routes = [route("named", name="best"), route("sighted", needs="image"), route("long", min_tokens=500)]
    chat, _ = await connect("main", routes=routes)
    assert (await chat.run_turn("Hi")).text == "main"
    assert (await chat.run_turn("word " * 400)).text == "long"
    assert (await chat.run_turn("Look", attachments=[PNG])).text == "sighted"
    assert (await chat.run_turn("Hi", provider="best")).text == "named"


async def test_routes_see_tools_and_schemas():
    routes = [
        {"needs": "structured_output", "provider": MockProvider(["7"])},
        {"needs": "tools", "provider": MockProvider(["handy"])},
    ]
    tools = ToolRegistry()
    tools.tool(name="f", description="Does it.")(lambda: "")
    async with create_hal_engine(provider={"type": "mock", "routes": routes}, tools=tools) as engine:
        assert await engine.generate_structured("A number", {"type": "integer"}) == 7
        assert (await (await engine.create_session(User("ada"))).run_turn("Hi")).text == "handy"


async def test_a_model_is_told_of_a_file_that_it_cannot_read(connect):
    chat, vendor = await connect("Sorry", accepts=["pdf"])
    await chat.run_turn("Look", attachments=[PNG])
    assert (
        vendor.requests[0]["messages"][-1]["content"] == "Look\n[You cannot see the attached file cat.png.]"
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"routes": [{"provider": "mock"}]}, "needs a name, or a condition"),
        ({"fallbacks": [{"type": "mock", "fallbacks": ["mock"]}]}, "inside a fallback"),
        ({"region": "eu-west-1"}, "only for the type bedrock"),
        ({"thinking": "hard"}, "thinking"),
    ],
)
def test_a_setting_that_cannot_work_fails_at_start_up(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        create_hal_engine(provider={"type": "mock", **settings})


async def test_an_engine_in_front_of_another_does_not_repeat_its_turn(serve, waits):
    tools, paid = ToolRegistry(), []
    tools.tool(name="pay", description="Pays.")(lambda: paid.append(1))
    overloaded = ProviderError("SERVICE_UNAVAILABLE", "Overloaded.")
    behind = await serve([ToolCall("pay"), overloaded] * 3, tools=tools)
    provider = {"type": "openai", "model": "default", "base_url": f"{behind.url}/v1", "api_key": "ada"}
    async with create_hal_engine(provider=provider | {"retries": 2}) as front:
        result = await (await front.create_session(User("ada"))).run_turn("Pay")
    assert (paid, result.error.code) == ([1], "SERVICE_UNAVAILABLE")


async def test_clients_are_told_of_a_retry_once_for_each_model_call(serve):
    busy = ProviderError("RATE_LIMITED", "Busy.", retryable=True, retry_after=0.06)
    model = MockProvider([[busy], [busy], "Hello.", "Again."])
    client = await (await serve(provider={"type": "custom", "use": model})).connect()
    replies = [await client.ask("Hi") for _ in range(2)]
    assert [[f["type"] for f in reply.frames].count("model_retrying") for reply in replies] == [1, 0]
