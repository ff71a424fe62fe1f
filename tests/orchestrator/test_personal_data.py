"""Exporting and erasing one person. Each erasure waits a second for other replicas, so the tests are few."""

import asyncio
import base64
import json
import sqlite3
from contextlib import AsyncExitStack, closing

import asyncpg
import pytest
from redis.asyncio import Redis as RedisClient
from typer.testing import CliRunner
from websockets import ConnectionClosed

from hal_engine import (
    HalError,
    MockProvider,
    Plugin,
    ToolCall,
    ToolRegistry,
    User,
    UserMessage,
    bearer_token,
)
from hal_engine.cli.users import users_app
from tests.support.server import Server
from tests.support.services import Postgres, Redis

ADA, OTHER_ADA = User("ada", tenant="acme"), User("ada", tenant="globex")
MARKER, KEPT = "zqxerased", "zqxkept"
FILES = {"allow": ["write_file"], "ask": []}

tools = ToolRegistry()


@tools.tool(needs_approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    return "Refunded."


def pdf(word):
    return b"%PDF-1.7 \xff" + word.encode() * 100


async def token_is_tenant(connection):
    return User("ada", tenant=bearer_token(connection))


def obey(request):
    """A message is a command and a word. Any other message is echoed."""
    last = request.messages[-1]
    if not isinstance(last, UserMessage):
        return f"Done: {last.outputs[0].content}"
    command, _, word = last.content.partition(" ")
    return {
        "write": ToolCall("write_file", {"path": f"{word}/note.txt", "content": word}),
        "remember": ToolCall("remember", {"fact": word}),
        "delegate": ToolCall("delegate", {"agent": "clerk", "task": f"child {word}"}),
        "refund": ToolCall("refund", {"order": word}),
        "hang": [word, asyncio.Event()],
    }.get(command, f"Echo: {last.content}")


def diary(host):
    logs = host.logs("diary")

    async def write_down(event):
        await logs.append(event.turn_id, event.user, [event.content.encode()], title=event.content)

    return Plugin("diary", prompt=write_down)


async def use_everything(server, user, word):
    chat = await server.engine.create_session(user)
    await chat.run_turn(f"read {word}", attachments=[(f"{word}.pdf", pdf(word))])
    for text in f"write {word}", f"remember {word}1", f"remember {word}2", f"delegate {word}":
        assert (await chat.run_turn(text)).status == "done"
    await chat.rename(word)
    fork = await chat.fork(2)
    assert (await fork.run_turn(f"refund {word}")).status == "waiting"
    await server.engine.add_schedule(user, "Daily", f"daily {word}", every_seconds=86_400)
    http = server.http(user.tenant)
    scratch = {"model": "default", "messages": [{"role": "user", "content": f"scratch {word}"}]}
    (await http.post("/v1/chat/completions", json=scratch)).raise_for_status()
    message = {"id": "m", "role": "user", "content": f"alias {word}"}
    (
        await http.post("/ag-ui", json={"threadId": "t", "runId": "r", "messages": [message]})
    ).raise_for_status()
    return chat


def bytes_of_files(folder):
    return b"".join(bytes(path) + path.read_bytes() for path in folder.rglob("*") if path.is_file())


async def contents_of_postgres(url):
    connection = await asyncpg.connect(url)
    rows = [await connection.fetch(f"SELECT * FROM {table}") for table in ("hal_heads", "hal_records")]
    await connection.close()
    return repr([[*row] for table in rows for row in table]).encode()


async def contents_of_redis(url):
    async with RedisClient.from_url(url) as client:
        readers = {
            b"string": client.get,
            b"hash": client.hgetall,
            b"list": lambda key: client.lrange(key, 0, -1),
            b"zset": lambda key: client.zrange(key, 0, -1),
        }
        names = [
            key for key in await client.keys() if b"rate" not in key
        ]  # Rate counts expire by themselves.
        keys = [(key, readers.get(await client.type(key))) for key in names]
        return repr([(key, read and await read(key)) for key, read in keys]).encode()


@pytest.mark.parametrize("store", ["sqlite", "postgres", "redis"])
async def test_a_person_is_exported_whole_and_then_found_nowhere(store, tmp_path):
    data, cache = tmp_path / "data", {"shared": True}
    async with AsyncExitStack() as stack:
        url, contents = f"sqlite:///{data}/hal.db", None
        if store == "postgres":
            url, contents = (await stack.enter_async_context(Postgres(tmp_path))).url, contents_of_postgres
        elif store == "redis":
            url, contents = (await stack.enter_async_context(Redis(tmp_path))).url, contents_of_redis
            cache["url"] = url

        async def stored():
            return bytes_of_files(data) + (await contents(url) if contents else b"")

        async def replica(*plugins):
            server = Server(
                provider={"type": "custom", "use": model, "cache": cache},
                auth=token_is_tenant,
                session_store=url,
                tools=tools,
                plugins=plugins,
                name="shop" if store == "sqlite" else None,
                agents={"clerk": {"description": "Helps."}},
                toolkit=FILES | {"root": data / "workspaces"},
                memory={"facts": {"top_k": 1}},
                index=data / "index.db",
                orchestrator={"budget": {"tokens_per_user_per_day": 10**9}},
            )
            return await stack.enter_async_context(server)

        model = MockProvider(obey)
        serving, erasing = await replica(diary), await replica()
        chat = await use_everything(serving, ADA, MARKER)
        await use_everything(serving, OTHER_ADA, KEPT)

        export = json.loads(json.dumps(await erasing.engine.export_user(ADA)))
        assert KEPT not in json.dumps(export)
        [first] = [each for each in export["chats"] if each["id"] == chat.id]
        assert first["entries"][0]["content"] == f"read {MARKER}"
        assert first["children"][0]["entries"][1]["content"] == f"Echo: child {MARKER}"
        assert any(record["kind"] == "tool_finished" for record in first["records"])
        files = [base64.b64decode(file["base64"]) for each in export["chats"] for file in each["files"]]
        assert files == [pdf(MARKER)] * 2
        assert sorted(each["kind"] for each in export["chats"]) == ["scratch", *["session"] * 4]
        assert export["budget"][0]["tokens"] > 0
        assert {"text": f"read {MARKER}"} in [log["records"][0] for log in export["logs"]["diary"]]
        assert export["plugins"]["workspace"] == [{"path": f"{MARKER}/note.txt", "text": MARKER}]
        assert {fact["text"] for fact in export["plugins"]["facts"]} == {f"{MARKER}1", f"{MARKER}2"}
        assert export["plugins"]["schedules"][0]["message"] == f"daily {MARKER}"

        async def is_cached(user, text):
            result = await (await serving.engine.create_session(user)).run_turn(text)
            return result.usage.total_tokens == 0

        for user, word in (ADA, MARKER), (OTHER_ADA, KEPT):
            assert [await is_cached(user, word), await is_cached(user, word)] == [False, True]
        others = await erasing.engine.export_user(OTHER_ADA)
        idle, busy = await serving.connect(chat.id, "acme"), await serving.connect(user="acme")
        await busy.send("user_message", content=f"hang {MARKER}")
        await busy.until(lambda frame: frame.get("index") == 1)
        assert MARKER.encode() in await stored()

        await erasing.engine.erase_user(ADA)

        left = await stored()
        assert [word for word in (MARKER, "acme", chat.id, KEPT) if word.encode() in left] == [KEPT]
        assert (await busy.reply()).status == "stopped"
        for client in idle, busy:
            assert (await client.until("error"))["code"] == "NOT_FOUND"
            with pytest.raises(ConnectionClosed):
                await client.receive()
        assert await erasing.engine.export_user(OTHER_ADA) | {"exportedAt": 0} == others | {"exportedAt": 0}
        [replies] = serving.engine._host.kernel.response_caches
        if replies.is_in_memory:
            assert MARKER not in repr(dict(replies._storage._values))
        assert await is_cached(OTHER_ADA, KEPT)
        afresh = await serving.engine.create_session(ADA)
        assert "Wrote" in (await afresh.run_turn("write again")).text


async def test_a_plugin_that_fails_stops_no_other_and_a_second_run_finishes():
    kept, errors = {"flaky": "tea", "sound": "coffee"}, [OSError("password")]

    def plugin(name):
        def erase(user):
            if name == "flaky" and errors:
                raise errors.pop()
            kept.pop(name, None)

        return Plugin(name, export_user=lambda user: {user.id: kept[name]}, erase_user=erase)

    async with Server(obey, plugins=[plugin("flaky"), plugin("sound")]) as server:
        engine = server.engine
        chat = await engine.create_session(ADA)
        assert (await engine.export_user(ADA))["plugins"]["sound"] == {"ada": "coffee"}
        with pytest.raises(HalError, match="more than 10 bytes"):
            await engine.export_user(ADA, max_bytes=10)
        with pytest.raises(HalError, match=r"failed: the plugin flaky \(OSError\)\.$"):
            await engine.erase_user(ADA)
        assert kept == {"flaky": "tea"}
        with pytest.raises(HalError, match="no such chat"):
            await chat.entries()
        with pytest.raises(HalError, match="plugin sound could not export"):
            await engine.export_user(ADA)
        await engine.erase_user(ADA)
        assert kept == {}


async def test_neither_a_due_schedule_nor_a_late_tool_brings_anything_back(tmp_path):
    has_begun, may_go_on, has_ended = asyncio.Event(), asyncio.Event(), asyncio.Event()
    late_calls = []

    async def outlive_the_turn(call, proceed):
        async def late():
            has_begun.set()
            await may_go_on.wait()
            return await proceed()

        late_calls.append(asyncio.create_task(late()))
        try:
            return await asyncio.shield(late_calls[0])
        finally:
            has_ended.set()

    plugins = [Plugin("late", wrap_tool=outlive_the_turn)]
    async with Server(obey, plugins=plugins, toolkit=FILES | {"root": tmp_path}) as server:
        engine = server.engine
        await engine.add_schedule(ADA, "Often", "scheduled", every_seconds=60)
        await (await engine.create_session(ADA)).start_turn(f"write {MARKER}")
        await has_begun.wait()
        erasure = asyncio.create_task(engine.erase_user(ADA))
        await has_ended.wait()
        server.clock.skip(61)
        await erasure
        may_go_on.set()
        assert "erased" in (await late_calls[0]).result
        assert [*tmp_path.iterdir()] == []
        assert len(server.model.requests) == 1
        export = await engine.export_user(ADA)
        assert (export["chats"], export["logs"]) == ([], {})


async def test_engines_of_different_names_keep_their_own_workspaces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with Server(obey, toolkit=FILES) as first, Server(obey, toolkit=FILES, name="shop") as second:
        for server, word in (first, KEPT), (second, MARKER):
            await (await server.engine.create_session(ADA)).run_turn(f"write {word}")
        [workspace] = (tmp_path / ".hal/workspaces-shop").iterdir()
        (workspace / "outside").symlink_to(tmp_path / ".hal/workspaces")
        (workspace / MARKER).chmod(0o500)
        assert KEPT not in json.dumps(await second.engine.export_user(ADA))
        await second.engine.erase_user(ADA)
    assert [path.read_text() for path in tmp_path.rglob("note.txt")] == [KEPT]


async def test_the_commands_run_nobody_elses_schedule_and_ask_before_they_erase(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = {"name": "Daily", "user": {"id": "bob"}, "message": "Hi", "every_seconds": 60}
    config = {"orchestrator": {"poll_seconds": 0.02}, "schedules": [job]}
    (tmp_path / "hal.json").write_text(json.dumps(config))
    async with Server(obey, session_store=f"sqlite:///{tmp_path}/hal.db") as server:
        await (await server.engine.create_session(ADA)).run_turn(MARKER)
        server.clock.skip(-3600)
        await server.engine.add_schedule(OTHER_ADA, "Overdue", "Hi", every_seconds=60)

    async def users(command, *options, answer=None):
        arguments = [command, "ada", "--tenant", "acme", "--config", "hal.json", *options]
        return await asyncio.to_thread(CliRunner().invoke, users_app(), arguments, answer)

    def heads():
        with closing(sqlite3.connect("hal.db")) as db:
            return db.execute("SELECT owner, id, length FROM heads ORDER BY id").fetchall()

    before = heads()
    assert json.loads((await users("export")).stdout)["chats"][0]["entries"][0]["content"] == MARKER
    assert (await users("erase", answer="n\n")).exit_code == 1
    assert heads() == before
    assert (await users("erase", "--yes")).stdout == "Erased 'ada' of the tenant 'acme'\n"
    assert heads() == [head for head in before if head[0] != ADA.owner]
