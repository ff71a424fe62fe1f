"""Keeps the index in line with the logs, in the background. No turn ever waits for it.

Three things name the sessions to look at: a hint from this process as it writes, a poll of the store's latest
heads for what other processes wrote, and a sweep over all heads for whatever both have missed. They only
name sessions. What is stored always comes from the log, so a name that is given twice does no harm.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

from cachetools import LRUCache

from hal_engine.core.errors import ChatLost, HalError
from hal_engine.core.store import Head
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User
from hal_engine.diagnostics import log_failure
from hal_engine.host import Host
from hal_engine.orchestrator.storage.erasure_notices import ERASURE_NOTICE
from hal_engine.orchestrator.storage.kinds import CHILD, ERASED, SESSION
from hal_engine.plugins.staff.index.database import Database
from hal_engine.plugins.staff.index.summary import IndexedSession, Summary
from hal_engine.plugins.staff.index.tables import Cursor, Tables, Update
from hal_engine.plugins.staff.index.words import Words
from hal_engine.tasks import BackgroundTasks
from hal_engine.threads import run_in_thread

T = TypeVar("T")
R = TypeVar("R")

FLUSH_SECONDS = 1
"""How long a request waits for the index to take in what this process has written."""
SKEW_SECONDS = 2
"""Each poll looks this much further back than the last one, since the replicas' clocks differ."""
WIDE_SKEW_SECONDS, WIDE_POLL_EVERY_SECONDS = 60, 15
"""Now and then a poll allows for a clock that is far behind, or an append that took long."""
SWEEP_EVERY_SECONDS = 3600

_GATHER_SECONDS = 0.2
_RETRY_SECONDS = 2
_SLOW_BATCH_SECONDS = 1
_BATCH = 64
_READS_AT_ONCE = 4
_PAGE = 256
_MAX_REMEMBERED = 50_000
_MAX_INLINE_BYTES = 16 * 1024
_UNSEEN_KINDS = frozenset({"viewed", "claimed", "reserved"})
"""Records that change nothing that a list shows."""


class _Reading(NamedTuple):
    """What was found in one session's log."""

    head: Head | None
    owner: str | None = None
    """None if the session has no place in the index, as when it is erased."""
    update: Update | None = None


class Follower:
    def __init__(self, database: Database, host: Host) -> None:
        self.tables = Tables(database, host.kernel.settings.name)
        self._database, self._store, self._now = database, host.kernel.storage.store, host.now
        self._poll_seconds = host.kernel.settings.orchestrator.poll_seconds
        self._listeners: set[Callable[[str], None]] = set()
        self._pending: dict[str, None] = {}
        self._seen: LRUCache[str, int] = LRUCache(_MAX_REMEMBERED)
        """The length at which each recent session was last indexed and announced."""
        self._tasks = BackgroundTasks()
        self._make_signals()

    def _make_signals(self) -> None:
        """An engine may be opened again in another event loop, where the old ones would not work."""
        self._has_pending, self._is_wanted, self._must_sweep = (
            asyncio.Event(),
            asyncio.Event(),
            asyncio.Event(),
        )
        self.has_swept, self._writing = asyncio.Event(), asyncio.Lock()
        self._flushed = asyncio.Event()
        """Is set once the hints that are pending now have been dealt with."""
        self._started_at = time.monotonic()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._make_signals()
        self._seen.clear()
        async with (
            self._database.opened(),
            self._tasks.running(self._keep_taking_hints(), self._keep_polling(), self._keep_sweeping()),
        ):
            yield

    def observe(self, session_id: str, record: JsonObject) -> None:
        if record["kind"] not in _UNSEEN_KINDS:
            self.hint(session_id)

    def hint(self, session_id: str) -> None:
        """Look at this session soon."""
        if len(self._pending) < _MAX_REMEMBERED:
            self._pending[session_id] = None
        else:
            self._must_sweep.set()
        self._has_pending.set()

    async def flush(self) -> None:
        """Wait briefly until the index has what this process wrote, and after a start the whole store."""
        with suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_SECONDS):
                if time.monotonic() < self._started_at + FLUSH_SECONDS:
                    await self.has_swept.wait()
                self._has_pending.set()
                self._is_wanted.set()
                await self._flushed.wait()

    @contextmanager
    def listening(self, listener: Callable[[str], None]) -> Iterator[None]:
        """Call `listener` with the owner of each session that has changed, once the index has the change."""
        self._listeners.add(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    async def erase_user(self, user: User) -> None:
        async with self._writing:
            await self.tables.remove_user(user)
            await self._database.scrub()
        self._announce(user.owner)

    async def _keep_taking_hints(self) -> None:
        while True:
            await self._has_pending.wait()
            await _wait(self._is_wanted, _GATHER_SECONDS)  # So one write to the index serves many turns.
            self._has_pending.clear()
            self._is_wanted.clear()
            ids, flushed = self._pending, self._flushed
            self._pending, self._flushed = {}, asyncio.Event()
            try:
                await self._update(ids)
            except Exception as error:
                for id in ids:
                    self.hint(id)
                await _pause_after(error)
            flushed.set()

    async def _keep_polling(self) -> None:
        polled_at = widely_polled_at = self._now()
        while True:
            await asyncio.sleep(self._poll_seconds)
            now = self._now()
            is_wide = abs(now - widely_polled_at) >= WIDE_POLL_EVERY_SECONDS
            since = widely_polled_at - WIDE_SKEW_SECONDS if is_wide else polled_at - SKEW_SECONDS
            try:
                await self._poll(since)
            except Exception as error:
                self._must_sweep.set()  # Tombstones last only seconds, so some may be missed.
                await _pause_after(error)
                continue
            polled_at, widely_polled_at = now, now if is_wide else widely_polled_at

    async def _poll(self, since: float) -> None:
        for kind in ERASED, SESSION, CHILD:
            before = None
            while heads := await self._store.find(kind, None, before, _PAGE):
                recent = heads if kind == ERASED else [head for head in heads if head.updated_at >= since]
                if changed := [head for head in recent if self._seen.get(head.id) != head.length]:
                    await self._take_heads(changed)
                    if kind == ERASED and await self._store.find(ERASURE_NOTICE, None, None, 1):
                        self._must_sweep.set()  # A user is being erased, and the sweep ends with a scrub.
                if len(recent) < _PAGE:
                    break
                before = heads[-1].updated_at, heads[-1].id

    async def _take_heads(self, heads: Sequence[Head]) -> None:
        """With a shared index, the writer has mostly indexed its change already, and it is only announced."""
        progress = await self.tables.progress([head.id for head in heads])
        behind = []
        for head in heads:
            known = progress.get(head.id)
            if head.kind == ERASED and not known:
                self._seen[head.id] = head.length
                if head.owner.startswith("["):  # The tombstone of a child names no user.
                    self._announce(head.owner)
            elif known and known.length == head.length:
                self._announce_once(head, known.owner)
            else:
                behind.append(head.id)
        await self._update(behind)

    async def _keep_sweeping(self) -> None:
        while True:
            self._must_sweep.clear()
            try:
                for kind in SESSION, CHILD:
                    await self._sweep(kind)
                self.has_swept.set()
                async with self._writing:
                    await self._database.scrub()
            except Exception as error:
                await _pause_after(error)
                continue
            await _wait(self._must_sweep, SWEEP_EVERY_SECONDS)

    async def _sweep(self, kind: str) -> None:
        """Go through the store and the index side by side, latest first, and update where they differ."""
        before: Cursor | None = None
        while True:
            heads = await self._store.find(kind, None, before, _PAGE)
            stored = [((head.updated_at, head.id), head.length) for head in heads]
            indexed = await self.tables.lengths(kind, before, _PAGE)
            if not stored and not indexed:
                return
            before = max(page[-1][0] for page in (stored, indexed) if page)
            differing = sorted({*stored} ^ {*indexed}, reverse=True)
            await self._update(dict.fromkeys(cursor[1] for cursor, _ in differing if cursor >= before))

    async def _update(self, ids: Collection[str]) -> None:
        rest = iter(ids)
        while batch := [*islice(rest, _BATCH)]:
            async with self._writing:
                await self._update_batch(batch)

    async def _update_batch(self, ids: Sequence[str]) -> None:
        # The index is read before the logs, so a log that is shorter than it says has really lost records.
        indexed, started_at = await self.tables.load(ids), time.monotonic()
        found = await map_in_groups(lambda id: self._read(id, indexed.get(id)), ids, _READS_AT_ONCE)
        readings = dict(zip(ids, found, strict=True))
        updates = [reading.update for reading in readings.values() if reading.update]
        refused = await self.tables.apply(updates) if updates else set()
        if gone := [id for id in indexed if readings[id].owner is None]:
            await self.tables.remove(gone)
        for id in gone:
            self._announce(indexed[id].owner)
        for id, (head, owner, _) in readings.items():
            if head and owner and id not in refused:
                self._announce_once(head, owner)
            elif head and not owner:
                self._seen[id] = head.length
        for id in refused:
            self.hint(id)
        if time.monotonic() - started_at > _SLOW_BATCH_SECONDS:
            # A session may have been erased since it was read, and its tombstone may be gone again.
            for update in updates:
                if not update.expected_length:
                    self.hint(update.id)

    async def _read(self, id: str, session: IndexedSession | None) -> _Reading:
        try:
            return await self._read_new_records(id, session)
        except ChatLost:
            return _Reading(None)
        except (ValueError, LookupError) as error:  # One damaged log must not hold up all the others.
            log_failure(f"Indexing the session {id} for staff", error)
            return _Reading(None)

    async def _read_new_records(self, id: str, session: IndexedSession | None) -> _Reading:
        is_large = session is not None and session.words.stored_size > _MAX_INLINE_BYTES
        while True:
            page = await self._store.read(id, session.length if session else 0, _PAGE)
            if page is None or page.head.kind not in (SESSION, CHILD):
                return _Reading(page.head if page else None)
            head = page.head
            session = session or await self._new_session(head)
            if session is None:
                return _Reading(head)
            if head.length < session.length:  # The store was restored from a backup, or has failed over.
                self.hint(id)
                return _Reading(None)
            is_large |= sum(map(len, page.records)) > _MAX_INLINE_BYTES
            if is_large:
                await run_in_thread(session.take_in, page.records)
            else:
                session.take_in(page.records)
            if session.length == head.length:
                break
        if session.length == session.stored_length:
            return _Reading(head, session.owner)
        update_of = partial(self.tables.update_of, session, head.title, head.updated_at)
        return _Reading(head, session.owner, await run_in_thread(update_of) if is_large else update_of())

    async def _new_session(self, head: Head) -> IndexedSession | None:
        """None stands for a child whose chat is gone, or is one that no list shows."""
        top: Head | None = head
        while top and top.kind == CHILD:
            top = await self._store.head(top.owner)
        if top is None or top.kind != SESSION:
            return None
        return IndexedSession(head.id, top.id, top.owner, Summary(), Words())

    def _announce_once(self, head: Head, owner: str) -> None:
        if self._seen.get(head.id) != head.length:
            self._seen[head.id] = head.length
            self._announce(owner)

    def _announce(self, owner: str) -> None:
        for listener in self._listeners:
            listener(owner)


async def map_in_groups(function: Callable[[T], Awaitable[R]], items: Sequence[T], at_once: int) -> list[R]:
    """Apply a function to a few items at a time. If one call raises, the rest of its group still ends."""
    results: list[R] = []
    for start in range(0, len(items), at_once):
        group = map(function, items[start : start + at_once])
        for outcome in await asyncio.gather(*group, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
            results.append(outcome)
    return results


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def _pause_after(error: Exception) -> None:
    if not isinstance(error, HalError):  # The store has logged its own failures.
        log_failure("The staff's index", error)
    await asyncio.sleep(_RETRY_SECONDS)
