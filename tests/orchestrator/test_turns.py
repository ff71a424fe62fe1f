"""Reloads, tabs, resending, stop, and messages that arrive during a turn."""

import asyncio
from dataclasses import replace

import pytest

from hal_engine import Echo, Finish, Thinking, ToolCall, ToolRegistry, Usage, User, UserMessage
from tests.support.server import eventually, order
from tests.support.vendors.openai_chat import OpenAIChatServer, calls, delta


def contents(client):
    return [entry.get("content", entry.get("status")) for entry in client.entries]


def endings(client):
    return [
        (frame.get("messageId"), frame["status"]) for frame in client.frames if frame["type"] == "stream_end"
    ]


async def test_reload_during_an_answer_loses_nothing(serve):
    go = asyncio.Event()
    server = await serve([["One ", "two ", go, "three"]])
    first = await server.connect()
    await first.send("user_message", content="Count")
    await first.until(lambda _: contents(first) == ["Count", "One two "])
    await first.socket.close()

    second = await server.connect(first.session_id)
    assert second.frames[0]["busy"]
    assert (second.entries[1]["content"], second.entries[1]["isStreaming"]) == ("One two ", True)
    go.set()
    assert order((await second.reply()).frames) == "D1 C1 end"
    assert contents(second) == ["Count", "One two three"]


async def test_a_message_is_answered_though_its_sender_leaves_at_once(serve):
    server = await serve(["Hello"])
    id = (await server.http().post("/chats")).json()["id"]
    sender, watcher = await server.connect(id), await server.connect(id)
    await sender.send("user_message", content="Hi")
    await sender.socket.close()
    assert (await watcher.reply()).text == "Hello"
    assert (await server.connect(id)).frames[0]["lastTurn"]["status"] == "done"


async def test_every_tab_sees_the_same_frames(serve):
    server = await serve(["<think>Hm</think>Hello there"])
    first = await server.connect()
    others = [await server.connect(first.session_id) for _ in range(5)]
    sent = await first.ask("Hi")
    for tab in others:
        assert order((await tab.reply()).frames) == order(sent.frames)
        assert tab.entries == first.entries


async def test_a_message_sent_again_starts_no_turn_and_gets_its_ending(serve):
    go = asyncio.Event()
    server = await serve([[go, "Hello"]])
    client = await server.connect()
    for _ in range(2):
        await client.send("user_message", content="Hi", id="m1")
    await client.send("ping", timestamp=1)
    await client.until("pong")
    go.set()
    ends = [await client.until("stream_end") for _ in range(2)]
    await client.socket.close()

    later = await server.connect(client.session_id)
    again = await later.ask("Hi", id="m1")
    assert [*ends, *again.frames] == [ends[0]] * 3
    assert contents(later) == ["Hi", "Hello"]
    assert len(server.model.requests) == 1


async def test_stop_closes_the_vendor_call_and_keeps_the_text(serve):
    async with OpenAIChatServer([[delta(content="Once upon"), asyncio.Event()], "Yes"]) as vendor:
        server = await serve(provider=vendor.settings())
        client = await server.connect()
        await client.send("user_message", content="A story")
        await client.until("entry_delta")
        await client.send("stop")
        reply = await client.reply()
        await vendor.abandoned.wait()
        assert (order(reply.frames), reply.status, reply.text) == ("U1 C1 end", "stopped", "Once upon")
        assert reply.frames[-1]["usage"]["estimated"]

        await client.ask("Still there?")
        assert vendor.requests[-1]["messages"][-2] == {"role": "assistant", "content": "Once upon"}


async def test_stop_cancels_tools_and_keeps_the_results_that_came(serve):
    tools, cancelled = ToolRegistry(), asyncio.Event()

    @tools.tool
    async def work(slow: bool) -> str:
        try:
            await (asyncio.Event().wait() if slow else asyncio.sleep(0))
        except asyncio.CancelledError:
            cancelled.set()
            raise
        return "finished"

    async with OpenAIChatServer([calls(("work", {"slow": True}), ("work", {"slow": False})), "Hi"]) as vendor:
        client = await (await serve(provider=vendor.settings(), tools=tools)).connect()
        await client.send("user_message", content="Work")
        await client.until(lambda frame: frame.get("status") == "done")
        await client.send("stop")
        assert (await client.reply()).status == "stopped"
        assert cancelled.is_set()
        assert contents(client) == ["Work", "interrupted", "done"]

        assert (await client.ask("hello")).status == "done"
        slow, quick = (m["content"] for m in vendor.requests[-1]["messages"] if m["role"] == "tool")
        assert "outcome is unknown" in slow
        assert quick == "finished"


async def test_stop_with_nothing_running_does_nothing(serve):
    client = await (await serve(["Hello"])).connect()
    await client.send("stop")
    assert order((await client.ask("Hi")).frames) == "U0 U1 D1 C1 end"


@pytest.fixture
def busy(serve):
    """A client in the middle of an answer, and the event that lets the answer go on."""

    async def start(*later, **orchestrator):
        go = asyncio.Event()
        server = await serve([["First ", go, "answer"], *later], orchestrator=orchestrator)
        client = await server.connect()
        await client.send("user_message", content="one", id="1")
        await client.until("entry_delta")
        return server, client, go

    return start


async def test_queued_messages_take_their_turns_in_order(busy):
    server, client, go = await busy("Second", "Third")
    for id in "23":
        await client.send("user_message", content=id, id=id)
        assert await client.receive() == {"type": "message_queued", "messageId": id}
    assert (await server.connect(client.session_id)).frames[0]["queued"] == ["2", "3"]
    go.set()
    await client.until(lambda _: len(endings(client)) == 3)
    assert contents(client) == ["one", "First answer", "2", "Second", "3", "Third"]
    assert endings(client) == [("1", "done"), ("2", "done"), ("3", "done")]


@pytest.mark.parametrize("settings", [{"if_busy": "reject"}, {"max_queued": 0}])
async def test_a_refused_message_leaves_the_turn_alone(busy, settings):
    _, client, go = await busy(**settings)
    refused = await client.ask("two", id="2")
    assert (refused.status, refused.error["code"]) == ("rejected", "BUSY")
    go.set()
    await client.reply()
    assert contents(client) == ["one", "First answer"]


async def test_an_interjection_joins_the_running_turn(busy):
    server, client, go = await busy("Noted")
    await client.send("user_message", content="two", id="2", ifBusy="interject")
    await client.until("message_queued")
    go.set()
    first, second = [await client.until("stream_end") for _ in range(2)]
    assert first["turnId"] == second["turnId"]
    assert contents(client) == ["one", "First answer", "two", "Noted"]
    assert server.model.requests[-1].messages[-1] == UserMessage("two", "2")


async def test_a_replacement_stops_the_running_turn(busy):
    _, client, _ = await busy("Second")
    await client.send("user_message", content="two", id="2", ifBusy="replace")
    await client.until(lambda _: len(endings(client)) == 2)
    assert endings(client) == [("1", "stopped"), ("2", "done")]
    assert contents(client) == ["one", "First ", "two", "Second"]


async def test_a_long_session_loads_from_a_checkpoint_and_keeps_its_window(serve, tmp_path):
    settings = {
        "session_store": f"sqlite:///{tmp_path}/hal.db",
        "orchestrator": {"context": {"max_messages": 10}},
        "transport": {"rate_limit": False},
    }
    client = await (await serve(lambda request: "ok", **settings)).connect()
    for number in range(160):
        await client.ask(f"message {number}", id=str(number))

    other = await serve(lambda request: "ok", **settings)
    store, positions = other.engine._orchestrator.store, []
    read = store.read
    store.read = lambda id, after, limit: positions.append(after) or read(id, after, limit)
    http = other.http()
    await http.post(f"/chats/{client.session_id}/messages", json={"content": "again", "id": "100"})
    assert not other.model.requests
    assert positions[1] > 400
    await http.post(f"/chats/{client.session_id}/messages", json={"content": "last"})
    asked = [m.content for m in other.model.requests[-1].messages if isinstance(m, UserMessage)]
    assert asked == ["message 156", "message 157", "message 158", "message 159", "last"]

    await client.reply()
    assert (await other.connect(client.session_id)).entries == client.entries


async def test_clients_that_leave_leave_nothing_behind(serve):
    server = await serve(lambda request: [ToolCall("none")] if len(request.messages) == 1 else "Bye")
    orchestrator = server.engine._orchestrator
    for number in range(30):
        client = await server.connect(user=f"user{number}")
        await client.send("user_message", content="Hi")
        await client.socket.close()
    await eventually(lambda: len(server.model.requests) == 60)
    await eventually(lambda: not orchestrator.feeds.open and not orchestrator.runs)


async def test_old_sessions_are_erased(serve):
    server = await serve(["Hello"], orchestrator={"retention_days": 0.3 / 86_400})
    client = await server.connect()
    await client.ask("Hi")
    assert (await client.until("error"))["code"] == "NOT_FOUND"
    assert (await server.http().get("/chats")).json() == {"conversations": []}


async def test_messages_through_two_processes_take_one_turn_at_a_time(serve, tmp_path):
    go, shared = asyncio.Event(), f"sqlite:///{tmp_path}/hal.db"
    first = await serve([[go, "First"], "Second"], session_store=shared)
    one = await first.connect()
    await one.send("user_message", content="one")
    await one.until("entry_upsert")
    two = await (await serve([], session_store=shared)).connect(one.session_id)
    await two.send("user_message", content="two")
    await two.until("message_queued")
    go.set()
    for client in one, two:
        await client.until(lambda _, client=client: len(endings(client)) == 2)
        assert contents(client) == ["one", "First", "two", "Second"]


async def test_a_record_from_a_later_release_is_passed_over(serve):
    server = await serve(["Hello", "Again"])
    client, store = await server.connect(), server.engine._orchestrator.store
    await client.ask("Hi")
    head = (await store.read(client.session_id, 0, 0)).head
    await store.append(
        head.id, head.length, [b'{"kind":"hologram","at":1}'], replace(head, length=head.length + 1)
    )
    assert (await client.ask("More")).text == "Again"
    assert (await server.connect(client.session_id)).entries == client.entries


async def test_an_empty_reply_is_retried_without_the_signatures_of_its_reasoning(serve):
    server = await serve([Thinking("Hm.", Echo("vendor", {"signature": "s"})), " ", "Hello.", "Again."])
    chat = await server.engine.create_session(User("ada"))
    result = await chat.run_turn("Hi")
    assert (result.status, result.text.strip(), len(server.model.requests)) == ("done", "Hello.", 3)
    await chat.run_turn("More")
    assert not any(part.echo for part in server.model.requests[-1].messages[1].parts)


@pytest.mark.parametrize(
    ("reason", "calls_made", "cause"),
    [("stop", 3, "gave no answer"), ("length", 1, "provider.max_tokens"), ("refusal", 1, "refused")],
)
async def test_a_turn_with_nothing_to_show_fails_with_the_cause(serve, reason, calls_made, cause):
    server = await serve(lambda request: [Thinking("Hm."), Usage(10, 1), Finish(reason)])
    result = await (await server.engine.create_session(User("ada"))).run_turn("Hi")
    assert (result.status, result.usage.input_tokens) == ("failed", 10 * calls_made)
    assert cause in result.error.message


async def test_silence_after_a_tool_call_is_no_failure(serve):
    tools = ToolRegistry()
    tools.tool(name="dim")(lambda: "dimmed")
    server = await serve([ToolCall("dim"), ""], tools=tools)
    assert (await (await server.engine.create_session(User("ada"))).run_turn("Dim it.")).status == "done"
