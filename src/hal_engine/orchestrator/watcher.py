"""One client's place in a feed. It holds a position and no queue, so a slow client costs no memory."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple, Self

from hal_engine.core import frames as f
from hal_engine.core import records as r
from hal_engine.core.entries import Entry, transcribe
from hal_engine.core.errors import HalError
from hal_engine.core.view import View, waiting_frame
from hal_engine.orchestrator.feed import Feed
from hal_engine.orchestrator.log import SessionLog, not_found, unavailable


class Update(NamedTuple):
    frames: list[f.TurnFrame]
    record: r.Record | None = None
    """The record that the frames show. None if they show drafts or progress."""


class Watcher:
    def __init__(self, feed: Feed, position: int = 0) -> None:
        self.position = position
        """How many of the log's records the client has been shown."""
        self._feed = feed
        self._view = View()
        self._page: list[r.Record] = []
        self._progress: dict[str, str] = {}
        self._waiter: asyncio.Future[None] | None = None
        self._has_news = True

    def __enter__(self) -> Self:
        self._feed.watchers.add(self.wake)
        return self

    def __exit__(self, *exception: object) -> None:
        self._feed.watchers.discard(self.wake)

    @property
    def is_caught_up(self) -> bool:
        return self.position == self._feed.log.state.length

    def wake(self) -> None:
        """Make `next` return, even with nothing to show."""
        self._has_news = True
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def rejoin(self) -> list[f.TurnFrame]:
        """The session as it stands: each entry once, and whatever waits for the user."""
        entries = await read_entries(self._feed.log)
        state = self._feed.log.state
        self.position = state.length
        return [
            *(
                f.EntryUpsert(index, entry) if entry else f.EntrySkip(index)
                for index, entry in entries.items()
            ),
            *self._view.of_drafts(self._feed.drafts, whole=True),
            *map(waiting_frame, state.turn.parked if state.turn else ()),
        ]

    async def next(self) -> Update:
        """Wait for news. Raises a NOT_FOUND error once the session is erased, and another at shutdown."""
        while self.is_caught_up and not self._has_news:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if not self.is_caught_up:
            if not self._page:
                self._page = [*reversed(await self._feed.log.read(self.position))]
            record = self._page.pop()
            self.position += 1
            return Update(list(self._view.of_record(record)), record)
        if self._feed.log.state.erased:
            raise unavailable() if self._feed.log.is_lost else not_found()
        if self._feed.is_closed:
            raise HalError("SERVICE_UNAVAILABLE", "The server is restarting. The turn goes on afterwards.")
        self._has_news = False
        frames = list(self._view.of_drafts(self._feed.drafts))
        if self._feed.progress != self._progress:
            frames += self._progress_frames()
        return Update(frames)

    def _progress_frames(self) -> Sequence[f.TurnFrame]:
        shown, self._progress = self._progress, dict(self._feed.progress)
        turn = self._feed.log.state.turn
        return [
            f.ToolStatus(call.index, call.id, "running", progress=text)
            for call in (turn.calls if turn else ())
            if (text := self._progress.get(call.id))
            and text != shown.get(call.id)
            and call.status == "started"
        ]


async def read_entries(log: SessionLog) -> dict[int, Entry | None]:
    """Every stored entry by index, as of the log's state at the moment that this returns."""
    entries: dict[int, Entry | None] = {}
    async for record in log.replay():
        transcribe(entries, record)
    return entries
