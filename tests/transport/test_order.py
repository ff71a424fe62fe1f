"""The order of frames that clients of protocol 1.0 rely on, whether the model is fast or slow."""

import asyncio

import pytest

from hal_engine import MockProvider, ProviderError, Thinking, ToolCall, ToolRegistry, ToolResult
from tests.support.server import order

tools = ToolRegistry()


@tools.tool
async def get_weather(city: str) -> str:
    return f"Sunny in {city}"


@tools.tool
async def convert() -> ToolResult:
    return ToolResult("160.9 km", display="**160.9** km", suppress_response=True)


DOWN = ProviderError("UPSTREAM_ERROR", "The model is down.")
WEATHER = ToolCall("get_weather", {"city": "Oslo"})


@pytest.fixture(params=[(0, 0.05), (0.005, 0)], ids=["burst", "paced"])
def chat(serve, request):
    delay, window = request.param

    async def connect(*script):
        provider = MockProvider(script, delay_seconds=delay)
        server = await serve(provider=provider, tools=tools, orchestrator={"delta_window_seconds": window})
        return server, await server.connect()

    return connect


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (["Hello there"], "U0 U1 D1 C1 end"),
        (["<thinking>Let me see</thinking>Hello there"], "U0 U1 D1 C1 U2 D2 C2 end"),
        ([[Thinking("Let "), Thinking("me see"), "Hello"]], "U0 U1 D1 C1 U2 D2 C2 end"),
        ([["Let me ", "look", WEATHER], "It is sunny"], "U0 U1 D1 U2 C1 U3 D3 C3 end"),
        ([[Thinking("Look it up"), "\n\n", WEATHER], "It is sunny"], "U0 U1 D1 U2 C1 U3 D3 C3 end"),
        ([[WEATHER], "It is sunny"], "U0 U1 U2 D2 C2 end"),
        ([["One moment", ToolCall("convert")], "It is 160.9 km"], "U0 U1 D1 U2 C1 U3 U1 S4 end"),
        ([DOWN], "U0 error end"),
        ([["Hello ", "the", DOWN]], "U0 U1 D1 U1 C1 error end"),
    ],
    ids=["plain", "tags", "reasoning", "narration", "thought", "silent", "suppressed", "down", "midway"],
)
async def test_a_turn_has_the_frames_of_the_protocol_and_rejoins_the_same(chat, script, expected):
    server, client = await chat(*script)
    reply = await client.ask("Hi")
    assert order(reply.frames) == expected

    rejoined = await server.connect(client.session_id)
    assert rejoined.entries == client.entries
    each = [f"{'U' if entry else 'S'}{index}" for index, entry in enumerate(client.entries)]
    assert order(rejoined.frames) == " ".join(["connected", *each])


async def test_a_streaming_entry_opens_empty_on_its_first_text(chat):
    go = asyncio.Event()
    _, client = await chat([" ", go, "Hello"])
    await client.send("user_message", content="Hi")
    await client.until("entry_upsert")
    await client.send("ping", timestamp=1)
    assert (await client.receive())["type"] == "pong"
    go.set()
    opened = (await client.receive())["entry"]
    assert opened == {
        "role": "assistant",
        "content": "",
        "isStreaming": True,
        "timestamp": opened["timestamp"],
    }


async def test_a_suppressed_answer_is_kept_for_the_model_and_never_sent(chat):
    server, client = await chat(["One moment", ToolCall("convert")], "It is a secret", "Welcome")
    reply = await client.ask("100 miles?")
    assert reply.text == "**160.9** km"
    assert "secret" not in str(client.frames)

    assert order((await client.ask("Thanks")).frames) == "U5 U6 D6 C6 end"
    assert server.engine.settings.provider.requests[-1].messages[-2].text == "It is a secret"


async def test_an_answer_that_fails_midway_is_kept_as_truncated(chat):
    _, client = await chat(["Hello ", "the", DOWN])
    reply = await client.ask("Hi")
    assert (reply.status, reply.text, client.entries[1]["truncated"]) == ("failed", "Hello the", True)
    assert reply.error == {"type": "error", "code": "UPSTREAM_ERROR", "message": "The model is down."}
