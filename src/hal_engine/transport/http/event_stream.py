"""Sends server-sent events, under the limits that apply to every long-lived connection."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from functools import partial

import msgspec
from sse_starlette import EventSourceResponse
from starlette.types import Receive, Scope, Send

from hal_engine.core import frames as f
from hal_engine.core.errors import HalError
from hal_engine.core.user import User
from hal_engine.orchestrator.sessions import OpenSession
from hal_engine.transport.http.request import AuthenticatedRequest
from hal_engine.transport.origins import Origins

DONE = b"data: [DONE]\n\n"
"""The last event of a stream in OpenAI's protocol and in the AI SDK's."""


def event(data: object) -> bytes:
    """Encode one event whose data is JSON."""
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


class EventStream(EventSourceResponse):
    """Sends encoded `events`, with heartbeats, until they end or the client leaves or stops reading.

    The stream takes one of the user's connection slots, and raises HalError if none is free, so a route that
    starts a turn calls `gate.check_connections` first. If `events` raises HalError or the credential expires,
    the stream ends with the bytes that `ending` returns for the error. `events` is closed however the stream
    ends.
    """

    def __init__(
        self,
        request: AuthenticatedRequest,
        events: AsyncGenerator[bytes, None],
        ending: Callable[[HalError], bytes],
        may_go_on: Callable[[User], bool] = lambda user: True,
    ) -> None:
        """`may_go_on` gets the user from each later check of the credential, whose scopes may be fewer."""
        self._may_go_on = may_go_on
        self._gate, self._raw, self._user = request.service.gate, request.raw, request.user
        self._gate.check_connections(self._user)
        self._refusal: HalError | None = None
        self._wait: asyncio.Timeout | None = None
        self._body = self._guarded(events, ending)
        super().__init__(
            self._body,
            sep="\n",
            ping=request.service.settings.heartbeat_seconds,
            send_timeout=request.service.settings.send_timeout_seconds,
            data_sender_callable=self._recheck,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(TimeoutError):  # A client that has stopped reading is no fault of the server's.
            async with aclosing(self._body):
                await super().__call__(scope, receive, send)

    async def _guarded(
        self, events: AsyncGenerator[bytes, None], ending: Callable[[HalError], bytes]
    ) -> AsyncGenerator[bytes, None]:
        """Yield the events while holding a connection slot, and turn a HalError into the last event."""
        try:
            with self._gate.connection(self._user, "stream"):
                async with aclosing(events):
                    while (data := await self._next(events)) is not None:
                        yield data
        except HalError as error:
            yield ending(error)

    async def _next(self, events: AsyncGenerator[bytes, None]) -> bytes | None:
        """Wait for the next event, or return None at the end. `_recheck` can interrupt the wait."""
        if self._refusal:
            raise self._refusal
        try:
            async with asyncio.timeout(None) as self._wait:
                return await anext(events, None)
        except TimeoutError as error:
            raise self._refusal or error from None
        finally:
            self._wait = None

    async def _recheck(self) -> None:
        """Check the credential periodically, and end the stream once a check fails."""
        try:
            async for user in self._gate.recheck(self._raw, self._user):
                if not self._may_go_on(user):
                    break
            self._refusal = HalError("UNAUTHORIZED", "The credential is no longer valid.")
        except HalError as error:
            self._refusal = error
        if self._wait:
            self._wait.reschedule(0)


def event_stream(
    request: AuthenticatedRequest,
    session: OpenSession,
    after: int | None,
    may_go_on: Callable[[User], bool] = lambda user: True,
) -> EventStream:
    """Stream a session's frames from the log position `after`.

    Without `after`, or with a position that the log never had, the stream starts by replaying the session, as
    a socket that rejoins does.
    """
    position = after if after is not None and after <= session.state.length else None
    origins = Origins(session) if request.raw.query_params.get("origins") in ("1", "true") else None
    encode = partial(encode_events, encode=origins.encode) if origins else encode_events

    async def events() -> AsyncGenerator[bytes, None]:
        with session.watcher(position or 0) as watcher:
            if position is None:
                # Only the replay's last event has an id, so each page waits until the next is known.
                last: Sequence[f.Frame] = ()
                async for page in request.service.greet(session, watcher, resumed=True):
                    if page and last:
                        yield encode(last, None)
                    last = page or last
                yield encode(last, watcher.position)
            if origins:
                await origins.start_at(watcher.position)
            while True:
                frames, record = await watcher.next()
                if origins:
                    origins.follow(record)
                if frames:
                    yield encode(frames, watcher.position if record else None)

    return EventStream(request, events(), error_event, may_go_on)


def error_event(error: HalError) -> bytes:
    """Encode the error that ends a stream. A client needs none when the server is away: it just resumes."""
    return b"" if error.code == "SERVICE_UNAVAILABLE" else encode_events([f.Error.of(error)], None)


def encode_events(
    frames: Sequence[f.Frame], position: int | None, encode: Callable[[f.Frame], bytes] = f.encode_frame
) -> bytes:
    """Encode frames as events. Only the last has the id, so a client that is cut off gets them all again."""
    *first, last = (b"data: %b\n\n" % encode(frame) for frame in frames)
    return b"".join((*first, b"" if position is None else b"id: %d\n" % position, last))
