"""A session as it is now: its log, plus the drafts and progress that are never stored."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property

from hal_engine.core import records as r
from hal_engine.core.errors import HalError
from hal_engine.core.state import State
from hal_engine.core.view import Draft, DraftPiece
from hal_engine.core.window import history_bytes
from hal_engine.orchestrator.live.delta_window import DeltaWindow
from hal_engine.orchestrator.storage.files import Files
from hal_engine.orchestrator.storage.log import SessionLog, Storage

MAX_PROGRESS_CHARS = 1_000
MODEL = "model"
"""The key in `Feed.progress` that is there while a model call is being retried."""

Observer = Callable[["Feed", State, Sequence[r.Record], bool], None]
"""Is called with a feed, its state before some records, those records, and whether this process wrote them.
"""


class Feed:
    def __init__(self, feeds: "Feeds", session_id: str) -> None:
        self.feeds, self.id = feeds, session_id
        self.log = SessionLog(feeds.storage, session_id, self._log_changed)
        self.files = Files(self.log)
        self._drafts: list[Draft] = []
        self._progress: dict[str, str] = {}
        self._claims: set[int] = set()
        self._closing: dict[str, asyncio.Event] = {}
        self._listeners: set[Callable[[], None]] = set()
        self._watchers: set[Callable[[], None]] = set()
        self._is_closed = False

    @property
    def drafts(self) -> Sequence[Draft]:
        """What the running model call has written. The first draft's index follows the log's entries."""
        return self._drafts

    @property
    def progress(self) -> Mapping[str, str]:
        """The latest line of progress of each running tool call, by the call's id."""
        return self._progress

    @cached_property
    def history_bytes(self) -> int:
        """The size of the history. It is measured once, and only if the owner opens another session."""
        return history_bytes(self.log.state.history)

    def show_drafts(self, claim: int, drafts: Sequence[Draft]) -> None:
        """Show a runner's drafts, unless it has lost its claim."""
        if self.log.state.held_by(claim):
            self._drafts = list(drafts)

    def show_progress(self, call_id: str, text: str) -> None:
        redactor = self.feeds.storage.redactor
        self._progress[call_id] = (redactor.hide_or_withhold(text) if redactor else text)[:MAX_PROGRESS_CHARS]
        self.wake_watchers_soon()

    def show_retrying(self) -> None:
        self.show_progress(MODEL, "retrying")

    def show_relayed(self, claim: int, pieces: Sequence[DraftPiece], progress: dict[str, str]) -> None:
        """Show what a runner in another process sent, as far as it continues what this process has."""
        state = self.log.state
        if not state.held_by(claim) or claim in self._claims:
            return
        for number, piece in enumerate(pieces):
            is_new = number == len(self._drafts)
            draft = Draft(claim, piece.index, piece.role, piece.at) if is_new else self._drafts[number]
            if piece.index != state.entry_count + number or piece.offset > draft.length:
                break
            draft.write(piece.text[draft.length - piece.offset :])
            if is_new:
                self._drafts.append(draft)
        self._progress = progress
        self._wake_watchers()

    def wake_watchers_soon(self) -> None:
        """Report a change of a draft or of progress.

        The first goes out at once, and later ones in batches.
        """
        self.feeds.window.request(self._wake_watchers)

    @property
    def is_running_here(self) -> bool:
        """Whether this process runs the session's turn.

        If so, an expired lease is renewed, not taken over.
        """
        claim = self.log.state.claim
        return claim is not None and claim.number in self._claims

    def runner_started(self, claim: int) -> None:
        self._claims.add(claim)
        self.feeds.retain(self)

    def runner_ended(self, claim: int) -> None:
        self._claims.discard(claim)
        self.feeds.release(self)

    @contextmanager
    def closing(self, turn_id: str) -> Iterator[None]:
        """Hold this during the write that may end a turn, and during the hooks that follow it."""
        closed = self._closing[turn_id] = asyncio.Event()
        try:
            yield
        finally:
            self._closing.pop(turn_id, None)
            closed.set()

    async def wait_until_closed(self, turn_id: str) -> None:
        """Wait for the last hooks of a turn that has ended, if they run in this process."""
        if closed := self._closing.get(turn_id):
            await closed.wait()

    @contextmanager
    def listening(self, listener: Callable[[], None]) -> Iterator[None]:
        """Call `listener` whenever the log grows."""
        self._listeners.add(listener)
        try:
            yield
        finally:
            self._listeners.discard(listener)

    def watch(self, watcher: Callable[[], None]) -> None:
        """Call `watcher` whenever anything changes. For drafts it is called at most once in each window."""
        self._watchers.add(watcher)

    def unwatch(self, watcher: Callable[[], None]) -> None:
        self._watchers.discard(watcher)

    @property
    def is_closed(self) -> bool:
        return self._is_closed

    def close(self) -> None:
        """The engine is stopping. Watchers get what is stored, and then an error."""
        self._is_closed = True
        self._wake_watchers()

    def _log_changed(self, before: State, records: Sequence[r.Record], written_here: bool) -> None:
        state = self.log.state
        if self._drafts and not (
            state.held_by(self._drafts[0].claim) and self._drafts[0].index == state.entry_count
        ):
            self._drafts = []
        if self._progress:
            running = {
                call.id for call in (state.turn.calls if state.turn else ()) if call.status == "started"
            }
            if not any(isinstance(record, r.Replied | r.Finished) for record in records):
                running.add(MODEL)
            self._progress = {id: text for id, text in self._progress.items() if id in running}
        if not self._drafts:
            self.feeds.window.forget(self._wake_watchers)
        for listener in self._listeners:
            listener()
        self._wake_watchers()
        self.feeds.changed(self, before, records, written_here)

    def _wake_watchers(self) -> None:
        for watcher in self._watchers:
            watcher()


class Feeds:
    """Keeps one feed for each session that something in this process holds."""

    def __init__(self, storage: Storage, window: float, observer: Observer) -> None:
        self.storage, self.window = storage, DeltaWindow(window)
        self._observer = observer
        self._held: dict[str, Feed] = {}
        self._open: dict[str, Feed] = {}
        self._busy: set[Feed] = set()
        self._holders = Counter[Feed]()
        self._loaded: dict[str, set[Feed]] = {}
        """For each owner, those of their open feeds that were loaded with a history."""

    @property
    def open(self) -> Mapping[str, Feed]:
        """The feeds to keep up to date.

        One that still waits to be loaded is left out, since a refresh would load it.
        """
        return self._open

    def busy(self) -> set[Feed]:
        """The feeds that have a turn, so that no periodic job has to look at every idle socket."""
        return set(self._busy)

    @contextmanager
    def hold(self, session_id: str) -> Iterator[Feed]:
        feed = self._held.get(session_id)
        if feed is None or feed.log.is_stale or feed.log.is_damaged:
            feed = self._held[session_id] = self._open[session_id] = Feed(self, session_id)
        self.retain(feed)
        try:
            yield feed
        finally:
            self.release(feed)

    async def load(self, feed: Feed, owner: str, max_bytes: int) -> None:
        """Load a session for a user.

        Raises HalError if their open sessions already hold `max_bytes` of history.
        """
        if not feed.log.state.length:
            self._open.pop(feed.id, None)
        async with self.storage.shares.of(owner).reading_page():
            others = self._loaded.get(owner, ())
            if feed.log.owner is None and sum(other.history_bytes for other in others) >= max_bytes:
                raise HalError(
                    "TOO_MANY_REQUESTS",
                    "You have too many long chats open at once. Close some.",
                    retry_after=5,
                )
            self._keep_up_to_date(feed)
            await feed.log.refresh()
        if feed.log.owner and feed.log.state.history:
            self._loaded.setdefault(feed.log.owner, set()).add(feed)

    def retain(self, feed: Feed) -> None:
        self._holders[feed] += 1

    def release(self, feed: Feed) -> None:
        self._holders[feed] -= 1
        if self._holders[feed]:
            return
        del self._holders[feed]
        self._busy.discard(feed)
        if self._held.get(feed.id) is feed:
            del self._held[feed.id]
            feed.log.set_aside()
            self._open.pop(feed.id, None)
        if (owner := feed.log.owner) in self._loaded:
            self._loaded[owner].discard(feed)
            if not self._loaded[owner]:
                del self._loaded[owner]

    def changed(self, feed: Feed, before: State, records: Sequence[r.Record], written_here: bool) -> None:
        self._keep_up_to_date(feed)
        if feed.log.state.turn and feed in self._holders:
            self._busy.add(feed)
        else:
            self._busy.discard(feed)
        self._observer(feed, before, records, written_here)

    def _keep_up_to_date(self, feed: Feed) -> None:
        if self._held.get(feed.id) is feed:
            self._open[feed.id] = feed
