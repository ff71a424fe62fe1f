"""A session as it is now: its log, plus the drafts and progress that are never stored."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from hal_engine.core import records as r
from hal_engine.core.errors import ContractError
from hal_engine.core.redaction import Redactor
from hal_engine.core.store import SessionStore
from hal_engine.core.user import User
from hal_engine.core.view import Draft
from hal_engine.orchestrator.delta_window import DeltaWindow
from hal_engine.orchestrator.files import Files
from hal_engine.orchestrator.log import SessionLog

Observer = Callable[["Feed", Sequence[r.Record], bool], None]
"""Gets the records that moved a feed on, and whether this process wrote them."""


@dataclass(frozen=True, slots=True)
class Caller:
    """A user, with the parts of their request that tools may see but that are never stored."""

    user: User
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.user, User):
            raise ContractError(f'user must be a User, such as User("ada"), not {type(self.user).__name__}.')


class Feed:
    def __init__(self, feeds: "Feeds", session_id: str) -> None:
        self.feeds, self.id = feeds, session_id
        self.log = SessionLog(feeds.store, session_id, self._log_changed, feeds.redactor)
        self.files = Files(feeds.store, session_id)
        self.drafts: list[Draft] = []
        """Those of the running model call. The first has the index that follows the log's entries."""
        self.progress: dict[str, str] = {}
        self.caller: Caller | None = None
        """Whoever last sent a command through this process."""
        self.closing: dict[str, asyncio.Event] = {}
        """Turns whose last hooks still run here."""
        self.claims: set[int] = set()
        """Those whose runners are alive in this process."""
        self.holders = 0
        self.is_closed = False
        self.listeners: set[Callable[[], None]] = set()
        """Called when the log moves on."""
        self.watchers: set[Callable[[], None]] = set()
        """Called when anything moves on, but for drafts at most once a window."""

    def grew(self) -> None:
        """A draft or some progress has changed. The first change goes out at once, later ones together."""
        self.feeds.window.request(self.wake)

    def close(self) -> None:
        """The engine is stopping. Watchers get what is stored, and then an error."""
        self.is_closed = True
        self.wake()

    def _log_changed(self, records: Sequence[r.Record], written_here: bool) -> None:
        state = self.log.state
        if self.drafts and not (
            state.held_by(self.drafts[0].claim) and self.drafts[0].index == state.entry_count
        ):
            self.drafts = []
        if self.progress:
            running = {
                call.id for call in (state.turn.calls if state.turn else ()) if call.status == "started"
            }
            self.progress = {id: text for id, text in self.progress.items() if id in running}
        if not self.drafts:
            self.feeds.window.forget(self.wake)
        for listener in self.listeners:
            listener()
        self.wake()
        self.feeds.changed(self, records, written_here)

    def wake(self) -> None:
        for watcher in self.watchers:
            watcher()


class Feeds:
    """One feed for each session that something in this process holds, and none for any other."""

    def __init__(
        self, store: SessionStore, window: float, redactor: Redactor | None, observer: Observer
    ) -> None:
        self.open: dict[str, Feed] = {}
        self.busy: set[Feed] = set()
        """Those with a turn, so that no periodic job has to look at every idle socket."""
        self.store, self.window, self.redactor = store, DeltaWindow(window), redactor
        self._observer = observer

    @contextmanager
    def hold(self, session_id: str) -> Iterator[Feed]:
        feed = self.open.get(session_id)
        if feed is None or feed.log.is_lost:
            feed = self.open[session_id] = Feed(self, session_id)
        self.retain(feed)
        try:
            yield feed
        finally:
            self.release(feed)

    def retain(self, feed: Feed) -> None:
        feed.holders += 1

    def release(self, feed: Feed) -> None:
        feed.holders -= 1
        if not feed.holders:
            self.busy.discard(feed)
            if self.open.get(feed.id) is feed:
                del self.open[feed.id]

    def changed(self, feed: Feed, records: Sequence[r.Record], written_here: bool) -> None:
        if feed.log.state.turn and feed.holders:
            self.busy.add(feed)
        else:
            self.busy.discard(feed)
        self._observer(feed, records, written_here)
