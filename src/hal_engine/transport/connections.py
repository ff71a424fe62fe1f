"""Limits on what a connection can make the server hold before the app has seen a request or a frame.

They extend uvicorn's protocols, so they apply only when the engine serves itself.
"""

import asyncio
import time
from contextlib import suppress
from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame

from hal_engine.core.errors import HalError
from hal_engine.transport.admission import MAX_INLINE_BYTES, Admission, Hold

MAX_HEADER_BYTES = 64 * 1024
MAX_PIPELINED = 32
TOO_MANY_FRAMES = "Too many frames"
TOO_MANY_BYTES = "Too many bytes are under way at once"

_EXTENSION = "hal.meter"
_LINGER_SECONDS = 1
_HEADERS_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
)


class LimitedHttp(HttpToolsProtocol):
    waiting_since: float | None = None
    """Since when the connection has had no request for the app to work on."""
    _unparsed_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.waiting_since = time.monotonic()

    def data_received(self, data: bytes) -> None:
        # The parser keeps an unfinished header to itself, so count what it takes without getting further.
        self._unparsed_bytes += len(data)
        super().data_received(data)
        if self._unparsed_bytes > MAX_HEADER_BYTES:
            self._refuse_headers()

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
        self._unparsed_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self.waiting_since = time.monotonic()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        if not self.transport.is_closing():
            super().send_400_response(msg)

    def _refuse_headers(self) -> None:
        if not self.transport.is_closing():
            self.transport.write(_HEADERS_TOO_LARGE)
            self.transport.close()


class LimitedWebSocket(WebSocketsSansIOProtocol):
    """Charges a socket's user for frames as they arrive, and for messages that the app has not taken yet."""

    _unfinished_since: float | None = None
    """Since when a message has been arriving."""
    _meter: tuple[Admission, str, Hold] | None = None
    _fragment_bytes = _queued_bytes = 0
    _is_refused = False

    def charge_to(self, admission: Admission, owner: str) -> None:
        self._meter = admission, owner, admission.hold(owner)

    def handle_connect(self, event: Any) -> None:
        super().handle_connect(event)
        if hasattr(self, "scope"):
            self.scope["extensions"][_EXTENSION] = {"protocol": self}

    def data_received(self, data: bytes) -> None:
        if not self.handshake_initiated:
            return super().data_received(data)
        if self._meter is None:  # A client must wait for the answer to its handshake.
            return self.transport.abort()
        # In slices, because one read may hold tens of thousands of frames.
        for start in range(0, len(data), MAX_INLINE_BYTES):
            if self._is_refused or self.transport.is_closing():
                return None
            super().data_received(data[start : start + MAX_INLINE_BYTES])
        self._charge_for_bytes()

    def handle_events(self) -> None:
        frames = len(self.conn.events)
        if frames and self._meter and not self._meter[0].count_frames(self._meter[1], frames):
            return self.refuse(TOO_MANY_FRAMES)
        super().handle_events()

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
        self._queued_bytes += self._fragment_bytes
        self._fragment_bytes, self._unfinished_since = 0, None
        super().send_receive_event_to_app()

    async def receive(self) -> Any:
        message = await super().receive()
        if self.queue.empty():
            self._queued_bytes = 0
            self._charge_for_bytes()
        return message

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._drop_input()

    def refuse_if_unfinished_since(self, moment: float) -> None:
        if self._unfinished_since and self._unfinished_since < moment:
            self.refuse("The frame did not arrive in time")

    def refuse(self, reason: str) -> None:
        """Close with 1008. Input is discarded for a moment, since a reset would lose the close frame."""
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

    def _charge_for_bytes(self) -> None:
        if self._is_refused or self._meter is None:
            return
        unfinished = len(self.conn.reader.buffer) + self._fragment_bytes
        self._unfinished_since = (self._unfinished_since or time.monotonic()) if unfinished else None
        try:
            # A few small frames are free, so that an upload in one tab does not close the user's others.
            self._meter[2].resize(max(unfinished + self._queued_bytes - MAX_INLINE_BYTES, 0))
        except HalError:
            self.refuse(TOO_MANY_BYTES)

    def _drop_input(self) -> None:
        self._is_refused, self._unfinished_since, self.frames = True, None, []
        self.conn.reader.discard()
        if self._meter:
            self._meter[2].resize(0)


def meter_socket(scope: Scope, admission: Admission, owner: str) -> bool:
    """Charge a socket's input to its user. False under a server that does not let the app do that."""
    if extension := scope.get("extensions", {}).get(_EXTENSION):
        extension["protocol"].charge_to(admission, owner)
    return bool(extension)
