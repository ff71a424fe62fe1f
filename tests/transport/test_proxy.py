import asyncio
from contextlib import asynccontextmanager
from typing import Annotated

import httpx
import pytest
import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request

from hal_engine import ConfigError, MockProvider, ToolCall, ToolRegistry, User, create_hal_engine
from hal_engine.cli.target import load_engine
from hal_engine.testing import ChatClient
from hal_engine.transport.server import listen
from tests.support.nginx import CONFIG, Nginx
from tests.support.server import eventually, token_is_user
from tests.support.wire import handshake, new_chat, read_events

FORWARDED = {
    "X-Forwarded-For": "198.51.100.1, 203.0.113.7, 127.0.0.9",
    "X-Forwarded-Proto": "https",
    "X-Forwarded-Host": "chat.example:8443",
    "X-Forwarded-Prefix": "/assistant/",
}
ORIGIN = {"Origin": "https://chat.example:8443"}

mirror = APIRouter()


@mirror.get("/seen")
async def seen(request: Request):
    return [request.client.host, str(request.url), "x-forwarded-for" in request.headers]


def client(url, **options):
    headers = {"Authorization": "Bearer ada"}
    return httpx.AsyncClient(base_url=url, headers=headers, trust_env=False, verify=False, **options)


@asynccontextmanager
async def served(app, **options):
    """The port of a stock uvicorn."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="websockets-sansio", **options))
    with listen("127.0.0.1", 0) as listener:
        task = asyncio.create_task(server.serve([listener]))
        try:
            await eventually(lambda: server.started)
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            await task


async def test_a_trusted_proxy_says_who_the_client_is_and_what_it_asked_for(serve):
    server = await serve(transport={"additional_routes": mirror})
    http = server.http()
    public = "https://chat.example:8443/assistant/hal/seen"
    assert (await http.get("/seen", headers=FORWARDED)).json() == ["203.0.113.7", public, True]
    assert await handshake(server.url, "ada", headers=FORWARDED | ORIGIN) == 101
    assert await handshake(server.url, "ada", headers=ORIGIN) == 403

    malformed = {"X-Forwarded-Host": "a.example/b", "X-Forwarded-Prefix": "//a.example"}
    assert (await http.get("/seen", headers=malformed)).json()[1] == f"{server.url}/seen"


async def test_forwarded_headers_from_anyone_else_are_dropped(serve):
    server = await serve(transport={"additional_routes": mirror, "trusted_proxies": "10.0.0.0/8, ::1"})
    http = server.http()
    assert (await http.get("/seen", headers=FORWARDED)).json() == ["127.0.0.1", f"{server.url}/seen", False]
    assert (await http.post("/chats", headers=FORWARDED | ORIGIN)).status_code == 403
    assert await handshake(server.url, "ada", headers=FORWARDED | ORIGIN) == 403


@pytest.mark.parametrize(
    ("peer", "is_trusted"),
    [("10.1.2.3", True), ("::ffff:10.1.2.3", True), ("11.1.2.3", False), ("unix", False)],
)
async def test_trust_is_the_same_under_any_server_and_in_a_hosts_own_routes(peer, is_trusted):
    transport = {"additional_routes": mirror, "trusted_proxies": ["10.0.0.0/8", "127.0.0.9"]}
    app = FastAPI()
    async with create_hal_engine(auth=token_is_user, transport=transport) as engine:

        @app.post("/own")
        async def own(user: Annotated[User, Depends(engine.current_user)]):
            return user.id

        app.mount("/chat", engine.app)
        async with client("http://inner", transport=httpx.ASGITransport(app, client=(peer, 1))) as http:
            for path in "/own", "/chat/hal/chats":
                assert (await http.post(path, headers=FORWARDED | ORIGIN)).is_success == is_trusted
            address = (await http.get("/chat/hal/seen", headers=FORWARDED)).json()[0]
    assert address == ("203.0.113.7" if is_trusted else peer)


@pytest.mark.parametrize("proxy", ["nginx", "*", "10.0.0.1/8", 10])
def test_a_proxy_that_is_no_address_fails_at_start_up(proxy):
    with pytest.raises(ConfigError, match=r"trusted_proxies.*such as 10\.0\.0\.5"):
        create_hal_engine(transport={"trusted_proxies": [proxy]})


def test_the_example_replica_trusts_the_proxy_that_its_environment_names(monkeypatch):
    monkeypatch.delenv("MODEL", raising=False)
    monkeypatch.setenv("JWT_SECRET", "s" * 32)
    monkeypatch.setenv("STORE_URL", "postgresql://hal@127.0.0.1:1/hal")
    monkeypatch.setenv("BROKER_URL", "redis://127.0.0.1:1")
    monkeypatch.setenv("TRUSTED_PROXIES", "172.29.86.10")
    engine, _ = load_engine(str(CONFIG.with_name("hal.yaml")))
    assert [str(network) for network in engine.settings.transport.trusted_proxies] == ["172.29.86.10/32"]


@pytest.mark.parametrize(
    ("public", "base_path", "mount", "app_root", "server_root"),
    [
        pytest.param("/assistant/hal", "/hal", None, "", "", id="prefix stripped"),
        pytest.param("/kept/hal", "/kept/hal", None, "", "", id="prefix kept"),
        pytest.param("/chat/hal", "/hal", "/chat", "", "", id="mounted"),
        pytest.param("/assistant/chat/hal", "/hal", "/chat", "", "", id="mounted and stripped"),
        pytest.param("/assistant/chat/hal", "/hal", "/chat", "/assistant", "", id="the app's root_path"),
        pytest.param("/assistant/chat", "", "/chat", "", "/assistant", id="the server's root_path"),
    ],
)
async def test_everything_works_under_a_sub_path(tmp_path, public, base_path, mount, app_root, server_root):
    engine = create_hal_engine(
        provider=MockProvider(["One.", "Two."]), auth=token_is_user, transport={"base_path": base_path}
    )
    app = engine.app
    if mount:
        app = FastAPI(lifespan=engine.lifespan)
        app.root_path = app_root
        app.mount(mount, engine.app)
    async with (
        served(app, root_path=server_root) as port,
        Nginx(tmp_path, [port]) as nginx,
        client(url := nginx.origin + public, follow_redirects=True) as http,
    ):
        assert await handshake(url, "ada", headers={"Origin": nginx.origin}) == 101
        assert await handshake(url, "ada", headers=FORWARDED | ORIGIN) == 403
        async with ChatClient(url, "ada") as socket:
            assert (await socket.ask("Hi")).text == "One."

        chat = f"/chats/{socket.session_id}"
        async with http.stream("GET", f"{chat}/events") as stream:
            reply = await http.post(f"{chat}/messages", json={"content": "And?"})
            events = await read_events(stream.aiter_lines(), "stream_end")
        assert reply.json()["assistantMessage"]["content"] == "Two."
        assert events[-1][1]["turnId"] == reply.json()["turnId"]

        api = (await http.get("/openapi.json")).json()
        health = next(path for path in api["paths"] if path.endswith("/health"))
        assert api.get("servers", [{"url": ""}])[0]["url"] + health == f"{public}/health"
        assert (await http.get("/chats/")).json() == (await http.get("/chats")).json()

        assert (await http.get("/ui/hal-client.js")).status_code == 200
        page = await http.get("/ui")
        assert (page.status_code, page.url) == (200, f"{url}/ui/")
        assert page.headers["content-type"].startswith("text/html")


async def test_a_tool_may_be_silent_past_the_read_timeout_and_tokens_come_one_by_one(serve, tmp_path):
    tools, may_end = ToolRegistry(), asyncio.Event()
    words = {word: asyncio.Event() for word in ("one ", "two ", "three")}

    @tools.tool
    async def ponder() -> str:
        """Think in silence."""
        await may_end.wait()
        return "done"

    script = [ToolCall("ponder"), [step for pair in words.items() for step in pair]]
    server = await serve(script, tools=tools, transport={"heartbeat_seconds": 0.5})
    without_heartbeats = await serve()
    async with (
        Nginx(tmp_path, [httpx.URL(server.url).port], read_timeout=2) as nginx,
        Nginx(tmp_path / "control", [httpx.URL(without_heartbeats.url).port], read_timeout=3) as control,
        client(nginx.url) as http,
    ):
        chat = await new_chat(http)
        async with (
            ChatClient(nginx.url, "ada", session_id=chat.removeprefix("/chats/")) as socket,
            http.stream("GET", f"{chat}/events") as stream,
        ):
            await socket.send("user_message", content="Ponder.")
            await socket.until(lambda frame: frame.get("entry", {}).get("role") == "tool")
            async with ChatClient(control.url, "ada") as idle:
                await idle.socket.wait_closed()  # So nginx does cut a silence that is this long.
            may_end.set()

            lines = stream.aiter_lines()
            for word, may_go_on in words.items():  # The model goes on only when both clients have the word.
                assert (await socket.until("entry_delta"))["delta"] == word
                assert (await read_events(lines, "entry_delta"))[-1][1]["delta"] == word
                may_go_on.set()
            assert (await socket.until("stream_end"))["status"] == "done"
            assert (await read_events(lines, "stream_end"))[-1][1]["status"] == "done"
