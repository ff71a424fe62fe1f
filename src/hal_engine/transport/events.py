"""A session's frames as server-sent events. An event's id is a position in the log."""

from collections.abc import AsyncGenerator, Sequence

from hal_engine.core import frames as f
from hal_engine.core.errors import HalError
from hal_engine.orchestrator.feed import Feed
from hal_engine.orchestrator.watcher import Watcher
from hal_engine.transport.streaming import EventStream
from hal_engine.transport.visit import Visit


def event_stream(visit: Visit, feed: Feed, after: int | None) -> EventStream:
    """Without `after`, or with one that this log never had, it starts as a rejoining socket does."""
    position = after if after is not None and after <= feed.log.state.length else None

    async def events() -> AsyncGenerator[bytes, None]:
        with Watcher(feed, position or 0) as watcher:
            if position is None:
                # Only the replay's last event has an id, so each page waits until the next is known.
                last: Sequence[f.Frame] = ()
                async for page in visit.service.greet(feed, watcher, resumed=True):
                    if page and last:
                        yield _encode(last, None)
                    last = page or last
                yield _encode(last, watcher.position)
            while True:
                frames, record = await watcher.next()
                if frames:
                    yield _encode(frames, watcher.position if record else None)

    return EventStream(visit, events(), _ending)


def _ending(error: HalError) -> bytes:
    """A client whose server is away needs no error: it only has to resume."""
    return b"" if error.code == "SERVICE_UNAVAILABLE" else _encode([f.Error.of(error)], None)


def _encode(frames: Sequence[f.Frame], position: int | None) -> bytes:
    """Only the last event has the id, so a client that is cut off among them gets them all again."""
    *first, last = (f"data: {f.encode_frame(frame)}\n\n" for frame in frames)
    return "".join((*first, "" if position is None else f"id: {position}\n", last)).encode()
