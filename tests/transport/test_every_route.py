"""What holds for the whole route table, with every feature on."""

import re
from pathlib import Path

import pytest

from hal_engine import ToolCall, ToolRegistry, User
from hal_engine.transport.auth.gate import Gate
from tests.compatibility.surface import WITH_EVERY_ROUTE, wire
from tests.support.staff import ADA, SAM, STRANGER, from_token
from tests.support.wire import handshake, routes

DOCS = Path(__file__).parents[2] / "docs"
OPEN = {
    "/health",
    "/ready",
    "/openapi.json",
    "/metrics",
    "/ui",
    "/ui/",
    "/ui/{name}",
    "/ui/plugins/{name}",
    "/ui/hal-client.js",
    "/ui/api/look",
    "/ui/api/logo",
    "/ui/staff",
    "/ui/staff/",
    "/ui/staff/{name}",
}
"""The paths that may be read without a user."""
BAD = {"content": b"{", "params": {"limit": "x"}, "headers": {"Last-Event-ID": "x"}}


@pytest.fixture
async def server(serve):
    return await serve(**WITH_EVERY_ROUTE)


def filled(path):
    return re.sub(r"\{.*?\}", "x", path)


def error_of(path, response):
    """The status and the message of an error, which must have the shape that the path's clients expect."""
    if path.startswith("/ai-sdk"):
        assert response.headers["content-type"] == "text/plain; charset=utf-8"
        return response.status_code, response.text
    body, code = response.json(), {401: "UNAUTHORIZED", 500: "SERVER_ERROR"}.get(response.status_code)
    if path.startswith("/v1"):
        assert (set(body["error"]), body["error"]["code"].upper()) == (
            {"message", "type", "param", "code"},
            code,
        )
        return response.status_code, body["error"]["message"]
    if path.startswith("/ag-ui"):
        assert (body["type"], body["code"]) == ("RUN_ERROR", code)
        return response.status_code, body["message"]
    assert (set(body), body["code"]) == ({"error", "code"}, code)
    return response.status_code, body["error"]


async def test_only_the_open_routes_do_anything_without_a_user(server):
    assert {path for _, path in routes(server)} > OPEN
    for token in None, "wrong":
        http = server.http(token)
        for method, path in routes(server):
            if method == "WEBSOCKET":
                assert await handshake(server.url, token, path=filled(path)) == 401
            elif path == "/guest":
                assert (await http.post(path)).status_code == 201
            elif path == "/ui/plugins/{name}":
                assert (await http.request(method, filled(path))).status_code == 404
            elif path in OPEN and method in ("GET", "HEAD"):
                assert (await http.request(method, path.format(name="index.html"))).status_code < 400, path
            else:
                response = await http.request(method, filled(path), **BAD)
                assert error_of(path, response) == (401, "A valid credential is needed."), (method, path)
                assert response.headers["www-authenticate"] == "Bearer"


async def test_a_fault_has_each_protocols_shape_and_its_text_stays_out_of_the_log(
    server, monkeypatch, caplog
):
    text = "a user's own words"

    async def fail(*_):
        raise RuntimeError(text)

    monkeypatch.setattr(Gate, "count", fail)
    http = server.http("t")
    for method, path in routes(server):
        if path.startswith(("/v1", "/ai-sdk", "/ag-ui")):
            response = await http.request(method, filled(path))
            assert error_of(path, response) == (500, "Something went wrong on the server.")
    assert "RuntimeError" in caplog.text
    assert text not in caplog.text


async def test_the_docs_name_every_route_and_every_field_of_a_frame(server):
    page = (DOCS / "clients/http.md").read_text()
    for method, path in routes(server):
        shown = path.replace("{rest:path}", "").replace(":path", "").replace("file_id", "fileId")
        shown = shown.replace("tool_name", "toolName")
        assert (
            f"`{shown}`" if method == "WEBSOCKET" else f"`{method.replace('HEAD', 'GET')} {shown}`"
        ) in page
    named = set(
        re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", (DOCS / "clients/protocol.md").read_text())))
    )
    fields = {line.split()[2].rpartition(".")[2] for line in wire() if line.startswith("frame ")}
    assert fields - named == {"client_message"}  # On the wire it has a type that its tool chose.


async def test_no_staff_route_shows_or_changes_anything_for_a_customer_or_another_tenants_staff(
    serve, tmp_path
):
    tools = ToolRegistry()
    tools.tool(name="refund", approver="supervisor")(lambda: "Refunded.")
    script = [[ToolCall("refund"), ToolCall("hand_off", {"reason": "secret"})], "The secret is kept."]
    settings = {"staff": True, "documents": True, "index": tmp_path / "index.db"}
    server = await serve(script, tools=tools, auth=from_token, transport={"rate_limit": False}, **settings)
    await server.engine.documents.add("secret.md", "The secret.", audience={"tenants": ["acme"]})
    chat = await server.engine.create_session(User("ada", "acme"))
    call = (await chat.run_turn("A secret")).tool_calls[0]
    body = {"toolCallId": call.id, "verdict": "allow", "content": "Hello"}
    staff_routes = [(method, path) for method, path in routes(server) if path.startswith("/staff")]

    async def answers(token, methods):
        """For each route, its status and the start of its body, which for a stream is the first event."""
        http, found = server.http(token), {}
        for method, path in staff_routes:
            url = filled(path.replace("{id}", chat.id).replace("{name:path}", "secret.md"))
            if method in methods:
                async with http.stream(method, url, params={"q": "secret"}, json=body) as response:
                    start = await anext(response.aiter_text(), "")
                    found[method, path] = response.status_code, start
        return found

    def shows_something(text):
        return bool(re.search(rf'secret|{chat.id}|"(approvals|needs_human|turns)":[1-9]', text))

    everything = {method for method, _ in staff_routes}
    assert {status for status, _ in (await answers(ADA, everything)).values()} == {403}
    for (method, path), (status, text) in (await answers(STRANGER, everything - {"PUT"})).items():
        assert status == (404 if "{" in path else 200), (method, path)
        assert not shows_something(text), (method, path)
    assert [status for status, _ in (await answers(STRANGER, {"PUT"})).values()] == [200]

    own = await answers(SAM, {"GET"})
    assert {path for (_, path), (_, text) in own.items() if not shows_something(text)} == {
        "/staff/me",
        "/staff/chats/{id}/files/{file_id}",
    }
    assert "The secret." in own["GET", "/staff/documents-search"][1]
    assert '"approvals":1,"needs_human":1,"with_staff":0' in own["GET", "/staff/counts"][1]
