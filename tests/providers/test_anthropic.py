import asyncio
import json
import os

import pytest
from aiohttp import web
from msgspec.structs import replace

from hal_engine import ToolRegistry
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
from hal_engine.core.user import User
from hal_engine.providers import build_provider
from hal_engine.testing import PROVIDER_CHECKS, Play
from tests.support.vendors.anthropic import REDACTED, THOUGHTS, AnthropicServer, block, ending, flat
from tests.support.vendors.chunks import asking, collect, joined, only, parts_of
from tests.support.vendors.loopback import DROP, recordings

TOOLS = (ToolSpec("f", "Does it.", {"type": "object"}),)
THINKS_AND_CALLS = Play([Thinking("Hm so"), REDACTED, Text("Wait"), Thinking(""), ToolCall("f", {"a": 1})])
CALL = {"type": "tool_use", "id": "1", "name": "f", "input": {}}


@pytest.fixture(autouse=True)
def no_credentials_of_this_machine(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def vendor_type():
    return AnthropicServer


async def continued(provider, request):
    """The request that follows once the reply's calls are answered."""
    said = AssistantMessage(parts_of(await collect(provider, request)))
    results = ToolMessage(tuple(ToolOutput(call.id, call.name, "ok") for call in said.tool_calls))
    return replace(request, messages=(*request.messages, said, results))


def thoughts_sent(vendor):
    return [sum(each.get("type") in THOUGHTS for _, each in flat(body)) for body in vendor.requests]


@pytest.mark.parametrize("model", ["claude-sonnet-5-5", "claude-haiku-4-5"])
@pytest.mark.parametrize("check", PROVIDER_CHECKS)
async def test_it_keeps_the_provider_contract(connect, check, model):
    await check(*await connect(model=model, thinking="high"))


@pytest.mark.parametrize(
    "change",
    [
        lambda request: replace(request, system="Another prompt"),
        lambda request: replace(request, tools=(*TOOLS, ToolSpec("g", "New.", {}))),
        lambda request: replace(request, messages=request.messages[1:]),
    ],
)
@pytest.mark.parametrize(
    ("model", "sent"),
    [
        ("claude-sonnet-5-5", [0, 3, 0, 3]),
        ("claude-opus-4-8", [0, 3, 6, 9]),
        ("claude-haiku-4-5", [0, 3, 6, 9]),
    ],
)
async def test_thinking_goes_back_unless_it_is_bound_to_what_has_changed(connect, change, model, sent):
    provider, vendor = await connect(*[THINKS_AND_CALLS] * 4, model=model, thinking="low")
    request = asking("Earlier", UserMessage("Hi"), tools=TOOLS)
    for _ in range(2):
        request = await continued(provider, request)
    await collect(provider, await continued(provider, change(request)))
    assert thoughts_sent(vendor) == sent
    assert all("thinking" in body for body in vendor.requests)


async def test_thinking_after_a_part_that_was_not_kept_stays_behind_and_altered_thinking_is_refused(connect):
    provider, vendor = await connect(THINKS_AND_CALLS, "ok", "ok")
    _, said, results = (await continued(provider, asking(tools=TOOLS))).messages
    without_text = AssistantMessage(tuple(part for part in said.parts if not isinstance(part, Text)))
    await collect(provider, asking("Hi", without_text, results, tools=TOOLS))
    assert thoughts_sent(vendor) == [0, 2]
    altered = AssistantMessage((replace(said.parts[0], text="Other"), *said.parts[1:]))
    with pytest.raises(ProviderError) as caught:
        await collect(provider, asking("Hi", altered, results, tools=TOOLS))
    assert caught.value.detail == "status=400 type=invalid_request_error"
    assert "a thinking block is changed" in vendor.objections.pop()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"max_tokens": 32_000, "thinking": None, "output_config": None, "tool_choice": None}),
        ({"thinking": "off"}, {"thinking": {"type": "between_tools"}}),
        ({"thinking": "off", "model": "claude-opus-4-8"}, {"thinking": {"type": "disabled"}}),
        (
            {"thinking": "low"},
            {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": "low"}},
        ),
        (
            {"thinking": "high", "model": "claude-haiku-4-5", "max_tokens": 4000},
            {"thinking": {"type": "enabled", "budget_tokens": 2000}, "output_config": None},
        ),
        (
            {"thinking": "low", "extra": {"output_config": {"effort": "max"}}},
            {"output_config": {"effort": "max"}},
        ),
        ({"stop": ["END"], "extra": {"metadata": {}}}, {"stop_sequences": ["END"], "metadata": {}}),
        (
            {"parallel_tool_calls": False},
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
        ),
        ({"parallel_tool_calls": False, "tool_choice": "none"}, {"tool_choice": {"type": "none"}}),
        ({"tool_choice": "required", "model": "claude-opus-4-8"}, {"tool_choice": {"type": "any"}}),
        ({"tool_choice": "f", "model": "claude-opus-4-8"}, {"tool_choice": {"type": "tool", "name": "f"}}),
    ],
)
async def test_settings_are_sent_in_the_form_that_the_model_takes(connect, settings, expected):
    provider, vendor = await connect("ok", **settings)
    await collect(provider, asking(tools=TOOLS))
    assert {name: vendor.requests[0].get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("key", "settings"),
    [
        *((key, {key: 1}) for key in ("temperature", "top_p", "top_k", "seed")),
        ("stop", {"stop": ["\n"]}),
        ("thinking", {"thinking": "off", "model": "claude-opus-5-5"}),
        ("thinking", {"thinking": "off", "model": "claude-sonnet-5-6"}),
        ("tool_choice", {"tool_choice": "required", "model": "claude-fable-5-1"}),
        ("tool_choice", {"tool_choice": "f", "thinking": "low"}),
        ("max_tokens", {"max_tokens": 1024, "thinking": "low"}),
        ("api_key", {"api_key": None}),
    ],
)
def test_what_would_be_refused_fails_at_start_up(key, settings):
    usual = {"type": "anthropic", "model": "claude-sonnet-4-20250514", "api_key": "key"}
    with pytest.raises(ConfigError, match=f"provider.{key}"):
        build_provider(ProviderSettings(**usual | settings))


@pytest.mark.parametrize(
    ("caching", "stable_chars", "marked"),
    [(True, 6, ["Always", "Hi"]), (True, 0, ["f", "Hi"]), (False, 6, [])],
)
async def test_what_stays_the_same_is_marked_for_the_cache(connect, caching, stable_chars, marked):
    usage = Usage(100, 9, cached_tokens=60, cache_write_tokens=30, reasoning_tokens=4)
    provider, vendor = await connect(Play(usage=usage), prompt_caching=caching)
    chunks = await collect(provider, asking(system="Always now", stable_chars=stable_chars, tools=TOOLS))
    blocks = [each for _, each in flat(vendor.requests[0]) if "cache_control" in each]
    assert [each.get("text") or each["name"] for each in blocks] == marked
    assert only(Usage, chunks)[-1] == usage


@pytest.mark.parametrize(
    ("field", "is_enforced"),
    [
        ({"type": "integer", "minimum": 0}, True),
        ({"type": "array", "items": {"$ref": "#/$defs/name"}}, True),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, False),
        ({"type": "array", "items": {"$ref": "#"}}, False),
        ({}, False),
    ],
)
async def test_a_schema_that_cannot_be_enforced_is_asked_for_in_the_prompt(connect, field, is_enforced):
    provider, vendor = await connect("{}")
    schema = {"type": "object", "properties": {"a": field}, "$defs": {"name": {"type": "string"}}}
    await collect(provider, asking(output_schema=schema))
    [body] = vendor.requests
    assert ("output_config" in body, "system" not in body) == (is_enforced, is_enforced)
    assert is_enforced or json.dumps(schema) in body["system"][0]["text"]


async def test_arguments_show_that_the_model_is_at_work_and_pings_do_not(connect):
    start, fragment, stop = block(0, CALL, {"type": "input_json_delta", "partial_json": '{"a": 1}'})
    pinged, seen = asyncio.Event(), asyncio.Event()
    opening = {"type": "message_start", "message": {"usage": {"input_tokens": 3}}}
    provider, vendor = await connect()
    ping = vendor.encode({"type": "ping"}) + vendor.encode(opening)
    vendor.play([ping, pinged, start, fragment, seen, stop, *ending("tool_use")])
    async with provider.stream(asking()) as chunks:
        assert await anext(chunks) == Usage(3)
        pinged.set()
        assert await anext(chunks) == Text("")
        seen.set()
        assert [chunk async for chunk in chunks][-2:] == [ToolCall("f", {"a": 1}, "1"), Finish()]


async def test_a_complete_reply_stands_when_its_connection_is_then_lost(connect):
    provider, _ = await connect([*block(0, {"type": "text", "text": "All"}), ending()[0], DROP])
    assert (await collect(provider))[-1] == Finish()


async def test_a_call_that_the_length_limit_cut_off_is_not_run(connect):
    provider, _ = await connect([*block(0, CALL), *block(1, CALL | {"id": "2"}), *ending("max_tokens")])
    assert [bool(call.problem) for call in only(ToolCall, await collect(provider))] == [False, True]


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        ([b"data: {broken\n\n"], "expected format"),
        (block(5, CALL, {"type": "text_delta", "text": "x"})[1:], "expected format"),
        (block(1, CALL, *[{"partial_json": "x" * 1_000_000}] * 5), "more than"),
        ([{"type": "error", "error": {"type": "rate_limit_error"}}], "limiting"),
    ],
)
async def test_a_broken_stream_fails_after_the_text_so_far(connect, steps, said):
    provider, _ = await connect([*block(0, {"type": "text", "text": "Half"}), *steps, *ending()])
    with pytest.raises(ProviderError, match=said):
        await collect(provider, into=(chunks := []))
    assert joined(chunks) == "Half"


async def test_users_share_a_connection_but_no_key_and_a_closed_provider_works_again(connect):
    provider, vendor = await connect("a", "b", "c", api_key=lambda user: user.id, headers={"x-team": "blue"})
    for name in "ann", "bob":
        await collect(provider, asking(user=User(name)))
    assert len(vendor.connections) == 1
    await provider.aclose()
    assert joined(await collect(provider, asking(user=User("cy")))) == "c"
    assert [h.getall("Authorization") for h in vendor.headers] == [
        ["Bearer ann"],
        ["Bearer bob"],
        ["Bearer cy"],
    ]
    assert vendor.headers[0]["x-team"] == "blue"


@pytest.mark.parametrize(("variable", "sent"), [("ANTHROPIC_API_KEY", "Bearer k"), ("UNRELATED", None)])
async def test_the_key_may_come_from_the_environment_or_be_absent(connect, monkeypatch, variable, sent):
    monkeypatch.setenv(variable, "k\n")
    provider, vendor = await connect("ok", api_key=None)
    await collect(provider)
    assert vendor.headers[0].get("Authorization") == sent


async def test_the_sdk_exchanges_a_workload_identity_for_a_token(connect, monkeypatch):
    class Federating(AnthropicServer):
        route = "/v1/{path:.+}"

        def objection(self, body, request):
            return None

    monkeypatch.setenv("ANTHROPIC_IDENTITY_TOKEN", "identity")
    monkeypatch.setenv("ANTHROPIC_FEDERATION_RULE_ID", "rule")
    monkeypatch.setenv("ANTHROPIC_ORGANIZATION_ID", "organisation")
    token = web.json_response({"access_token": "minted", "expires_in": 3600, "token_type": "Bearer"})
    provider, vendor = await connect(Play(status=403), token, "ok", server=Federating, api_key=None)
    with pytest.raises(ProviderError, match="credentials"):
        await collect(provider)
    assert joined(await collect(provider)) == "ok"
    assert vendor.headers[-1]["Authorization"] == "Bearer minted"


async def test_streams_recorded_from_anthropic(connect):
    folder, names = recordings("anthropic"), ["parallel-tools.1", "parallel-tools.2", "thinking"]
    streams = [(folder / f"{name}.sse").read_bytes() for name in names]
    provider, _ = await connect(*([stream] for stream in streams))
    called, answered, thought = replies = [await collect(provider) for _ in names]
    assert [only(Usage, each)[-1] for each in replies] == [Usage(542, 62), Usage(678, 82), Usage(43, 282)]
    assert only(ToolCall, called) == [
        ToolCall("pelican_name_generator", {}, "toolu_01LtHJmixrs9NcWQkK8hu8hj"),
        ToolCall("pelican_name_generator", {}, "toolu_01N8a4jWyf116qKTMqKKmjyt"),
    ]
    for stream, chunks in zip(streams, replies, strict=True):
        deltas = [
            json.loads(line[5:]).get("delta", {}) for line in stream.splitlines() if line[:5] == b"data:"
        ]
        text, thinking, signature = (
            "".join(delta.get(key, "") for delta in deltas) for key in ("text", "thinking", "signature")
        )
        signed = "".join(each.echo.data["signature"] for each in only(Thinking, chunks) if each.echo)
        assert (joined(chunks), joined(chunks, Thinking), signed) == (text, thinking, signature)
    assert joined(answered).endswith("friend! \U0001f985")
    assert joined(thought, Thinking).startswith("This is a straightforward question")


async def test_a_tool_turn_through_an_engine_keeps_its_thinking_for_the_next_turn(serve):
    tools = ToolRegistry()

    @tools.tool
    def weather(city: str) -> str:
        """The weather in a city."""
        return f"Rain in {city}"

    first = Play([Thinking("Look it up"), REDACTED, ToolCall("weather", {"city": "Berlin"})])
    async with AnthropicServer([first, Play([Thinking("Wet"), Text("It rains.")]), "Bye"]) as vendor:
        server = await serve(provider=vendor.settings(thinking="medium"), tools=tools)
        client = await server.connect()
        assert (await client.ask("Weather in Berlin?")).text == "It rains."
        assert (await client.ask("Thanks")).text == "Bye"
    assert "Rain in Berlin" in vendor.bodies[1]
    assert thoughts_sent(vendor) == [0, 2, 3]
