"""Titles that a model writes after a chat's first answer."""

import asyncio
from functools import partial

import pytest

from hal_engine import (
    ConfigError,
    Finish,
    HalError,
    MockProvider,
    ProviderError,
    Thinking,
    ToolCall,
    Usage,
    User,
    create_hal_engine,
)
from hal_engine.core import records as r
from hal_engine.plugins.titles.cleaning import title_in
from hal_engine.stores import MemoryStore
from tests.support.server import eventually
from tests.support.staff import SAM, from_token

ADA = User("ada")
DOWN = ProviderError("UPSTREAM_ERROR", "The model is down.")


async def titles_of(server, user=ADA):
    return [chat.title for chat in await server.engine.list_sessions(user)]


async def has_title(server, title, user=ADA):
    return title in await titles_of(server, user)


async def titles_are_done():
    await eventually(lambda: not any("_write_title" in task.get_name() for task in asyncio.all_tasks()))


async def say(server, content="Hi", user=ADA, **options):
    chat = await server.engine.create_session(user)
    await chat.run_turn(content, **options)
    return chat


async def test_the_title_comes_once_and_delays_neither_the_ending_nor_the_next_turn(serve):
    may_answer, store = asyncio.Event(), MemoryStore()
    titler = MockProvider([[may_answer, Thinking("Hm"), "Rückgabe", Usage(30, 2)]])
    server = await serve(lambda request: "Ja.", titles={"provider": titler}, session_store=store)
    client = await server.connect()
    for content in "Kann ich das zurückgeben?", "Wirklich?":
        assert (await client.ask(content)).status == "done"
    may_answer.set()
    await client.until("chat_titled")
    await client.ask("Danke")
    await titles_are_done()

    assert await titles_of(server) == ["Rückgabe"]
    [request] = titler.requests
    assert "User: Kann ich das zurückgeben?\nAssistant: Ja." in request.messages[0].content
    assert (request.user.id, request.tools) == ("ada", ())
    records = map(r.decode, (await store.read(client.session_id, 0, 100)).records)
    assert [(each.by_model, each.usage) for each in records if isinstance(each, r.Renamed)] == [
        (True, Usage(30, 2))
    ]


async def test_the_mock_model_names_a_chat_after_its_first_words(serve):
    server = await serve(titles=True)
    await say(server, "Where is my order of last Tuesday?")
    await eventually(partial(has_title, server, "Where is my order of last"))


async def test_the_users_own_title_stays_even_if_another_replica_stores_it_at_the_last_moment(serve):
    may_answer, store = asyncio.Event(), MemoryStore()
    titler = MockProvider([[may_answer, "By the model"]])
    # This replica does not poll in time, so only its conditional append can find the other's title.
    server = await serve(titles={"provider": titler}, session_store=store, orchestrator={"poll_seconds": 600})
    other = await serve(session_store=store)
    renamed_first = await server.engine.create_session(ADA)
    await renamed_first.rename("Mine")
    await renamed_first.run_turn("Hi")
    chat = await say(server)
    await eventually(lambda: titler.requests)
    await (await other.engine.get_session(ADA, chat.id)).rename("Also mine")
    may_answer.set()
    await titles_are_done()
    assert (sorted(await titles_of(server)), len(titler.requests)) == (["Also mine", "Mine"], 1)


async def test_only_a_chats_first_answered_turn_is_titled(serve):
    titler, owner = MockProvider(["Original"]), User("ada", "acme")
    script = ["From /v1", DOWN, ToolCall("delegate", {"agent": "clerk", "task": "Look"}), *["Yes"] * 3]
    server = await serve(
        script, titles={"provider": titler}, agents={"clerk": {}}, staff=True, auth=from_token
    )
    body = {"model": "default", "messages": [{"role": "user", "content": "Hi"}]}
    assert (await server.http("ada.acme").post("/v1/chat/completions", json=body)).is_success
    chat = await say(server, user=owner)
    await server.http(SAM).post(f"/staff/chats/{chat.id}/take")
    await chat.run_turn("Is anyone there?")
    await server.http(SAM).post(f"/staff/chats/{chat.id}/release")
    await titles_are_done()
    assert titler.requests == []
    await chat.run_turn("Ask the clerk")
    await eventually(partial(has_title, server, "Original", owner))
    fork = await chat.fork(len(await chat.entries()))
    await fork.run_turn("More")
    await titles_are_done()
    assert await titles_of(server, owner) == ["Original"] * 2
    assert [request.session_id for request in titler.requests] == [chat.id]


@pytest.mark.parametrize(
    "reply",
    [
        DOWN,
        RuntimeError("A bug"),
        [],
        ["I cannot", Finish("refusal")],
        ["Half a ti", Finish("length")],
        ["Half a ti", asyncio.Event()],
        [*["word "] * 300, RuntimeError("This is never read")],
    ],
)
async def test_a_model_that_gives_no_title_leaves_the_preview_and_is_not_asked_again(serve, reply, caplog):
    titler = MockProvider([reply])
    server = await serve(titles={"provider": titler, "timeout_seconds": 0.05})
    chat = await say(server, "My kettle")
    await titles_are_done()
    assert (await chat.run_turn("Again")).status == "done"
    await titles_are_done()
    assert (await titles_of(server), len(titler.requests)) == (["My kettle"], 1)
    assert ("RuntimeError" in caplog.text) == isinstance(reply, RuntimeError)


async def test_a_title_is_charged_even_if_unusable_and_a_used_up_budget_buys_none(serve):
    titler = MockProvider([["Kettle", Usage(20, 5)], ["", Usage(20, 5)]])
    budget = {"tokens_per_user_per_day": 80}
    server = await serve(
        lambda request: ["Yes", Usage(9, 1)], titles={"provider": titler}, orchestrator={"budget": budget}
    )
    spent = []
    for _ in range(3):
        await say(server)
        await titles_are_done()
        spent.append((await server.engine.export_user(ADA))["budget"][0]["tokens"])
    assert (spent, len(titler.requests)) == ([35, 70, 80], 2)
    assert sorted(await titles_of(server)) == ["Hi", "Hi", "Kettle"]


async def test_erasing_the_chat_ends_the_call(serve):
    titler = MockProvider([[asyncio.Event()]])
    chat = await say(server := await serve(titles={"provider": titler}))
    await eventually(lambda: titler.requests)
    await chat.erase()
    await titles_are_done()
    with pytest.raises(HalError, match="no such chat"):
        await server.engine.get_session(ADA, chat.id)


async def test_the_request_is_bounded_and_both_it_and_the_title_are_redacted(serve):
    titler = MockProvider(["Card 4242424242424242"])
    server = await serve(
        titles={"provider": titler, "prompt": "Name it. Never say 1111222233334444."},
        redact={"patterns": {"card": r"\d{16}"}, "key": "k" * 32},
    )
    await say(server, "My card is 5555555555554444. " + "Help! " * 10_000)
    await eventually(partial(has_title, server, "Card [[card]]"))
    [request] = titler.requests
    assert request.system.startswith("Name it. Never say [[card:")
    assert "5555" not in request.messages[0].content
    assert len(request.messages[0].content) < 2_200


@pytest.mark.parametrize("setting", ["route", "provider", None])
async def test_a_title_never_takes_a_route_that_its_user_may_not(serve, setting):
    def model(name):
        return MockProvider(lambda request: name)

    routes = [
        {"audience": {"tenants": ["eu"]}, "provider": model("European")},
        {"name": "small", "audience": {"tenants": ["acme", "eu"]}, "provider": model("Small")},
        {"name": "local", "provider": model("Local")},
    ]
    titles = {"route": {"route": "small"}, "provider": {"provider": model("Own")}, None: True}[setting]
    server = await serve(provider={"use": model("Default"), "routes": routes}, titles=titles)
    found = []
    for tenant, route in ("eu", None), ("acme", None), ("globex", None), ("initech", "local"):
        await say(server, user=(user := User("ada", tenant)), provider=route)
        await titles_are_done()
        found += await titles_of(server, user)
    expected = {
        "route": ["European", "Small", "Default", "Local"],
        "provider": ["European", "Own", "Own", "Own"],
        None: ["European", "Default", "Default", "Local"],
    }
    assert found == expected[setting]


@pytest.mark.parametrize(
    ("reply", "title"),
    [
        ('  "Returning a kettle."\n', "Returning a kettle"),
        ("**Title:** *Returning* a `kettle`", "Returning a kettle"),
        ("# Returning a kettle\n\n" + "It is a long story. " * 40, "Returning a kettle"),
        ("Sure! Here are some titles:\n\n1. “Returning a kettle”\n2. Kettles", "Returning a kettle"),
        ("Returning a kettle\nThis title says what the user wants.", "Returning a kettle"),
        ('```json\n{"title": "Returning a kettle"}\n```', "Returning a kettle"),
        ("<title>[Returning](https://example.com) a\x1b\u202ekettle</title>", "Returning a kettle"),
        ("The user has a kettle.</think>\nReturning a kettle", "Returning a kettle"),
        ("'Ada's kettle'", "Ada's kettle"),
        ('"Dune" or "Emma"', '"Dune" or "Emma"'),
        ("Titre : « Retour d'une bouilloire »", "Retour d'une bouilloire"),
        ("「ケトルの返品」。", "ケトルの返品"),
        ("C#: List<T> & snake_case_names?", "C#: List<T> & snake_case_names?"),
        ("It is a long story. " * 40, None),
        ("Of course!\n\nYou can return it within 30 days.", None),
        ("<think>The user has a kettle", None),
        ('{"answer": 1}', None),
        ('"..."', None),
        ("Title:", None),
        (" \n", None),
    ],
)
def test_odd_output_gives_a_clean_line_or_none(reply, title):
    assert title_in(reply) == title


@pytest.mark.parametrize(
    ("titles", "cause"),
    [
        ({"route": "small"}, "titles.route: provider.routes has no route named small"),
        ({"route": "small", "provider": "mock"}, "a route or a provider, not both"),
        ({"provider": "openai"}, "titles.provider: needs a model"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(titles, cause):
    with pytest.raises(ConfigError, match=cause):
        create_hal_engine(titles=titles)
