import sys
from contextlib import aclosing

import msgspec
import pytest
import redis.asyncio
from msgspec.structs import replace

from hal_engine import (
    AssistantMessage,
    ConfigError,
    Echo,
    Finish,
    MockProvider,
    ProviderError,
    ProviderSettings,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
    ToolOutput,
    ToolSpec,
    Usage,
    User,
    UserMessage,
    create_hal_engine,
)
from hal_engine.config.provider import CacheSettings
from hal_engine.core.attachments import file_of
from hal_engine.providers import build_provider
from hal_engine.providers.wrappers import cache
from hal_engine.providers.wrappers.cache import Cached
from tests.support.services import Redis
from tests.support.vendors.chunks import asking, collect, joined
from tests.support.vendors.openai_chat import OpenAIChatServer

ADA = User("ada")
HI = asking(user=ADA)


def cached(script=None, model=None, **settings):
    """Without a script, each model call gives the next number."""
    mock = MockProvider(script or [str(number) for number in range(1, 100)])
    return Cached(mock, ProviderSettings(type="mock", **model or {}), CacheSettings(**settings))


async def answers(provider, *requests):
    return [joined(await collect(provider, request)) for request in requests]


@pytest.fixture
async def server(tmp_path):
    async with Redis(tmp_path) as server:
        yield server


async def test_a_second_engine_answers_from_redis_for_free_but_not_to_another_user(server):
    results = []
    async with OpenAIChatServer(["For Ada.", "For Bob."]) as vendor:
        for user in ADA, ADA, User("bob"):
            async with create_hal_engine(provider=vendor.settings(cache={"url": server.url})) as engine:
                results.append(await (await engine.create_session(user)).run_turn("Hi"))
    assert [result.text for result in results] == ["For Ada.", "For Ada.", "For Bob."]
    assert [result.usage for result in results] == [Usage(10, 5), Usage(), Usage(10, 5)]


async def test_a_hit_replays_thinking_echoes_and_calls():
    echo = Echo("vendor", {"signature": "s"})
    call = ToolCall("f", {"b": [1.5, None], "a": "é"}, "id", echo=echo)
    provider = cached([[Thinking("h"), Thinking("m", echo), Thinking("", echo), "\ud83d", "\ude00", call]])
    await collect(provider, HI)
    replayed = await collect(provider, HI)
    assert replayed == [Usage(), Thinking("hm", echo), Thinking("", echo), Text("😀"), call, Finish()]


async def test_ids_do_not_change_the_key_and_all_else_does():
    def history(id, text="Hi", arguments=None, result="ok", data=b"a"):
        return (
            UserMessage(text, id, (file_of("a.png", "image/png", data),)),
            AssistantMessage((ToolCall("f", arguments or {}, id),)),
            ToolMessage((ToolOutput(id, "f", result),)),
        )

    first = replace(HI, messages=history("1"))
    changes = [
        *(
            {"messages": history("1", **c)}
            for c in ({"text": "Ho"}, {"arguments": {"a": 1}}, {"result": "no"}, {"data": b"b"})
        ),
        {"system": "Be brief."},
        {"tools": (ToolSpec("f", "", {}),)},
        {"must_answer": True},
        {"output_schema": {}},
        {"user": User("ada", tenant="other")},
    ]
    provider = cached()
    same = replace(first, messages=history("2"), session_id="s", turn_id="t")
    assert await answers(provider, first, same) == ["1", "1"]
    others = await answers(provider, *(replace(first, **change) for change in changes))
    assert others == [str(number + 2) for number in range(len(changes))]


async def test_models_that_differ_share_nothing_in_one_redis(server):
    models = [
        {},
        {"model": "b"},
        {"base_url": "http://127.0.0.1/v1"},
        {"temperature": 0},
        {"extra": {"a": 1}},
    ]
    seen = []
    for number, model in enumerate([*models, {"retries": 9, "api_key": "rotated"}]):
        async with aclosing(cached([str(number)], model, url=server.url)) as provider:
            seen += await answers(provider, HI)
    assert seen == ["0", "1", "2", "3", "4", "0"]


async def test_other_users_and_no_user_hit_only_a_shared_cache():
    requests = asking(), asking(), HI, asking(user=User("bob"))
    assert await answers(cached(), *requests) == ["1", "2", "3", "4"]
    assert await answers(cached(shared=True), *requests) == ["1"] * 4


async def test_only_a_complete_and_usable_reply_is_kept():
    spoilt = [["a", Finish("length")], ["a", Finish("refusal")], [" "], [ToolCall("f", problem="bad")]]
    provider = cached([["a", Finish(), ProviderError("TIMEOUT", "")], "left early", *spoilt, "good"])
    with pytest.raises(ProviderError):
        await collect(provider, HI)
    async with provider.stream(HI) as chunks:
        await anext(chunks)
    assert await answers(provider, *[HI] * 6) == ["a", "a", " ", "", "good", "good"]


async def test_memory_forgets_the_expired_the_least_used_and_the_oversized():
    a, b, c = (asking(text, user=ADA) for text in "abc")
    assert await answers(cached(max_bytes=1200), a, b, a, c, a, b) == ["1", "2", "1", "3", "1", "4"]
    assert await answers(cached(ttl_seconds=1e-9), a, a) == ["1", "2"]
    assert (await answers(cached(["1", "x" * 2000, "2"], max_bytes=1200), a, b, b, a))[2:] == ["2", "1"]


async def test_redis_that_is_frozen_dead_or_garbled_is_a_miss_and_then_recovers(server, monkeypatch):
    monkeypatch.setattr(cache, "_REST_SECONDS", 0)
    async with aclosing(cached(url=server.url, ttl_seconds=60)) as provider:
        assert await answers(provider, HI) == ["1"]
        server.freeze()
        assert await answers(provider, asking("frozen", user=ADA)) == ["2"]
        await server.kill()
        assert await answers(provider, HI) == ["3"]
        await server.start()
        assert await answers(provider, HI) == ["1"]
        async with redis.asyncio.from_url(server.url) as client:
            [key] = await client.keys()
            assert 0 < await client.ttl(key) <= 60
            await client.set(key, b"\xff")
        assert await answers(provider, HI, HI) == ["4", "4"]


async def test_an_entry_of_the_first_release_is_a_hit_until_any_user_is_erased(server):
    async with aclosing(cached(url=server.url)) as provider, redis.asyncio.from_url(server.url) as client:
        await answers(provider, HI)
        [key] = await client.keys()
        await client.set(key, msgspec.json.encode([Text("old")]))
        assert await answers(provider, HI) == ["old"]
        await provider.erase_user(User("bob"))
        assert await client.keys() == []


async def test_an_outage_is_not_tried_on_every_call(server, caplog):
    await server.kill()
    async with aclosing(cached(url=server.url)) as provider:
        assert await answers(provider, HI, HI) == ["1", "2"]
    assert caplog.text.count("The response cache raised ConnectionError") == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"cache": {"shared": True}, "api_key": lambda user: "key"}, "function for provider.api_key"),
        ({"cache": {"url": "http://:secret@127.0.0.1"}}, "must be memory://"),
        ({"cache": {"url": "redis://:secret@127.0.0.1:port"}}, "not a valid"),
        ({"cache": {"url": "rediss://:secret@127.0.0.1?colour=red"}}, "option colour"),
    ],
)
def test_a_bad_cache_fails_at_start_up(fields, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        build_provider(ProviderSettings(type="mock", **fields))
    assert "secret" not in str(raised.value)


def test_a_missing_extra_names_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis.asyncio", None)
    monkeypatch.delitem(sys.modules, "hal_engine.databases.redis", raising=False)
    with pytest.raises(ConfigError, match=r"hal-engine\[redis\]"):
        cached(url="redis://127.0.0.1")
