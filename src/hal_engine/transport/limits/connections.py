"""Limits the memory that a connection can tie up: input that the app has not seen, and unread output.

Most of these limits extend uvicorn's protocols, so they apply only when the engine runs its own server.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager, suppress
from sys import getsizeof
from typing import Any, NamedTuple

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame, Opcode
from websockets.protocol import State

from hal_engine.config.transport import RateLimitSettings
from hal_engine.core.errors import HalError
from hal_engine.diagnostics import current_subject
from hal_engine.transport.limits.admission import MAX_INLINE_BYTES, SILENCES_PER_INPUT, Admission, Hold

MAX_HEADER_BYTES = 64 * 1024
MAX_PIPELINED = 32
TOO_MANY_FRAMES = "Too many frames"
TOO_MANY_BYTES = "Too many bytes are under way at once"

_EXTENSION = "hal.meter"
_LINGER_SECONDS = 1
_STARTS_PER_PASS = 32
_LARGE_PIECE_BYTES = 64 * 1024
_DISCARD_PAUSE_SECONDS = 0.02
"""The pause after each read of input that is thrown away. The loop would otherwise read megabytes at once."""
_FREE_FRAGMENT_BYTES = 512
"""A fragment of at least this size does not count as a frame. Some clients cut a message into thousands."""
_HEADERS_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
)


class LimitedApp:
    """Wraps the app, to spread out a burst of requests and to bound the output that a user leaves unread."""

    def __init__(self, app: ASGIApp, limits: RateLimitSettings | None) -> None:
        self._app = app
        self._max_unread_bytes = limits and limits.max_pending_bytes // 4
        """A quarter of the allowance, because unread output is in memory about four times over.

        It is held as a record, as frames and as bytes.
        """
        self._starting = asyncio.Semaphore(_STARTS_PER_PASS)
        self._unread: dict[str, dict[asyncio.Timeout, int]] = {}
        """The size of each large piece that waits for its client to read it, by owner and oldest first."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Files are exempt: their pieces are small enough, and a page may load a hundred images at once.
        is_file = False

        async def send_and_drain(owner: str, size: int, message: Message) -> None:
            async with self._counted_as_unread(owner, size):
                await send(message)
                if scope["type"] == "websocket":
                    await scope["extensions"][_EXTENSION]["protocol"].writable.wait()
                else:  # An empty piece waits until the client has read most of the last one.
                    await send({**message, "body": b""})

        def send_within_limit(message: Message) -> Awaitable[None]:
            nonlocal is_file
            if message["type"] == "http.response.start":
                is_file = b"content-length" in dict(message.get("headers", ()))
            size = _piece_bytes(message)
            if size >= _LARGE_PIECE_BYTES and not is_file and (owner := current_subject().get("owner")):
                return send_and_drain(owner, size, message)
            return send(message)

        # Only a few requests start in each pass of the loop, so that a burst stalls no stream.
        async with self._starting:
            await asyncio.sleep(0)
        await self._app(scope, receive, send_within_limit if self._max_unread_bytes else send)

    @asynccontextmanager
    async def _counted_as_unread(self, owner: str, size: int) -> AsyncIterator[None]:
        """Count `size` bytes as unread by the user until the block ends.

        If that passes the limit, the user's connections that have waited longest time out at once.
        """
        assert self._max_unread_bytes
        unread = self._unread.setdefault(owner, {})
        while unread and sum(unread.values()) + size > self._max_unread_bytes:
            oldest = next(iter(unread))
            del unread[oldest]
            oldest.reschedule(0)
        async with asyncio.timeout(None) as deadline:
            unread[deadline] = size
            try:
                yield
            finally:
                if unread.pop(deadline, None) and not unread:
                    del self._unread[owner]


def _piece_bytes(message: Message) -> int:
    """Return the size of a WebSocket frame, or of one piece of a streamed response.

    A response that is sent whole is not counted, because it never waits for its reader.
    """
    return len(message.get("body", b"")) if message.get("more_body") else getsizeof(message.get("text"))


class LimitedHttp(HttpToolsProtocol):
    """Uvicorn's HTTP protocol, with limits on headers, on pipelining and on bodies that nobody reads."""

    waiting_since: float | None = None
    """The time since which the connection has had no request for the app, or None while it has one."""
    _unparsed_bytes = 0
    _is_in_body = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.waiting_since = time.monotonic()

    def data_received(self, data: bytes) -> None:
        # The parser does not show an unfinished header, so count the bytes since it last made progress.
        self._unparsed_bytes += len(data)
        super().data_received(data)
        if self._unparsed_bytes > MAX_HEADER_BYTES:
            self._refuse_headers()
        elif self._is_in_body and self.cycle.response_complete and not self.transport.is_closing():
            self.flow.pause_reading()
            self.loop.call_later(_DISCARD_PAUSE_SECONDS, self._resume_reading)

    def on_headers_complete(self) -> None:
        self._unparsed_bytes = 0
        if len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers) > MAX_HEADER_BYTES:
            self._refuse_headers()
        elif len(self.pipeline) >= MAX_PIPELINED:
            self.transport.abort()
        if self.transport.is_closing():
            raise ConnectionAbortedError  # This stops the parser.
        self.waiting_since = None
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes, self._is_in_body = 0, self.cycle is not None
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_in_body = False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self.waiting_since = time.monotonic()
            self.cycle.body.clear()  # This frees the body of a refused request.
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        if not self.transport.is_closing():
            super().send_400_response(msg)

    def _resume_reading(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _refuse_headers(self) -> None:
        if not self.transport.is_closing():
            self.transport.write(_HEADERS_TOO_LARGE)
            self.transport.close()


class _Meter(NamedTuple):
    """The user to whom a socket's input is charged, and the memory that it holds now."""

    admission: Admission
    owner: str
    hold: Hold


class LimitedWebSocket(WebSocketsSansIOProtocol):
    """Charges a socket's user for frames as they arrive, and for messages that the app has not taken yet."""

    _unfinished_since: float | None = None
    """The time at which the message that is now arriving began, or None between messages."""
    _grew_at = 0.0
    _meter: _Meter | None = None
    _fragment_bytes = _unfinished_bytes = _queued_bytes = 0
    _is_refused = False

    def charge_to(self, admission: Admission, owner: str) -> None:
        """Start to charge this socket's input to `owner`."""
        self._meter = _Meter(admission, owner, admission.hold(owner))

    def send_at_once(self, texts: Sequence[bytes]) -> bool:
        """Send small text frames in one write, past every ASGI layer. False means that none was sent.

        This never waits, so it needs no deadline. The caller then sends them the usual way, which may.
        """
        is_open = self.conn.state is State.OPEN and not (self.close_sent or self.transport.is_closing())
        if not (is_open and self.writable.is_set()) or sum(map(len, texts)) >= _LARGE_PIECE_BYTES:
            return False
        self.transport.write(b"".join(map(_text_frame, texts)))
        return True

    def handle_connect(self, event: Any) -> None:
        super().handle_connect(event)
        if hasattr(self, "scope"):
            self.scope["extensions"][_EXTENSION] = {"protocol": self}

    def data_received(self, data: bytes) -> None:
        if not self.handshake_initiated:
            super().data_received(data)
            return
        if not self.handshake_complete:  # A client must wait for the answer to its handshake.
            self.transport.abort()
            return
        if self._is_refused:
            self.transport.pause_reading()
            self.loop.call_later(_DISCARD_PAUSE_SECONDS, self._resume_reading)
            return
        # The data is parsed in slices, because one read may hold tens of thousands of frames.
        for start in range(0, len(data), MAX_INLINE_BYTES):
            if self._is_refused or self.transport.is_closing():
                return
            if not self._has_frames_left(0):
                self.refuse(TOO_MANY_FRAMES)
                return
            super().data_received(data[start : start + MAX_INLINE_BYTES])
        self._charge_for_bytes()
        if self._meter and self._unfinished_bytes > MAX_INLINE_BYTES and self.transport.is_reading():
            # A large message is unmasked and decoded in one step, so a user's sockets take turns to read.
            self.transport.pause_reading()
            self._meter.admission.call_in_turn(self._meter.owner, self._resume_reading)

    def handle_events(self) -> None:
        frames = [event for event in self.conn.events if isinstance(event, Frame)]
        if frames and not self._has_frames_left(sum(not _is_free(frame) for frame in frames)):
            self.refuse(TOO_MANY_FRAMES)
            return
        super().handle_events()
        if frames:
            frames[-1].data = b""  # The parser keeps its last frame for as long as the socket is idle.

    def handle_text(self, event: Frame) -> None:
        self._fragment_bytes = len(event.data)
        super().handle_text(event)

    def handle_bytes(self, event: Frame) -> None:
        self._fragment_bytes = len(event.data)
        super().handle_bytes(event)

    def handle_cont(self, event: Frame) -> None:
        self._fragment_bytes += len(event.data)
        super().handle_cont(event)

    def send_receive_event_to_app(self) -> None:
        # Once it is decoded, a text with a single emoji takes four bytes for every character.
        is_wide = self.curr_msg_data_type == "text" and not all(piece.isascii() for piece in self.frames)
        self._queued_bytes += self._fragment_bytes * (4 if is_wide else 1)
        self._fragment_bytes, self._unfinished_since = 0, None
        self._charge_for_bytes()
        if not self._is_refused:
            super().send_receive_event_to_app()

    async def receive(self) -> Any:
        message = await super().receive()
        if self.queue.empty():
            self._queued_bytes, self._grew_at = 0, time.monotonic()  # Reading was paused until now.
            self._charge_for_bytes()
        return message

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._drop_input()

    def on_task_complete(self, task: asyncio.Task[None]) -> None:
        super().on_task_complete(task)
        # Nobody is charged for unread messages now, and only a full garbage collection would free them.
        while not self.queue.empty():
            self.queue.get_nowait()
        del self.scope["extensions"][_EXTENSION]  # This cycle would keep the whole scope alive.

    def keepalive_timeout(self) -> None:
        """Give a slow upload more time, because a client cannot answer a ping in the middle of a frame."""
        if self._unfinished_since and self.ping_timeout:
            self.pong_timer = self.loop.call_later(self.ping_timeout, self.keepalive_timeout)
        else:
            super().keepalive_timeout()

    def refuse_if_late(self, now: float, silence_seconds: float) -> None:
        """Close the socket if a message has paused for `silence_seconds`, or has taken too long in all."""
        if self._unfinished_since and not self.read_paused:
            end = self._unfinished_since + silence_seconds * SILENCES_PER_INPUT
            if now > min(self._grew_at + silence_seconds, end):
                self.refuse("The frame did not arrive in time")

    def refuse(self, reason: str) -> None:
        """Close the socket with code 1008.

        Input is read and discarded for a moment longer, since a TCP reset would lose the close frame.
        """
        if self._is_refused:
            return
        self.stop_keepalive()
        self.conn.fail(1008, reason)
        with suppress(RuntimeError):  # The connection has closed meanwhile.
            self.transport.write(b"".join(self.conn.data_to_send()))
            self.transport.resume_reading()
        self.close_sent, self.read_paused = True, False
        self.close_timer = self.close_timer or self.loop.call_later(_LINGER_SECONDS, self.transport.abort)
        self.queue.put_nowait({"type": "websocket.disconnect", "code": 1008})
        self._drop_input()

    def _resume_reading(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def _has_frames_left(self, count: int) -> bool:
        """Count frames against the user's rate. A socket on a host's own route has no meter, and passes."""
        return self._meter is None or self._meter.admission.count_frames(self._meter.owner, count)

    def _charge_for_bytes(self) -> None:
        """Charge the user for the input that is buffered, and close the socket if they have no room."""
        if self._is_refused or self._meter is None:
            return
        unfinished = len(self.conn.reader.buffer) + self._fragment_bytes
        if unfinished != self._unfinished_bytes:
            self._unfinished_bytes, self._grew_at = unfinished, time.monotonic()
        self._unfinished_since = (self._unfinished_since or time.monotonic()) if unfinished else None
        try:
            # A few small frames are free, so that an upload in one tab does not close the user's others.
            self._meter.hold.resize(max(unfinished + self._queued_bytes - MAX_INLINE_BYTES, 0))
        except HalError:
            self.refuse(TOO_MANY_BYTES)

    def _drop_input(self) -> None:
        self._is_refused, self._unfinished_since, self.frames = True, None, []
        self.conn.reader.discard()
        if self._meter:
            self._meter.hold.resize(0)


def _text_frame(text: bytes) -> bytes:
    """A server's frame of under 64 KB, as in RFC 6455, section 5.2. The library takes ten calls for one."""
    size = len(text)
    return b"\x81%c%b" % (size, text) if size < 126 else b"\x81\x7e%b%b" % (size.to_bytes(2), text)


def _is_free(frame: Frame) -> bool:
    """Whether a frame is a large fragment, which does not count against the rate of frames."""
    return frame.opcode is Opcode.CONT and len(frame.data) >= _FREE_FRAGMENT_BYTES


def own_protocol(scope: Scope) -> LimitedWebSocket | None:
    """The protocol behind a socket, or None if the engine is not running its own server."""
    extension = scope.get("extensions", {}).get(_EXTENSION)
    return extension["protocol"] if extension else None
