import asyncio
import json
import os
from contextlib import aclosing
from datetime import UTC, datetime, timedelta
from itertools import count
from types import SimpleNamespace

import boto3
import botocore.session
import pytest
from aiohttp import web
from blockbuster import blockbuster_ctx
from botocore.credentials import CredentialResolver, DeferredRefreshableCredentials
from pydantic import BaseModel, Field

from hal_engine import Text, Thinking, ToolCall, ToolRegistry, User
from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError, ProviderError
from hal_engine.core.messages import AssistantMessage, Attachment, ToolMessage, ToolOutput, Usage, UserMessage
from hal_engine.core.provider import Request, ToolSpec
from hal_engine.core.reply import ReplyBuilder
from hal_engine.providers import build_provider
from hal_engine.providers.bedrock.adapter import Bedrock
from hal_engine.testing import PROVIDER_CHECKS, Play
from tests.support.vendors.bedrock import (
    BOUND,
    BUDGETED,
    KEY_ID,
    LLAMA,
    NOVA,
    REGION,
    SECRET,
    BedrockServer,
    block,
    blocks,
    frame,
    stop,
)
from tests.support.vendors.loopback import DROP, recordings, self_signed

HI = UserMessage("Hi")
TOOLS = (ToolSpec("f", "", {"type": "object"}),)
CALLED = AssistantMessage((ToolCall("f", {}, "1"),))
ANSWERED = ToolMessage((ToolOutput("1", "f", "ok"),))
FIELDS = "additionalModelRequestFields"


@pytest.fixture(autouse=True)
def dummy_credentials(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def vendor_type():
    return BedrockServer


async def ask(provider, *messages, **options):
    reply, request = ReplyBuilder(), Request(messages or (HI,), **options)
    reply.begin(request)
    async with provider.stream(request) as chunks:
        async for chunk in chunks:
            reply.add(chunk)
    return reply


def said(reply):
    return AssistantMessage(reply.finish((), keep_calls=True))


def answers(message):
    return ToolMessage(tuple(ToolOutput(call.id, call.name, "ok") for call in message.tool_calls))


@pytest.mark.parametrize("check", PROVIDER_CHECKS)
async def test_the_provider_keeps_the_contract(connect, check):
    await check(*await connect(thinking="low"))


@pytest.mark.parametrize("model", [BOUND, NOVA, LLAMA])
async def test_each_family_of_models_gets_a_history_that_it_accepts(connect, model):
    provider, vendor = await connect(model=model)
    for check in PROVIDER_CHECKS:
        if any(word in check.__name__ for word in ("thinking", "history", "schema", "attachments", "prompt")):
            vendor.bodies.clear()
            await check(provider, vendor)


async def test_real_streams_give_their_text_thinking_calls_and_usage(connect):
    streams = {path.stem: path.read_bytes() for path in recordings("bedrock").iterdir()}
    provider, vendor = await connect()
    got = {}
    for name, stream in streams.items():
        vendor.play([stream[at : at + 97] for at in range(0, len(stream), 97)])
        got[name] = await ask(provider)
    assert {name: (reply.usage(), reply.reason) for name, reply in got.items()} == {
        "text": (Usage(13, 82), "stop"),
        "thinking": (Usage(36, 73), "stop"),
        "tool-then-text.1": (Usage(471, 91), "stop"),
        "tool-then-text.2": (Usage(577, 18), "stop"),
    }
    assert said(got["text"]).text.startswith("The capital of France is Paris. Paris is not only")
    assert said(got["text"]).text.endswith('"The City of Light" or "The City of Love."')
    thinking, text = said(got["thinking"]).parts
    assert thinking.text.startswith("The user has greeted me")
    assert thinking.text.endswith("how I can help them today.")
    assert thinking.echo.data["signature"].startswith("Eu0CCkgIBxAB")
    assert text == Text("Hello! It's nice to meet you. How can I help you today?")
    called = said(got["tool-then-text.1"])
    assert (type(called.parts[0]), called.text.strip()) == (Thinking, "")
    assert called.parts[0].text.endswith("the current temperature in Paris.")
    assert called.tool_calls == [
        ToolCall("get_temperature", {"city": "Paris"}, "tooluse_lAG_zP8QRHmSYOwZzzaCqA")
    ]
    assert (
        said(got["tool-then-text.2"]).text
        == "The current temperature in Paris, the capital of France, is 30°C."
    )


@pytest.mark.parametrize("model", [BUDGETED, BOUND])
async def test_a_tool_turn_echoes_its_thinking_and_never_blocks_the_loop(serve, model):
    tools = ToolRegistry()
    tools.tool(lambda: "noon", name="clock")
    async with BedrockServer([Play([Thinking("Look it up"), ToolCall("clock")]), "It is noon."]) as vendor:
        server = await serve(provider=vendor.settings(model=model, thinking="high"), tools=tools)
        client = await server.connect()
        await asyncio.to_thread(__import__, "anyio._backends._asyncio")
        with blockbuster_ctx("hal_engine"):
            assert (await client.ask("Time?")).text == "It is noon."
    [reasoning] = blocks(vendor.requests[1]["messages"], "reasoningContent")
    assert reasoning["reasoningText"]["text"] == "Look it up"
    assert "thinking" in vendor.requests[1][FIELDS]
    assert len(vendor.connections) == 1


@pytest.mark.parametrize(("output_tokens", "is_sent_again"), [(0, False), (7, True)])
async def test_input_that_a_guardrail_blocked_is_not_sent_again(connect, output_tokens, is_sent_again):
    usage = {"metadata": {"usage": {"outputTokens": output_tokens}}}
    provider, vendor = await connect(
        [*block(0, {"text": "No cacti."}), stop("guardrail_intervened"), usage], "ok"
    )
    earlier = HI, AssistantMessage((Text("Hello"),)), UserMessage("A cactus?")
    refusal = said(await ask(provider, *earlier))
    assert refusal.text == "No cacti."
    await ask(provider, *earlier, refusal, UserMessage("A rose?"))
    texts = blocks(vendor.requests[1]["messages"], "text")
    assert (texts[:2], texts[-1], "cact" in str(texts)) == (["Hi", "Hello"], "A rose?", is_sent_again)


async def test_bound_thinking_goes_back_only_after_what_it_followed(connect):
    thought = Play([Thinking("Hm"), ToolCall("f")])
    provider, vendor = await connect(thought, thought, "a", "b", "c", model=BOUND)
    first = said(await ask(provider, system="Old", tools=TOOLS))
    history = (HI, first, answers(first))
    second = said(await ask(provider, *history, system="New", tools=TOOLS))
    history += (second, answers(second))
    await ask(provider, *history, system="New", tools=TOOLS)
    await ask(provider, *history, system="New", tools=TOOLS, must_answer=True)
    await ask(provider, HI, *history[3:], system="New", tools=TOOLS)
    assert [len(blocks(body["messages"], "reasoningContent")) for body in vendor.requests] == [0, 0, 1, 1, 0]


async def test_redacted_reasoning_keeps_its_bytes_and_its_place_among_the_calls(connect):
    hidden = [{"reasoningContent": {"redactedContent": piece}} for piece in ("AA==", "/w==")]
    one, two = (block(n, call={"toolUseId": f"t{n}", "name": "f"}) for n in (0, 2))
    provider, vendor = await connect([*one, *block(1, *hidden), *two, stop("tool_use")], "Done")
    message = said(await ask(provider, tools=TOOLS))
    await ask(provider, HI, message, answers(message), tools=TOOLS)
    assert vendor.requests[1]["messages"][1]["content"][1] == {
        "reasoningContent": {"redactedContent": "AP8="}
    }


async def test_a_call_shows_life_while_it_is_written_and_is_not_run_if_cut_off(connect):
    go_on = asyncio.Event()
    start, end = block(0, call={"toolUseId": "t", "name": "f"})
    _, vendor = await connect([start, go_on, end, stop("max_tokens"), DROP])
    provider = Bedrock(ProviderSettings(**vendor.settings()))
    async with aclosing(provider), provider.stream(Request((HI,))) as chunks:
        assert await anext(chunks) == Text("")
        go_on.set()
        *_, call, finish = [chunk async for chunk in chunks]
    assert ("length limit" in call.problem, finish.reason) == (True, "length")


@pytest.mark.parametrize(
    ("settings", "config", "fields"),
    [
        (
            {"thinking": "medium"},
            {"maxTokens": 12288},
            {"thinking": {"type": "enabled", "budget_tokens": 8192}},
        ),
        (
            {"thinking": "high", "max_tokens": 1500},
            {"maxTokens": 1500},
            {"thinking": {"type": "enabled", "budget_tokens": 1024}},
        ),
        (
            {"thinking": "off", "temperature": 0, "top_k": 3},
            {"temperature": 0},
            {"thinking": {"type": "disabled"}, "top_k": 3},
        ),
        (
            {"model": BOUND, "thinking": "low"},
            {"maxTokens": 32_000},
            {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": "low"}},
        ),
        (
            {"model": "us.anthropic.claude-sonnet-5-5", "thinking": "off"},
            {"maxTokens": 32_000},
            {"thinking": {"type": "between_tools"}},
        ),
        ({"model": "openai.gpt-oss-20b-1:0", "thinking": "low"}, None, {"reasoning_effort": "low"}),
        (
            {"model": NOVA, "top_p": 0.5, "top_k": 3, "stop": ["x"], "extra": {FIELDS: {"own": 1}}},
            {"topP": 0.5, "stopSequences": ["x"]},
            {"inferenceConfig": {"topK": 3}, "own": 1},
        ),
    ],
)
async def test_settings_are_sent_in_the_models_own_terms(connect, settings, config, fields):
    provider, vendor = await connect("ok", headers={"X-Amzn-Team": "blue"}, **settings)
    await ask(provider)
    assert (vendor.requests[0].get("inferenceConfig"), vendor.requests[0][FIELDS]) == (config, fields)
    assert vendor.headers[0]["X-Amzn-Team"] == "blue"
    assert "x-amzn-team" in vendor.headers[0]["Authorization"]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"region": None}, "provider.region"),
        ({"region": "eu west"}, "eu west"),
        ({"seed": 1}, "provider.seed"),
        ({"presence_penalty": 1}, "provider.presence_penalty"),
        ({"credentials": {"key": "x"}}, "must be a boto3.Session"),
        ({"temperature": 1.5}, "provider.temperature"),
        ({"temperature": 0, "top_p": 0.5}, "provider.top_p"),
        ({"thinking": "low", "temperature": 0}, "provider.temperature"),
        ({"thinking": "low", "max_tokens": 1024}, "provider.max_tokens"),
        ({"thinking": "low", "tool_choice": "required"}, "provider.tool_choice"),
        ({"model": BOUND, "top_p": 1}, "provider.top_p"),
        ({"model": LLAMA, "top_k": 1}, "provider.top_k"),
        ({"model": LLAMA, "thinking": "low"}, "provider.thinking"),
        ({"model": "us.anthropic.claude-opus-5-5", "thinking": "off"}, "provider.thinking"),
        ({"model": "us.anthropic.claude-fable-5", "thinking": "off"}, "provider.thinking"),
        ({"model": "us.anthropic.claude-opus-5-5", "tool_choice": "required"}, "provider.tool_choice"),
        ({"model": LLAMA, "parallel_tool_calls": False}, "provider.parallel_tool_calls"),
        ({"model": "qwen.qwen3-32b-v1:0", "stop": ["x"]}, "provider.stop"),
        ({"extra": {"top_k": 1}}, "provider.extra.top_k"),
    ],
)
def test_a_setting_that_bedrock_would_refuse_fails_at_start_up(settings, named):
    with pytest.raises(ConfigError, match=named):
        build_provider(
            ProviderSettings(**{"type": "bedrock", "model": BUDGETED, "region": REGION, **settings})
        )


async def test_cache_points_follow_the_stable_prompt_and_the_last_message(connect):
    point, usage = {"cachePoint": {"type": "default"}}, Usage(100, 5, 60, 30)
    provider, vendor = await connect(Play(usage=usage))
    assert (await ask(provider, system="stable fresh", stable_chars=6)).usage() == usage
    assert vendor.requests[0]["system"] == [{"text": "stable"}, point, {"text": " fresh"}]
    assert vendor.requests[0]["messages"][0]["content"] == [{"text": "Hi"}, point]
    provider, vendor = await connect("ok", prompt_caching=False)
    await ask(provider, system="stable fresh", stable_chars=6)
    assert "cachePoint" not in vendor.bodies[0]


async def test_a_tool_is_forced_once_and_can_be_forbidden_on_any_model(connect):
    async def three_calls(**settings):
        provider, vendor = await connect("a", "b", "c", tool_choice="f", **settings)
        await ask(provider, tools=TOOLS)
        await ask(provider, HI, CALLED, ANSWERED, tools=TOOLS)
        await ask(provider, HI, CALLED, ANSWERED, tools=TOOLS, must_answer=True)
        return vendor.requests

    forced, free, forbidden = await three_calls(model=NOVA)
    assert forced["toolConfig"]["toolChoice"] == {"tool": {"name": "f"}}
    assert "toolChoice" not in free["toolConfig"]
    assert "toolConfig" not in forbidden
    assert blocks(forbidden["messages"], "text") == ["Hi", "[Called f with {}]", "[Result of f]\nok"]
    assert [body[FIELDS]["tool_choice"] for body in await three_calls(parallel_tool_calls=False)] == [
        {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
        {"type": "auto", "disable_parallel_tool_use": True},
        {"type": "none"},
    ]


async def test_a_schema_is_enforced_only_where_that_rules_out_no_answer(connect):
    class Moon(BaseModel):
        size: int | None = Field(ge=0)

    class Planet(BaseModel):
        moons: list[Moon] = Field(max_length=9)

    class Tree(BaseModel):
        branches: list["Tree"]

    class Scores(BaseModel):
        by_name: dict[str, int]

    provider, vendor = await connect("{}", "{}", "{}")
    for model in Planet, Tree, Scores:
        await ask(provider, output_schema=model.model_json_schema())
        assert json.dumps(model.model_json_schema()) in vendor.requests[-1]["system"][0]["text"]
    assert ["outputConfig" in body for body in vendor.requests] == [True, False, False]


async def test_files_past_bedrocks_limits_are_named_as_unseen(connect):
    documents = [Attachment(str(n), "報告.pdf", "application/pdf", 1, b"%d" % n) for n in range(6)]
    huge = Attachment("x", "huge.png", "image/png", 3_750_001, bytes(3_750_001))
    large = Attachment("y", "large.png", "image/png", 3_750_000, bytes(3_750_000))
    provider, vendor = await connect("ok")
    await ask(provider, UserMessage("", attachments=(*documents, huge, large)))
    messages = vendor.requests[0]["messages"]
    assert [file["source"]["bytes"] for file in blocks(messages, "document")] == [
        "MQ==",
        "Mg==",
        "Mw==",
        "NA==",
        "NQ==",
    ]
    assert len(blocks(messages, "image")) == 1
    assert "cannot see the attached file huge.png" in blocks(messages, "text")[0]


async def test_each_user_has_their_own_key_also_after_a_restart(connect):
    provider, vendor = await connect("a", "b", api_key=lambda user: f"key-of-{user.id}")
    vendor.api_key = "key-of-ada"
    await ask(provider, user=User("ada"))
    await provider.aclose()
    with pytest.raises(ProviderError, match="Check the AWS credentials") as refused:
        await ask(provider, user=User("bob"))
    assert refused.value.detail == "status=403 type=AccessDeniedException"
    assert said(await ask(provider, user=User("ada"))).text == "b"


async def test_credentials_are_first_read_by_a_call_and_again_after_a_failure(connect, monkeypatch):
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")  # Half a pair ends the chain at the environment.
    provider, _ = await connect("ok")
    with pytest.raises(ProviderError, match="No usable AWS credentials"):
        await ask(provider)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert said(await ask(provider)).text == "ok"


async def test_ones_own_session_gives_the_region_and_credentials_that_it_refreshes(connect, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "unused")
    numbers = count(1)

    def assume_role():
        soon = (datetime.now(UTC) + timedelta(minutes=1)).isoformat()
        return {"access_key": KEY_ID, "secret_key": SECRET, "token": str(next(numbers)), "expiry_time": soon}

    role = SimpleNamespace(METHOD="role", load=lambda: DeferredRefreshableCredentials(assume_role, "role"))
    inner = botocore.session.Session()
    inner.register_component("credential_provider", CredentialResolver([role]))
    session = boto3.Session(botocore_session=inner, region_name=REGION)
    provider, vendor = await connect("a", "b", credentials=session, region=None)
    assert [said(await ask(provider)).text for _ in "ab"] == ["a", "b"]
    assert [headers["X-Amz-Security-Token"] for headers in vendor.headers] == ["1", "2"]


async def test_a_private_authority_is_trusted_through_requests_ca_bundle(connect, monkeypatch, tmp_path):
    class PrivateServer(BedrockServer):
        tls = self_signed(tmp_path / "own.pem")

    for name in "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE":
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ProviderError, match="certificate is not trusted"):
        await ask((await connect("ok", server=PrivateServer))[0])
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "own.pem"))
    assert said(await ask((await connect("ok", server=PrivateServer))[0])).text == "ok"


async def test_each_way_to_fail_names_its_cause(connect):
    provider, vendor = await connect()
    hello = frame("contentBlockDelta", {"delta": {"text": "Hello"}})
    for reply, cause in [
        ([{"throttlingException": {"message": "x"}}], "limiting requests"),
        ([{"validationException": {"message": "Input is too long for requested model."}}], "context window"),
        (vendor.refusal(400, "Input is too long for requested model."), "context window"),
        ([hello.replace(b"Hello", b"Jello")], "expected format"),
        ([{"contentBlockDelta": {"delta": {"text": 1}}}], "expected format"),
        (web.Response(text="<html>Sign in to the network</html>"), "expected format"),
        ([DROP], "could not be reached"),
    ]:
        vendor.play(reply)
        with pytest.raises(ProviderError, match=cause):
            await ask(provider)


async def test_hundreds_of_streams_are_open_at_once(connect):
    all_open, release = asyncio.Barrier(201), asyncio.Event()
    provider, _ = await connect(*[[*block(0, {"text": "a"}), release, stop()]] * 200)

    async def read():
        async with provider.stream(Request((HI,))) as chunks:
            await anext(chunks)
            await all_open.wait()
            return [chunk async for chunk in chunks][-1].reason

    readers = asyncio.gather(*(read() for _ in range(200)))
    await all_open.wait()
    release.set()
    assert await readers == ["stop"] * 200
