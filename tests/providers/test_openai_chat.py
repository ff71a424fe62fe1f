import asyncio
from contextlib import AsyncExitStack, suppress

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError, ProviderError
from hal_engine.core.messages import (
    AssistantMessage,
    Echo,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
    ToolOutput,
    Usage,
    UserMessage,
)
from hal_engine.core.provider import Finish, ToolSpec
from hal_engine.core.text import fix_surrogates
from hal_engine.core.user import User
from hal_engine.providers import build_provider
from hal_engine.providers.openai.chat.request import chat_body
from hal_engine.providers.openai.quirks import quirks_of
from hal_engine.testing import PROVIDER_CHECKS
from tests.support.vendors.chunks import asking, collect, joined, only
from tests.support.vendors.loopback import recordings
from tests.support.vendors.openai_chat import (
    DONE,
    DROP,
    OpenAIChatServer,
    calls,
    delta,
    encode,
    ending,
    fails,
    fragment,
    says,
)

TOOLS = (ToolSpec("f", "Does it.", {"type": "object"}),)
CALLED = AssistantMessage((ToolCall("f", {}, "1"),))
ANSWERED = ToolMessage((ToolOutput("1", "f", "ok"),))


@pytest.fixture(autouse=True)
def no_key_or_address(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


@pytest.fixture
def vendor_type():
    return OpenAIChatServer


async def failure(provider, request=None, into=None):
    with pytest.raises(ProviderError) as caught:
        await collect(provider, request, into)
    return caught.value


@pytest.mark.parametrize("check", PROVIDER_CHECKS)
async def test_it_keeps_the_provider_contract(connect, check):
    await check(*await connect())


async def test_a_call_that_is_being_written_shows_that_the_model_is_at_work(connect):
    provider, _ = await connect([fragment(0, "x", "f", "{"), asyncio.Event()])
    async with provider.stream(asking()) as chunks:
        assert await anext(chunks) == Text("")


@pytest.mark.parametrize(("level", "effort"), [("off", "none"), ("high", "high"), (None, None)])
async def test_another_server_gets_the_thinking_level_and_all_sampling_settings(connect, level, effort):
    sampling = {"temperature": 0, "top_p": 0.5, "top_k": 4, "stop": list("abcde"), "seed": 0}
    provider, vendor = await connect("ok", thinking=level, **sampling)
    await collect(provider)
    [body] = vendor.requests
    assert sampling.items() <= body.items()
    assert body.get("reasoning_effort") == effort
    assert "prompt_cache_key" not in body


def test_a_calls_id_is_changed_only_for_openai():
    id = "functions.f:0"
    history = AssistantMessage((ToolCall("f", {}, id),)), ToolMessage((ToolOutput(id, "f", "ok"),))
    settings = ProviderSettings(type="openai", model="m")
    for host, length in ("api.openai.com", 40), ("localhost", len(id)):
        _, said, result = chat_body(asking("Hi", *history), settings, quirks_of(host, "m"), "vendor")[
            "messages"
        ]
        assert said["tool_calls"][0]["id"] == result["tool_call_id"]
        assert len(result["tool_call_id"]) == length


async def test_deltas_that_arrive_together_are_one_chunk(connect):
    provider, _ = await connect([encode(*says("It is sunny."))])
    assert await collect(provider) == [Text("It is sunny."), Usage(10, 5), Finish()]


async def test_turns_share_a_connection_and_a_closed_provider_works_again(connect):
    provider, vendor = await connect("a", "b", "c")
    await collect(provider)
    await collect(provider)
    assert len(vendor.connections) == 1
    await provider.aclose()
    assert joined(await collect(provider)) == "c"


async def test_a_request_that_meets_a_closing_connection_is_sent_again_but_not_for_ever(connect):
    provider, vendor = await connect("a", [DROP], "b", *[[DROP]] * 4)
    assert [joined(await collect(provider)) for _ in range(2)] == ["a", "b"]
    assert (await failure(provider)).code == "SERVICE_UNAVAILABLE"
    assert len(vendor.requests) == 6


async def test_more_than_a_hundred_replies_stream_at_once(connect):
    provider, vendor = await connect(*[[delta(content="a"), asyncio.Event()]] * 110)
    async with AsyncExitStack() as stack:
        for _ in range(110):
            assert await anext(await stack.enter_async_context(provider.stream(asking()))) == Text("a")
    assert len(vendor.connections) == 110


async def test_cancelling_closes_the_connection(connect):
    provider, vendor = await connect([delta(content="a"), asyncio.Event()])
    with pytest.raises(TimeoutError):  # noqa: PT012
        async with asyncio.timeout(None) as deadline, provider.stream(asking()) as chunks:
            async for _ in chunks:
                deadline.reschedule(0)
    await vendor.abandoned.wait()


@pytest.mark.parametrize("end", [[*ending(), asyncio.Event()], [ending()[0], DROP], [DONE]])
async def test_a_complete_reply_stands_however_its_body_ends(connect, end):
    provider, _ = await connect([delta(content="a"), *end])
    assert (await collect(provider))[-1] == Finish()


@pytest.mark.parametrize(
    ("end", "code", "retryable"),
    [
        ([], "UPSTREAM_ERROR", True),
        ([DROP], "UPSTREAM_ERROR", True),
        (ending("error"), "UPSTREAM_ERROR", True),
        ([b"data: {broken\n\n", *ending()], "UPSTREAM_ERROR", False),
        ([b'data: {"x":' + b"[" * 50_000 + b"\n\n"], "UPSTREAM_ERROR", False),
        ([{"error": {"type": "server_error"}}, DONE], "SERVICE_UNAVAILABLE", True),
        ([{"error": {"code": 429}}, DONE], "RATE_LIMITED", True),
        ([fragment(name="f", arguments="x" * 2_000_001), *ending()], "UPSTREAM_ERROR", False),
    ],
)
async def test_a_reply_that_breaks_off_fails_after_the_text_so_far(connect, end, code, retryable):
    go = asyncio.Event()
    provider, _ = await connect([delta(content="Half"), go, *end])
    async with provider.stream(asking()) as chunks:
        assert await anext(chunks) == Text("Half")
        go.set()
        with pytest.raises(ProviderError) as caught:
            await anext(chunks)
    assert (caught.value.code, caught.value.retryable) == (code, retryable)


@pytest.mark.parametrize(
    ("status", "said", "code", "advice"),
    [
        (401, "", "UPSTREAM_ERROR", "provider.api_key"),
        (404, "", "UPSTREAM_ERROR", "provider.model"),
        (400, "maximum context length", "UPSTREAM_ERROR", "provider.context_window"),
        (429, "", "RATE_LIMITED", "Try again"),
        (503, "", "SERVICE_UNAVAILABLE", "Try again"),
        (504, "", "TIMEOUT", "too long"),
    ],
)
async def test_a_refusal_is_told_in_our_words_and_not_retried(connect, status, said, code, advice):
    provider, vendor = await connect(
        fails(status, f"sk-1 {said}", {"Retry-After": "7"}, type="kind", code="sk-1")
    )
    error = await failure(provider)
    assert (error.code, error.retry_after, error.retryable) == (code, 7, status >= 429)
    assert advice in error.message
    assert "sk-1" not in error.message
    assert error.detail == f"status={status} type=kind"
    assert len(vendor.requests) == 1


@pytest.mark.parametrize("start", [[], [delta(content="a")]])
async def test_a_silent_server_is_a_timeout(connect, start):
    quick = {"first_chunk_timeout_seconds": 0.2, "idle_timeout_seconds": 0.05}
    provider, _ = await connect([*start, asyncio.Event()], **quick)
    assert (await failure(provider)).code == "TIMEOUT"


async def test_a_wrong_address_says_what_to_check(connect):
    provider, vendor = await connect(web.Response(text="<html>"))
    assert "provider.base_url" in (await failure(provider)).message
    await vendor.__aexit__()
    assert (await failure(provider)).code == "SERVICE_UNAVAILABLE"


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "hm"},
        {"reasoning_content": "hm"},
        {"reasoning": "hm", "reasoning_content": "hm"},
        {"reasoning": "hm", "reasoning_details": [{"text": "hm"}]},
        {"reasoning_details": [{"summary": "hm"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}]},
        {"content": "<think>hm</think>"},
    ],
)
async def test_thinking_appears_once_in_every_dialect(connect, fields):
    provider, _ = await connect([delta(**fields), *says("Yes")])
    chunks = await collect(provider)
    assert (joined(chunks, Thinking), joined(chunks)) == ("hm", "Yes")


async def test_reasoning_goes_back_only_to_the_server_that_sent_it(connect):
    block = {"type": "reasoning.text", "index": 0}
    thoughts = [delta(reasoning_content=text, reasoning_details=[block | {"text": text}]) for text in "hm"]
    signed = delta(reasoning_details=[block | {"signature": "s"}])
    provider, vendor = await connect(
        [*thoughts, signed, fragment(0, "1", "f", extra_content={"a": 1}), *ending()], "ok"
    )
    *_, closing, call, _ = await collect(provider)
    foreign = Thinking("other", Echo("elsewhere", closing.echo.data))
    said = AssistantMessage((Thinking("tagged"), foreign, Thinking("hm", closing.echo), call))
    await collect(provider, asking("Hi", said, ANSWERED))
    sent = vendor.requests[1]["messages"][1]
    assert sent["reasoning_content"] == "hm"
    assert sent["reasoning_details"] == [block | {"text": "hm", "signature": "s"}]
    assert sent["tool_calls"][0]["extra_content"] == {"a": 1}


@pytest.mark.parametrize(
    "steps",
    [
        calls(("f", {"a": 1}), ("f", {"a": 2}))[:4],
        [fragment(0, "x", "f", '{"a"'), fragment(1, "y", "f", '{"a":2}'), fragment(0, "", "", ":1}")],
        [fragment(0, "x", "f", '{"a":1}'), fragment(0, "y", "f"), fragment(0, arguments='{"a":2}')],
        [fragment(None, None, "f", {"a": 1}), fragment(None, None, "f", {"a": 2})],
        [fragment(0, "x", "f", '{"a":'), fragment(0, "x", "f", "1}"), fragment(1, "y", "f", '{"a":2}')],
    ],
    ids=["standard", "interleaved", "all numbered 0", "no index or id", "name repeated"],
)
async def test_parallel_calls_arrive_whole_in_every_dialect(connect, steps):
    provider, _ = await connect([*steps, *ending("stop")])
    made = only(ToolCall, await collect(provider))
    assert [(call.name, call.arguments) for call in made] == [("f", {"a": 1}), ("f", {"a": 2})]


async def test_empty_arguments_are_an_object_but_broken_or_cut_ones_are_a_problem(connect):
    provider, _ = await connect(
        [fragment(0, "x", "f"), fragment(1, "y", "f", "{"), fragment(2, "z", "f"), *ending("length")]
    )
    chunks = await collect(provider)
    assert [bool(call.problem) for call in only(ToolCall, chunks)] == [False, True, True]
    assert chunks[-1] == Finish("length")


async def test_a_models_refusal_is_text_with_its_reason(connect):
    provider, _ = await connect([delta(refusal="No."), *ending()])
    chunks = await collect(provider)
    assert (joined(chunks), chunks[-1]) == ("No.", Finish("refusal"))


async def test_a_surrogate_pair_split_across_events_survives(connect):
    halves = [delta(content="\ud83d"), delta(content="\ude00")]
    provider, _ = await connect(
        [*halves, fragment(0, "x", "f", '{"a":"\ud83d'), fragment(arguments='\ude00"}'), *ending()]
    )
    chunks = await collect(provider)
    assert fix_surrogates(joined(chunks)) == only(ToolCall, chunks)[0].arguments["a"] == "😀"


async def test_a_forced_tool_is_forced_only_on_the_first_call_of_a_turn(connect):
    provider, vendor = await connect("a", "b", "c", "d", tool_choice="f", parallel_tool_calls=False)
    await collect(provider, asking(tools=TOOLS))
    await collect(provider, asking("Hi", CALLED, ANSWERED, tools=TOOLS))
    await collect(provider, asking("Hi", CALLED, ANSWERED, tools=TOOLS, must_answer=True))
    await collect(provider)
    forced = {"type": "function", "function": {"name": "f"}}
    assert [body.get("tool_choice") for body in vendor.requests] == [forced, None, "none", None]
    assert vendor.requests[0]["parallel_tool_calls"] is False


async def test_an_odd_history_is_made_acceptable_and_a_broken_one_is_refused(connect):
    provider, vendor = await connect("ok")
    made_up = AssistantMessage((ToolCall("no such.tool", {}, "1"),))
    await collect(provider, asking("a", UserMessage("b"), made_up, ANSWERED, system="Be brief."))
    assert [message["content"] for message in vendor.requests[0]["messages"]] == [
        "Be brief.",
        "a\n\nb",
        "",
        "ok",
    ]
    await failure(provider, asking("a", CALLED, UserMessage("b")))
    await failure(provider, asking("a", ANSWERED))
    assert vendor.objections == ["a call has no result", "a tool message answers no call"]
    vendor.objections.clear()


@pytest.mark.parametrize(("required", "strict"), [(["a"], True), ([], False)])
async def test_structured_output_is_strict_where_the_schema_allows(connect, required, strict):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "string"}},
        "required": required,
        "additionalProperties": False,
    }
    provider, vendor = await connect("{}")
    await collect(provider, asking(output_schema=schema))
    assert vendor.requests[0]["response_format"]["json_schema"] == {
        "name": "output",
        "schema": schema,
        "strict": strict,
    }


@pytest.mark.parametrize(
    ("host", "name"), [("api.openai.com", "max_completion_tokens"), ("localhost", "max_tokens")]
)
def test_the_body_names_the_limit_as_its_server_does_and_extra_has_the_last_word(host, name):
    settings = ProviderSettings(
        type="openai",
        model="m",
        max_tokens=9,
        prompt_caching=False,
        extra={"seed": 1, "stream_options": None},
    )
    body = chat_body(asking(), settings, quirks_of(host, "m"), "vendor")
    assert body == {
        "model": "m",
        "messages": [{"role": "user", "content": "Hi"}],
        "stream": True,
        "seed": 1,
        name: 9,
    }


async def test_only_a_server_of_ones_own_works_without_a_key(connect):
    provider, vendor = await connect("ok", api_key=None, headers={"x-team": "blue"})
    await collect(provider)
    assert (vendor.headers[0].get("Authorization"), vendor.headers[0]["x-team"]) == (None, "blue")
    with pytest.raises(ConfigError, match="OPENAI_API_KEY"):
        build_provider(ProviderSettings(type="openai", model="m"))


async def test_each_user_can_have_a_key(connect):
    provider, vendor = await connect(
        "a", "b", api_key=lambda user: {"ann": "k1\n", "bob": "k2", "cy": None}[user.id]
    )
    for name in ("ann", "bob"):
        await collect(provider, asking(user=User(name)))
    assert (await failure(provider, asking(user=User("cy")))).code == "FORBIDDEN"
    assert (await failure(provider, asking(user=User("dee")))).code == "SERVER_ERROR"
    assert [headers.getall("Authorization") for headers in vendor.headers] == [["Bearer k1"], ["Bearer k2"]]


async def test_streams_recorded_from_real_vendors(connect):
    folder = recordings("openai-chat")
    names = ["tool-then-text.1", "tool-then-text.2", "deepseek-reasoning", "openrouter-error"]
    provider, _ = await connect(*([(folder / f"{name}.sse").read_bytes()] for name in names))
    *_, usage, call, _ = await collect(provider)
    assert (usage, call.name, call.arguments) == (Usage(53, 15), "get_capital", {"country": "UK"})
    assert joined(await collect(provider)) == "The capital of the UK is London."
    chunks = await collect(provider)
    assert joined(chunks, Thinking).startswith("Hmm")
    assert joined(chunks).endswith("today?")
    assert only(Usage, chunks) == [Usage(6, 212, reasoning_tokens=198)]
    chunks = []
    assert (await failure(provider, into=chunks)).detail == "status=400 code=400"
    assert joined(chunks, Thinking).count("We need") == 1
    assert chunks[-1] == Usage(43, 10, reasoning_tokens=11)


async def test_a_slow_stream_is_read_once_a_window_after_its_start(connect):
    ticks = [asyncio.Event() for _ in range(150)]
    provider, _ = await connect([*(step for tick in ticks for step in (tick, delta(content="a"))), *ending()])
    reading = asyncio.create_task(collect(provider, asking(window_seconds=0.05)))
    for tick in ticks:
        await asyncio.sleep(0.004)
        tick.set()
    chunks = await reading
    assert joined(chunks) == "a" * 150
    assert len(only(Text, chunks)) < 100


async def test_the_sdks_variables_a_proxy_a_login_and_a_redirect_are_honoured(connect, monkeypatch):
    _, vendor = await connect(says("Hi"))
    seen = []

    async def proxy(request):
        seen.append((request.headers["Host"], dict(request.headers)))
        raise web.HTTPTemporaryRedirect(f"{vendor.url}/chat/completions")

    async with RawTestServer(proxy) as server:
        monkeypatch.setenv("http_proxy", f"127.0.0.1:{server.port}")
        monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "x-team: blue\nnonsense")
        settings = {"type": "openai", "model": "m", "retries": 0}
        for no_proxy, base_url in (
            ("", "http://ann:pw@127.0.0.1:9/v1"),
            ("127.0.0.1", str(server.make_url("/v1"))),
        ):
            monkeypatch.setenv("no_proxy", no_proxy)
            provider = build_provider(ProviderSettings(**settings, base_url=base_url))
            with suppress(
                ProviderError
            ):  # The first is redirected for ever, since it never leaves the proxy.
                await collect(provider)
            await provider.aclose()
    host, headers = seen[0]
    assert (host, headers["Openai-Organization"], headers["X-Team"]) == ("127.0.0.1:9", "org-1", "blue")
    assert headers["Authorization"] == "Basic YW5uOnB3"
    assert len(vendor.requests) == 1
