"""The staff's lists: the inbox, search, counts, events and the overview, on SQLite and on PostgreSQL."""

import asyncio
import itertools
import json
import sqlite3
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import asyncpg
import pytest
from msgspec import structs

from hal_engine import (
    ConfigError,
    MockProvider,
    ProviderError,
    ToolCall,
    ToolMessage,
    ToolRegistry,
    User,
    create_hal_engine,
)
from hal_engine.core import records as r
from hal_engine.core.messages import Text, Usage
from hal_engine.orchestrator.storage.log import SessionLog, Storage
from hal_engine.plugins.staff.index import inbox, words
from hal_engine.settings import load_config
from hal_engine.stores import MemoryStore
from tests.support.server import Clock, Server, eventually
from tests.support.services import Postgres, Redis
from tests.support.staff import ADA, KIM, SAM, STRANGER, from_token
from tests.support.wire import refusal

OWNER, BOB, OUTSIDER = User("ada", "acme"), User("bob", "acme"), User("ada", "globex")
NOTHING = {"approvals": 0, "needs_human": 0, "with_staff": 0, "failed": 0, "rated_down": 0}
TOOLS = ToolRegistry()
_names = itertools.count()


@TOOLS.tool(approver="supervisor")
def refund(order: str) -> str:
    return "Refunded."


def obey(request):
    last = request.messages[-1]
    if isinstance(last, ToolMessage):
        return "Noted."
    word, _, rest = last.content.partition(" ")
    return {
        "refund": ToolCall("refund", {"order": rest}),
        "human": ToolCall("hand_off", {"reason": rest}),
        "delegate": ToolCall("delegate", {"agent": "clerk", "task": rest}),
        "fail": ProviderError("UPSTREAM_ERROR", "No."),
        "say": rest[::-1],
    }.get(word, "Fine.")


class Desk(Server):
    """A server with staff, and what a test asks of it."""

    def __init__(self, **settings):
        defaults = {"tools": TOOLS, "auth": from_token, "staff": True, "transport": {"rate_limit": False}}
        super().__init__(obey, **defaults | {"agents": {"clerk": {"description": "Clerk"}}} | settings)
        self._clients = {}

    def client(self, token=SAM):
        return self._clients.get(token) or self._clients.setdefault(token, self.http(token))

    async def get(self, path, token=SAM, **params):
        response = await self.client(token).get(f"/staff/{path}", params=params)
        assert response.status_code == 200, response.text
        return response.json()

    async def chats(self, token=SAM, **params):
        return (await self.get("chats", token, **params))["conversations"]

    async def ids(self, token=SAM, **params):
        return [chat["sessionId"] for chat in await self.chats(token, **params)]

    async def all_pages(self, path, key, **params):
        items, before = [], ""
        while before is not None:
            page = await self.get(path, before=before, **params)
            items, before = items + page[key], page["next"]
        return items

    async def chat(self, *messages, user=OWNER):
        chat = await self.engine.create_session(user)
        for message in messages:
            await chat.run_turn(message)
        return chat

    async def act(self, chat_id, action, **body):
        (await self.client().post(f"/staff/chats/{chat_id}/{action}", json=body)).raise_for_status()

    async def rate(self, chat, rating, comment=None, index=1):
        body = {"index": index, "rating": rating, "comment": comment}
        (await self.client(ADA).post(f"/chats/{chat.id}/feedback", json=body)).raise_for_status()

    async def comes_to(self, **counts):
        async def has_them():
            return await self.get("counts") == NOTHING | counts

        await eventually(has_them)

    @asynccontextmanager
    async def events(self, token=SAM):
        """A function that waits for the counts of the next event."""
        async with self.client(token).stream("GET", "/staff/events") as response:
            sent = (
                json.loads(line[6:]) async for line in response.aiter_lines() if line.startswith("data: ")
            )

            async def next_counts():
                event = await anext(sent)
                assert event["type"] == "inbox"
                return event["counts"]

            yield next_counts


@pytest.fixture(scope="module")
def postgres(tmp_path_factory):
    with asyncio.Runner() as runner:
        server = runner.run(Postgres(tmp_path_factory.mktemp("staff")).__aenter__())
        yield server
        runner.run(server.__aexit__())


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    """Settings with a store. In PostgreSQL the tests share the tables, so each has a name of its own."""
    if request.param == "sqlite":
        return {"session_store": f"sqlite:///{tmp_path}/hal.db"}
    url = request.getfixturevalue("postgres").url
    return {"session_store": f"{url}?pool_size=4", "name": f"shop{next(_names)}"}


@pytest.fixture
async def start():
    async with AsyncExitStack() as stack:
        yield lambda **settings: stack.enter_async_context(Desk(**settings))


async def write_log(store, id, owner, *records):
    """Append records as another process would, so that no server gets a hint."""
    log = SessionLog(Storage(store), id)
    await log.refresh()
    log.assign_to(owner.owner)
    await log.write(lambda state, now: records)


def turn(at, index, text, *, wait=0.1, usage=None):
    message = r.Input(f"m{index}", f"t{index}", text)
    reply = r.Replied(
        at, message.turn_id, 1, index + 1, at, (Text("Yes."),), usage or Usage(), first_chunk_at=at + wait
    )
    return r.Started(at, index, message), reply, r.Finished(at, message.turn_id, (message.id,), "done")


def store_of(server):
    return server.engine._host.kernel.storage.store


async def test_statuses_follow_a_chat_from_the_handoff_to_the_release(start, store):
    desk = await start(**store)
    chat = await desk.chat("human It is \0broken")
    await desk.chat("human Not yours", user=OUTSIDER)
    [shown] = await desk.chats(status="needs_human")
    [own] = (await desk.client(ADA).get("/chats")).json()["conversations"]
    assert shown == {
        key: own[key] for key in ("sessionId", "title", "preview", "createdAt", "updatedAt", "entryCount")
    } | {
        "user": {"id": "ada", "tenant": "acme"},
        "agent": "default",
        "statuses": ["needs_human"],
        "heldBy": None,
        "handoffReason": "It is \0broken",
        "failure": None,
        "comment": None,
        "snippet": None,
    }

    async def let_the_hold_run_out(**counts):
        await desk.comes_to(with_staff=1)
        desk.clock.skip(901)
        await desk.comes_to(**counts)

    await desk.act(chat.id, "take")
    assert [(each["statuses"], each["heldBy"]) for each in await desk.chats()] == [(["with_staff"], "Sam")]
    await let_the_hold_run_out(needs_human=1)  # Sam never wrote.
    await desk.act(chat.id, "take")
    await desk.act(chat.id, "messages", content="Hello, I am Sam.")
    await let_the_hold_run_out()
    await desk.act(chat.id, "take")
    await chat.run_turn("Are you there?")
    await let_the_hold_run_out(needs_human=1)
    await desk.act(chat.id, "take")
    await desk.act(chat.id, "release")
    assert [(each["statuses"], each["handoffReason"]) for each in await desk.chats()] == [([], None)]

    failed = await desk.chat("Hello", "fail")
    await desk.rate(failed, "down")
    assert await desk.get("counts") == NOTHING | {"failed": 1, "rated_down": 1}
    assert await desk.ids(status="failed") == await desk.ids(status="rated_down") == [failed.id]
    await failed.run_turn("Again")
    await desk.rate(failed, "up")
    assert await desk.get("counts") == NOTHING

    for comment in "Wrong", "long" * 100:  # A chat that was resolved comes back.
        await failed.run_turn("fail")
        await desk.rate(failed, "down", comment)
        [shown] = await desk.chats(status="rated_down")
        assert (shown["failure"], shown["comment"]) == ("No.", comment[:200])
        await desk.act(failed.id, "resolve")
        assert await desk.get("counts") == NOTHING
    assert (await desk.get(f"chats/{failed.id}"))["notes"][-1]["data"] == {
        "by": {"id": "sam", "tenant": "acme"}
    }
    assert (await (await failed.retry())).status == "failed"
    assert await desk.get("counts", STRANGER) == NOTHING | {"needs_human": 1}


async def test_search_takes_words_in_any_script_and_never_syntax(start, store):
    desk = await start(**store)
    texts = [
        "Where are my PARCELS?",
        "我想申请退款。谢谢",
        "注文をキャンセルしたいです",
        "Un café, s'il vous plaît",
    ]
    parcel, chinese, japanese, french = [await desk.chat("Hi", text) for text in texts]
    await desk.chat("Where are my parcels?", user=OUTSIDER)
    await parcel.run_turn("say yadnom")
    await french.post("Votre commande <b>A-17</b> est partie.", author="Shipping")
    await chinese.rename("Old title")
    assert await desk.ids(q="old") == [chinese.id]
    await chinese.rename("Escalated")
    long = await desk.chat(f"{'lorem ipsum ' * 3_000}the needle is here {'dolor ' * 100}")

    for query, chat, snippet in [
        ("parcel", parcel, texts[0]),
        ("monday where", parcel, "monday"),
        ("退款", chinese, texts[1]),
        ("キャンセル", japanese, texts[2]),
        ("CAFE", french, texts[3]),
        ("a-17", french, "Votre commande <b>A-17</b> est partie."),
        ("escalate", chinese, "Escalated"),
        ('"parcels* (\0', parcel, texts[0]),
        ("needles", long, f"…ipsum {'lorem ipsum ' * 2}the needle is here {'dolor ' * 100}"[:161] + "…"),
    ]:
        assert [(each["sessionId"], each["snippet"]) for each in await desk.chats(q=query)] == [
            (chat.id, snippet)
        ]
    for query in "old", "退货", "parcel OR cafe", "parcel cafe", "%", "'; --", "parc*", "terms:parcel":
        assert await desk.ids(q=query) == [], query


async def test_filters_and_pages_agree_with_a_plain_scan_for_rare_and_common_words(start, store):
    desk, day = await start(**store), datetime(2020, 1, 1, tzinfo=UTC).timestamp()
    chats = []
    for n in range(120):
        owner, at = (OWNER, BOB, OUTSIDER)[n % 3], day + n // 4 * 21_600  # Four chats share each time.
        text = f"common {'rare' * (n % 50 == 0)} {'ancient' * (n < 20)}"
        chats.append((at, f"{n * 37 % 120:03}", owner, text))
        await write_log(store_of(desk), chats[-1][1], owner, *turn(at, 0, text))
    await desk.engine.stop()
    desk = await start(**store)

    async def is_built():
        return len(await desk.ids(limit=200)) == 80

    await eventually(is_built)
    for params, matches in [
        ({}, lambda at, owner, text: True),
        ({"q": "common"}, lambda at, owner, text: True),
        ({"q": "rare common"}, lambda at, owner, text: "rare" in text),
        ({"q": "ancient", "user": "bob"}, lambda at, owner, text: "ancient" in text and owner == BOB),
        ({"q": "ancient", "agent": "default"}, lambda at, owner, text: "ancient" in text),
        ({"agent": "clerk"}, lambda at, owner, text: False),
        ({"from": "2020-01-02", "to": "2020-01-02"}, lambda at, owner, text: 1 <= (at - day) / 86_400 < 2),
        ({"to": "2020-01-01T08:00:00+01:00"}, lambda at, owner, text: at < day + 7 * 3600),
    ]:
        own = [(at, id) for at, id, owner, text in chats if owner != OUTSIDER and matches(at, owner, text)]
        limit = 1 if len(own) < 20 else 30
        listed = await desk.all_pages("chats", "conversations", limit=limit, **params)
        assert [each["sessionId"] for each in listed] == [id for _, id in sorted(own, reverse=True)], params


async def test_approvals_come_oldest_first_and_a_childs_names_its_chat(start, store):
    desk = await start(**store)
    direct, above = await desk.chat("refund A-1"), await desk.chat("delegate refund A-2", user=BOB)
    await desk.chat("refund A-3", user=OUTSIDER)
    first, second = await desk.all_pages("approvals", "approvals", limit=1)
    [in_trace] = (await desk.get(f"chats/{direct.id}"))["approvals"]
    assert first == in_trace | {"chatId": direct.id, "title": "refund A-1"}
    assert (second["chatId"], second["title"], second["user"]["id"]) == (
        above.id,
        "delegate refund A-2",
        "bob",
    )
    assert second["sessionId"] not in await desk.ids()
    assert await desk.get("counts", KIM) == NOTHING | {"approvals": 2}

    await desk.act(direct.id, "decisions", toolCallId=first["toolCallId"], verdict="deny")
    assert (await desk.get("approvals"))["approvals"] == [second]
    await above.erase()
    assert (await desk.get("approvals"), await desk.get("counts")) == (
        {"approvals": [], "next": None},
        NOTHING,
    )


async def test_the_overview_counts_each_thing_once(start, store):
    desk = await start(**store, clock=Clock(ahead=43_200 - Clock()() % 86_400))  # It is noon.
    now, today = desk.clock(), datetime.fromtimestamp(desk.clock(), UTC).date()
    waits = [
        each
        for n in range(20)
        for each in turn(now - 86_400, 2 * n, "Hi", wait=(n + 1) / 10, usage=Usage(5, 2, cost=0.0001))
    ]
    await write_log(store_of(desk), "old", OWNER, *waits, r.Renamed(now - 86_400, "Title", True, Usage(7, 1)))
    await desk.engine.stop()
    desk = await start(**store, clock=desk.clock)

    chat = await desk.chat()
    usages = [(await chat.run_turn(text)).usage for text in ("Hello", "delegate Hello", "human Help", "fail")]
    await desk.rate(chat, "up")
    await desk.rate(chat, "down")
    await desk.chat("Hello", user=OUTSIDER)
    copy = await chat.fork(len(await chat.entries()))
    assert {*await desk.ids(q="help")} == {chat.id, copy.id}
    assert await desk.get("counts") == NOTHING | {"needs_human": 1, "failed": 1, "rated_down": 1}

    empty, before, last = (await desk.get("overview", days=3))["days"]
    zeros = dict.fromkeys(("turns", "failures", "up", "down", "inputTokens", "outputTokens"), 0)
    assert empty == zeros | {
        "day": str(today - timedelta(2)),
        "firstTokenMs": None,
        "cost": 0,
        "unpricedTokens": 0,
    }
    assert before == zeros | {
        "day": str(today - timedelta(1)),
        "turns": 20,
        "firstTokenMs": {"p50": 1_000, "p95": 1_900},
        "inputTokens": 107,
        "outputTokens": 41,
        "cost": 0.002,
        "unpricedTokens": 8,
    }
    spent = sum(usages, Usage())
    assert spent.input_tokens
    assert [last[name] for name in zeros] == [4, 1, 0, 1, spent.input_tokens, spent.output_tokens]
    assert len((await desk.get("overview"))["days"]) == 14


async def test_the_overview_gives_each_model_and_prompt_version_its_own_calls_cost_and_ratings(start, store):
    odd = "@\0" + "".join(map(chr, range(0x1F300, 0x1F360)))
    chat_id, price = None, {"input": 1_000, "output": 0}
    for version, turns in ("v1", 2), (odd, 1):
        provider = {"use": MockProvider(lambda _: ["Yes.", Usage(10, 1)]), "model": "large", "prices": price}
        desk = await start(**store, provider=provider, prompt={"version": version})
        chat = await (desk.engine.get_session(OWNER, chat_id) if chat_id else desk.chat())
        chat_id = chat.id
        for _ in range(turns):
            await chat.run_turn("Hello")
    await chat.post("It has shipped.", author="Shipping")
    copy = await chat.fork(4)
    ratings = (chat, 1, "up"), (chat, 3, "up"), (copy, 1, "up"), (chat, 5, "up"), (chat, 5, "down")
    for rated, index, rating in (*ratings, (chat, 6, "down")):
        await desk.rate(rated, rating, index=index)
        overview = await desk.get("overview")

    fields = "model", "promptVersion", "calls", "inputTokens", "outputTokens", "cost", "up", "down"
    assert [[each[name] for name in fields] for each in overview["models"]] == [
        ["large", "v1", 2, 20, 2, 0.02, 3, 0],
        ["large", odd[:64], 1, 10, 1, 0.01, 0, 1],
    ]
    assert [sum(day[name] for day in overview["days"]) for name in ("inputTokens", "down")] == [30, 2]
    assert (await desk.get("overview", STRANGER))["models"] == []


async def test_two_replicas_count_once_and_each_tells_only_its_tenants_staff(start, store):
    one, two = await start(**store), await start(**store)
    async with two.events() as ours, two.events(STRANGER) as theirs:
        assert await ours() == await theirs() == NOTHING
        chat = await one.chat("human Help")
        while await ours() != NOTHING | {"needs_human": 1}:
            pass
        for server in one, two, one, two:
            await (await server.engine.get_session(OWNER, chat.id)).run_turn("Hello")
            await asyncio.gather(one.get("counts"), two.get("counts"))
        assert sum(day["turns"] for day in (await two.get("overview"))["days"]) == 5
        await chat.erase()
        assert await two.ids() == []
        while await ours() != NOTHING:
            pass
        started, _, finished = turn(one.clock(), 0, "Hello")
        await write_log(
            store_of(one), "theirs", OUTSIDER, started, structs.replace(finished, status="failed")
        )
        assert await theirs() == NOTHING | {"failed": 1}  # Any event for the other tenant would come first.


async def test_a_start_catches_up_with_what_the_index_missed_and_rebuilds_it(start, store, tmp_path):
    async with Desk(**store) as desk:
        kept, deleted = await desk.chat("human Help"), await desk.chat("human Secret", "refund A-1")
        assert await desk.get("counts") == NOTHING | {"needs_human": 2, "approvals": 1}
    # As after a crash, the logs go on and the index hears nothing.
    async with Desk(**store, staff=False, tools=ToolRegistry()) as without_index:
        await (await without_index.engine.get_session(OWNER, kept.id)).run_turn("fail later")
        await store_of(without_index).delete(deleted.id)

    async def everything(desk):
        await desk.comes_to(needs_human=1, failed=1)
        return await desk.chats(q="later help"), await desk.get("overview"), await desk.ids(q="secret")

    async with Desk(**store) as desk:
        caught_up = await everything(desk)
    assert ([each["sessionId"] for each in caught_up[0]], caught_up[2]) == ([kept.id], [])
    if "name" in store:
        database = await asyncpg.connect(store["session_store"].partition("?")[0])
        await database.execute("TRUNCATE hal_staff_sessions CASCADE")
        await database.close()
    else:
        (tmp_path / "hal.staff.db").unlink()
    assert await everything(await start(**store)) == caught_up


async def test_engines_with_different_names_share_an_index(start, store):
    one, other = await start(**store), await start(**store | {"name": f"other{next(_names)}"})
    mine, theirs = await one.chat("human Help"), await other.chat("human Help")
    assert (await one.ids(q="help"), await other.ids(q="help")) == ([mine.id], [theirs.id])
    await theirs.erase()
    assert (await other.get("counts"), await one.get("counts")) == (NOTHING, NOTHING | {"needs_human": 1})


async def test_the_inbox_stream_ends_in_order_when_the_server_stops(start, caplog):
    desk = await start()
    async with desk.client().stream("GET", "/staff/events") as response:
        lines = response.aiter_lines()
        assert "inbox" in await anext(lines)
        await desk.engine.stop()
        assert not any([line async for line in lines])
    assert "graceful shutdown" not in caplog.text


async def test_access_decides_what_is_listed_counted_and_announced(start, store, monkeypatch):
    async def access(staff, owner):
        return owner.id == "ada"

    desk = await start(**store, staff={"access": access})
    async with desk.events() as next_counts:
        assert await next_counts() == NOTHING
        theirs = await desk.chat("refund A-1", "fail", user=OUTSIDER)
        while await next_counts() != NOTHING | {"approvals": 1, "failed": 1}:
            pass
    hidden = [await desk.chat("refund A-2", "fail", user=User(f"u{n}", "acme")) for n in range(4)]
    assert await desk.ids() == await desk.ids(q="refund", status="failed", user="ada") == [theirs.id]
    assert [each["chatId"] for each in (await desk.get("approvals"))["approvals"]] == [theirs.id]
    assert await desk.get("counts") == NOTHING | {"approvals": 1, "failed": 1}
    assert sum(day["turns"] for day in (await desk.get("overview"))["days"]) == 2

    monkeypatch.setattr(inbox, "MAX_CHECKED", len(hidden) - 1)
    first = await desk.get("chats", limit=1)
    assert (first["conversations"], await desk.ids(before=first["next"])) == ([], [theirs.id])
    assert await desk.get("counts") == NOTHING | {"isPartial": True}


async def test_erase_user_leaves_no_text_in_the_files_of_any_replica_on_redis(start, tmp_path):
    def files():
        return b"".join(file.read_bytes() for file in tmp_path.glob("*.staff.db*"))

    async with Redis(tmp_path) as redis, AsyncExitStack() as stack:
        one, two = [
            await stack.enter_async_context(Desk(session_store=redis.url, staff={"index": tmp_path / name}))
            for name in ("one.staff.db", "two.staff.db")
        ]
        await one.chat(
            "human zqxreason", "refund zqxorder", "delegate refund zqxchild", user=User("zqxuser", "acme")
        )
        kept = await one.chat("human Help")
        await two.comes_to(needs_human=2, approvals=2)
        page = await one.get("chats", limit=1)
        assert len(await two.ids(before=page["next"])) == 1
        assert b"zqxorder" in files()

        await one.engine.erase_user(User("zqxuser", "acme"))
        await eventually(lambda: b"zqx" not in files())
        assert await one.ids(q="help") == await two.ids() == [kept.id]
        assert await two.get("counts") == NOTHING | {"needs_human": 1}


async def test_a_chat_that_vanishes_without_a_tombstone_is_never_shown(start):
    store = MemoryStore()
    desk = await start(session_store=store)
    chat = await desk.chat("human Help", "refund A-1")
    assert await desk.get("counts") == NOTHING | {"needs_human": 1, "approvals": 1}
    await store.delete(chat.id)
    assert (await desk.get("approvals"))["approvals"] == await desk.ids() == []
    assert await desk.get("counts") == NOTHING


async def test_retention_and_a_late_clock_reach_the_index(start):
    store = MemoryStore()
    desk = await start(session_store=store)
    await desk.get("counts")
    await write_log(store, "late", OWNER, *turn(desk.clock() - 30, 0, "Hello"))
    desk.clock.skip(15)
    assert await eventually(desk.ids) == ["late"]
    await desk.chat("human Help")
    await desk.comes_to(needs_human=1)
    await start(session_store=store, clock=Clock(ahead=2 * 86_400), orchestrator={"retention_days": 1})
    await desk.comes_to()


async def test_a_locked_index_and_a_damaged_log_stop_neither_turns_nor_other_chats(start, tmp_path, caplog):
    store = MemoryStore()
    await write_log(store, "damaged", OWNER, *turn(1.0, 0, "Hello"))
    head = (await store.read("damaged", 0, 0)).head
    await store.append("damaged", head.length, [b"{"], replace(head, length=head.length + 1))
    desk = await start(session_store=store, staff={"index": tmp_path / "index.db"})
    assert await desk.ids() == []
    assert "Indexing the session damaged" in caplog.text
    with closing(sqlite3.connect(tmp_path / "index.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        chat = await desk.chat("Hello", "human Help")
        assert await desk.ids() == []
    assert await eventually(desk.ids) == [chat.id]


async def test_a_log_that_has_lost_records_is_indexed_anew(start):
    store = MemoryStore()
    desk = await start(session_store=store)
    await write_log(store, "chat", OWNER, *turn(desk.clock(), 0, "first"), *turn(desk.clock(), 2, "second"))
    await eventually(lambda: desk.ids(q="second"))
    await store.delete("chat")
    await write_log(store, "chat", OWNER, *turn(desk.clock(), 0, "restored"))
    await eventually(lambda: desk.ids(q="restored"))
    assert await desk.ids(q="second") == []


async def test_a_chat_with_too_many_words_is_found_by_its_latest(start):
    desk = await start()
    count = words.MAX_TERMS // 2
    chat = await desk.chat("Hi", *(" ".join(f"{letter}{n}" for n in range(count)) for letter in "xyz"))
    assert [await desk.ids(q=word) for word in ("x1", "y1", f"z{count - 1}")] == [[], [chat.id], [chat.id]]


async def test_bad_parameters_are_named(start):
    desk = await start()
    for path, name, values in [
        ("chats", "status", ["open"]),
        ("chats", "limit", ["0", "201", "x", "²", "9" * 5_000]),
        ("chats", "from", ["yesterday", "2030-13-01"]),
        ("chats", "to", ["1e9"]),
        ("chats", "q", ["x" * 201]),
        ("chats", "agent", ["\0"]),
        ("chats", "before", ["!", "é", "WzEsIlx1MDAwMCJd", "WzFlOTk5LCJhIl0"]),
        ("approvals", "before", ["e30"]),
        ("overview", "days", ["0", "91"]),
    ]:
        for value in values:
            response = await desk.client().get(f"/staff/{path}", params={name: value})
            assert refusal(response) == (400, "INVALID_MESSAGE"), (name, value)
            assert response.json()["error"].startswith(f"{name} must be ")
    empty = dict.fromkeys(("q", "status", "user", "agent", "from", "to", "limit", "before"), "")
    assert (
        await desk.chats(**empty)
        == await desk.chats(user="\0", to="9999-12-31", **{"from": "0001-01-01"})
        == []
    )


async def test_staff_manage_only_their_own_tenants_documents(start, tmp_path):
    desk = await start(documents={"max_file_bytes": 100}, index=tmp_path / "index.db")
    await desk.engine.documents.add("shared.md", "Returns are free for everyone.")
    ours, theirs = desk.client(), desk.client(STRANGER)
    added = (await ours.put("/staff/documents/policy/é.md", content=b"# Returns\nWithin 30 days.")).json()
    await theirs.put("/staff/documents/policy/é.md", content=b"Returns within 14 days.")
    assert (await desk.get("documents"))["documents"] == [added]
    assert (added["name"], added["size"]) == ("policy/é.md", 25)
    [passage] = (await desk.get("documents-search", q="return"))["passages"]
    assert (passage["source"], passage["heading"], "30 days" in passage["text"]) == (
        "policy/é.md",
        "Returns",
        True,
    )

    assert refusal(await ours.put("/staff/documents/big.md", content=b"x" * 101)) == (413, "TOO_LARGE")
    assert refusal(await ours.put("/staff/documents/a.exe", content=b"x")) == (400, "INVALID_FORMAT")
    assert refusal(await ours.get("/staff/documents-search")) == (400, "INVALID_MESSAGE")
    assert refusal(await ours.delete("/staff/documents/shared.md")) == (404, "NOT_FOUND")
    assert refusal(await desk.client("tim..staff").delete("/staff/documents/shared.md")) == (403, "FORBIDDEN")
    assert (await ours.delete("/staff/documents/policy/é.md")).status_code == 204
    assert [each.name for each in await desk.engine.documents.list()] == ["policy/é.md", "shared.md"]

    assert await desk.get("me") == {
        "id": "sam",
        "tenant": "acme",
        "name": "Sam",
        "scopes": ["staff", "supervisor"],
        "agents": ["default", "clerk"],
        "hasDocuments": True,
        "holdSeconds": 900,
    }
    assert not (await desk.get("me", "tim..staff"))["hasDocuments"]


async def test_a_bad_index_is_refused_with_its_cause(tmp_path):
    with pytest.raises(ConfigError, match=r"staff\.index.*postgresql://"):
        create_hal_engine(staff={"index": "redis://127.0.0.1"})
    engine = create_hal_engine(session_store=f"sqlite:///{tmp_path}/a.db", staff={"index": tmp_path / "a.db"})
    with pytest.raises(ConfigError, match="not a staff index"):
        await engine.__aenter__()
    (tmp_path / "hal.yaml").write_text("staff: {index: data/staff.db}")
    assert load_config(tmp_path / "hal.yaml").staff.index == str(tmp_path / "data/staff.db")
