"""One client's place in a feed. It holds a position and no queue, so a slow client costs no memory."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple, Self

from hal_engine.core import frames as f
from hal_engine.core import records as r
from hal_engine.core.entries import Entry, ToolEntry, transcribe
from hal_engine.core.errors import HalError
from hal_engine.core.view import View, waiting_frame
from hal_engine.orchestrator.live.feed import MODEL, Feed
from hal_engine.orchestrator.storage.log import SessionLog

_BACKWARD_RECORDS = 256


class Update(NamedTuple):
    frames: list[f.TurnFrame]
    record: r.Record | None = None
    """The record that the frames show. None if they show drafts, progress or a child."""


@dataclass(frozen=True, slots=True)
class _Child:
    index: int
    watcher: "Watcher"
    hold: ExitStack


class Watcher:
    def __init__(self, feed: Feed, position: int = 0, on_wake: Callable[[], None] | None = None) -> None:
        self.position = position
        """How many of the log's records the client has been shown."""
        self.first_index = self._first_position = 0
        """A replay starts at this entry, whose turn starts at that position of the log."""
        self._feed, self._on_wake = feed, on_wake
        self._view = View()
        self._page: list[r.Record] = []
        self._progress: dict[str, str] = {}
        self._children: dict[r.Child, _Child] = {}
        """The children that are still running, each with a watcher of its own."""
        self._shown_children: set[r.Child] = set()
        self._waiter: asyncio.Future[None] | None = None
        self._has_changes = True
        self._send_delta: Callable[[f.EntryDelta], bool] | None = None

    def __enter__(self) -> Self:
        self._feed.watch(self._feed_changed)
        return self

    def __exit__(self, *exception: object) -> None:
        self._feed.unwatch(self._feed_changed)
        self._send_delta = None
        while self._children:
            self._children.popitem()[1].hold.close()

    @property
    def is_caught_up(self) -> bool:
        return self.position == self._feed.log.state.length

    @property
    def is_within_page(self) -> bool:
        """Whether the next record has been read already."""
        return bool(self._page)

    @property
    def is_waiting(self) -> bool:
        """Whether everything has been shown, and neither this session nor a child can go on until a person
        acts.
        """
        state = self._feed.log.state
        if not (self.is_caught_up and state.turn and state.is_waiting):
            return False
        return all(c in self._children and self._children[c].watcher.is_waiting for c in state.turn.children)

    def asked(self) -> Iterator[tuple[str, r.Parked]]:
        """Each call that waits for a person, with its tool's name. Those of children are included."""
        turn = self._feed.log.state.turn
        for call in turn.calls if turn else ():
            if call.parked and not call.parked.child_spec:
                yield call.request.name, call.parked
        for child in self._children.values():
            yield from child.watcher.asked()

    def wake(self) -> None:
        """Make `next` return, even with nothing to show."""
        self._has_changes = True
        if self._on_wake:
            self._on_wake()
        elif self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def offer_deltas_to(self, send: Callable[[f.EntryDelta], bool]) -> None:
        """While `next` waits and only a draft's text grows, give that text to `send` and let `next` wait on.

        Waking a task costs more than the frame does. If `send` returns False, `next` gives the text as usual.
        """
        self._send_delta = send

    def _feed_changed(self) -> None:
        feed, send = self._feed, self._send_delta
        is_idle = self._waiter is not None and not self._waiter.done() and self.is_caught_up
        is_only_text = feed.drafts and feed.progress == self._progress and not feed.is_closed
        if not (send and is_idle and is_only_text and self._view.offer_delta(feed.drafts[-1], send)):
            self.wake()

    async def skip_to_last(self, count: int) -> None:
        """Make `rejoin` leave out the turns before the one that holds the last `count` entries."""
        log = self._feed.log
        start = await _turn_start(log, log.state.length, log.state.entry_count - count)
        self._first_position, self.first_index = start

    async def earlier(self, count: int) -> AsyncIterator[list[f.TurnFrame]]:
        """The frames of at least `count` of the entries that were left out, the latest of those."""
        end = self._first_position
        start, index = await _turn_start(self._feed.log, end, self.first_index - count)
        async for page in self._replay(start, end, []):
            yield page
        self._first_position, self.first_index = start, index

    def rejoin(self) -> AsyncIterator[list[f.TurnFrame]]:
        """The frames of the session as it is now: each entry once, the waiting calls, and then the children.

        They come a page at a time, so a client that reads nothing holds only one page of a long chat.
        """
        state = self._feed.log.state
        self.position = state.length
        live: list[f.TurnFrame] = [
            *self._view.of_drafts(self._feed.drafts, whole=True),
            *map(waiting_frame, state.turn.asked if state.turn else ()),
        ]
        return self._replay(self._first_position, state.length, live)

    async def _replay(
        self, start: int, end: int, live: list[f.TurnFrame]
    ) -> AsyncIterator[list[f.TurnFrame]]:
        children: list[tuple[int, r.Child]] = []
        async for entries in entry_pages(self._feed.log, self.position, start, end):
            children += [(i, e.child) for i, e in entries.items() if isinstance(e, ToolEntry) and e.child]
            yield [f.EntryUpsert(i, entry) if entry else f.EntrySkip(i) for i, entry in entries.items()]
        yield live
        for index, child in children:
            yield await self._show_child(index, child)

    async def next(self) -> Update:
        """Wait for the next update. Raises HalError once the session is erased, or the engine stops."""
        while not self._is_ready:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        for child, watched in self._children.items():
            if watched.watcher._is_ready:
                return Update(await self._follow_child(child, watched))
        if not self.is_caught_up:
            return await self._next_record()
        state = self._feed.log.state
        if state.erased:
            raise self._feed.log.gone()
        if self._feed.is_closed:
            raise HalError("SERVICE_UNAVAILABLE", "The server is restarting. The turn goes on afterwards.")
        self._has_changes = False
        frames = list(self._view.of_drafts(self._feed.drafts))
        if self._feed.progress != self._progress:
            frames += self._progress_frames()
        for parked in state.turn.parked if state.turn and state.turn.calls else ():
            if parked.child_spec:  # The client may have resumed after the record that started the child.
                frames += await self._show_child(parked.index, parked.child_spec.child)
        return Update(frames)

    @property
    def _is_ready(self) -> bool:
        return (
            self._has_changes
            or not self.is_caught_up
            or (bool(self._children) and any(c.watcher._is_ready for c in self._children.values()))
        )

    async def _next_record(self) -> Update:
        if not self._page:
            self._page = [*reversed(await self._feed.log.read(self.position, self._feed.log.state.length))]
        record = self._page.pop()
        self.position += 1
        frames = list(self._view.of_record(record))
        if isinstance(record, r.ToolFinished) and record.child:
            frames = await self._remaining_frames(record.child) + frames
        if isinstance(record, r.Delivered | r.ToolFinished) and record.child:
            frames += await self._show_child(record.index, record.child)
        return Update(frames, record)

    async def _remaining_frames(self, child: r.Child) -> list[f.TurnFrame]:
        """The frames of a child that have not been shown yet.

        If it ran in another process, they could otherwise arrive after its report, when the turn's stream has
        ended.
        """
        frames: list[f.TurnFrame] = []
        if watched := self._children.get(child):
            await watched.watcher._feed.log.refresh()
            while child in self._children and watched.watcher._is_ready:
                frames += await self._follow_child(child, watched)
        return frames

    async def _show_child(self, index: int, child: r.Child) -> list[f.TurnFrame]:
        """Show a child as it is now, and follow it from there.

        Does nothing if it has not begun or is shown already.
        """
        if child in self._shown_children:
            return []
        with ExitStack() as hold:
            feed = hold.enter_context(self._feed.feeds.hold(child.session_id))
            await feed.log.refresh()
            if not feed.log.state.length or feed.log.is_damaged or feed.log.owner != self._feed.log.owner:
                return []
            self._shown_children.add(child)
            watcher = hold.enter_context(Watcher(feed, on_wake=self.wake))
            frames = [frame async for page in watcher.rejoin() for frame in page]
            if not watcher._is_finished:
                self._children[child] = _Child(index, watcher, hold.pop_all())
        return _child_frames(index, child, frames)

    async def _follow_child(self, child: r.Child, watched: _Child) -> list[f.TurnFrame]:
        frames = [] if watched.watcher._feed.log.state.erased else (await watched.watcher.next()).frames
        if watched.watcher._is_finished:
            self._children.pop(child).hold.close()
        return _child_frames(watched.index, child, frames)

    @property
    def _is_finished(self) -> bool:
        state = self._feed.log.state
        return state.erased or (self.is_caught_up and not state.turn and not self._children)

    def _progress_frames(self) -> Sequence[f.TurnFrame]:
        shown, self._progress = self._progress, dict(self._feed.progress)
        turn = self._feed.log.state.turn
        if MODEL in self._progress and MODEL not in shown and not self._feed.drafts:
            return [f.ModelRetrying()]
        return [
            f.ToolStatus(call.index, call.id, "running", progress=text)
            for call in (turn.calls if turn else ())
            if (text := self._progress.get(call.id))
            and text != shown.get(call.id)
            and call.status == "started"
        ]


def _child_frames(index: int, child: r.Child, frames: Sequence[f.TurnFrame]) -> list[f.TurnFrame]:
    return [f.ChildFrame(index, child.agent, child.turn_id, frame) for frame in frames]


async def _turn_start(log: SessionLog, end: int, index: int) -> tuple[int, int]:
    """The position and first index of the last turn that starts before `end`, and at or before this entry."""
    while end > 0 and index > 0:
        start, found = max(end - _BACKWARD_RECORDS, 0), None
        position = start
        async for page in log.pages(start, end):
            for record in page:
                if isinstance(record, r.Started) and record.index <= index:
                    found = position, record.index
                position += 1
        if found:
            return found
        end = start
    return 0, 0


async def entry_pages(
    log: SessionLog, length: int | None = None, start: int = 0, end: int | None = None
) -> AsyncIterator[dict[int, Entry | None]]:
    """The entries as of the log's first `length` records, by index and in order, a few turns at a time.

    With `start` and `end`, which are positions at which turns start, only the entries of the turns between.
    """
    length = log.state.length if length is None else length
    entries: dict[int, Entry | None] = {}
    async for page in log.pages(start, length if end is None else end):
        final: dict[int, Entry | None] = {}
        for record in page:
            if isinstance(record, r.Started):  # From here on, only amendments change the earlier entries.
                final.update(entries)
                entries = {}
            transcribe(entries, record)
        if final:
            yield await _amended(log, final, length)
    if entries:
        yield await _amended(log, entries, length)


async def _amended(log: SessionLog, entries: dict[int, Entry | None], length: int) -> dict[int, Entry | None]:
    """Apply what later turns changed in these entries, within the log's first `length` records."""
    for index in entries.keys() & log.state.amendments.keys():
        for position in log.state.amendments.get(index, ()):
            if position < length:
                transcribe(entries, (await log.read(position, position + 1))[0])
    return entries
