import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from hal_engine import ToolRegistry, User
from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError, ProviderError
from hal_engine.core.messages import (
    AssistantMessage,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
    ToolOutput,
    Usage,
    UserMessage,
)
from hal_engine.core.provider import Finish, ToolSpec
from hal_engine.providers import build_provider
from hal_engine.providers.openai.chat.request import chat_body
from hal_engine.providers.openai.client import DirectClient
from hal_engine.providers.openai.quirks import quirks_of
from hal_engine.providers.openai.responses.request import responses_body
from hal_engine.testing import PROVIDER_CHECKS, Play
from tests.support.vendors.chunks import asking, collect, joined, only, parts_of
from tests.support.vendors.loopback import recordings
from tests.support.vendors.openai_chat import OpenAIChatServer
from tests.support.vendors.openai_responses import OpenAIResponsesServer, added, completed, done, event

TOOLS = (ToolSpec("f", "Does it.", {"type": "object"}),)


@pytest.fixture(autouse=True)
def no_address(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


@pytest.fixture
def vendor_type():
    return OpenAIResponsesServer


def at_openai(**settings):
    return ProviderSettings(type="openai", model="m", api_key="key", **settings)


def after(*parts):
    said = AssistantMessage(parts)
    outputs = tuple(ToolOutput(call.id, call.name, "ok") for call in said.tool_calls)
    return asking("Hi", said, ToolMessage(outputs) if outputs else UserMessage("Go on"), tools=TOOLS)


@pytest.mark.parametrize("check", PROVIDER_CHECKS)
async def test_it_keeps_the_provider_contract(connect, check):
    await check(*await connect(thinking="medium"))


@pytest.mark.parametrize("server", [OpenAIResponsesServer, OpenAIChatServer])
async def test_an_engine_completes_a_tool_turn(serve, server):
    tools = ToolRegistry()

    @tools.tool
    def weather(city: str):
        """The weather."""
        return f"Rain in {city}"

    asks = Play([Thinking("Look it up"), Text("Wait."), ToolCall("weather", {"city": "Berlin"})])
    async with server([asks, "It rains."]) as vendor:
        engine = (await serve(provider=vendor.settings(thinking="low"), tools=tools)).engine
        result = await (await engine.create_session(User("ada"))).run_turn("Weather?")
    assert result.text.endswith("It rains.")
    assert "Look it up" in vendor.bodies[1]
    assert "Rain in Berlin" in vendor.bodies[1]


@pytest.mark.parametrize(
    ("settings", "variable", "path"),
    [
        ({}, "", "/responses"),
        ({"api": "chat"}, "", "/chat/completions"),
        ({"base_url": "http://127.0.0.1:1"}, "", "/chat/completions"),
        ({}, "http://127.0.0.1:1", "/chat/completions"),
        ({"api": "responses"}, "http://127.0.0.1:1", "/responses"),
    ],
)
async def test_the_api_follows_from_the_address_unless_it_is_set(monkeypatch, settings, variable, path):
    @asynccontextmanager
    async def post(self, path, body, user):
        raise ProviderError("UPSTREAM_ERROR", path)
        yield

    monkeypatch.setattr(DirectClient, "post", post)
    if variable:
        monkeypatch.setenv("OPENAI_BASE_URL", variable)
    provider = build_provider(at_openai(**settings))
    with pytest.raises(ProviderError, match=path):
        await collect(provider)
    await provider.aclose()


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"top_k": 3, "api": "chat"}, "top_k"),
        ({"seed": 0}, "seed"),
        ({"stop": ["a"]}, "stop"),
        ({"stop": list("abcde"), "api": "chat"}, "stop"),
        ({"temperature": 0, "thinking": "low"}, "temperature"),
        ({"max_tokens": 15}, "max_tokens"),
    ],
)
def test_a_setting_that_openai_refuses_fails_at_start_up(settings, key):
    with pytest.raises(ConfigError, match=f"provider.{key} "):
        build_provider(at_openai(**settings))


@pytest.mark.parametrize("write", [responses_body, chat_body])
def test_a_session_has_a_cache_key_that_does_not_give_its_id_away(write):
    def key(session, **settings):
        body = write(
            asking(session_id=session), at_openai(**settings), quirks_of("api.openai.com", "m"), "vendor"
        )
        assert session not in json.dumps(body)
        return body.get("prompt_cache_key")

    assert key("session-1") == key("session-1") != key("session-2")
    assert key("session-1", prompt_caching=False) is None


async def test_settings_reach_the_vendor_and_nothing_is_stored_there(connect):
    settings = {"temperature": 0, "parallel_tool_calls": False}
    provider, vendor = await connect(
        "a", "b", thinking="high", max_tokens=99, tool_choice="f", extra={"service_tier": "flex"}, **settings
    )
    await collect(provider, asking(system="Be brief.", tools=TOOLS))
    await collect(provider, after(ToolCall("f", {}, "1")))
    parameters = {"type": "object", "properties": {}}
    assert vendor.requests[0] == settings | {
        "model": "test",
        "stream": True,
        "store": False,
        "instructions": "Be brief.",
        "input": [{"role": "user", "content": "Hi"}],
        "max_output_tokens": 99,
        "reasoning": {"effort": "high", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "tools": [
            {
                "type": "function",
                "name": "f",
                "description": "Does it.",
                "parameters": parameters,
                "strict": False,
            }
        ],
        "tool_choice": {"type": "function", "name": "f"},
        "service_tier": "flex",
    }
    assert "tool_choice" not in vendor.requests[1]


async def test_reasoning_goes_back_only_with_the_item_that_followed_it(connect):
    provider, vendor = await connect(Play([Thinking("Hm"), Text("Wait"), Thinking(""), ToolCall("f")]))
    thought, text, unseen, call = parts_of(await collect(provider))

    async def sent(*parts):
        vendor.play("ok")
        await collect(provider, after(*parts))
        return [
            (item["type"], "id" in item, item.get("phase")) for item in vendor.requests[-1]["input"][1:-1]
        ]

    reasoning, message = ("reasoning", True, None), ("message", True, "commentary")
    assert await sent(thought, text, unseen, call) == [
        reasoning,
        message,
        reasoning,
        ("function_call", True, None),
    ]
    assert await sent(thought, text, unseen) == [reasoning, message]
    assert await sent(thought, Text("Wa")) == [("message", False, None)]
    assert await sent(text) == [("message", False, "commentary")]
    assert await sent(thought, Text(" ", text.echo), call) == [("function_call", False, None)]


async def test_an_open_models_reasoning_goes_back_though_its_items_end_late(connect):
    call = {"name": "f", "call_id": "1", "arguments": "{}"}
    steps = [
        added("reasoning", id="r"),
        event("reasoning_text.delta", delta="Hm"),
        added("function_call", **call),
    ]
    ends = [done("reasoning", id="r", encrypted_content=""), done("function_call", **call), completed()]
    provider, vendor = await connect([*steps, *ends], "ok")
    vendor.objection = lambda *_: None
    await collect(provider, after(*parts_of(await collect(provider))))
    assert vendor.requests[1]["input"][1:3] == [
        {
            "type": "reasoning",
            "id": "r",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm"}],
        },
        {"type": "function_call", **call},
    ]


@pytest.mark.parametrize(
    "step", [added("reasoning", id="r"), event("function_call_arguments.delta", delta="{")]
)
async def test_unseen_work_is_an_empty_text(connect, step):
    provider, _ = await connect([step, asyncio.Event()])
    async with provider.stream(asking()) as chunks:
        assert await anext(chunks) == Text("")


@pytest.mark.parametrize("end", [[], [done("function_call", name="f", arguments="", status="incomplete")]])
async def test_a_call_that_the_length_limit_cuts_is_a_problem(connect, end):
    provider, _ = await connect([added("function_call", name="f"), *end, completed("incomplete")])
    chunks = await collect(provider)
    [call] = only(ToolCall, chunks)
    assert "length limit" in call.problem
    assert chunks[-1] == Finish("length")


async def test_a_models_refusal_is_text_with_its_reason(connect):
    provider, _ = await connect([event("refusal.delta", delta="No."), completed()])
    assert await collect(provider) == [Text("No."), Usage(10, 5), Finish("refusal")]


@pytest.mark.parametrize(
    ("step", "advice", "retryable"),
    [
        ({"type": "error", "code": "rate_limit_exceeded"}, "limiting", True),
        ({"type": "error", "error": {"code": "context_length_exceeded"}}, "context_window", False),
        ({"error": {"code": 503}}, "overloaded", True),
        (completed("failed", error={"code": "insufficient_quota"}), "credit", False),
        (completed("failed", error={"code": "invalid_image"}), "refused the request", False),
        (completed("failed"), "overloaded", True),
        (b"data: {broken\n\n", "expected format", False),
        (done("function_call", name="f", arguments="x" * 2_000_001), "tool arguments", False),
    ],
)
async def test_an_error_that_arrives_as_an_event_fails_after_the_text_so_far(
    connect, step, advice, retryable
):
    provider, _ = await connect([event("output_text.delta", delta="Half"), step, completed()])
    with pytest.raises(ProviderError, match=advice) as caught:
        await collect(provider, into=(chunks := []))
    assert (joined(chunks), caught.value.retryable) == ("Half", retryable)


async def test_streams_recorded_from_openai(connect):
    folder = recordings("openai-responses")
    streams = [
        (folder / f"{name}.sse").read_bytes()
        for name in ("tool-then-text.1", "tool-then-text.2", "reasoning")
    ]
    provider, _ = await connect(*([stream] for stream in (*streams, streams[2])))
    *_, call, usage, _ = await collect(provider)
    assert (call.name, call.arguments, usage) == ("get_capital", {"country": "France"}, Usage(255, 16))
    chunks = await collect(provider)
    assert (joined(chunks), only(Usage, chunks)) == ("The capital of France is Paris.", [Usage(278, 9)])
    assert only(Usage, await collect(provider)) == [Usage(13, 1680, reasoning_tokens=1408)]
    events = [json.loads(line[6:]) for line in streams[2].splitlines() if line.startswith(b"data: ")]
    reasoning, message = (each["item"] for each in events if each["type"] == "response.output_item.done")
    thought, text = parts_of(await collect(provider))
    assert thought.text == "\n\n".join(part["text"] for part in reasoning["summary"])
    assert thought.echo.data == {"id": reasoning["id"], "encrypted_content": reasoning["encrypted_content"]}
    assert (text.text, text.echo.data) == (message["content"][0]["text"], {"id": message["id"]})
