"""The files named format-1 were written by the first release. They must never be changed, or made anew.

That release copied the SQLite store into PostgreSQL and Redis, and indexed `handbook` with `Embeddings`.
The `.sql` files are what pg_dump then gave, and the `.rdb` file is what Redis 7.0 saved.
"""

import json
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import asyncpg
import msgspec
import pytest

from hal_engine import ToolRegistry, User
from hal_engine.core import records as r
from hal_engine.orchestrator.credentials import Caller
from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.retriever import Retriever
from hal_engine.stores import open_store
from tests.support.cluster import objection
from tests.support.retrieval import Embeddings, pgvector
from tests.support.services import Postgres, Redis

SAMPLE = Path(__file__).with_name("format-1.sqlite")
SHOWN = json.loads(SAMPLE.with_suffix(".json").read_text(encoding="utf-8"))
ADA = User("ada", "acme")
CHAT_LOGS = "session", "child", "scratch", "erased"
OTHER_LOGS = "file", "budget", "fact", "alias", "schedule"
RECORDS = {
    *("created", "seeded", "queued", "started", "joined", "screened", "claimed", "released", "reserved"),
    *("replied", "judged", "parked", "decided", "tool_started", "tool_finished", "shown", "noted"),
    *("delivered", "stop_asked", "finished", "renamed", "erased", "checkpoint"),
}


@asynccontextmanager
async def in_sqlite(folder, name="format-1"):
    yield f"sqlite:///{shutil.copy(SAMPLE.with_name(f'{name}.sqlite'), folder)}"


@asynccontextmanager
async def in_postgres(folder, name="format-1"):
    async with (Postgres if name == "format-1" else pgvector)(folder) as postgres:
        connection = await asyncpg.connect(postgres.url)
        await connection.execute(SAMPLE.with_name(f"{name}.postgres.sql").read_text(encoding="utf-8"))
        await connection.close()
        yield postgres.url


@asynccontextmanager
async def in_redis(folder):
    shutil.copy(SAMPLE.with_suffix(".redis.rdb"), folder / "dump.rdb")
    async with Redis(folder, "--appendonly", "no") as redis:
        yield redis.url


@pytest.fixture(params=[in_sqlite, in_postgres, in_redis])
async def url(request, tmp_path):
    async with request.param(tmp_path) as url:
        yield url


@pytest.fixture(params=[in_sqlite, in_postgres])
async def index(request, tmp_path):
    async with request.param(tmp_path, "format-1.index") as url:
        yield url


async def contents(url):
    """Every log, found by each of the ways that a store has."""
    async with open_store(url) as store:
        heads = [
            head for kind in (*CHAT_LOGS, *OTHER_LOGS) for head in await store.find(kind, None, None, 10)
        ]
        for head in heads:
            assert head in await store.find(head.kind, head.owner, None, 10)
        logs = [(head, list((await store.read(head.id, 0, 1000)).records)) for head in heads]
        return logs, list(await store.due(1e12, 10))


def holds(whole, part):
    """A later release may add fields."""
    if isinstance(part, dict):
        return isinstance(whole, dict) and all(key in whole and holds(whole[key], part[key]) for key in part)
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


async def test_every_kind_of_record_is_read_with_all_its_fields(tmp_path):
    async with in_sqlite(tmp_path) as url:
        logs, due = await contents(url)
    stored = [data for head, records in logs if head.kind in CHAT_LOGS for data in records]
    assert [
        data for data in stored if not holds(json.loads(r.encode(r.decode(data))), json.loads(data))
    ] == []
    assert {r.decode(data).__struct_config__.tag for data in stored} == RECORDS
    assert {head.kind for head, _ in logs} == {*CHAT_LOGS, *OTHER_LOGS}
    assert set(due) == {head.id for head, _ in logs if head.wake_at} != set()


async def test_an_engine_shows_all_of_it_and_goes_on_where_it_waited(serve, url, tmp_path_factory):
    async with in_sqlite(tmp_path_factory.mktemp("original")) as original:
        assert await contents(url) == await contents(original)

    tools = ToolRegistry()
    tools.tool(name="refund", description="Refund.", needs_approval=True)(lambda: "Refunded.")
    engine = (server := await serve(["Refunded again."], tools=tools, session_store=url, memory=True)).engine
    chat = await engine.get_session(ADA, SHOWN["sessionId"])
    entries = await chat.entries()
    assert holds(json.loads(msgspec.json.encode(entries)), SHOWN["entries"])

    files = [*entries[0].attachments, *(file for entry in entries for file in getattr(entry, "files", ()))]
    assert [(await chat.file(file.id)).data for file in files] == [b"%PDF-1.7 receipt", b"id\n17\n"]
    (child,) = [entry.child for entry in entries if getattr(entry, "child", None)]
    assert (await (await engine.get_session(ADA, child.session_id)).entries())[-1].content == "Three."
    assert [fact.text for fact in await engine.list_facts(ADA)] == ["Ada likes tea."]
    assert [(s.name, s.cron, s.paused) for s in await engine.list_schedules(ADA)] == [
        ("digest", "0 9 * * *", True)
    ]
    assert (await engine._host.kernel.sessions.alias(Caller(ADA), "thread-1").find()).id == chat.id

    result = await (await chat.decide(entries[-1].tool_call_id, "allow"))
    assert (result.text, result.tool_calls[0].result) == ("Refunded again.", "Refunded.")
    assert objection(server.model.requests[-1].messages) is None
    await engine.stop()


async def test_an_index_is_searched_as_it_stands_and_its_documents_are_read_again_only_once(serve, index):
    documents = {"sources": [SAMPLE.with_name("handbook")], "collection": "handbook"}
    dog = Passage("animals.md", "A dog may come to work on Fridays.", "Animals > At the office")
    cafe = Passage("animals.md", "The crème brûlée is for people only. 犬は入れません。", "Animals > Café")
    invoice = Passage("money.txt", "Every invoice is paid within 30 days.")
    async with Retriever(index=index) as by_words:
        for query, passage in ("friday", dog), ("brulee", cafe), ("犬", cafe), ("invoices", invoice):
            assert await by_words.search("documents:handbook", query, 5) == [passage]
    async with Embeddings() as embeddings:
        async with Retriever(embeddings.settings, index) as by_meaning:
            for query, passage in ("puppy", dog), ("bill", invoice):
                assert await by_meaning.search("documents:handbook", query, 5) == [passage]

        for _ in range(2):
            engine = (await serve(documents=documents, index=index, embedding=embeddings.settings)).engine
            assert await engine.documents.search(ADA, "puppy") == [dog]
            await engine.stop()
        assert sum(invoice.text in request["input"] for request in embeddings.requests) == 1
