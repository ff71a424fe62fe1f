"""Sends one user's input to a server process while other users chat, and reports what the input cost."""

import asyncio
import json
import resource
import socket
import sqlite3
import sys
import time
import uuid
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from hal_engine import MockProvider, User, create_hal_engine
from hal_engine.testing import ChatClient
from tests.support.process import Process
from tests.support.vendors.openai_chat import calls, encode, says
from tests.support.wire import dial

SHRINK = 8
"""The tests divide large inputs by this, and the limits on bytes too."""

_OPEN_FILES = 8192
_PIECE_BYTES = 256 * 1024


@dataclass(frozen=True)
class Cost:
    outcomes: Counter
    """How often the sender got each HTTP status, error code, close code or turn status."""
    held_ms: float
    memory_mb: float
    threads: int
    stored_mb: float
    slowest_turn_ms: float
    log: list[str]


@asynccontextmanager
async def measured_server(directory, *, store="sqlite", asgi=False, **settings):
    """A server whose model is OpenAI's API on loopback, so that requests to a vendor count as well."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(_OPEN_FILES, hard)), hard))
    database = directory / "hal.db" if store == "sqlite" else None
    vendor = web.ServerRunner(web.Server(_answer), shutdown_timeout=0.01)
    await vendor.setup()
    try:
        await web.TCPSite(vendor, "127.0.0.1", 0).start()
        model_url = f"http://127.0.0.1:{vendor.addresses[0][1]}/v1"
        settings["provider"] = {"type": "openai", "model": "test", "api_key": "dummy", "base_url": model_url}
        settings["session_store"] = f"sqlite:///{database}" if database else "memory://"
        variables = {"SETTINGS": json.dumps(settings), "ASGI": "1" if asgi else ""}
        async with (
            Process("tests/support/fairness/server.py", directory, sys.executable, **variables) as process,
            aiohttp.ClientSession(f"http://127.0.0.1:{process.port}") as http,
        ):
            # The first AG-UI request imports its library, which is no cost of any one input.
            (await http.post("/hal/ag-ui", headers={"Authorization": "Bearer first"})).close()
            yield MeasuredServer(process, http, database)
    finally:
        await vendor.cleanup()


async def _answer(request):
    """The model answers at once, unless the chat's first message is one of two orders."""
    start = b""
    async for piece in request.content.iter_any():
        start = start if len(start) > 10_000 else start + piece
    if b"Never answer" in start:
        await asyncio.Event().wait()
    must_hang = b"Call hang" in start and b"tool_calls" not in start
    steps = calls(*(("hang", {"number": n}) for n in range(100))) if must_hang else says("Hello")
    return web.Response(body=encode(*steps), content_type="text/event-stream")


class MeasuredServer:
    def __init__(self, process, http, database):
        self.url, self.port, self.http, self.database = process.url, process.port, http, database

    async def measure(self, case, *, is_full_size):
        """Raises if another user's turn or Markdown fails meanwhile, or if their earlier chat is lost."""
        other = uuid.uuid4().hex
        earlier_chat = await self._chat(other)
        async with asyncio.timeout(300 if is_full_size else 60), AsyncExitStack() as connections:
            sender = Sender(self, connections, is_full_size)
            prepared = [await case.prepare(sender)] if case.prepare else []
            stored = self._stored_mb()
            await self.call("DELETE", "/costs")
            sending, turns = asyncio.create_task(case.send(sender, *prepared)), []
            connections.callback(sending.cancel)
            is_last = False
            while not is_last:
                is_last = bool((await asyncio.wait([sending], timeout=0.05))[0])
                started = time.perf_counter()
                await self._chat(uuid.uuid4().hex)
                turns.append((time.perf_counter() - started) * 1000)
            outcomes, costs = Counter(sending.result()), await self.call("GET", "/costs")
        assert (await self.call("GET", f"/hal/chats/{earlier_chat}", other))["messages"]
        return Cost(outcomes, stored_mb=self._stored_mb() - stored, slowest_turn_ms=max(turns), **costs)

    async def call(self, method, path, user="", body=None):
        headers = {"Authorization": f"Bearer {user}", "Connection": "close"}
        async with self.http.request(method, path, headers=headers, json=body) as response:
            assert response.ok, await response.text()
            return await response.json()

    async def _chat(self, user):
        """A turn as the chat page takes it: connect, ask, and have the answer rendered."""
        async with ChatClient(self.url, user, timeout=60) as client:
            assert (await client.ask("Hi")).text == "Hello"
        [html] = await self.call("POST", "/hal/ui/api/markdown", user, {"sources": [{"text": "**a**"}]})
        assert "<strong>a</strong>" in html["finished"]
        return client.session_id

    def _stored_mb(self):
        if not self.database:
            return 0
        with closing(sqlite3.connect(self.database)) as db:
            query = "SELECT (page_count - freelist_count) * page_size / 1e6 "
            query += "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
            return db.execute(query).fetchone()[0]


class Sender:
    """A new user, with clients that can misbehave. Connections stay open until the cost has been read."""

    def __init__(self, server, connections, is_full_size):
        self._server, self._connections, self._is_full_size = server, connections, is_full_size
        self._user = uuid.uuid4().hex

    def count(self, full, quick):
        """The benchmark's number, or the test's, which must still pass the limit."""
        return full if self._is_full_size else quick

    def size(self, full):
        return full if self._is_full_size else full // SHRINK

    async def call(self, method, path, body=None):
        return await self._server.call(method, f"/hal{path}", self._user, body)

    async def new_chat(self):
        return (await self.call("POST", "/chats"))["id"]

    async def store_chat(self, messages, forks=0):
        """The ids of a chat and its forks. They go straight to the database, since the rates are too low."""
        provider, store = MockProvider(lambda request: ["Hello"]), f"sqlite:///{self._server.database}"
        async with create_hal_engine(provider=provider, session_store=store) as engine:
            chat = await engine.create_session(User(self._user))
            for message in messages:
                await chat.run_turn(message)
            return [chat.id, *[(await chat.fork(2 * len(messages))).id for _ in range(forks)]]

    def head(self, method, path, *headers, is_signed_in=True):
        credential = [f"Authorization: Bearer {self._user}"] if is_signed_in else []
        return "\r\n".join(
            [f"{method} /hal{path} HTTP/1.1", "Host: x", *credential, *headers, "\r\n"]
        ).encode()

    async def connect(self, *, is_narrow=False):
        """A bare connection. The system buffers little of a narrow one, where loopback takes megabytes."""
        connection = self._connections.enter_context(socket.socket())
        if is_narrow:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_connect(connection, ("127.0.0.1", self._server.port))
        return connection

    async def send(self, *pieces, connection=None):
        """The status of the response, or "closed". The rest of the response is never read."""
        loop, connection = asyncio.get_running_loop(), connection or await self.connect()

        async def write():
            with suppress(OSError):
                for piece in pieces:
                    for at in range(0, len(piece), _PIECE_BYTES):
                        await loop.sock_sendall(connection, memoryview(piece)[at : at + _PIECE_BYTES])
                        await asyncio.sleep(0)

        self._connections.push_async_callback(_cancel, asyncio.create_task(write()))
        with suppress(ConnectionError):
            if start := await loop.sock_recv(connection, len("HTTP/1.1 200")):
                return start[-3:].decode()
        return "closed"

    async def post(self, path, body):
        return await self.send(self.head("POST", path, f"Content-Length: {len(body)}"), body)

    async def stall(self, heads):
        """Send each request and read only its status. Returns when the server can send no more."""
        connections = [await self.connect(is_narrow=True) for _ in heads]
        pairs = list(zip(heads, connections, strict=True))
        statuses = await asyncio.gather(*(self.send(head, connection=each) for head, each in pairs))
        ports = {c.getsockname()[1] for c, s in zip(connections, statuses, strict=True) if s < "400"}
        while ports := ports - set(await self._server.call("GET", "/backed-up")):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return statuses

    async def sockets(self, count):
        """WebSockets on new chats, past their greeting."""
        opened = []
        for _ in range(count):
            opened.append(await dial(self._server.url, self._user, max_size=None, ping_interval=None))
            self._connections.callback(_hang_up, opened[-1].transport)
            await opened[-1].recv()
        return opened


def _hang_up(transport):
    if not transport.is_closing():
        transport.abort()


async def _cancel(task):
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


def frame(payload, opcode=1, *, is_final=True):
    """A client's WebSocket frame. Its mask is zero, so the sender spends no time on it."""
    size = len(payload)
    width = 0 if size < 126 else 2 if size < 2**16 else 8
    length = bytes([0x80 | {0: size, 2: 126, 8: 127}[width]]) + (size.to_bytes(width) if width else b"")
    return bytes([0x80 * is_final | opcode]) + length + bytes(4) + payload


async def exchange(websocket, data, answers=1):
    """Write raw frames. Returns the outcome of that many, or of fewer and then the close code."""
    websocket.transport.write(data)
    outcomes = []

    async def read():
        while len(outcomes) < answers:
            answer = json.loads(await websocket.recv())
            if answer["type"] in ("error", "pong", "stream_end"):
                outcomes.append(answer.get("code") or answer.get("status") or "pong")

    # After a close frame, `recv` would still wait for the end of the TCP connection.
    reading = asyncio.create_task(read())
    while not (reading.done() or websocket.protocol.close_rcvd):
        await asyncio.wait([reading], timeout=0.05)
    await _cancel(reading)
    if close := websocket.protocol.close_rcvd:
        return [*outcomes, str(close.code)]
    reading.result()
    return outcomes
