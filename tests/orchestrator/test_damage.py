"""A damaged log affects only its own chat, and a full store can be emptied."""

import asyncio
from dataclasses import replace

import pytest

from hal_engine import HalError, Page, User
from hal_engine.core.errors import StoreFull
from hal_engine.stores import MemoryStore
from tests.support.server import eventually
from tests.support.wire import refusal

ADA, PDF = User("ada"), ("a.pdf", b"%PDF-1.7" + bytes(300_000))


class FlawedStore(MemoryStore):
    def __init__(self):
        super().__init__()
        self.flaws, self.is_full = {}, False

    async def read(self, session_id, after, limit):
        page = await super().read(session_id, after, limit)
        match page and self.flaws.get(session_id):
            case "evicted":
                return Page(page.head, [])
            case "garbled":
                return Page(page.head, [data[:-9] for data in page.records])
        return page

    async def append(self, session_id, *arguments):
        if self.is_full:
            raise StoreFull("the disk has no room")
        return self.flaws.get(session_id) != "evicted" and await super().append(session_id, *arguments)

    async def delete(self, session_id):
        self.flaws.pop(session_id, None)
        await super().delete(session_id)

    async def ids(self, *kinds):
        return [head.id for kind in kinds for head in await self.find(kind, None, None, 100)]


@pytest.mark.parametrize("flaw", ["evicted", "garbled"])
async def test_a_damaged_chat_is_reported_lost_stops_nothing_else_and_can_be_deleted(serve, caplog, flaw):
    store = FlawedStore()
    server = await serve(session_store=store, scheduling={})
    chat, http = await server.engine.create_session(ADA), server.http()
    await chat.run_turn("Hi", attachments=[PDF])
    head = (await store.read(chat.id, 0, 0)).head
    overdue = replace(head, length=head.length + 1, wake_at=1)
    await store.append(chat.id, head.length, [b'{"kind":"released","at":1}'], overdue)
    store.flaws[chat.id] = flaw
    await eventually(lambda: not server.engine._orchestrator.feeds.open)

    response = await http.get(f"/chats/{chat.id}")
    assert (refusal(response), "lost" in response.text) == ((404, "NOT_FOUND"), True)
    assert chat.id in caplog.text
    assert (await server.connect(chat.id)).session_id != chat.id

    schedule = await server.engine.add_schedule(ADA, "News", "Tell me", every_seconds=3600)
    tab = await server.connect(schedule.session_id)
    await server.engine.run_schedule(ADA, schedule.id)
    assert (await tab.reply()).status == "done"

    assert (await server.http("bo").delete(f"/chats/{chat.id}")).status_code == 403
    assert (await http.delete(f"/chats/{chat.id}")).status_code == 204
    assert await store.ids("session", "file") == [schedule.session_id]


async def test_a_chat_that_is_evicted_in_mid_turn_ends_its_runner_and_tells_its_tab(serve):
    store, pause = FlawedStore(), asyncio.Event()
    server = await serve([["Half", pause]], session_store=store)
    tab = await server.connect()
    await tab.send("user_message", content="Hi")
    await tab.until("entry_delta")
    store.flaws[tab.session_id] = "evicted"
    pause.set()
    assert "lost" in (await tab.until("error"))["message"]
    await eventually(lambda: not server.engine._orchestrator.runs)


async def test_an_evicted_budget_or_alias_starts_anew(serve):
    store = FlawedStore()
    server = await serve(session_store=store, orchestrator={"budget": {"tokens_per_user_per_day": 10_000}})
    for id in "m1", "m2":
        body = {
            "id": "t",
            "messages": [{"id": id, "role": "user", "parts": [{"type": "text", "text": "Hi"}]}],
        }
        assert '"finishReason":"stop"' in (await server.http().post("/ai-sdk", json=body)).text
        store.flaws = dict.fromkeys(await store.ids("budget", "alias"), "evicted")
        assert len(store.flaws) == 2


async def test_a_full_store_is_not_ready_says_why_and_can_be_emptied(serve, caplog):
    store, pause = FlawedStore(), asyncio.Event()
    server = await serve(["One", ["Two", pause], "Three"], session_store=store)
    http, idle, running = server.http(), await server.connect(), await server.connect()
    await idle.ask("Hi")
    await running.send("user_message", content="Hi")
    await running.until("entry_delta")
    store.is_full = True
    pause.set()

    refused = await idle.ask("More")
    assert (refused.status, refused.error["message"]) == ("rejected", "The session store is full.")
    assert (await http.get("/ready")).status_code == 503
    assert "the disk has no room" in caplog.text
    for tab in idle, running:
        assert (await http.delete(f"/chats/{tab.session_id}")).status_code == 204
        assert (await tab.until("error"))["code"] == "NOT_FOUND"
    assert await store.ids("session", "erased") == []

    store.is_full = False
    assert (await http.get("/ready")).status_code == 200
    await eventually(lambda: not server.engine._orchestrator.runs)


async def test_retention_frees_a_full_store_and_damaged_chats(serve):
    store = FlawedStore()
    first = await serve(session_store=store)
    chats = [await first.engine.create_session(ADA) for _ in range(2)]
    store.is_full, store.flaws = True, {chats[0].id: "garbled"}
    await serve(session_store=store, orchestrator={"retention_days": 0.05 / 86_400})

    async def is_empty():
        return not await store.ids("session")

    await eventually(is_empty)


@pytest.mark.parametrize("erasing", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
async def test_forks_share_a_file_until_the_last_of_them_is_erased(serve, erasing):
    store = FlawedStore()
    server = await serve(session_store=store)
    chats = [await server.engine.create_session(ADA)]
    (file,) = (await chats[0].run_turn("Hi", attachments=[PDF])).entries[0].attachments
    for _ in range(2):
        chats.append(await chats[-1].fork(2))
    store.is_full = True  # Erasing then deletes at once.
    for done, number in enumerate(erasing):
        for later in erasing[done:]:
            assert (await server.http().get(f"/chats/{chats[later].id}/files/{file.id}")).content == PDF[1]
        assert len(await store.ids("file")) == 1
        await chats[number].erase()
    assert await store.ids("file", "file-link", "file-use", "session") == []


async def test_a_refused_or_repeated_message_stores_no_attachment(serve):
    store = FlawedStore()
    server = await serve([[asyncio.Event()]], session_store=store)
    chat = await server.engine.create_session(ADA)
    await chat.start_turn("Hi", id="m1")
    await chat.start_turn("Hi", id="m1", attachments=[PDF])
    with pytest.raises(HalError, match="still being written"):
        await chat.start_turn("Look", if_busy="reject", attachments=[PDF])
    assert await store.ids("file") == []


async def test_a_user_who_has_stored_too_much_is_refused_until_they_delete(serve):
    server = await serve(orchestrator={"max_stored_bytes_per_user": 800_000})
    chats = [await server.engine.create_session(ADA) for _ in range(3)]
    await chats[0].run_turn("Hi", attachments=[PDF])
    forks = [await chats[0].fork(2) for _ in range(4)]
    for chat in chats[1:]:
        await chat.run_turn("Hi", attachments=[PDF])
    for refused in forks[0].run_turn("Hi"), chats[0].fork(0), server.engine.create_session(ADA):
        with pytest.raises(HalError, match="reached 800000 bytes"):
            await refused
    assert (await (await server.connect(user="bo")).ask("Hi")).status == "done"
    await chats[1].erase()
    assert (await forks[0].run_turn("Hi")).status == "done"


async def test_stopping_ends_a_background_loop_that_swallows_a_cancellation(serve):
    class Stubborn(MemoryStore):
        has_swallowed = False

        async def due(self, now, limit):
            if not self.has_swallowed:
                try:
                    await asyncio.Event().wait()
                except asyncio.CancelledError:
                    self.has_swallowed = True
            return []

    before = asyncio.all_tasks()
    server = await serve(session_store=(store := Stubborn()))
    await server.engine.stop()
    assert store.has_swallowed
    await eventually(lambda: asyncio.all_tasks() <= before)
