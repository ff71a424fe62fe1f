"""Clients and ported servers of the TypeScript HAL Engine."""

import asyncio
import json
import re

import pytest

from hal_engine import (
    ConfigError,
    Hooks,
    ToolCall,
    ToolContext,
    ToolRegistry,
    ToolResult,
    User,
    bearer_token,
    create_hal_engine,
)
from tests.support.server import eventually
from tests.support.wire import dial, new_chat, read_events

HAL_1 = {"compatibility": "hal-1"}


async def receive(socket, last):
    frames = [json.loads(await socket.recv())]
    while frames[-1]["type"] != last:
        frames.append(json.loads(await socket.recv()))
    return frames


async def say(socket, content="Hi", until="stream_end", **fields):
    await socket.send(json.dumps({"type": "user_message", "content": content, **fields}))
    return await receive(socket, until)


async def greeting(server, query="", user="ada"):
    async with dial(server.url, user, path=f"/ws?{query}") as socket:
        return json.loads(await socket.recv())


def gated_tool():
    tools, gate = ToolRegistry(), asyncio.Event()

    @tools.tool
    async def wait() -> str:
        """Wait."""
        await gate.wait()
        return "Over."

    return tools, gate


async def test_a_browsers_token_reaches_tools_and_more_subprotocols_may_follow_it(serve):
    tools, seen = ToolRegistry(), []

    @tools.tool
    def look(context: ToolContext) -> None:
        """Look."""
        seen.append(dict(context.headers))

    server = await serve(
        [ToolCall("look", {}), "Ok."], tools=tools, transport={"forward_headers": ["Authorization"]}
    )
    async with dial(server.url, subprotocols=["hal.v1", "ada", "json"]) as socket:
        await say(socket)
    assert seen == [{"authorization": "Bearer ada"}]


async def test_an_entry_among_a_tools_frames_gets_its_index_and_is_stored(serve):
    tools = ToolRegistry()
    frames = [
        {"type": "entry_upsert", "index": -1, "entry": {"role": "assistant", "content": "Ten "}},
        {"type": "entry_delta", "index": -1, "delta": "euros."},
        {"type": "entry_commit", "index": -1},
        {"type": "basket", "items": 2},
    ]
    tools.tool(name="total", description="Sum.")(
        lambda: ToolResult("10", client_messages=frames, suppress_response=True)
    )
    server = await serve([ToolCall("total", {}), "Hidden."], tools=tools)
    client = await server.connect()
    reply = await client.ask("How much?")
    assert reply.text == "Ten euros."
    assert {"type": "basket", "items": 2} in reply.frames
    assert (await server.connect(client.session_id)).entries[2]["content"] == "Ten euros."


async def test_only_the_rewritten_message_is_stored(serve, tmp_path):
    calls = []

    def scrub(event):
        calls.append(event.content)
        if "fail" in event.content:
            raise LookupError
        return re.sub(r"\d{16}", "[card]", event.content)

    server = await serve(
        transport=HAL_1,
        orchestrator={"hooks": Hooks(before_user_input=scrub)},
        session_store=f"sqlite:///{tmp_path}/hal.db",
    )
    client = await server.connect()
    await client.ask("Use 4242424242424242")
    assert (await client.ask("Now fail 4242424242424242")).status == "rejected"
    assert len(calls) == 2
    assert client.entries[0]["content"] == server.model.requests[0].messages[0].content == "Use [card]"
    assert (await server.http().get("/chats")).json()["conversations"][0]["title"] == "Use [card]"
    assert not any(b"42424242" in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("transport", "query", "status"),
    [(HAL_1, "", "stopped"), ({}, "", "done"), (HAL_1, "protocol=2", "done")],
)
async def test_closing_the_socket_stops_its_turns_only_for_old_clients(serve, transport, query, status):
    (tools, gate), left = gated_tool(), asyncio.Event()

    async def on_disconnect(event):
        left.set()

    script = [ToolCall("wait", {}), "One.", "Two."]
    server = await serve(script, tools=tools, transport=transport, on_disconnect=on_disconnect)
    async with dial(server.url, "ada", path=f"/ws?{query}") as socket:
        id = (await say(socket, until="tool_status"))[0]["sessionId"]
        await say(socket, "Next", until="message_queued")
    await left.wait()
    gate.set()

    async def idle():
        connected = await greeting(server, f"sessionId={id}")
        return not connected["busy"] and connected

    assert (await eventually(idle))["lastTurn"]["status"] == status
    assert len(server.model.requests) == (1 if status == "stopped" else 3)


async def test_a_socket_gets_only_the_endings_of_its_own_messages(serve):
    tools, gate = gated_tool()
    server = await serve([ToolCall("wait", {}), "One.", "Two."], tools=tools, transport=HAL_1)
    async with dial(server.url, "ada") as first:
        id = (await say(first, until="tool_status"))[0]["sessionId"]
        async with dial(server.url, "ada", path=f"/ws?sessionId={id}") as second:
            await say(second, "Next", until="message_queued")
            gate.set()
            frames = await receive(second, "stream_end")
    assert "".join(frame.get("delta", "") for frame in frames) == "One.Two."


async def test_rejoining_the_latest_chat_and_why_a_rejoin_failed(serve):
    events = []
    server = await serve(transport={"resume": {"latest": True}}, on_connect=events.append)
    client = await server.connect()
    await client.ask("Hi")
    id = client.session_id
    assert (await greeting(server))["sessionId"] == id
    await eventually(lambda: sorted(event.resumed for event in events) == [False, True])
    fresh = await greeting(server, "new=1")
    assert fresh["sessionId"] != id
    assert "resumeFailure" not in fresh
    assert (await greeting(server, "sessionId=%00"))["resumeFailure"] == "unknown"
    await server.http().delete(f"/chats/{id}")
    assert (await greeting(server, f"sessionId={id}"))["resumeFailure"] == "expired"
    assert (await greeting(server, f"sessionId={id}", "bob"))["resumeFailure"] == "unknown"


async def test_a_one_time_ticket_is_checked_once_and_a_clients_own_fields_are_ignored(serve):
    tickets = {"t1": User("ada"), "t2": User("ada"), "t3": User("ada")}
    server = await serve(auth=lambda connection: tickets.pop(bearer_token(connection), None), transport=HAL_1)
    assert server.engine.settings.transport.recheck_seconds is None
    odd = {"id": 7, "agent": "Mozilla/5.0", "attachments": "none", "ifBusy": 1}
    async with dial(server.url, "t1") as socket:
        for fields in odd, {"id": "same"}, {"id": "same"}, {"agent": {}}:
            assert (await say(socket, **fields))[-1]["status"] == "done"
    assert len(server.model.requests) == 4
    chat = await new_chat(server.http("t2"))
    assert (
        await server.http("t3").post(f"{chat}/messages", json={"content": "Hi", **odd})
    ).status_code == 201


def test_a_setting_that_is_given_beats_the_compatibility_default():
    engine = create_hal_engine(transport={**HAL_1, "stopOnDisconnect": False, "recheck_seconds": 5})
    transport = engine.settings.transport
    assert (transport.stop_on_disconnect, transport.recheck_seconds, transport.lenient_messages) == (
        False,
        5,
        True,
    )


async def test_the_list_and_its_previews_can_be_turned_off(serve):
    server = await serve(transport={"history": {"previews": False}})
    await (await server.connect()).ask("Private words")
    assert "Private" not in (listed := await server.http().get("/chats")).text
    assert len(listed.json()["conversations"]) == 1
    server = await serve(transport={"history": False})
    client = await server.connect()
    await client.send("list_conversations")
    assert (await client.until("error"))["code"] == "FORBIDDEN"
    assert (await server.http().get("/chats")).status_code == 403


async def test_head_trailing_slashes_and_the_wait_of_a_429(serve):
    server = await serve(transport={"rate_limit": {"messages_per_minute": 1, "burst": 1}})
    http = server.http()
    assert (await http.head("/health")).status_code == (await http.get("/health/")).status_code == 200
    id = (await http.post("/chats/")).json()["id"]
    first, second = [await http.post(f"/chats/{id}/messages/", json={"content": "Hi"}) for _ in range(2)]
    assert (first.status_code, second.status_code) == (201, 429)
    assert 1_000 < second.json()["retryAfterMs"] <= 60_000
    assert (await http.get("/ui/")).status_code == 200


async def test_long_texts_are_cut_for_the_model_and_a_tool_may_have_no_deadline(serve):
    tools = ToolRegistry()

    @tools.tool
    async def slow() -> str:
        """Take a while."""
        await asyncio.sleep(0.01)
        return "r" * 500

    orchestrator = {"tool_timeout_seconds": 0, "context": {"max_content_chars": 20}}
    server = await serve([ToolCall("slow", {}), "a" * 500, "Ok."], tools=tools, orchestrator=orchestrator)
    client = await server.connect()
    await client.ask("q" * 500)
    assert client.entries[1]["status"] == "done"
    await client.ask("n" * 500)
    sent = str(server.model.requests[-1].messages)
    assert [letter * 21 in sent for letter in "qran"] == [False, False, False, True]
    assert client.entries[0]["content"] == "q" * 500


@pytest.mark.parametrize(
    ("settings", "right"),
    [
        ({"provider": {"type": "openai", "modelId": "m"}}, "model"),
        ({"orchestrator": {"toolTimeoutMs": 0}}, "tool_timeout_seconds, in seconds"),
        ({"orchestrator": {"hooks": {"beforeSession": print}}}, "before_turn"),
        ({"privacy": {"mask": {}}}, "mask"),
    ],
)
def test_a_typescript_key_is_answered_with_ours(settings, right):
    with pytest.raises(ConfigError, match=rf"Did you mean {right}\?"):
        create_hal_engine(**settings)


async def test_a_client_can_have_the_turn_agent_and_step_on_every_frame(serve):
    tools, gate = gated_tool()
    server = await serve([ToolCall("wait", {}), "Done."], tools=tools)
    async with dial(server.url, "ada", path="/ws?origins=1") as socket:
        connected, *frames = await say(socket, until="tool_status")
        async with server.http().stream("GET", f"/chats/{connected['sessionId']}/events?origins=1") as stream:
            lines = stream.aiter_lines()
            await read_events(lines, "connected")
            gate.set()
            late = [frame for _, frame in await read_events(lines, "stream_end")]
        frames += await receive(socket, "stream_end")
    assert {(frame["turnId"], frame["agent"]) for frame in frames} == {(frames[-1]["turnId"], "default")}
    steps = {(frame.get("index"), frame["step"]) for frame in frames}
    assert steps == {(0, 0), (1, 1), (2, 2), (None, 2)}
    assert {frame["step"] for frame in late if frame.get("index") == 2} == {2}


async def test_earlier_entries_do_not_name_the_turn_that_is_running(serve):
    tools, gate = gated_tool()
    server = await serve(["One.", ToolCall("wait", {}), "Two."], tools=tools)
    chat = await server.engine.create_session(User("ada"))
    await chat.run_turn("First")
    await chat.start_turn("Second")
    async with dial(server.url, "ada", path=f"/ws?sessionId={chat.id}&tail=1&origins=1") as socket:
        await socket.send(json.dumps({"type": "load_earlier", "limit": 2}))
        earlier = [frame for frame in await receive(socket, "earlier_loaded") if frame.get("index") in (0, 1)]
        gate.set()
        assert (await receive(socket, "stream_end"))[-2]["turnId"]
    assert [(frame["turnId"], frame["step"]) for frame in earlier] == [(None, 0), (None, 0)]
