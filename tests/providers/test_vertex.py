import asyncio
import json
import threading
from datetime import datetime

import google.auth
import pytest
from aiohttp import web
from blockbuster import blockbuster_ctx
from google.auth.credentials import Credentials
from google.auth.exceptions import DefaultCredentialsError

from hal_engine import ToolRegistry, User
from hal_engine.core.errors import ConfigError, ProviderError
from hal_engine.core.messages import (
    AssistantMessage,
    Attachment,
    Text,
    Thinking,
    ToolCall,
    Usage,
    UserMessage,
)
from hal_engine.core.provider import Finish, Request, ToolSpec
from hal_engine.testing import PROVIDER_CHECKS, Play
from tests.support.vendors.chunks import asking, collect, joined, only, parts_of
from tests.support.vendors.loopback import DROP, recordings
from tests.support.vendors.vertex import GeminiServer, VertexClaudeServer, VertexServer, event, fault

TOOLS = (ToolSpec("3d", "Draws.", {"$schema": "x", "type": "object"}),)
METHOD = "publishers/google/models/gemini-3.8-flash:streamGenerateContent?alt=sse"


@pytest.fixture(autouse=True)
def no_ambient_credentials(monkeypatch):
    for name in ("GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION", "GOOGLE_GENAI_API_VERSION"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(google.auth, "default", lambda **_: pytest.fail("Credentials were looked up"))


@pytest.fixture
def vendor_type():
    return VertexServer


@pytest.mark.parametrize("check", PROVIDER_CHECKS)
async def test_vertex_keeps_the_provider_contract(connect, check):
    await check(*await connect())


@pytest.mark.parametrize("server", [GeminiServer, VertexClaudeServer])
async def test_the_gemini_api_and_claude_on_vertex_keep_the_provider_contract(connect, server):
    for check in PROVIDER_CHECKS:
        await check(*await connect(server=server))


async def test_the_gemini_api_takes_its_key_from_the_environment(connect, monkeypatch):
    monkeypatch.delenv("GOOGLE_API_KEY", raising=False)
    monkeypatch.setenv("GEMINI_API_KEY", "from-studio\n")
    provider, vendor = await connect("Hi", server=GeminiServer, api_key=None, frequency_penalty=0.5)
    await collect(provider)
    assert vendor.headers[0]["x-goog-api-key"] == "from-studio"
    assert vendor.paths == ["/v1beta/models/gemini-3.8-flash:streamGenerateContent?alt=sse"]
    assert vendor.requests[0]["generationConfig"] == {"frequencyPenalty": 0.5}
    monkeypatch.delenv("GEMINI_API_KEY")
    with pytest.raises(ConfigError, match="GEMINI_API_KEY"):
        await connect(server=GeminiServer, api_key=None)


@pytest.mark.parametrize("prefix", ["", "anthropic/", "publishers/anthropic/models/"])
async def test_ones_own_credentials_are_refreshed_when_they_expire(connect, prefix):
    class Short(Credentials):
        project_id, refreshes = "demo", 0

        def refresh(self, request):
            self.refreshes += 1
            self.token, self.expiry = f"token-{self.refreshes}", None

    credentials = Short()
    own = {"credentials": credentials, "access_token": None, "project": None}
    model = f"{prefix}claude-haiku-4-5@20251001"
    provider, vendor = await connect(*"ABC", server=VertexClaudeServer, model=model, thinking="low", **own)
    await asyncio.gather(collect(provider), collect(provider))
    credentials.expiry = datetime.fromisoformat("2020-01-01")
    assert joined(await collect(provider)) == "C"
    assert [each["Authorization"] for each in vendor.headers] == [f"Bearer token-{n}" for n in (1, 1, 2)]


async def test_recorded_streams_give_their_text_thinking_calls_and_usage(connect):
    files = sorted(recordings("gemini").glob("*.sse"))
    provider, _ = await connect(*([file.read_bytes()] for file in files))
    assert files
    for file in files:
        events = [json.loads(line[6:]) for line in file.read_bytes().splitlines() if line]
        sent = [part for each in events for part in each["candidates"][0]["content"]["parts"]]
        tokens = events[-1]["usageMetadata"]
        chunks = await collect(provider)
        assert joined(chunks) == "".join(p.get("text", "") for p in sent if not p.get("thought"))
        assert joined(chunks, Thinking) == "".join(p["text"] for p in sent if p.get("thought"))
        calls = [{"name": call.name, "args": call.arguments} for call in only(ToolCall, chunks)]
        assert calls == [p["functionCall"] for p in sent if "functionCall" in p]
        usage = only(Usage, chunks)[-1]
        assert (usage.input_tokens, usage.total_tokens) == (
            tokens["promptTokenCount"],
            tokens["totalTokenCount"],
        )
        assert usage.reasoning_tokens == tokens.get("thoughtsTokenCount", 0)
        assert all(p.get("thoughtSignature", "") in repr(parts_of(chunks)) for p in sent)
        assert chunks[-1] == Finish()


async def test_a_tool_turn_runs_through_an_engine_without_blocking(serve):
    tools = ToolRegistry()

    @tools.tool
    async def weather(city: str):
        """The weather."""
        return f"rain in {city}"

    calls = [ToolCall("weather", {"city": city}) for city in ("Oslo", "Rome")]
    async with VertexServer([Play([Thinking("Two cities"), *calls]), "Wet.", "Yes."]) as vendor:
        ada = await (await serve(provider=vendor.settings(), tools=tools)).connect()
        await asyncio.to_thread(__import__, "anyio._backends._asyncio")
        with blockbuster_ctx("hal_engine"):
            assert (await ada.ask("Weather?")).text == "Wet."
            assert (await ada.ask("Sure?")).text == "Yes."
    results = [part["functionResponse"]["response"] for part in vendor.requests[1]["contents"][-1]["parts"]]
    assert results == [{"output": "rain in Oslo"}, {"output": "rain in Rome"}]
    assert all(signature in vendor.bodies[2] for signature in list(vendor.signed)[:2])
    assert len(vendor.connections) == 1


async def test_signatures_return_on_their_pieces_and_do_not_split_the_answer(connect):
    provider, vendor = await connect()
    thought, first, last = map(
        vendor.sign, [{"thought": True, "text": "Hm"}, {"text": "It \u00e9"}, {"text": ""}]
    )
    sent = [thought, first, {"text": " is so"}, last]
    vendor.play([*map(event, sent), event(reason="STOP")], "Yes")
    parts = parts_of(await collect(provider))
    assert [(type(part), part.text) for part in parts] == [(Thinking, "Hm"), (Text, "It \u00e9 is so")]
    await collect(provider, asking("Hi", AssistantMessage(parts), UserMessage("Sure?")))
    assert vendor.requests[1]["contents"][1]["parts"] == sent


async def test_settings_reach_the_vendor(connect):
    sampling = {"max_tokens": 99, "temperature": 0, "top_p": 0.5, "top_k": 3, "stop": ["END"], "seed": 7}
    extra = {
        "labels": {"a": "b"},
        "tools": [{"googleSearch": {}}],
        "generationConfig": {"topK": None, "seed": 8},
    }
    provider, vendor = await connect(
        Play([ToolCall("_3d"), ToolCall("_3d")]),
        location="europe-west4",
        headers={"X-Team": "blue"},
        tool_choice="3d",
        parallel_tool_calls=False,
        extra=extra,
        **sampling,
    )
    assert [call.name for call in only(ToolCall, await collect(provider, asking(tools=TOOLS)))] == ["3d"]
    body = vendor.requests[0]
    assert vendor.paths == [f"/v1beta1/projects/demo/locations/europe-west4/{METHOD}"]
    assert (vendor.headers[0]["X-Team"], body["labels"]) == ("blue", {"a": "b"})
    assert body["generationConfig"] == {
        "maxOutputTokens": 99,
        "temperature": 0,
        "topP": 0.5,
        "stopSequences": ["END"],
        "seed": 8,
    }
    assert body["toolConfig"]["functionCallingConfig"] == {"mode": "ANY", "allowedFunctionNames": ["_3d"]}
    declared = {"name": "_3d", "description": "Draws.", "parametersJsonSchema": {"type": "object"}}
    assert body["tools"] == [{"functionDeclarations": [declared]}, {"googleSearch": {}}]


@pytest.mark.parametrize(
    ("model", "level", "sent"),
    [
        ("gemini-2.5-flash", "off", {"thinkingBudget": 0}),
        ("gemini-2.5-pro", "off", {"thinkingBudget": 128}),
        ("gemini-2.5-pro", "medium", {"thinkingBudget": 8192}),
        ("gemini-3-pro-preview", "medium", {"thinkingLevel": "HIGH"}),
        ("gemini-3.5-flash", "off", {"thinkingLevel": "MINIMAL"}),
        ("gemini-3.8-flash", "off", {"thinkingLevel": "LOW"}),
        ("gemini-flash-latest", "medium", {"thinkingLevel": "MEDIUM"}),
    ],
)
async def test_a_thinking_level_becomes_what_the_model_takes(connect, model, level, sent):
    provider, vendor = await connect("Hi", model=model, thinking=level)
    await collect(provider)
    assert vendor.requests[0]["generationConfig"] == {
        "thinkingConfig": sent | {"includeThoughts": level != "off"}
    }


async def test_what_a_model_would_refuse_is_said_in_words(connect):
    provider, vendor = await connect("{}", model="gemini-2.5-flash")
    asked = UserMessage("", attachments=(Attachment("1", "cat.gif", "image/gif", 6, b"GIF89a"),))
    await collect(provider, Request((asked,), tools=TOOLS, output_schema={"title": "moons"}))
    body = vendor.requests[0]
    assert "cat.gif is a GIF" in body["contents"][0]["parts"][0]["text"]
    assert ("moons" in str(body["systemInstruction"]), body["generationConfig"]) == (True, {})


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"stop": list("abcdef")}, "stop"),
        ({"seed": 2**31}, "seed"),
        ({"model": "gemini-2.0-flash", "thinking": "low"}, "thinking"),
        ({"model": "gemini?x"}, "model"),
        ({"location": "Europe West"}, "location"),
        ({"project": None}, "project"),
        ({"api_key": "key"}, "access_token"),
        ({"access_token": None, "credentials": "key.json"}, "credentials"),
    ],
)
async def test_a_setting_that_cannot_work_fails_at_start_up(connect, settings, named):
    with pytest.raises(ConfigError, match=f"provider.{named} "):
        await connect(**settings)


async def test_each_user_has_their_own_token_or_key_also_after_a_restart(connect):
    provider, vendor = await connect("A", "B", access_token=lambda user: f"of-{user.id}")
    for name in "ada", "bob":
        await collect(provider, asking(user=User(name)))
        await provider.aclose()
    assert [headers["Authorization"] for headers in vendor.headers] == ["Bearer of-ada", "Bearer of-bob"]
    provider, vendor = await connect("A", access_token=None, project=None, api_key=lambda user: user.id)
    await collect(provider, asking(user=User("ada")))
    assert (vendor.headers[0]["x-goog-api-key"], vendor.headers[0].get("Authorization")) == ("ada", None)
    assert vendor.paths == [f"/v1beta1/{METHOD}"]


async def test_the_sdks_credentials_are_found_and_refreshed_off_the_loop(connect, monkeypatch):
    threads = []

    class Refreshing(Credentials):
        def refresh(self, request):
            threads.append(threading.current_thread())
            self.token = "fresh"

    def default(**_):
        threads.append(threading.current_thread())
        if len(threads) == 1:
            raise DefaultCredentialsError("hunter2")
        return Refreshing(), "demo"

    provider, vendor = await connect("A", "B", access_token=None)
    monkeypatch.setattr(google.auth, "default", default)
    with pytest.raises(ProviderError, match="no usable Google credentials"):
        await collect(provider)
    await asyncio.gather(collect(provider), collect(provider))
    assert [headers["Authorization"] for headers in vendor.headers] == ["Bearer fresh"] * 2
    assert len(threads) == 3
    assert threading.current_thread() not in threads


async def test_a_blocked_prompt_is_a_refusal_and_an_unknown_reason_a_stop(connect):
    provider, _ = await connect([{"promptFeedback": {"blockReason": "SAFETY"}}], [event(reason="NEW")])
    assert [await collect(provider), await collect(provider)] == [[Finish("refusal")], [Finish()]]


async def test_each_failure_names_its_cause(connect):
    too_long = "The input token count (9) exceeds the maximum number of tokens allowed (8)."
    cases = [
        ([json.dumps(fault(429), indent=2).encode()], "limiting requests"),
        ([fault(503)], "overloaded"),
        ([event(reason="MALFORMED_FUNCTION_CALL")], "could not read"),
        ([b"data: {broken\n\n"], "expected format"),
        ([DROP], "could not be reached"),
        (web.Response(status=502, text="<html>" * 9000), "overloaded"),
        (web.json_response([fault(400, too_long)], status=400), "context window"),
        (web.json_response(fault(400, "", {"reason": "API_KEY_INVALID"}), status=400), "credentials"),
    ]
    provider, _ = await connect(*(reply for reply, _ in cases))
    for _, cause in cases:
        with pytest.raises(ProviderError, match=cause):
            await collect(provider)
