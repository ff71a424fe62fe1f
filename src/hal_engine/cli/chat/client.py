"""The WebSocket client of `hal chat`. It keeps a `Chat` up to date, and reconnects after a restart."""

import asyncio
import json
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Self
from urllib.parse import urlencode, urlsplit

import msgspec
from tenacity import AsyncRetrying, retry_if_exception, stop_after_delay, wait_random_exponential
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import CloseCode

from hal_engine.cli.chat.server import Address
from hal_engine.cli.chat.state import Chat, Frame, Notice, Upsert, decode
from hal_engine.cli.chat.text import visible
from hal_engine.core import frames as f
from hal_engine.core.errors import HalError
from hal_engine.core.records import DEFAULT_AGENT, Decision

RECONNECT_SECONDS = 120
_MAX_FRAME_BYTES = 64 * 1024 * 1024
_GREETING_SECONDS = 30
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


class Client:
    """A connection to one session.

    Entering it and waiting on it raise HalError when the chat cannot go on.
    """

    def __init__(self, address: Address, session_id: str | None, agent: str | None = None) -> None:
        self.chat = Chat()
        self.session_id = session_id
        self.greeting: f.Connected
        self.is_online = False
        self.is_stopping = False
        self._address, self._agent = address, agent
        self._must_resume = session_id is not None
        self._socket: ClientConnection
        self._outbox: dict[str, tuple[str, dict[str, object]]] = {}
        """The frame type and fields of each message and retry that has not ended, by id."""
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        await self._join()
        self._reader = asyncio.create_task(self._read_frames())
        self._reader.add_done_callback(lambda _: self._changed.set())
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._reader.cancel()
        await asyncio.gather(self._reader, return_exceptions=True)
        await self._socket.close()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.wait_for_change()

    async def wait_for_change(self) -> None:
        """Wait until something has changed since the last call."""
        if not self._reader.done():
            await self._changed.wait()
        self._changed.clear()
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        """Raise the error that ended the connection for good, if there is one."""
        if self._reader.done():
            self._reader.result()

    async def send_message(self, content: str) -> str:
        """Send a message. Returns its id."""
        return await self._submit("user_message", content=content, agent=self._agent)

    async def retry(self) -> None:
        """Go on with the last turn, which failed."""
        await self._submit("retry")

    async def _submit(self, type: str, **fields: object) -> str:
        """Send a frame under a new id, and again after each reconnect until it has ended."""
        id = uuid.uuid4().hex
        self.chat.own_statuses[id] = None
        self._outbox[id] = (type, fields)
        self.is_stopping = False
        await self._send(type, id=id, **fields)
        return id

    async def stop(self) -> None:
        self.is_stopping = True
        await self._send("stop")

    async def decide(self, call_id: str, verdict: Decision, reason: str = "") -> None:
        self.chat.responded.add(call_id)
        await self._send("decision", toolCallId=call_id, verdict=verdict, reason=reason)

    async def answer(self, call_id: str, content: str | list[str]) -> None:
        self.chat.responded.add(call_id)
        await self._send("answer", toolCallId=call_id, content=content)

    async def _send(self, type: str, **fields: object) -> None:
        """Send a frame if the client is online.

        A lost frame does no harm: a rejoin sends messages again, and shows the calls that still wait.
        """
        if self.is_online:
            with suppress(ConnectionClosed):
                await self._socket.send(json.dumps({"type": type, **fields}))

    async def _read_frames(self) -> None:
        while True:
            try:
                self._apply(await self._receive())
            except ConnectionClosed as closed:
                await self._rejoin(closed.rcvd.code if closed.rcvd else None)

    async def _rejoin(self, close_code: int | None) -> None:
        if close_code == CloseCode.NORMAL_CLOSURE:
            self.chat.is_stored = False
            raise HalError("NOT_FOUND", "This chat was erased.")
        if close_code == CloseCode.MESSAGE_TOO_BIG:
            self._apply(f.Error("TOO_LARGE", "The message is too large for this server."))
            for id in list(self._outbox):
                self._apply(f.StreamEnd("rejected", message_id=id))
        self.is_online, self._must_resume = False, self.chat.is_stored
        self._changed.set()
        await asyncio.sleep(0.1)  # This avoids a tight loop if the server closes every socket at once.
        await AsyncRetrying(
            retry=retry_if_exception(lambda e: isinstance(e, HalError) and e.code == "SERVICE_UNAVAILABLE"),
            wait=wait_random_exponential(0.2, max=3),
            stop=stop_after_delay(RECONNECT_SECONDS),
            reraise=True,
        )(self._join)
        self.chat.notices.append(Notice("Reconnected."))
        for id, (type, fields) in list(self._outbox.items()):
            await self._send(type, id=id, **fields)
        if self.is_stopping:
            await self._send("stop")

    async def _join(self) -> None:
        url, token = self._address.url, self._address.token
        try:
            self._socket = await connect(
                f"{url}?{urlencode({'sessionId': self.session_id})}" if self.session_id else url,
                additional_headers={"Authorization": f"Bearer {token}"} if token else None,
                max_size=_MAX_FRAME_BYTES,
                close_timeout=1,
                proxy=None if urlsplit(url).hostname in _LOOPBACK else True,
            )
            try:
                await self._catch_up()
            except BaseException:
                await self._socket.close()
                raise
        except InvalidStatus as refusal:
            raise _refused(url, refusal.response.status_code) from None
        except (OSError, ValueError, WebSocketException) as error:
            cause = "Is the server running?" if isinstance(error, ConnectionError) else str(error)
            raise HalError("SERVICE_UNAVAILABLE", visible(f"Cannot reach {url}. {cause}".strip())) from None

    async def _catch_up(self) -> None:
        """Read the greeting and the history, then apply them in one step so that nobody sees half of them."""
        async with asyncio.timeout(_GREETING_SECONDS):
            greeting = await self._receive()
            if not isinstance(greeting, f.Connected):
                raise _not_understood()
            history = [await self._receive() for _ in range(greeting.entry_count or 0)]
            has_children = any(isinstance(frame, Upsert) and frame.entry.child for frame in history)
            rest = await self._until_pong() if has_children else []
        if self._must_resume and not greeting.resumed:
            self.chat.is_stored = False
            raise HalError("NOT_FOUND", f"The server has no chat {self.session_id!r} for this user.")
        agents = [greeting.agent or DEFAULT_AGENT] if history else [DEFAULT_AGENT, *greeting.agents]
        if self._agent not in (None, *agents):
            raise HalError(
                "INVALID_MESSAGE", visible(f"For this chat, --agent must be {' or '.join(agents)}.")
            )
        self.greeting, self.session_id, self.is_online = greeting, greeting.session_id, True
        for frame in greeting, *history:
            self._apply(frame)
        self.chat.finish_replay(greeting)
        for frame in rest:
            self._apply(frame)
        if not self.chat.is_busy:
            self.is_stopping = False

    async def _until_pong(self) -> list[Frame | None]:
        """Read the children's frames of a rejoin.

        The server does not count them, so a pong marks their end.
        """
        await self._socket.send(json.dumps({"type": "ping", "timestamp": 0}))
        frames: list[Frame | None] = []
        while not isinstance(frame := await self._receive(), f.Pong):
            frames.append(frame)
        return frames

    async def _receive(self) -> Frame | None:
        text = await self._socket.recv()
        try:
            return decode(text)
        except (msgspec.DecodeError, RecursionError):
            raise _not_understood() from None

    def _apply(self, frame: Frame | None) -> None:
        if frame is None:
            return
        try:
            self.chat.apply(frame)
        except (KeyError, msgspec.DecodeError):
            raise _not_understood() from None
        if isinstance(frame, f.StreamEnd):
            self._outbox.pop(frame.message_id or "", None)
            self.is_stopping = False
        self._changed.set()


def _refused(url: str, status: int) -> HalError:
    if status == 401:
        return HalError(
            "UNAUTHORIZED", "The server wants a valid token. Give the link that it printed, or set HAL_TOKEN."
        )
    if status == 429 or status >= 500:
        return HalError("SERVICE_UNAVAILABLE", f"The server cannot take a connection now (HTTP {status}).")
    return HalError("NOT_FOUND", visible(f"There is no chat at {url} (HTTP {status}). Check the path."))


def _not_understood() -> HalError:
    return HalError("INVALID_FORMAT", "The server sent something that this release of hal cannot read.")
