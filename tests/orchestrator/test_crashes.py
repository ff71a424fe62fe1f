"""A process dies, or loses the store's reply, around each append of a turn."""

import asyncio
import itertools

import pytest

from hal_engine import ToolCall, ToolRegistry
from hal_engine.core import records as r
from hal_engine.testing import ChatClient
from tests.support.cluster import Cluster, Wire
from tests.support.server import eventually

APPENDS = 14
"""At least as many as the turn below makes, which the last test of the first kind checks."""


async def see_through(client):
    """Send the message, approve whatever asks, and read to the end, as a user with a good client does."""
    await client.send("user_message", content="A-17 charge refund look", id="m1")
    for frame in list(client.frames):
        await approve(client, frame)
    while (frame := await client.receive())["type"] != "stream_end":
        await approve(client, frame)
    return frame


async def approve(client, frame):
    if frame.get("status") == "awaiting_approval":
        await client.send("decision", toolCallId=frame["toolCallId"], verdict="allow")


async def assert_whole(cluster, server, client):
    records = await cluster.records(client.session_id)
    (started,) = [record for record in records if isinstance(record, r.Started)]
    (finished,) = [record for record in records if isinstance(record, r.Finished)]
    assert (finished.turn_id, finished.status) == (started.input.turn_id, "done")
    assert set(cluster.effects.values()) <= {1}
    fresh = await server.connect(client.session_id)
    assert client.entries == fresh.entries
    statuses = {entry["toolName"]: entry["status"] for entry in fresh.entries if entry["role"] == "tool"}
    assert statuses["look"] == "done"
    assert {statuses["charge"], statuses["refund"]} <= {"done", "interrupted"}
    assert sum(status == "done" for status in statuses.values()) - 1 <= len(cluster.effects)


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("append", range(APPENDS))
async def test_a_turn_ends_once_wherever_its_process_dies(append, side):
    async with Cluster(lease_seconds=0.3) as cluster:
        count, is_armed = itertools.count(), False
        doomed = await cluster.start(lambda at: is_armed and at == side and next(count) == append)
        id = (await doomed.http().post("/chats")).json()["id"]
        is_armed = True
        async with ChatClient(doomed.url, "ada", session_id=id) as client:
            tasks = [asyncio.create_task(see_through(client)), asyncio.create_task(doomed.wire.is_cut.wait())]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
        doomed.wire.is_cut.set()

        successor = await cluster.start()
        reloaded = await successor.connect(id)
        reloaded.entries += client.entries[len(reloaded.entries) :]  # A client cannot take a slot back.
        assert (await see_through(reloaded))["status"] == "done"
        await assert_whole(cluster, successor, reloaded)


async def test_the_crash_points_cover_the_whole_turn():
    async with Cluster(lease_seconds=60) as cluster:
        sides = []
        server = await cluster.start(sides.append)
        await see_through(await server.connect())
        assert APPENDS - 4 <= sides.count("after") <= APPENDS


async def test_a_plain_turn_costs_two_appends(serve):
    sides = []
    client = await (await serve(["Hello there"], session_store=Wire(Cluster().store, sides.append))).connect()
    await client.ask("Hi")
    assert sides.count("after") == 2


@pytest.mark.parametrize("side", ["before", "after"])
async def test_an_append_that_raises_is_never_doubled_or_lost(side):
    failures = itertools.cycle([True, False])

    def flaky(at):
        if at == side and next(failures):
            raise ConnectionError

    async with Cluster(lease_seconds=60) as cluster:
        server = await cluster.start(flaky)
        client = await server.connect()
        assert (await see_through(client))["status"] == "done"
        await assert_whole(cluster, server, client)
        assert len(cluster.effects) == 2


async def test_a_message_is_not_called_rejected_when_it_may_be_stored():
    async with Cluster() as cluster:
        server = await cluster.start(lambda side: side == "after")
        reply = await (await server.connect()).ask("Hi", id="m1")
        assert (reply.status, reply.error["code"]) == ("failed", "SERVICE_UNAVAILABLE")


@pytest.fixture
def crash(serve):
    """Cuts a server off from the store once `is_ready`, and returns a client of its successor."""
    store = Cluster().store

    async def crash_and_rejoin(script, successor_script, is_ready, session_id=None, **settings):
        settings["orchestrator"] = {"lease_seconds": 0.2} | settings.get("orchestrator", {})
        wire = Wire(store, lambda side: False)
        client = await (await serve(script, session_store=wire, **settings)).connect(session_id)
        await client.send("user_message", content="Go")
        await client.until(lambda _: is_ready(client))
        wire.is_cut.set()
        successor = await serve(successor_script, session_store=store, **settings)
        return successor, await successor.connect(client.session_id), client

    return crash_and_rejoin


def hangs():
    return ["<think>a</think>b<think>c</think>d", asyncio.Event()]


async def test_drafts_that_the_successor_does_not_need_are_blanked(crash):
    attempts = []
    hooks = {"on_recovery": lambda event: attempts.append(event.attempt)}
    _, client, _ = await crash(
        [hangs()], ["Short"], lambda c: len(c.entries) == 5, orchestrator={"hooks": hooks}
    )
    await client.reply()
    assert [entry["content"] for entry in client.entries] == ["Go", "Short", "", "", ""]
    assert attempts == [1]


@pytest.mark.parametrize("setting", [{"recovery": "fail"}, {"max_recoveries": 0}])
async def test_a_crashed_turn_can_fail_instead(crash, setting):
    successor, client, _ = await crash([hangs()], [], lambda c: len(c.entries) == 2, orchestrator=setting)
    reply = await client.reply()
    assert (reply.status, reply.error["message"]) == ("failed", "The server went down during this turn.")
    assert not successor.model.requests


async def test_a_turn_that_kills_every_process_is_given_up(serve):
    store, id = Cluster().store, None
    for _ in range(3):
        wire = Wire(store, lambda side: False)
        settings = {"session_store": wire, "orchestrator": {"lease_seconds": 0.2, "max_recoveries": 2}}
        server = await serve([[asyncio.Event()]], **settings)
        if id is None:
            client = await server.connect()
            await client.send("user_message", content="Go")
            id = client.session_id
        await eventually(lambda server=server: server.model.requests)
        wire.is_cut.set()
    last = await serve([], **settings | {"session_store": store})
    assert (await (await last.connect(id)).reply()).status == "failed"
    assert not last.model.requests


async def test_repeating_an_interrupted_call_needs_approval(crash):
    tools, charges = ToolRegistry(), []

    @tools.tool
    async def charge(amount: int) -> None:
        charges.append(amount)
        if len(charges) == 1:
            await asyncio.Event().wait()

    call = ToolCall("charge", {"amount": 5})
    successor, client, _ = await crash(
        [call], [call, "Paid"], lambda c: c.frames[-1]["type"] == "tool_status", tools=tools
    )
    assert (await client.reply()).status == "waiting"
    assert "outcome is unknown" in successor.model.requests[0].messages[-1].outputs[0].content
    assert charges == [5]
    assert (await client.decide("allow")).text == "Paid"
    assert charges == [5, 5]


async def test_a_frozen_runner_that_wakes_cannot_write(serve):
    store, go, quick = Cluster().store, asyncio.Event(), {"lease_seconds": 0.2}
    wire = Wire(store, lambda side: False)
    frozen = await serve([["Stale ", go, "text"]], session_store=wire, orchestrator=quick)
    client = await frozen.connect()
    await client.send("user_message", content="Go")
    await client.until("entry_delta")
    wire.is_cut.set()
    go.set()

    other = await (await serve(["Fresh"], session_store=store, orchestrator=quick)).connect(client.session_id)
    await other.reply()
    wire.is_cut.clear()
    assert (await client.reply()).text == "Fresh"
    assert client.entries == other.entries
