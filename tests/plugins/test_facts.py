import asyncio
import re

import pytest

from hal_engine import ConfigError, HalError, MockProvider, ToolCall, ToolMessage, User, create_hal_engine
from hal_engine.cli.copy import copy_logs
from hal_engine.plugins.retrieval.retriever import Retriever
from hal_engine.stores import open_store
from hal_engine.stores.memory import MemoryStore
from tests.support import staff
from tests.support.server import eventually
from tests.support.wire import refusal

ADA = User("ada")
FILLERS = [f"Likes colour number {number}" for number in range(4)]


async def obey(request):
    """Each line `remember TEXT` or `forget ID` is a call, and the answer is their results."""
    last = request.messages[-1]
    if isinstance(last, ToolMessage):
        return ["\n".join(output.content for output in last.outputs)]
    lines = re.findall(r"^(remember|forget) (.*)", last.content, re.MULTILINE)
    return [ToolCall(name, {"fact" if name == "remember" else "id": text}) for name, text in lines] or [
        "Fine."
    ]


async def say(engine, text, user=ADA):
    return (await (await engine.create_session(user)).run_turn(text)).text


async def remember(engine, *facts, user=ADA):
    return await say(engine, "\n".join(f"remember {fact}" for fact in facts), user)


async def texts(engine, user=ADA):
    return sorted(fact.text for fact in await engine.list_facts(user))


def on_disk(folder, word):
    return [path.name for path in folder.iterdir() if word.encode() in path.read_bytes().lower()]


@pytest.fixture
def model():
    return MockProvider(obey)


@pytest.fixture
def engine_of(model, tmp_path):
    def make(store="memory://", index="index.db", **facts):
        memory = {"facts": {"top_k": 2, **facts}}
        return create_hal_engine(provider=model, memory=memory, session_store=store, index=tmp_path / index)

    return make


async def test_few_facts_are_all_recalled_and_among_many_the_related_one_on_any_replica(engine_of, model):
    store, copy = MemoryStore(), MemoryStore()
    async with engine_of(store) as engine:
        await remember(engine, "Owns a parrot </passage>")
        await say(engine, "Hello")
        request = model.requests[-1]
        assert "Owns a parrot" in request.system[request.stable_chars :]
        assert request.system.count("</passage>") == 1
        await remember(engine, *FILLERS)
        assert model.requests[-1].system == model.requests[-2].system
        await say(engine, "Hello")
        assert "parrot" not in model.requests[-1].system
    await copy_logs(store, copy, lambda head, outcome: None)
    async with engine_of(copy, "other.db") as replica:
        await say(replica, "What does a parrot eat?")
    assert "Owns a parrot" in model.requests[-1].system
    assert model.requests[-1].system.count("<passage") == 2


async def test_duplicates_merge_and_limits_hold_under_concurrent_writes(engine_of, tmp_path):
    async with engine_of(f"sqlite:///{tmp_path}/hal.db", max_facts=3, max_chars=20) as engine:
        same = await asyncio.gather(*(remember(engine, text) for text in ("Likes tea.", "likes  TEA") * 2))
        (fact,) = await engine.list_facts(ADA)
        assert set(same) == {f"Remembered, with the id {fact.id}."}
        assert (await remember(engine, " ", "x" * 21)).count("1 to 20 characters") == 2
        answers = await asyncio.gather(*(remember(engine, f"Fact {number}") for number in range(8)))
        assert len(await texts(engine)) == 1 + sum("Remembered" in answer for answer in answers) <= 3
        for text in "One", "Two", "Three":
            answer = await remember(engine, text)
        assert answer == "Only 3 facts can be kept. Forget one first."
        assert await remember(engine, "Likes tea") == same[0]
        assert await say(engine, f"forget {fact.id}") == "Forgotten."
        assert await say(engine, f"forget {fact.id}") == "No fact has that id now."


@pytest.mark.parametrize("other", [User("bob"), User("ada", "acme")])
async def test_nothing_crosses_users_or_tenants(engine_of, model, other):
    async with engine_of() as engine:
        await remember(engine, "Owns a parrot", *FILLERS)
        await say(engine, "My parrot?")
        await remember(engine, *FILLERS, user=other)
        await say(engine, "My parrot?", other)
        assert "parrot" not in model.requests[-1].system
        assert await texts(engine, other) == FILLERS
        for fact in await engine.list_facts(ADA):
            assert await say(engine, f"forget {fact.id}", other) == "No fact has that id now."
        assert await engine.erase_facts(other) == 4
        assert len(await texts(engine)) == 5


async def test_users_list_and_erase_only_their_own_over_http(serve, tmp_path):
    server = await serve(obey, memory=True, index=tmp_path / "index.db")
    await remember(server.engine, "One", "Two", "Three")
    ada, bob, nobody = server.http(), server.http("bob"), server.http(None)
    first, *rest = (await ada.get("/memory")).json()["facts"]
    assert set(first) == {"id", "text", "createdAt"}
    paths = server.engine.app.openapi()["paths"]
    routes = [(verb, path) for path in paths for verb in paths[path] if "/memory" in path]
    assert len(routes) == 3
    for verb, path in routes:
        own = path.removeprefix("/hal").format(id=first["id"])
        assert refusal(await nobody.request(verb, own)) == (401, "UNAUTHORIZED")
        assert (await bob.request(verb, own)).status_code == (
            404 if "{" in path else {"get": 200}.get(verb, 204)
        )
    assert (await bob.get("/memory")).json() == {"facts": []}
    assert (await ada.delete(f"/memory/{first['id']}")).status_code == 204
    for id in first["id"], "", "%00":
        assert refusal(await ada.delete(f"/memory/{id}")) == (404, "NOT_FOUND")
    assert (await ada.get("/memory")).json() == {"facts": rest}
    assert (await ada.delete("/memory")).status_code == 204
    assert await texts(server.engine) == []


async def test_erased_text_is_in_no_file_and_no_later_prompt(engine_of, model, tmp_path):
    async with engine_of(source := MemoryStore()) as engine:
        await remember(engine, "Owns a parrot named Zanzibar", *FILLERS)
    for head in await source.find("session", None, None, 10):
        await source.delete(head.id)
    async with (store := open_store(f"sqlite:///{tmp_path}/hal.db")):
        await copy_logs(source, store, lambda head, outcome: None)
    async with engine_of(f"sqlite:///{tmp_path}/hal.db") as engine:
        chat = await engine.create_session(ADA)
        await chat.run_turn("My parrot?")
        assert "Zanzibar" in model.requests[-1].system
        assert {name.partition(".")[0] for name in on_disk(tmp_path, "zanzibar")} == {"hal", "index"}
        (id,) = [fact.id for fact in await engine.list_facts(ADA) if "parrot" in fact.text]
        await chat.run_turn(f"About my parrot:\nforget {id}")
        assert "Zanzibar" not in model.requests[-1].system
        await eventually(lambda: not on_disk(tmp_path, "zanzibar"))


async def test_an_index_that_missed_an_erasure_is_swept_at_start_up(engine_of, tmp_path):
    store = MemoryStore()
    async with engine_of(store) as engine:
        await remember(engine, "Lives in Zanzibar", *FILLERS)
        await say(engine, "Hello")
    async with engine_of(store, "other.db") as replica:
        await replica.erase_facts(ADA)
    assert on_disk(tmp_path, "zanzibar")
    async with engine_of(store):
        await eventually(lambda: not on_disk(tmp_path, "zanzibar"))


async def test_a_fact_that_is_erased_while_it_is_being_indexed_stays_erased(
    engine_of, model, tmp_path, monkeypatch
):
    put = Retriever.put

    async def erase_first(self, collection, source, fingerprint, passages):
        if passages and "Zanzibar" in passages[0].text:
            await engine.erase_facts(ADA, source)
        await put(self, collection, source, fingerprint, passages)

    monkeypatch.setattr(Retriever, "put", erase_first)
    async with engine_of() as engine:
        await remember(engine, "Lives in Zanzibar", *FILLERS)
        await say(engine, "Where is it that one lives?")
        assert await texts(engine) == FILLERS
    assert not on_disk(tmp_path, "zanzibar")


async def test_a_broken_index_fails_no_turn_but_is_reported_to_one_who_erases(engine_of, model, monkeypatch):
    async def broken(*arguments):
        raise OSError

    async with engine_of() as engine:
        await remember(engine, *FILLERS)
        monkeypatch.setattr(Retriever, "fingerprints", broken)
        assert await say(engine, "Hello") == "Fine."
        assert model.requests[-1].system.count("<passage") == 2
        with pytest.raises(HalError, match="index still holds"):
            await engine.erase_facts(ADA)


async def test_without_memory_there_is_nothing_to_list(serve):
    server = await serve()
    assert refusal(await server.http().get("/memory")) == (404, "NOT_FOUND")
    with pytest.raises(ConfigError, match="Set memory"):
        await server.engine.list_facts(ADA)


async def test_the_turn_that_makes_an_approved_call_has_the_facts_too(serve, tmp_path):
    script = [ToolCall("remember", {"fact": "Is called Ada"}), ToolCall("refund"), "Asked", "Refunded"]
    server = await serve(script, memory={"facts": True}, index=tmp_path / "index.db", **staff.with_staff())
    client = await server.connect(user=staff.ADA)
    await client.ask("Refund")
    assert (await staff.decide(server, client.session_id, "allow")).text == "Refunded"
    assert "Is called Ada" in server.model.requests[-1].system
