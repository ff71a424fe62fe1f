import asyncio
import json
import logging

import pytest

from hal_engine import ToolCall, ToolContext, ToolRegistry, User
from hal_engine.stores.memory import MemoryStore
from tests.support.logs import put
from tests.support.server import eventually, order
from tests.support.wire import close_code, dial, handshake, read_events


async def answers_to(client, *texts):
    """The frames that come before the pong of a ping sent after the texts."""
    start = len(client.frames)
    for text in texts:
        await client.socket.send(text)
    await client.send("ping", timestamp=7)
    await client.until(lambda frame: frame == {"type": "pong", "timestamp": 7})
    return client.frames[start:-1]


@pytest.mark.parametrize("offer", [["hal.v1", "ada"], ["ada", "hal.v1"]])
async def test_a_browser_offers_its_token_as_a_subprotocol_and_never_gets_it_back(serve, offer):
    async with dial((await serve()).url, path="/ws/any/thing", subprotocols=offer) as socket:
        assert socket.subprotocol == "hal.v1"
        assert "ada" not in str(socket.response.headers.get_all("Sec-WebSocket-Protocol"))
        assert json.loads(await socket.recv())["type"] == "connected"


async def test_refusals_come_before_the_upgrade(serve):
    url = (await serve(transport={"cors_origin": "https://App.example/"})).url
    assert await handshake(url) == 401
    assert await handshake(url, subprotocols=["hal.v1"]) == 401
    assert await handshake(url, "ada", subprotocols=["hal.v1", "bob"]) == 400
    assert await handshake(url, "ada", subprotocols=["hal.v1", "ada"]) == 101
    assert await handshake(url, "ada", origin="https://other.example") == 403
    assert await handshake(url, "ada", origin="null") == 403
    assert await handshake(url, "ada", origin="https://app.example") == 101
    assert await handshake(url, "ada", origin=url.removesuffix("/hal")) == 101


async def test_only_its_owner_rejoins_a_session(serve):
    server = await serve()
    own = await server.connect()
    await own.ask("Hi")
    assert (await server.connect(own.session_id)).entries == own.entries
    for id, user in (own.session_id, "bob"), ("unknown", "ada"), ("\0é" * 200, "ada"):
        other = await server.connect(id, user)
        assert other.session_id not in (id, own.session_id)
        assert (other.frames[0]["resumed"], other.entries) == (False, [])


async def test_paging_lists_each_conversation_once_even_when_times_tie(serve):
    store = MemoryStore()
    for n in range(6):
        await put(store, f"tie-{n}", owner=User("ada").owner, updated_at=1_700_000_000.123)
    server = await serve(session_store=store)
    made = [(await server.engine.create_session(User("ada"))).id for _ in range(20)]
    await server.engine.create_session(User("bob"))
    client, seen = await server.connect(), []
    while True:
        await client.send("list_conversations", limit=4, before=seen[-1] if seen else None)
        if not (page := (await client.until("conversation_list"))["conversations"]):
            break
        seen += page
    keys = [(chat["updatedAt"], chat["sessionId"]) for chat in seen]
    assert keys == sorted(keys, reverse=True)
    assert sorted(id for _, id in keys) == sorted([*made, *(f"tie-{n}" for n in range(6))])


BAD_FRAMES = {
    "INVALID_FORMAT": ["", "{", "\0", b"{}", "[" * 200_000, "9" * 5000, '{"type": "ping", "timestamp": NaN}'],
    "INVALID_MESSAGE": [
        *("null", "[]", "{}", '{"type": []}', '{"type": "new"}', r'{"type": "\ud800"}', '{"type": "ping"}'),
        '{"type": "list_conversations", "limit": 201}',
        '{"type": "list_conversations", "before": {"updatedAt": "now", "sessionId": ""}}',
        r'{"type": "decision", "toolCallId": "\ud800", "verdict": "allow"}',
        r'{"type": "decision", "toolCallId": "a", "verdict": "\ud800"}',
        r'{"type": "answer", "toolCallId": "\ud800\u0000", "content": ["\ud800"]}',
    ],
}


async def test_a_bad_frame_gets_one_error_and_the_session_goes_on(serve):
    client = await (await serve()).connect()
    for code, texts in BAD_FRAMES.items():
        for text in texts:
            assert [frame.get("code") for frame in await answers_to(client, text)] == [code], text[:80]
    assert await answers_to(client, '{"type": "stop"}') == []
    assert (await client.ask("Hi")).status == "done"


async def test_a_wrong_choice_is_told_the_right_ones(serve):
    client = await (await serve()).connect()
    [error] = await answers_to(client, '{"type": "decision", "toolCallId": "a", "verdict": "yes"}')
    assert error["message"].endswith("Use one of allow, deny, allow_and_remember, allow_always.")
    error, _ = await answers_to(client, '{"type": "user_message", "content": "Hi", "ifBusy": "wait"}')
    assert "queue" in error["message"]


async def test_a_bad_message_gets_an_error_and_one_ending_before_later_frames_are_answered(serve):
    client = await (await serve()).connect()
    contents = [{"content": content} for content in (None, 1, " \n", ["a"], "a" * 100_001)]
    options = [{"id": ""}, {"id": 1}, {"id": "a" * 129}, {"ifBusy": "wait"}]
    for fields in [{}, *contents, *({"content": "Hi", **option} for option in options)]:
        frames = await answers_to(client, json.dumps({"type": "user_message", **fields}))
        assert (order(frames), frames[-1]["status"]) == ("error end", "rejected")
    assert order((await client.ask("Hi")).frames).startswith("U0")


async def test_broken_characters_are_mended_and_unknown_fields_ignored(serve, tmp_path):
    server = await serve(session_store=f"sqlite:///{tmp_path}/hal.db")
    client = await server.connect()
    reply = await client.ask("a\0b\ud83d", id="\0\ud83d", **{"\ud83d": [[[{}]]]})
    assert reply.status == "done"
    assert (await server.connect(client.session_id)).entries[0]["content"] == "a\0b\ufffd"


async def test_an_oversized_frame_closes_the_socket_and_keeps_the_session(serve):
    server = await serve(transport={"max_frame_bytes": 1000})
    client = await server.connect()
    await client.ask("Hi")
    await client.send("user_message", content="é" * 1000)
    assert await close_code(client) == 1009
    assert (await server.connect(client.session_id)).entries == client.entries


async def test_only_the_refusal_of_a_message_with_no_id_waits_for_the_running_answer(serve):
    go_on = asyncio.Event()
    client = await (await serve([["One ", go_on, "two"]])).connect()
    await client.send("user_message", content="Hi")
    await client.until("entry_delta")
    assert await answers_to(client, '{"type": "user_message"}') == []
    assert order(await answers_to(client, '{"type": "user_message", "id": "m"}')) == "error end"
    go_on.set()
    assert (await client.reply()).status == "done"
    assert order((await client.reply()).frames) == "error end"


async def test_each_copy_of_a_message_gets_an_ending_from_one_turn(serve):
    go_on = asyncio.Event()
    server = await serve([[go_on, "Hello"]])
    client, message = await server.connect(), '{"type": "user_message", "content": "Hi", "id": "m"}'
    await answers_to(client, message, message)
    go_on.set()
    ends = [await client.until("stream_end"), await client.until("stream_end")]
    await client.socket.send(message)
    assert ends == [await client.receive()] * 2
    assert (await answers_to(client), len(server.model.requests)) == ([], 1)


async def test_limits_hold_for_one_user_across_sockets_and_http(serve):
    limit = {"messages_per_minute": 1, "burst": 1, "max_connections": 1}
    server = await serve(transport={"rate_limit": limit})
    client = await server.connect()
    await client.ask("Hi")
    reply = await client.ask("Again")
    assert (reply.status, reply.error["code"]) == ("rejected", "TOO_MANY_REQUESTS")
    assert 0 < reply.error["retryAfterMs"] <= 60_000
    chat, http = f"/chats/{client.session_id}", server.http()
    for response in (
        await http.post(f"{chat}/turns", json={"content": "Hi"}),
        await http.get(f"{chat}/events"),
    ):
        assert (response.status_code, "retry-after" in response.headers) == (429, True)
    assert await handshake(server.url, "ada") == 429
    assert (await (await server.connect(user="bob")).ask("Hi")).status == "done"
    await client.socket.close()
    assert await handshake(server.url, "ada") == 101


async def test_an_idle_socket_is_pinged(serve, caplog):
    caplog.set_level(logging.DEBUG, "websockets.client")
    await (await serve(transport={"heartbeat_seconds": 0.01})).connect()
    await eventually(lambda: caplog.text.count("< PING") >= 2)


async def test_tools_see_only_the_forwarded_headers(serve):
    tools, seen = ToolRegistry(), []

    @tools.tool
    async def look(context: ToolContext) -> str:
        seen.append(dict(context.headers))
        return "ok"

    server = await serve([ToolCall("look"), "Done"], tools=tools, transport={"forward_headers": ["X-Trace"]})
    async with dial(server.url, "ada", headers={"x-trace": "7", "Cookie": "a=b"}) as socket:
        await socket.send('{"type": "user_message", "content": "Hi"}')
        assert await eventually(lambda: seen) == [{"x-trace": "7"}]


async def test_connect_callbacks_neither_delay_nor_break_a_socket(serve, caplog):
    release, events = asyncio.Event(), []

    async def blocks(event):
        events.append(event)
        await release.wait()

    def raises(event):
        events.append(event)
        raise KeyError

    client = await (await serve(on_connect=blocks, on_disconnect=raises)).connect()
    assert (await client.ask("Hi")).status == "done"
    await client.socket.close()
    await eventually(lambda: "on_disconnect raised KeyError" in caplog.text)
    assert [(event.user.id, event.session_id) for event in events] == [("ada", client.session_id)] * 2
    release.set()


async def test_debug_logs_hold_no_token_and_no_message(serve, caplog):
    caplog.set_level(logging.DEBUG)
    server = await serve(["private answer", RuntimeError("private cause")])
    client = await server.connect(user="private-token")
    await client.ask("private question")
    await client.ask("private again")
    await answers_to(client, "private nonsense")
    await handshake(server.url, path="/ws?token=private")
    async with server.http("private-token").stream("GET", f"/chats/{client.session_id}/events") as stream:
        await read_events(stream.aiter_lines(), "entry_upsert")
    ours = [r for r in caplog.records if not r.name.startswith(("websockets.client", "httpx", "httpcore"))]
    assert ours
    assert [r.name for r in ours if "private" in caplog.handler.format(r)] == []


async def test_a_rejoin_can_bring_the_newest_entries_first_and_the_rest_on_demand(serve):
    server = await serve(lambda request: "Ok.")
    chat = await server.engine.create_session(User("ada"))
    for number in range(150):
        await chat.run_turn(f"Message {number}")
    whole, entries = (await server.connect(chat.id)).entries, {}
    async with dial(server.url, "ada", path=f"/ws?sessionId={chat.id}&tail=11") as socket:
        connected = json.loads(await socket.recv())
        assert (connected["firstIndex"], connected["entryCount"]) == (288, 300)
        for first_index in 148, 8, 0, 0:
            await socket.send(json.dumps({"type": "load_earlier", "limit": 139}))
            while (frame := json.loads(await socket.recv()))["type"] == "entry_upsert":
                assert entries.setdefault(frame["index"], frame["entry"]) is frame["entry"]
            assert frame["firstIndex"] == first_index == min(entries)
    assert [entries[index] for index in range(300)] == whole
