"""Delegation when it meets an erasure, an outage, a stop or another replica."""

import asyncio

import pytest

from hal_engine import HalError, MockProvider, ToolCall, ToolRegistry, User
from hal_engine.core import records as r
from hal_engine.core.frames import ChildFrame, StreamEnd
from hal_engine.stores import MemoryStore
from tests.support.server import eventually

ADA = User("ada")
DELEGATE = ToolCall("delegate", {"agent": "clerk", "task": "Do it"})
tools = ToolRegistry()
tools.tool(name="refund", description="Refund.", needs_approval=True)(lambda: "refunded")


async def team(serve, clerk, lead=(DELEGATE, "Done"), **settings):
    server = await serve(
        list(lead), tools=tools, agents={"clerk": {"provider": MockProvider(clerk)}}, **settings
    )
    return server.engine, await server.engine.create_session(ADA)


async def until_child_says(frames, word):
    while word not in str(await anext(frames)):
        pass


async def test_erasing_a_chat_ends_its_children_at_once(serve):
    engine, chat = await team(serve, [ToolCall("refund")])
    child = await engine.get_session(ADA, (await chat.run_turn("Go")).entries[1].child.session_id)
    await chat.erase()
    with pytest.raises(HalError, match="no such chat"):
        await child.entries()


async def test_a_child_whose_parent_is_gone_erases_itself(serve):
    store, go_on = MemoryStore(), asyncio.Event()
    _, chat = await team(serve, [["Half", go_on]], session_store=store)
    frames = aiter(await chat.start_turn("Go"))
    await until_child_says(frames, "Half")
    await frames.aclose()
    await store.delete(chat.id)
    go_on.set()

    async def is_gone():
        return not await store.find("child", None, None, 1)

    await eventually(is_gone)


async def test_an_interrupted_delegation_is_repeated_only_with_approval(serve):
    _, chat = await team(serve, [ToolCall("refund"), "Did it"], lead=[DELEGATE, DELEGATE, "Done"])
    turn = await chat.start_turn("Go")
    await turn
    await turn.stop()
    again = await chat.run_turn("Again")
    assert [(call.name, call.status) for call in again.waiting] == [("delegate", "awaiting_approval")]
    assert (await (await chat.decide(again.waiting[0].id, "allow"))).tool_calls[0].result == "Did it"


async def test_an_outage_is_not_mistaken_for_a_settled_approval(serve):
    class Flaky(MemoryStore):
        unreadable = None

        async def read(self, id, after, limit):
            if id == self.unreadable:
                raise OSError
            return await super().read(id, after, limit)

    _, chat = await team(serve, [ToolCall("refund")], session_store=(store := Flaky()))
    result = await chat.run_turn("Go")
    store.unreadable = result.entries[1].child.session_id
    with pytest.raises(HalError, match="cannot be reached"):
        await chat.decide(result.waiting[0].id, "allow")


async def test_another_replica_shows_all_of_a_child_before_the_turn_ends(serve):
    store, go_on = MemoryStore(), asyncio.Event()
    _, chat = await team(serve, [["Half", go_on, " and half"]], session_store=store)
    turn = await chat.start_turn("Go", id="m1")
    here = aiter(turn)
    await until_child_says(here, "Half")
    await here.aclose()
    other = (await serve(session_store=store, orchestrator={"poll_seconds": 60})).engine
    same = await other.get_session(ADA, chat.id)
    there = aiter(await same.start_turn("Go", id="m1"))
    await until_child_says(there, "Do it', timestamp")
    go_on.set()
    await turn
    await same.entries()  # It hears of the parent first.
    inner = [frame.frame async for frame in there if isinstance(frame, ChildFrame)]
    assert [frame.status for frame in inner if isinstance(frame, StreamEnd)] == ["done"]


async def test_a_fork_does_not_refer_to_the_children_of_its_source(serve):
    _, chat = await team(serve, ["Did it"], session_store=(store := MemoryStore()))
    child = (await chat.run_turn("Go")).entries[1].child
    records = (await store.read((await chat.fork(3)).id, 0, 100)).records
    assert [each.content for each in map(r.decode, records) if isinstance(each, r.ToolFinished)] == ["Did it"]
    assert child.session_id.encode() not in b"".join(records)
