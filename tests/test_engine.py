import asyncio
import socket
from contextlib import asynccontextmanager
from typing import Annotated

import httpx
import pytest
import uvicorn
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse

from hal_engine import ConfigError, Plugin, User, create_hal_engine
from hal_engine.testing import ChatClient
from tests.support.server import eventually, token_is_user
from tests.support.wire import close_code, new_chat, read_events, refusal

ADA = {"Authorization": "Bearer ada"}


@asynccontextmanager
async def under_uvicorn(app, **options):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, **options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.create_task(server.serve([listener]))
        await eventually(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task


@pytest.mark.parametrize("root_path", ["", "/proxy"])
@pytest.mark.parametrize("how", ["alone", "mounted", "mounted without lifespan"])
async def test_the_app_works_under_another_server(how, root_path):
    engine = create_hal_engine(auth=token_is_user)
    host = FastAPI(lifespan=engine.lifespan if how == "mounted" else None)
    host.mount("/chat", engine.app)
    app, base = (engine.app, "/hal") if how == "alone" else (host, "/chat/hal")
    async with (
        under_uvicorn(app, root_path=root_path) as url,
        ChatClient(url + base, "ada") as client,
        httpx.AsyncClient(base_url=url + base, headers=ADA, trust_env=False, verify=False) as http,
    ):
        assert (await client.ask("Hi")).status == "done"
        assert (await http.get(f"/chats/{client.session_id}")).json()["entries"] == client.entries
        assert refusal(await http.get("/nowhere")) == (404, "NOT_FOUND")
        assert (await http.get("/openapi.json")).status_code == 200
    await engine.stop()


async def test_a_hosts_route_can_ask_for_the_current_user():
    engine, host = create_hal_engine(auth=token_is_user), FastAPI()

    @host.get("/me")
    async def me(user: Annotated[User, Depends(engine.current_user)]):
        return user.id

    async with under_uvicorn(host) as url, httpx.AsyncClient(trust_env=False, verify=False) as http:
        assert (await http.get(f"{url}/me", headers=ADA)).json() == "ada"
        assert (await http.get(f"{url}/me")).status_code == 401


async def test_extra_routes_have_their_own_auth_and_errors(serve):
    router = APIRouter()

    @router.get("/me")
    async def me(request: Request):
        return (await server.engine.current_user(request)).id

    @router.get("/fail/{kind}")
    async def fail(kind: int):
        raise [KeyError(), HTTPException(404, "Theirs"), RuntimeError("private")][kind]

    handlers = {KeyError: lambda request, error: JSONResponse("handled", 418)}
    server = await serve(
        transport={"additional_routes": router, "root_routes": [router], "exception_handlers": handlers}
    )
    nobody = server.http(None)
    assert (await server.http().get(server.url.replace("/hal", "/me"))).json() == "ada"
    assert refusal(await nobody.get("/me")) == (401, "UNAUTHORIZED")
    assert (await nobody.get("/fail/0")).json() == "handled"
    assert (await nobody.get("/fail/1")).json() == {"detail": "Theirs"}
    assert (await nobody.get("/fail/x")).status_code == 422
    failed = await nobody.get("/fail/2")
    assert (*refusal(failed), "private" in failed.text) == (500, "SERVER_ERROR", False)


async def test_an_engine_restarts_on_its_port_and_leaves_no_task(tmp_path):
    before = asyncio.all_tasks()
    engine = create_hal_engine(auth=token_is_user, session_store=f"sqlite:///{tmp_path}/hal.db")
    port, id = 0, None
    for turns in 1, 2:
        port = await engine.start(port)
        async with ChatClient(engine.url, "ada", session_id=id) as client:
            await client.ask("Hi")
            id = client.session_id
            assert [entry["role"] for entry in client.entries].count("user") == turns
            await asyncio.gather(engine.stop(), engine.stop())
            assert await close_code(client) == 1012
    await eventually(lambda: asyncio.all_tasks() == before)


async def test_stopping_ends_an_event_stream_cleanly(serve):
    server = await serve()
    http = server.http()
    async with http.stream("GET", f"{await new_chat(http)}/events") as stream:
        await server.engine.stop()
        assert [frame["type"] for _, frame in await read_events(stream.aiter_lines())] == ["connected"]


async def test_two_engines_share_nothing(serve):
    one, two = await serve(["One"]), await serve(["Two"])
    first = await one.connect()
    assert (await first.ask("Hi")).text == "One"
    second = await two.connect(first.session_id)
    await one.engine.stop()
    assert ((await second.ask("Hi")).text, len(second.entries)) == ("Two", 2)


async def test_a_start_that_fails_names_the_cause_and_can_be_tried_again(serve):
    failures = [OSError("not yet")]

    @asynccontextmanager
    async def lifespan():
        if failures:
            raise failures.pop()
        yield

    engine = create_hal_engine(auth=token_is_user, plugins=[Plugin("flaky", lifespan=lifespan)])
    with pytest.raises(OSError, match="not yet"):
        await engine.start(0)
    for port in httpx.URL((await serve()).url).port, 70_000:
        with pytest.raises(ConfigError, match="Cannot listen"):
            await engine.start(port)
    await engine.start(0)
    with pytest.raises(ConfigError, match="already serving"):
        await engine.start(0)
    await engine.stop()
