"""One user's worst inputs are refused or cost little, and the limits spare clients that are only unusual.

`python -m benchmarks.fairness` sends the same inputs at full size, and also measures time.
"""

import json
import platform

import httpx
import pytest
import pytest_asyncio
from fastapi import APIRouter, WebSocket

from hal_engine.config.orchestrator import OrchestratorSettings
from hal_engine.config.transport import RateLimitSettings
from tests.support.fairness.harness import SHRINK, frame, measured_server
from tests.support.fairness.inputs import CASES
from tests.support.server import eventually
from tests.support.wire import dial

QUICK = {
    "transport": {
        "receive_timeout_seconds": 1,
        "rate_limit": {"max_pending_bytes": RateLimitSettings().max_pending_bytes // SHRINK},
    },
    "orchestrator": {
        "poll_seconds": 0.05,
        "tool_timeout_seconds": 0.3,
        "max_open_bytes_per_user": OrchestratorSettings().max_open_bytes_per_user // SHRINK,
    },
}

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it measures with /proc and glibc")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_server(tmp_path_factory):
    async with measured_server(tmp_path_factory.mktemp("fairness"), **QUICK) as server:
        yield server


async def check(server, case):
    cost = await server.measure(case, is_full_size=False)
    assert case.accepts(cost.outcomes), cost
    assert cost.memory_mb < case.memory_mb
    assert cost.stored_mb < case.stored_mb
    assert cost.threads < case.threads
    assert cost.log == []


@needs_glibc
@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.store == "sqlite"])
async def test_an_input_is_refused_or_costs_little(shared_server, name):
    await check(shared_server, CASES[name])


@needs_glibc
async def test_the_limits_also_hold_under_another_asgi_server_and_in_memory(tmp_path):
    async with measured_server(tmp_path, store="memory", asgi=True, **QUICK) as server:
        for name in "forks_in_memory", "invalid_frames":
            await check(server, CASES[name])


async def test_a_websocket_route_of_the_app_is_not_counted(serve):
    routes = APIRouter()

    @routes.websocket("/echo")
    async def echo(websocket: WebSocket):
        await websocket.accept()
        async for text in websocket.iter_text():
            await websocket.send_text(text)

    server = await serve(transport={"additional_routes": routes})
    async with dial(server.url, path="/echo") as socket:
        await socket.send("Hi")
        assert await socket.recv() == "Hi"


async def test_a_message_may_come_in_more_fragments_than_a_user_may_send_frames(serve):
    server = await serve(["Hello"], transport={"rate_limit": {"burst": 1, "messages_per_minute": 0.001}})
    client = await server.connect()
    await client.socket.send([json.dumps({"type": "user_message", "content": "Hi"}), *[" " * 1024] * 500])
    assert (await client.reply()).text == "Hello"


async def test_a_slow_frame_outlasts_the_heartbeat_that_it_cannot_answer(serve):
    server = await serve(["Hello"], transport={"heartbeat_seconds": 0.2, "send_timeout_seconds": 0.2})
    slow, silent = await server.connect(), await server.connect()
    data = frame(b'{"type":"user_message","content":"Hi"}')
    slow.socket.transport.pause_reading()  # So that it sends no pong in the middle of its frame.
    slow.socket.transport.write(data[:-1])
    silent.socket.transport.pause_reading()
    connections = server.engine._server._uvicorn.server_state.connections
    await eventually(lambda: len(connections) < 2)  # The heartbeat has closed the younger socket.
    slow.socket.transport.write(data[-1:])
    slow.socket.transport.resume_reading()
    silent.socket.transport.resume_reading()
    assert (await slow.reply()).text == "Hello"


async def test_a_download_that_is_not_read_is_broken_off_and_not_logged(serve, caplog):
    server = await serve([["wörd " * 790_000]], transport={"send_timeout_seconds": 0.1})
    client = await server.connect()
    await client.ask("Hi")
    await client.socket.close()
    async with server.http().stream("GET", f"/chats/{client.session_id}") as response:
        await eventually(lambda: not server.engine._server._uvicorn.server_state.tasks)
        with pytest.raises(httpx.TransportError):
            await response.aread()
    assert caplog.messages == []
