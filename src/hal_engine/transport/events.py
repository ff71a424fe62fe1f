"""A session's frames as server-sent events. An event's id is a position in the log."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from hal_engine.core import frames as f
from hal_engine.core.errors import HalError
from hal_engine.core.user import User
from hal_engine.orchestrator.feed import Feed
from hal_engine.orchestrator.watcher import Watcher
from hal_engine.transport.service import Service


class _Stream(EventSourceResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(TimeoutError):  # A client that has stopped reading is no fault of the server's.
            await super().__call__(scope, receive, send)


def event_stream(
    service: Service, request: Request, user: User, feed: Feed, after: int | None
) -> EventSourceResponse:
    """Without `after`, or with one that this log never had, it starts as a rejoining socket does."""
    service.gate.check_connections(user)
    position = after if after is not None and after <= feed.log.state.length else None

    watcher = Watcher(feed, position or 0)
    refusal: HalError | None = None

    async def guard() -> None:
        nonlocal refusal
        try:
            async for _ in service.gate.recheck(request, user):
                pass
            refusal = HalError("UNAUTHORIZED", "The credential is no longer valid.")
        except HalError as error:
            refusal = error
        watcher.wake()

    async def events() -> AsyncIterator[bytes]:
        try:
            with service.gate.connection(user), watcher:
                if position is None:
                    yield _encode(await service.greet(feed, watcher, resumed=True), watcher.position)
                while refusal is None:
                    frames, record = await watcher.next()
                    if frames:
                        yield _encode(frames, watcher.position if record else None)
            raise refusal
        except HalError as error:
            if error.code != "SERVICE_UNAVAILABLE":  # Then the client only needs to resume.
                yield _encode([f.Error.of(error)], None)

    return _Stream(
        events(),
        sep="\n",
        ping=service.settings.heartbeat_seconds,
        send_timeout=service.settings.send_timeout_seconds,
        data_sender_callable=guard,
    )


def _encode(frames: Sequence[f.Frame], position: int | None) -> bytes:
    """Only the last event has the id, so a client that is cut off among them gets them all again."""
    *first, last = (f"data: {f.encode_frame(frame)}\n\n" for frame in frames)
    return "".join((*first, "" if position is None else f"id: {position}\n", last)).encode()
