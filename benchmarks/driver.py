"""The load driver. A turn that does not end with exactly the right answer raises Failure."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import aiohttp
import msgspec

from benchmarks.bill.chat import Exchange
from benchmarks.process import Failure, Process
from benchmarks.question import Question

T = TypeVar("T")
R = TypeVar("R")

USERS = 2000
"""Enough that no user comes near the default rate limit."""


class Entry(msgspec.Struct):
    role: str
    content: str = ""


class Frame(msgspec.Struct, rename="camel"):
    type: str
    delta: str = ""
    entry: Entry | None = None
    status: str = "done"
    code: str = ""
    session_id: str = ""
    entry_count: int = 0
    tail: str | None = None
    html: str | None = None
    conversations: list[msgspec.Raw] = msgspec.field(default_factory=list)


class Timing(NamedTuple):
    """Seconds from sending a question to the answer's first text, and to its end."""

    first: float
    whole: float


_decode = msgspec.json.Decoder(Frame).decode


def token_of(user: int) -> str:
    return f"token-{user}"


async def at_most(width: int, work: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """Work on each item, `width` at a time. Results come in the order that they finish."""
    remaining, results = iter(items), []

    async def worker() -> None:
        for item in remaining:
            results.append(await work(item))

    async with asyncio.TaskGroup() as group:
        for _ in range(width):
            group.create_task(worker())
    return results


@dataclass
class Client:
    socket: aiohttp.ClientWebSocketResponse
    user: int
    session_id: str = ""
    wants_html: bool = False

    async def frame(self) -> Frame:
        message = await self.socket.receive()
        if message.type is not aiohttp.WSMsgType.TEXT:
            raise Failure(f"the socket closed with code {self.socket.close_code}")
        frame = _decode(message.data)
        if frame.type == "error" or (frame.type == "stream_end" and frame.status != "done"):
            raise Failure(f"the turn failed: {frame.code or frame.status}")
        return frame

    async def send(self, **frame: object) -> None:
        await self.socket.send_frame(msgspec.json.encode(frame), aiohttp.WSMsgType.TEXT)

    async def ask(self, question: Question | Exchange) -> Timing:
        sent = time.perf_counter()
        await self.send(type="user_message", content=question.prompt)
        return await self.watch(question, sent)

    async def watch(self, question: Question | Exchange, sent: float) -> Timing:
        text, first = "", 0.0
        while (frame := await self.frame()).type != "stream_end":
            if frame.entry and frame.entry.role == "assistant":
                text = frame.entry.content
            text += frame.delta
            if self.wants_html and (frame.delta or (text and frame.type == "entry_commit")):
                _check_html(frame)
            if text and not first:
                first = time.perf_counter() - sent
        _check(question, text)
        return Timing(first, time.perf_counter() - sent)

    async def close(self) -> None:
        await self.socket.close()


class Driver:
    """Drives one server. Each new client is the next user in turn."""

    def __init__(
        self, http: aiohttp.ClientSession, process: Process, users: int = USERS, *, has_tool: bool = False
    ) -> None:
        self.process, self._http, self._has_tool = process, http, has_tool
        self._users, self._numbers = itertools.cycle(range(users)), itertools.count(100_000)

    def question(self, tokens: int, per_second: int = 0, *, is_markdown: bool = False) -> Question:
        return Question(tokens, per_second, next(self._numbers), is_markdown, needs_tool=self._has_tool)

    async def connect(self, beside: Client | None = None, *, wants_html: bool = False) -> Client:
        """A socket on a fresh session, or on another client's, whose entries it has then received."""
        user = beside.user if beside else next(self._users)
        query = {"sessionId": beside.session_id} if beside else {}
        if wants_html:
            query["html"] = "true"
        client = Client(await self.open_socket(user, query), user, wants_html=wants_html)
        connected = await client.frame()
        client.session_id = connected.session_id
        if beside and beside.session_id != client.session_id:
            raise Failure("a stored session was not rejoined")
        for _ in range(connected.entry_count):
            await client.frame()
        return client

    @asynccontextmanager
    async def clients(
        self, besides: int | Iterable[Client], *, wants_html: bool = False
    ) -> AsyncIterator[list[Client]]:
        """That many sockets on fresh sessions, or one beside each client."""
        connect = partial(self.connect, wants_html=wants_html)
        clients = await at_most(50, connect, [None] * besides if isinstance(besides, int) else besides)
        try:
            yield clients
        finally:
            await at_most(50, Client.close, clients)

    async def visits(self, count: int, tokens: int = 20) -> list[Client]:
        """Clients that each connect, take one turn and leave."""

        async def visit(_: int) -> Client:
            client = await self.connect()
            await client.ask(self.question(tokens))
            await client.close()
            return client

        return await at_most(10, visit, range(count))

    async def open_socket(self, user: int, query: Mapping[str, str]) -> aiohttp.ClientWebSocketResponse:
        return await self._http.ws_connect(f"{self.process.url}/hal/ws", params=query, headers=_as(user))

    async def post(self, client: Client, question: Question) -> None:
        """A turn in the client's session, over HTTP."""
        url = f"{self.process.url}/hal/chats/{client.session_id}/messages"
        async with self._http.post(url, json={"content": question.prompt}, headers=_as(client.user)) as reply:
            _check(question, (await reply.json())["assistantMessage"]["content"])

    async def cpu_ms(self, work: Awaitable[object], after_seconds: float = 0.02) -> float:
        """The server's CPU for the work, with what it does just after, and without what came before."""
        await asyncio.sleep(0.05)
        before = self.process.cpu_ms()
        await work
        await asyncio.sleep(after_seconds)
        return self.process.cpu_ms() - before


def _as(user: int) -> dict[str, str]:
    return {"Authorization": f"Bearer {token_of(user)}"}


def _check_html(frame: Frame) -> None:
    """Without its HTML the chat page would post the text, at a cost that is not measured here."""
    if frame.tail is None and frame.html is None:
        raise Failure(f"an {frame.type} frame came without HTML")


def _check(question: Question | Exchange, text: str) -> None:
    if text != question.answer:
        raise Failure(f"wrong answer to {question.prompt!r}: {len(text)} characters, from {text[:40]!r}")
