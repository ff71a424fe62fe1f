import asyncio
import itertools

import pytest

from hal_engine import (
    ConfigError,
    MockProvider,
    Plugin,
    Thinking,
    ToolCall,
    ToolContext,
    ToolMessage,
    ToolRegistry,
    Usage,
    User,
    create_hal_engine,
)
from hal_engine.core import records as r
from hal_engine.orchestrator.storage.log import TOMBSTONE_SECONDS
from hal_engine.stores import MemoryStore
from hal_engine.testing import ChatClient
from tests.support.cluster import Cluster
from tests.support.server import eventually, order
from tests.support.wire import new_chat

tools = ToolRegistry()
tools.tool(name="refund", description="Refund.", needs_approval=True)(lambda: "refunded")
tools.tool(name="look", description="Look.")(lambda: "seen")


def delegate(agent="clerk", task="Do it", **more):
    return ToolCall("delegate", {"agent": agent, "task": task, **more})


def results(model):
    return [output.content for output in model.requests[-1].messages[-1].outputs]


def offered(model):
    return {tool.name for tool in model.requests[0].tools}


async def test_a_session_keeps_the_agent_that_its_first_message_chose(serve):
    poet = MockProvider(lambda request: "A verse")
    agents = {
        "poet": {
            "description": "Rhymes.",
            "provider": poet,
            "prompt": {"identity": "A poet."},
            "allow": ["l*"],
        }
    }
    server = await serve(tools=tools, agents=agents, session_store=(store := MemoryStore()))
    client = await server.connect()
    assert client.frames[0]["agents"] == {"poet": "Rhymes."}
    assert "one of default, poet" in (await client.ask("Hi", agent="bard")).error["message"]
    assert [(await client.ask("Hi", **choice)).text for choice in ({"agent": "poet"}, {})] == ["A verse"] * 2
    assert "with the agent poet" in (await client.ask("Hi", agent="default")).error["message"]
    assert (poet.requests[0].system, offered(poet)) == ("A poet.", {"look"})
    assert (await server.connect(client.session_id)).frames[0]["agent"] == "poet"

    http = server.http()
    assert [model["id"] for model in (await http.get("/v1/models")).json()["data"]] == ["default", "poet"]
    asked = {"model": "poet", "messages": [{"role": "user", "content": "Hi"}]}
    assert "A verse" in (await http.post("/v1/chat/completions", json=asked)).text

    without = await (await serve(session_store=store)).connect(client.session_id)
    assert "no longer exists" in (await without.ask("Hi")).error["message"]


async def test_children_run_side_by_side_and_their_work_is_nested(serve):
    both = asyncio.Barrier(2)
    clerk = MockProvider(
        lambda request: [Thinking("Hm"), both.wait, f"Did {request.messages[0].content}", Usage(7, 3)]
    )
    script = [
        [delegate(task="one", facts=["x"]), delegate(task="two"), Usage(1, 1)],
        ["Both done", Usage(1, 1)],
    ]
    server = await serve(script, agents={"clerk": {"provider": clerk}})
    client = await server.connect()
    reply = await client.ask("Go")
    assert results(server.model) == ["Did one\n\nFacts to start from:\n- x", "Did two"]
    assert order([f for f in reply.frames if f["type"] != "child"]) == "U0 U1 U2 U3 D3 C3 end"
    assert reply.frames[-1]["usage"]["inputTokens"] == 16
    marks = {(f["index"], f["agent"], f["turnId"]) for f in reply.frames if f["type"] == "child"}
    assert marks == {(n, "clerk", client.entries[n]["child"]["turnId"]) for n in (1, 2)}
    assert [entry["content"] for entry in client.entries[2]["entries"]] == ["two", "Hm", "Did two"]
    assert (await server.connect(client.session_id)).entries == client.entries
    assert len((await server.http().get("/chats")).json()["conversations"]) == 1


async def test_an_approval_inside_a_grandchild_survives_a_restart(serve):
    def relay(call):
        return lambda request: request.messages[-1].outputs[0].content if len(request.messages) > 1 else call

    agents = {
        "clerk": {"provider": MockProvider(relay(delegate("teller")))},
        "teller": {"provider": MockProvider(relay(ToolCall("refund")))},
    }
    settings = {"tools": tools, "agents": agents, "session_store": MemoryStore()}
    first = await serve(relay(delegate()), **settings)
    chat = await new_chat(http := first.http())
    waiting = (await http.post(f"{chat}/messages", json={"content": "Go"})).json()["waiting"]
    assert [(call["toolName"], call["status"]) for call in waiting] == [("refund", "awaiting_approval")]
    assert "delegate" not in offered(agents["teller"]["provider"])
    await first.engine.stop()

    second = await serve(relay(delegate()), **settings)
    client = await second.connect(chat.removeprefix("/chats/"))
    child = f"/chats/{client.entries[1]['child']['sessionId']}"
    assert (await second.http("bob").get(child)).status_code == 403
    assert (await second.http().post(f"{child}/turns", json={"content": "Hi"})).status_code == 400
    assert (await client.decide("allow")).text == "refunded"
    assert (await second.connect(client.session_id)).entries == client.entries


@pytest.mark.parametrize("child_does", ["stream", "ask"])
async def test_stop_travels_down_and_erasing_deletes_the_children(serve, child_does):
    clerk = MockProvider([["Half", asyncio.Event()] if child_does == "stream" else ToolCall("refund")])
    store = MemoryStore()
    server = await serve(
        [delegate()], tools=tools, agents={"clerk": {"provider": clerk}}, session_store=store
    )
    client = await server.connect()
    await client.send("user_message", content="Go")
    await client.until(lambda frame: "Half" in str(frame) or "awaiting_approval" in str(frame))
    await client.send("stop")
    ended = await client.until(lambda frame: frame.get("frame", {}).get("type") == "stream_end")
    assert (ended["frame"]["status"], client.entries[1]["status"]) == ("stopped", "interrupted")
    assert (await server.connect(client.session_id)).entries == client.entries
    await server.http().delete(f"/chats/{client.session_id}")

    server.clock.skip(TOMBSTONE_SECONDS)

    async def is_gone():
        return not await store.find("child", None, None, 1)

    await eventually(is_gone)


async def test_a_message_waits_for_a_working_child_and_withdraws_one_that_asks(serve):
    go_on = asyncio.Event()
    clerk = MockProvider([["Busy", go_on], ToolCall("refund")])
    script = [delegate(), "First", delegate(), "Never mind"]
    client = await (await serve(script, tools=tools, agents={"clerk": {"provider": clerk}})).connect()
    await client.send("user_message", content="One")
    await client.until(lambda frame: "Busy" in str(frame))
    await client.send("user_message", content="Two")
    await client.until("message_queued")
    go_on.set()
    assert [(await client.reply()).status for _ in range(2)] == ["done", "waiting"]
    assert (await client.ask("Hello?")).text == "Never mind"


async def test_a_child_has_no_wider_permissions_than_its_parent(serve):
    seen, own = [], ToolRegistry()

    @own.tool(description="Who.")
    def whoami(context: ToolContext):
        seen.append((context.user.id, context.user.scopes))

    clerk = MockProvider([[ToolCall("look"), ToolCall("refund"), ToolCall("whoami")], "Tried"])
    veto = Plugin("veto", policy=lambda event: "deny" if event.name == "look" else None)
    agents = {
        "desk": {"allow": ["delegate", "look", "whoami"], "plugins": [veto]},
        "clerk": {"provider": clerk, "plugins": [Plugin("own", tools=own)]},
    }
    server = await serve([delegate(), "Done"], tools=tools, agents=agents)
    await (await server.engine.create_session(User("ada", scopes=["read"]))).run_turn("Go", agent="desk")
    assert offered(clerk) == {"delegate", "look", "whoami"}
    assert [text[:16] for text in results(clerk)[:2]] == ["This call is not", "There is no tool"]
    assert seen == [("ada", ["read"])]


async def test_children_are_bounded_in_number_and_share_the_turns_tokens(serve):
    clerk = MockProvider(lambda request: [ToolCall("look"), Usage(100, 0)])
    limits = {"max_children": 2, "budget": {"tokens_per_turn": 700}}
    script = [[*[delegate()] * 3, delegate("nobody"), Usage(100, 0)], "Done"]
    server = await serve(script, tools=tools, agents={"clerk": {"provider": clerk}}, orchestrator=limits)
    await (await server.connect()).ask("Go")
    causes = "token limit", "token limit", "No more agents", "Invalid arguments"
    assert [cause in text for cause, text in zip(causes, results(server.model), strict=True)] == [True] * 4
    assert len(clerk.requests) == 4


async def test_an_unattended_turn_declines_what_its_child_asks(serve):
    clerk = MockProvider([ToolCall("refund"), "Could not"])
    server = await serve([delegate(), "Sorry"], tools=tools, agents={"clerk": {"provider": clerk}})
    chat = await server.engine.create_session(User("ada"))
    assert (await chat.run_turn("Go", unattended=True)).text == "Sorry"
    assert isinstance(clerk.requests[-1].messages[-1], ToolMessage)


APPENDS = 36


async def run_with_children(cluster, fault):
    count, is_armed = itertools.count(), False
    doomed = await cluster.start(lambda side: is_armed and fault(side, count))
    id = (await doomed.http().post("/chats")).json()["id"]
    is_armed = True
    async with ChatClient(doomed.url, "ada", session_id=id) as client:
        await client.send("user_message", content="A-17 have:charge have:charge", id="m1")
        waits = [
            asyncio.create_task(client.until("stream_end")),
            asyncio.create_task(doomed.wire.is_cut.wait()),
        ]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for task in waits:
            task.cancel()
    doomed.wire.is_cut.set()
    return id, next(count)


async def test_a_crash_at_any_append_neither_loses_nor_doubles_a_child():
    async def crash_at(append, at):
        async with Cluster(lease_seconds=1.5, poll_seconds=0.05) as cluster:
            id, _ = await run_with_children(cluster, lambda side, count: side == at and next(count) == append)
            successor = await cluster.start()
            client = await successor.connect(id)
            await client.send("user_message", content="A-17 have:charge have:charge", id="m1")
            assert (await client.until("stream_end"))["status"] == "done"
            children = await cluster.store.find("child", id, None, 10)
            assert [entry["status"] for entry in client.entries if "child" in entry] == ["done", "done"]
            assert (len(children), max(cluster.effects.values(), default=1)) == (2, 1)
            for log in id, *(child.id for child in children):
                kinds = [type(record) for record in await cluster.records(log)]
                assert (kinds.count(r.Started), kinds.count(r.Finished)) == (1, 1)

    async with Cluster(lease_seconds=60) as cluster:
        _, appends = await run_with_children(cluster, lambda side, count: side == "after" and next(count) < 0)
        assert APPENDS - 8 <= appends <= APPENDS
    for side in "before", "after":
        await asyncio.gather(*(crash_at(append, side) for append in range(APPENDS)))


@pytest.mark.parametrize(
    ("agents", "cause"), [({"default": {}}, "cannot name one"), ({"a": {"promt": {}}}, "agents.a.promt")]
)
def test_a_bad_agent_fails_at_start_up(agents, cause):
    with pytest.raises(ConfigError, match=cause):
        create_hal_engine(agents=agents)


async def test_an_agents_own_observer_sees_its_chat_erased(serve):
    kinds = []
    observer = Plugin("audit", observe=lambda session_id, record: kinds.append(record["kind"]))
    server = await serve(["Hi"], agents={"clerk": {"plugins": [observer]}})
    chat = await server.engine.create_session(User("ada"))
    await chat.run_turn("Hello", agent="clerk")
    await chat.erase()
    assert kinds[-1] == "erased"
