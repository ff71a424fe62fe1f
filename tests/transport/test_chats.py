import asyncio

import jsonschema
import pytest
from fastapi.openapi.models import OpenAPI

from hal_engine import ProviderError, Thinking, ToolCall, ToolRegistry, User
from hal_engine.testing.client import apply_frame
from tests.support import staff
from tests.support.server import order
from tests.support.wire import close_code, new_chat, read_events, refusal, routes

tools = ToolRegistry()


@tools.tool(needs_approval=True)
async def refund() -> str:
    return "Refunded"


@tools.tool
async def look() -> str:
    return "Seen"


HI = {"content": "Hi"}


async def said(http, chat):
    return [message["content"] for message in (await http.get(chat)).json()["messages"]]


def entries_after(events):
    entries = []
    for _, frame in events:
        apply_frame(entries, frame)
    return entries


async def test_no_route_skips_the_ownership_check_or_reads_input_before_it(serve):
    server = await serve()
    chat = await new_chat(server.http())
    owned = [(method, path) for method, path in routes(server) if path.startswith("/chats/")]
    assert len(owned) >= 11
    bob = server.http("bob")
    bad = {"content": b"{", "params": {"limit": "x"}, "headers": {"Last-Event-ID": "x"}}
    for method, path in owned:
        assert refusal(await bob.request(method, path.replace("{id}", "unknown"), **bad)) == (
            404,
            "NOT_FOUND",
        )
        assert refusal(await bob.request(method, path.replace("/chats/{id}", chat), **bad)) == (
            403,
            "FORBIDDEN",
        )
    assert (await bob.get("/chats")).json() == {"conversations": []}


async def test_bad_input_is_refused_in_one_shape_and_changes_nothing(serve):
    http = (await serve(transport={"max_frame_bytes": 200_000, "rate_limit": False})).http()
    chat = await new_chat(http)
    for method, route in ("PATCH", ""), *(("POST", r) for r in ("/messages", "/turns", "/answers", "/fork")):
        for body, expected in [
            *((body, (400, "INVALID_FORMAT")) for body in (b"", b"\xff{", b"[" * 100_000)),
            *((body, (400, "INVALID_MESSAGE")) for body in (b"[]", b'{"content":" ","title":"","index":1}')),
            (b" " * 200_001, (413, "TOO_LARGE")),
        ]:
            assert refusal(await http.request(method, chat + route, content=body)) == expected
    for index in -1, 1, 10**30:
        response = await http.post(f"{chat}/fork", json={"index": index})
        assert (response.status_code, response.json()["error"]) == (400, "index must be from 0 to 0.")
    for query in "limit=0", "limit=x", "beforeUpdatedAt=now":
        assert refusal(await http.get(f"/chats?{query}")) == (400, "INVALID_MESSAGE")
    assert refusal(await http.get("/nowhere")) == refusal(await http.get("/chats/%00")) == (404, "NOT_FOUND")
    assert refusal(await http.put(chat)) == (405, "INVALID_MESSAGE")
    assert await said(http, chat) == []


async def test_answers_fit_the_openapi_document(serve):
    http = (await serve([[Thinking("Hm"), "Hello"], "Again"])).http()
    document = (await http.get("/openapi.json")).json()
    OpenAPI.model_validate(document)
    chat = await new_chat(http)

    async def call(method, path, body=None):
        response = await http.request(method, path.replace("/chats/{id}", chat), json=body)
        operation = document["paths"][f"/hal{path}"][method]
        described = [(response.json(), operation["responses"][str(response.status_code)])]
        for value, part in described + ([(body, operation["requestBody"])] if body else []):
            jsonschema.validate(value, part["content"]["application/json"]["schema"])
        return response.json()

    assert (await call("get", "/health"))["status"] == (await call("get", "/ready"))["status"] == "ok"
    exchange = await call("post", "/chats/{id}/messages", HI)
    assert exchange["assistantMessage"]["content"] == "Hello"
    whole = await call("get", "/chats/{id}")
    assert (whole["title"], len(whole["entries"])) == ("Hi", 3)
    assert whole["messages"] == [exchange["userMessage"], exchange["assistantMessage"]]
    assert await call("patch", "/chats/{id}", {"title": "A\ntitle"}) == {"title": "A title"}
    assert [row["title"] for row in (await call("get", "/chats"))["conversations"]] == ["A title"]
    turn = await call("post", "/chats/{id}/turns", HI | {"id": "m"})
    assert await call("post", "/chats/{id}/turns", HI | {"id": "m"}) == turn
    await call("post", "/chats/{id}/fork", {"index": 0})


@pytest.mark.parametrize(
    ("code", "status"),
    [("RATE_LIMITED", 429), ("UPSTREAM_ERROR", 502), ("SERVICE_UNAVAILABLE", 503), ("TIMEOUT", 504)],
)
async def test_a_vendor_failure_has_its_status(serve, code, status):
    http = (await serve([ProviderError(code, "No.", retry_after=1.5)])).http()
    response = await http.post(f"{await new_chat(http)}/messages", json=HI)
    assert (*refusal(response), response.headers["retry-after"]) == (status, code, "2")


@pytest.mark.parametrize(
    ("call", "route", "body"),
    [
        (ToolCall("refund"), "decisions", {"verdict": "allow"}),
        (ToolCall("ask_user", {"question": "Which?"}), "answers", {"content": "That"}),
    ],
)
async def test_a_turn_that_waits_is_a_202_and_goes_on_once_settled(serve, call, route, body):
    http = (await serve([call, "Done"], tools=tools, toolkit={"allow": ["ask_user"]})).http()
    chat, message = await new_chat(http), HI | {"id": "m"}
    waiting = await http.post(f"{chat}/messages", json=message)
    assert waiting.status_code == 202
    body = body | {"toolCallId": waiting.json()["waiting"][0]["toolCallId"]}
    assert (await http.post(f"{chat}/{route}", json=body)).json()["turnId"] == waiting.json()["turnId"]
    assert refusal(await http.post(f"{chat}/{route}", json=body)) == (400, "INVALID_MESSAGE")
    assert (await http.post(f"{chat}/messages", json=message)).json()["assistantMessage"]["content"] == "Done"


@pytest.fixture
async def running(serve):
    """A turn in mid-answer, asked for over HTTP and watched on a socket."""
    server = await serve([["Half", asyncio.Event()]])
    http = server.http()
    chat = await new_chat(http)
    client = await server.connect(chat.removeprefix("/chats/"))
    asking = asyncio.create_task(http.post(f"{chat}/messages", json=HI))
    await client.until("entry_delta")
    return http, chat, client, asking


async def test_stop_keeps_the_partial_answer(running):
    http, chat, _, asking = running
    assert refusal(await http.post(f"{chat}/turns", json=HI | {"ifBusy": "reject"})) == (409, "BUSY")
    assert (await http.post(f"{chat}/stop")).status_code == 202
    exchange = (await asking).json()
    assert (exchange["status"], exchange["assistantMessage"]["content"]) == ("stopped", "Half")


async def test_erasing_ends_the_turn_and_every_connection(running):
    http, chat, client, asking = running
    async with http.stream("GET", f"{chat}/events") as stream:
        assert (await http.delete(chat)).status_code == 204
        assert (await read_events(stream.aiter_lines()))[-1][1]["code"] == "NOT_FOUND"
    assert await close_code(client) == 1000
    assert order(client.frames).endswith("end error")
    assert (await asking).json()["status"] == "stopped"
    assert refusal(await http.get(chat)) == (404, "NOT_FOUND")
    assert (await http.get("/chats")).json() == {"conversations": []}


async def test_a_fork_at_any_index_keeps_what_came_before_and_can_go_on(serve):
    server = await serve([[Thinking("Hm"), "Wait", ToolCall("look")], *["Fine"] * 10], tools=tools)
    http = server.http()
    chat = await new_chat(http)
    for _ in range(2):
        await http.post(f"{chat}/messages", json=HI)
    original = (await http.get(chat)).json()["entries"]
    assert len(original) == 7
    for index in range(8):
        copy = f"/chats/{(await http.post(f'{chat}/fork', json={'index': index})).json()['id']}"
        assert (await http.get(copy)).json()["entries"] == original[:index]
        assert (await http.post(f"{copy}/messages", json={"content": "Edited"})).status_code == 201
        assert (await said(http, copy))[-2:] == ["Edited", "Fine"]
    assert (await http.get(chat)).json()["entries"] == original


async def test_an_event_stream_cut_after_any_event_resumes_to_the_same_entries(serve):
    go_on = asyncio.Event()
    script = [[Thinking("Hm"), "Let ", go_on, "me", ToolCall("look")], "It is fine"]
    server = await serve(script, tools=tools, orchestrator={"delta_window_seconds": 0})
    http = server.http()
    chat = await new_chat(http)

    def resume(events):
        return http.stream("GET", f"{chat}/events", headers={"Last-Event-ID": events[-1][0]})

    async with http.stream("GET", f"{chat}/events") as first:
        lines = first.aiter_lines()
        events = await read_events(lines, "connected")
        await http.post(f"{chat}/turns", json=HI)
        events += await read_events(lines, "entry_commit", events[-1][0])
        async with resume(events) as second:
            lines_again = second.aiter_lines()
            in_mid_draft = events + await read_events(lines_again, "entry_commit")
            go_on.set()
            in_mid_draft += await read_events(lines_again, "stream_end")
        events += await read_events(lines, "stream_end", events[-1][0])
    fresh = (await server.connect(chat.removeprefix("/chats/"))).entries
    assert entries_after(events) == entries_after(in_mid_draft) == fresh
    for cut in range(1, len(events)):
        async with resume(events[:cut]) as stream:
            assert (
                entries_after(events[:cut] + await read_events(stream.aiter_lines(), "stream_end")) == fresh
            )


async def test_an_idle_event_stream_has_heartbeats(serve):
    http = (await serve(transport={"heartbeat_seconds": 0.01})).http()
    async with http.stream("GET", f"{await new_chat(http)}/events") as stream:
        assert await anext(line async for line in stream.aiter_lines() if line.startswith(":"))


async def test_a_message_says_what_waits_for_staff_and_who_holds_the_chat(serve):
    server = await serve([ToolCall("refund"), "Asked"], **staff.with_staff())
    http = server.http(staff.ADA)
    id = (await http.post("/chats")).json()["id"]
    asked = await http.post(f"/chats/{id}/messages", json={"content": "Refund"})
    [call] = asked.json()["pending"]
    assert (asked.status_code, call["toolName"], call["status"]) == (201, "refund", "awaiting_staff")
    await staff.act(server, id, "take")
    await staff.act(server, id, "messages", content="Hello")
    held = (await http.post(f"/chats/{id}/messages", json={"content": "Hi"})).json()
    assert (held["heldBy"], held["assistantMessage"]["content"], "pending" in held) == ("Sam", "", False)
    messages = (await http.get(f"/chats/{id}")).json()["messages"]
    assert [message.get("author") for message in messages] == [None, None, "Sam", None]


async def test_the_test_clients_reply_has_no_post_and_no_turn_that_the_server_began(serve):
    script = [
        ToolCall("refund"),
        "Asked",
        "Declined",
        "Mine",
        ToolCall("refund"),
        ToolCall("confirm"),
        "Ok",
        "Paid",
    ]
    server = await serve(script, **staff.with_staff())
    client = await server.connect(user=staff.ADA)
    await client.ask("Refund")
    await staff.decide(server, client.session_id, "deny")
    await (await server.engine.get_session(User("ada", "acme"), client.session_id)).post("Hi", author="Shop")
    assert (await client.ask("Hello")).text == "Mine"

    assert (await client.ask("Again")).status == "waiting"
    await staff.act(
        server, client.session_id, "decisions", toolCallId=client.entries[-2]["toolCallId"], verdict="allow"
    )
    assert (await client.reply()).status == "waiting"
    assert [(await client.decide("allow")).text, (await client.reply()).text] == ["Ok", "Paid"]
