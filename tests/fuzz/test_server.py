"""Spoiled requests and frames, with the ids of real chats and calls, never cause a fault on the server."""

import base64
import json
import logging
from collections import Counter
from contextlib import AsyncExitStack
from random import Random
from urllib.parse import quote

import pytest
from websockets.asyncio.client import connect

from hal_engine import ToolCall, UserMessage
from tests.fuzz.stage import EFFORT, PNG, SEED, spoiled
from tests.support.services import Postgres
from tests.support.staff import ADA, SAM, from_token, with_staff

pytestmark = pytest.mark.timeout(90 * EFFORT)

FILES = {"a.csv": b'a,b\n1,"2\n3"\n', "a.md": "# Café\n".encode("utf-16"), "a.pdf": b"%PDF-1.7 receipt"}
ATTACHMENTS = [{"name": name, "data": base64.b64encode(data).decode()} for name, data in FILES.items()]
MESSAGE = {
    "content": "Hi",
    "ifBusy": "queue",
    "context": {"page": "/cart"},
    "attachments": [*ATTACHMENTS, {"name": "a.png", "data": PNG}],
    "clientTools": [{"name": "paint", "description": "Paints.", "inputSchema": {"type": "object"}}],
}
CALLS = {"refund": {}, "confirm": {}, "show": {}, "ask_user": {"question": "Which?"}}


def reply(request):
    last = request.messages[-1]
    name = last.content if isinstance(last, UserMessage) else ""
    return ToolCall(name, CALLS[name]) if name in CALLS else "Hello there"


@pytest.fixture(params=["sqlite", *["postgres"] * (EFFORT > 1)])
async def server(request, serve, tmp_path, caplog):
    settings = with_staff()
    settings["tools"].register(
        name="show", description="Show.", input_schema={"type": "object"}, runs_on="client"
    )
    guests = {"tenants": ["acme"], "new_per_hour": 10**6}
    settings["auth"] = {"http": from_token, "ws": from_token, "guests": guests}
    (tmp_path / "handbook").mkdir()
    async with AsyncExitStack() as stack:
        store = f"sqlite:///{tmp_path}/hal.db"
        if request.param == "postgres":
            store = (await stack.enter_async_context(Postgres(tmp_path))).url
        settings |= {
            "session_store": store,
            "index": tmp_path / "index.db",
            "documents": tmp_path / "handbook",
        }
        yield (server := await serve(reply, toolkit={"allow": ["ask_user"]}, **settings))
        await server.__aexit__()
    assert [each.getMessage() for each in caplog.get_records("call") if each.levelno >= logging.ERROR] == []


async def chat_waiting_for(http, tool):
    """Returns the ids of a new chat, of the call that waits in it, and of its turn."""
    chat = (await http.post("/chats")).json()["id"]
    result = (await http.post(f"/chats/{chat}/messages", json={"content": tool})).json()
    [call] = result.get("waiting") or result["pending"]
    return chat, call["toolCallId"], result["turnId"]


async def well_formed_requests(http):
    """Each has its caller, its method, its path with the parts that fill it, its query and its body."""
    chat, call, turn = await chat_waiting_for(http, "refund")
    sent = await http.post(f"/chats/{chat}/messages", json={"content": "Hi", "attachments": ATTACHMENTS[:1]})
    assert sent.is_success, sent.text
    file = (await http.get(f"/chats/{chat}")).json()["entries"][-2]["attachments"][0]["id"]
    confirms, confirm, _ = await chat_waiting_for(http, "confirm")
    asks, ask, _ = await chat_waiting_for(http, "ask_user")
    shows, show, _ = await chat_waiting_for(http, "show")
    page = await http.get("/staff/chats?limit=1", headers={"Authorization": f"Bearer {SAM}"})
    search = {
        "q": "hello",
        "user": "ada",
        "agent": "default",
        "from": "2020-01-01",
        "to": "2999-01-01T00:00Z",
    }
    verdict = {"verdict": "allow", "reason": "Fine"}
    return [
        (ADA, "POST", "/guest", [], {"tenant": "acme"}, None),
        (ADA, "POST", "/chats/{}/feedback", [chat], {}, {"index": 2, "rating": "down", "comment": "No"}),
        (ADA, "GET", "/chats/{}/feedback", [chat], {}, None),
        (ADA, "GET", "/chats/{}/versions", [chat], {}, None),
        (ADA, "POST", "/chats/{}/turns", [chat], {}, MESSAGE),
        (ADA, "POST", "/chats/{}/retry", [chat], {}, {"id": "again"}),
        (ADA, "GET", "/turns/{}", [turn], {}, None),
        (ADA, "GET", "/turns/{}/events", [turn], {"origins": 1}, None),
        (ADA, "POST", "/turns/{}/stop", [turn], {}, None),
        (
            ADA,
            "POST",
            "/chats/{}/decisions",
            [confirms],
            {},
            {"toolCallId": confirm, "verdict": "allow_always"},
        ),
        (ADA, "GET", "/permissions", [], {}, None),
        (ADA, "DELETE", "/permissions/{}", ["confirm"], {}, None),
        (
            ADA,
            "POST",
            "/chats/{}/answers",
            [asks],
            {},
            {"toolCallId": ask, "content": "A", "attachments": ATTACHMENTS[:1]},
        ),
        (
            ADA,
            "POST",
            "/chats/{}/answers",
            [shows],
            {},
            {"toolCallId": show, "content": {"a": [1]}, "isError": False},
        ),
        (ADA, "GET", "/ui/api/search", [], {"q": "hello"}, None),
        (SAM, "GET", "/staff/chats", [], search | {"limit": 5, "before": page.json()["next"]}, None),
        (SAM, "GET", "/staff/chats", [], {"status": "rated_down"}, None),
        (SAM, "GET", "/staff/approvals", [], {"limit": 5, "before": page.json()["next"]}, None),
        (SAM, "GET", "/staff/overview", [], {"days": 3}, None),
        (SAM, "GET", "/staff/chats/{}", [chat], {"position": 0}, None),
        (SAM, "GET", "/staff/chats/{}/case", [chat], {}, None),
        (SAM, "GET", "/staff/chats/{}/files/{}", [chat, file], {}, None),
        (SAM, "POST", "/staff/chats/{}/decisions", [chat], {}, {"toolCallId": call, **verdict}),
        (SAM, "POST", "/staff/chats/{}/take", [chat], {}, None),
        (SAM, "POST", "/staff/chats/{}/messages", [chat], {}, {"content": "Hello", "id": "post"}),
        (SAM, "POST", "/staff/chats/{}/release", [chat], {}, None),
        (SAM, "POST", "/staff/chats/{}/resolve", [chat], {}, None),
        (SAM, "PUT", "/staff/documents/{}", ["prices.md"], {}, "# Tea costs 3."),
        (SAM, "GET", "/staff/documents-search", [], {"q": "tea"}, None),
        (SAM, "GET", "/staff/documents", [], {}, None),
        (SAM, "DELETE", "/staff/documents/{}", ["prices.md"], {}, None),
        (SAM, "GET", "/ui/staff/{}", ["main.js"], {}, None),
    ]


def escaped(value):
    return quote(str(value)[:5000], safe="", errors="surrogatepass")


def spoil_one(parts, query, body, pick):
    """The path's ids are mostly left alone, so that the request gets as far as its query and its body."""
    if body and pick(range(10)):
        return parts, query, spoiled(body, pick)
    if query and pick(range(10)):
        key = pick(list(query))
        return parts, query | {key: spoiled(str(query[key]), pick)}, body
    return [spoiled(part, pick) if part == parts[-1] else part for part in parts], query, body


async def test_each_route_answers_a_spoiled_request_with_a_result_or_a_refusal(server):
    http, pick, succeeded, wrong = server.http(ADA), Random(SEED).choice, Counter(), []
    for _ in range(EFFORT):
        await check_guest_tokens(http, pick)
        await http.delete("/permissions/confirm")
        requests = await well_formed_requests(http)
        for token, method, path, *given in requests:
            tries = 8 if given[1] or given[2] else 2
            for parts, query, body in [*(spoil_one(*given, pick) for _ in range(tries)), given]:
                url = path.format(*(escaped(part) or "-" for part in parts))
                url += "?" + "&".join(f"{key}={escaped(value)}" for key, value in query.items())
                content = None if body is None else json.dumps(body)
                response = await http.request(
                    method, url, content=content, headers={"Authorization": f"Bearer {token}"}
                )
                succeeded[method, path] += response.is_success
                if response.is_server_error or (response.is_error and "error" not in response.json()):
                    wrong.append(f"{method} {url:.300} {content!s:.600}: {response.text}")
    assert wrong == []
    # No turn has failed, so a retry gets as far as being told that.
    assert [route for route, count in succeeded.items() if not count] == [("POST", "/chats/{}/retry")]


async def test_a_socket_outlasts_spoiled_frames_and_its_chat_can_still_be_read(server):
    http, pick, replies = server.http(ADA), Random(SEED).choice, Counter()
    for _ in range(3 * EFFORT):
        chat, call, _ = await chat_waiting_for(http, pick(["show", "ask_user"]))
        frames = [
            {"type": "load_earlier", "limit": 1},
            {"type": "claim", "toolCallId": call, "tab": "left"},
            {"type": "answer", "toolCallId": call, "content": ["a"], "isError": False},
            {"type": "retry", "id": "again"},
            {"type": "user_message", **MESSAGE},
        ]
        url = f"ws{server.url.removeprefix('http')}/ws?sessionId={chat}&tail=1&origins=1"
        async with connect(url, subprotocols=["hal.v1", ADA], proxy=None, max_size=None) as socket:
            for frame in frames:
                for each in [*(spoiled(frame, pick) for _ in range(5)), frame]:
                    await socket.send(json.dumps(each))
                    await socket.send('{"type": "ping", "timestamp": "caught up"}')
                    while (received := json.loads(await socket.recv())).get("timestamp") != "caught up":
                        assert received.get("code") != "SERVER_ERROR", each
                        replies[received["type"]] += 1
        assert (await http.get(f"/chats/{chat}")).is_success
        assert (
            await http.get(f"/staff/chats/{chat}/case", headers={"Authorization": f"Bearer {SAM}"})
        ).is_success
    assert [
        kind for kind in ("error", "earlier_loaded", "tool_status", "stream_end") if not replies[kind]
    ] == []
    for _ in range(5 * EFFORT):
        query = "&".join(f"{name}={escaped(spoiled('1', pick))}" for name in ("tail", "origins"))
        async with connect(
            f"{url}&{query}", subprotocols=["hal.v1", ADA], proxy=None, max_size=None
        ) as socket:
            assert json.loads(await socket.recv())["resumed"]


async def check_guest_tokens(http, pick):
    token = (await http.post("/guest?tenant=acme")).json()["token"]
    for _ in range(15):
        parts = token.split(".")
        header = json.dumps(spoiled({"alg": "HS256", "typ": "JWT", "kid": "a", "crit": ["b64"]}, pick))
        if pick([True, False]):
            parts[1] = base64.urlsafe_b64encode(header.encode()).decode().rstrip("=")[:5000]
        else:
            parts[pick([1, 2, 3])] += escaped(spoiled("more", pick)) + "a"
        response = await http.get("/chats", headers={"Authorization": f"Bearer {'.'.join(parts)}"})
        assert response.status_code == 401, parts
    assert (await http.get("/chats", headers={"Authorization": f"Bearer {token}"})).is_success
