"""One session's log, as this process knows it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from contextlib import closing
from dataclasses import replace as replace_field
from typing import TypeVar

from msgspec.structs import replace

from hal_engine.core import records as r
from hal_engine.core.errors import ChatLost, HalError, OutcomeUnknown, StoreFull
from hal_engine.core.redaction import Redactor
from hal_engine.core.state import State, fold
from hal_engine.core.steps import wake_at
from hal_engine.core.store import Head, Page, SessionStore
from hal_engine.diagnostics import log_failure, logger
from hal_engine.orchestrator.storage.guarded_store import GuardedStore, from_store, unavailable
from hal_engine.orchestrator.storage.kinds import CHILD, CONVERSATIONS, ERASED, SCRATCH, SESSION, UNFINISHED
from hal_engine.orchestrator.storage.quota import Quota
from hal_engine.orchestrator.storage.recent_states import RecentState, RecentStates
from hal_engine.orchestrator.storage.shares import Shares

T = TypeVar("T")
Decide = Callable[[State, float], Sequence[r.Record]]
"""Says what to append, given the state and the time. It is asked again if another writer comes first."""
OnChange = Callable[[State, Sequence[r.Record], bool], None]
"""Gets the state before some records, those records, and whether this process wrote them."""
Emitter = Callable[["SessionLog", State, Sequence[r.Record]], Iterable[r.Emitted]]
"""Gets a log, the records that are about to be appended and the state after them. What it returns is
appended in the same piece, so no crash can lose it."""

TOMBSTONE_SECONDS = 5
"""An erased log lingers this long, so that its watchers in other processes read how it ended."""

_UNFINISHED_SECONDS = 600
_PAGE_RECORDS = 256
_PAGE_BYTES = 128 * 1024
_RECENT = 32
_ATTEMPTS = 3


def system_clock() -> float:
    return time.time()


def not_found() -> HalError:
    return HalError("NOT_FOUND", "There is no such chat.")


class Storage:
    """What all the session logs of one engine share."""

    def __init__(
        self,
        store: SessionStore,
        redactor: Redactor | None = None,
        max_bytes_per_user: int | None = None,
        clock: Callable[[], float] = system_clock,
    ) -> None:
        self.now = clock
        """Gives every time that is stored or compared with a stored one, in Unix seconds."""
        self.store, self.redactor = GuardedStore(store), redactor
        self.quota = Quota(self.store, max_bytes_per_user)
        self.shares, self.recent_states = Shares(), RecentStates()
        self.emitters: list[Emitter] = []


class SessionLog:
    def __init__(self, storage: Storage, id: str, on_change: OnChange = lambda *_: None) -> None:
        self.storage, self.id = storage, id
        self.owner: str | None = None
        """The owner is None until the log is loaded, and for a log that does not exist."""
        self.state = State()
        self.is_stale = False
        """The store came back from a failover with less than this process had seen. Load the log anew."""
        self.is_damaged = False
        """The log's records are missing or unreadable. The state then counts as erased, so all work ends."""
        self.is_stalled = False
        """A patient write has failed and is being repeated, so no other write can get through."""
        self._store, self._on_change = storage.store, on_change
        self._recent: list[r.Record] = []
        self._recent_sizes: list[int] = []
        self._last_record, self._size = b"", 0
        """The last record's bytes, and the size of all that went into the state."""
        self._read_limit = _PAGE_RECORDS
        self._lock = asyncio.Lock()

    def assign_to(self, owner: str) -> None:
        """Give a log that is not stored yet the owner that its first write will have."""
        self.owner = self.owner or owner

    def charge(self, size: int) -> None:
        """Count bytes that were stored for this session against its owner's quota."""
        if self.owner:
            self.storage.quota.charge(self.owner, size)

    def gone(self) -> HalError:
        """The error for a log whose state is erased. One that is only stale will load again."""
        return unavailable() if self.is_stale else ChatLost() if self.is_damaged else not_found()

    def forget(self) -> None:
        """The log is no longer in the store, and has no tombstone to say so."""
        self._advance(replace(self.state, erased=True, claim=None), (), (), False)

    def set_aside(self) -> None:
        """Nothing holds the log any more. Leave its state for the next load."""
        if self.owner:
            self.storage.recent_states.keep(self.id, RecentState(self.state, self._last_record, self._size))

    async def refresh(self) -> bool:
        """Read what other processes have appended. True if there was anything."""
        return bool(await self._locked(self._catch_up()))

    async def write(
        self, decide: Decide, *, patient: bool = False, unfinished: bool = False
    ) -> Sequence[r.Record]:
        """Append what `decide` says, in one piece. A `patient` write outlasts any outage of the store.

        After an `unfinished` write, nobody else can see or open the session until another write follows.
        """
        if patient:
            async with self._lock:
                try:
                    return await self._write(decide, patient, unfinished)
                finally:
                    self.is_stalled = False
        return await self._locked(self._write(decide, patient, unfinished))

    async def read(self, after: int, end: int) -> Sequence[r.Record]:
        """The next records from position `after` up to `end`: at least one, and few if they are large."""
        if (missing := self.state.length - after) <= len(self._recent):
            start = len(self._recent) - missing
            stop = start + min(end - after, _page_length(self._recent_sizes[start:]))
            recent = self._recent[start:stop]
            if sum(self._recent_sizes[start:stop]) >= _PAGE_BYTES:
                async with self.storage.shares.of(self.owner or "").reading_page():
                    await asyncio.sleep(0)  # Readers take turns, since each will encode all of it.
            return recent
        async with self.storage.shares.of(self.owner or "").reading_page():
            await asyncio.sleep(0)  # A store that never waits must not let a long replay hold the loop.
            page = await self._store.read(self.id, after, min(end - after, self._read_limit))
        if page is None or not page.records:
            raise not_found()
        kept = page.records[: _page_length(map(len, page.records))]
        self._read_limit = min(max(2 * len(kept), _PAGE_RECORDS // 32), _PAGE_RECORDS)
        try:
            return [r.decode(data) for data in kept]
        except ValueError as error:
            log_failure("Reading a stored record", error)
            raise ChatLost from None

    async def pages(self, start: int = 0, end: int | None = None) -> AsyncIterator[Sequence[r.Record]]:
        """The records from position `start` up to `end`, or to where the log stands as the first is read."""
        end = self.state.length if end is None else end
        while start < end:
            page = await self.read(start, end)
            start += len(page)
            yield page

    async def _locked(self, work: Coroutine[object, object, T]) -> T:
        with closing(work):
            await (from_store(self._lock.acquire()) if self._lock.locked() else self._lock.acquire())
            try:
                return await work
            finally:
                self._lock.release()

    async def _write(self, decide: Decide, patient: bool, unfinished: bool) -> Sequence[r.Record]:
        while True:
            now = self.storage.now()
            if self.state.erased:
                raise self.gone()
            records = decide(self.state, now)
            if not records:
                return records
            if redactor := self.storage.redactor:
                records = [*map(redactor.hide_record, records)]
            if not self.state.length and not isinstance(records[0], r.Created):
                records = [r.Created(now, r.FORMAT), *records]
            after = fold(self.state, records)
            if not unfinished and (emitted := self._emitted(after, records)):
                records, after = [*records, *emitted], fold(after, emitted)
            batch, head = [r.encode(record) for record in records], self._head(after)
            if unfinished:
                head = replace_field(head, kind=UNFINISHED, wake_at=now + _UNFINISHED_SECONDS)
            # Encoding checks no types, and one unreadable record would cost the whole log.
            for data in batch:
                r.decode(data)
            if await self._append(batch, head, patient):
                self.charge(sum(map(len, batch)))
                self._advance(after, records, batch, True)
                return records

    def _emitted(self, after: State, records: Sequence[r.Record]) -> list[r.Emitted]:
        """An erased log has no outbox, and the records of a fork tell of nothing new."""
        emitters = self.storage.emitters
        if not emitters or after.erased or any(isinstance(record, r.Forked) for record in records):
            return []
        return [each for emit in emitters for each in emit(self, after, records)]

    async def _append(self, batch: list[bytes], head: Head, patient: bool) -> bool:
        """Append a batch. False means that another writer came first, whose records the state now has."""
        position, failures = self.state.length, 0
        while True:
            try:
                if await self._store.append(self.id, position, batch, head):
                    return True
                return await self._resolve_conflict(position, batch if failures else None)
            except HalError as error:
                is_certain = isinstance(error, StoreFull) and not failures
                if error.code != "SERVICE_UNAVAILABLE" or (is_certain and not patient):
                    raise
                failures += 1
                if not patient and (failures == _ATTEMPTS or isinstance(error.__cause__, TimeoutError)):
                    raise OutcomeUnknown from error
                self.is_stalled = patient
                await asyncio.sleep(min(0.05 * failures**2, 1))

    async def _resolve_conflict(self, position: int, uncertain: list[bytes] | None) -> bool:
        """Whether the log has the `uncertain` batch of an attempt that raised. If not, catch up with it."""
        try:
            # The times and ids in a batch make its bytes unique.
            page = await self._store.read(self.id, position, len(uncertain)) if uncertain else None
            if page and list(page.records) == uncertain:
                return True
            if await self._catch_up() or self.state.erased:
                return False
            await self._store.last(self.id)  # A store also refuses to append to records that it has lost.
        except ChatLost:
            self._mark_damaged()
            return False
        logger.error("The session store refused an append, but shows no newer records.")
        raise unavailable()

    async def _catch_up(self) -> int:
        """Read all new records, and return how many there were."""
        start = self.state.length
        try:
            while not self.state.erased and await self._read_next_page():  # noqa: ASYNC110
                await asyncio.sleep(0)  # A store that never waits must not let a long load hold the loop.
        except ChatLost:
            self._mark_damaged()
        return self.state.length - start

    async def _read_next_page(self) -> bool:
        """Bring the state forward by one page. True if the log has more."""
        page = None if self.state.length else await self._resume_from_recent()
        page = page or await self._store.read(self.id, self.state.length, _PAGE_RECORDS)
        if page is None or page.head.length < self.state.length:
            if self.state.length:
                self.is_stale = page is not None
                self.forget()
            return False
        if page.head.kind not in (*CONVERSATIONS, ERASED):
            return False
        if not self.state.length and page.head.checkpoint:
            self.state = State(length=page.head.checkpoint)
            return True
        try:
            records = await _decode_by_pages(page.records)
            if records and isinstance(first := records[0], r.Created) and first.format > r.FORMAT:
                raise HalError("SERVER_ERROR", "This chat was stored by a later version of HAL Engine.")
            after = fold(self.state, records)
        except (ValueError, LookupError, StopIteration) as error:
            log_failure("Reading a stored record", error)
            raise ChatLost from None
        if records:
            self._advance(after, records, page.records, False)
        if self.state.length < page.head.length:
            return True
        self.owner = self.state.parent.owner if self.state.parent else page.head.owner
        return False

    async def _resume_from_recent(self) -> Page | None:
        """Take up a state that was set aside, and return the page after it. None if the log has changed."""
        if not (recent := self.storage.recent_states.take(self.id)):
            return None
        page = await self._store.read(self.id, recent.state.length - 1, _PAGE_RECORDS)
        if not (page and page.records and page.records[0] == recent.last_record):
            return None
        self._last_record, self._size = recent.last_record, recent.size
        self._advance(recent.state, (), (), False)
        return Page(page.head, page.records[1:])

    def _mark_damaged(self) -> None:
        self.is_damaged = True
        self.forget()

    def _advance(
        self, state: State, records: Sequence[r.Record], encoded: Sequence[bytes], written_here: bool
    ) -> None:
        before, self.state = self.state, state
        self._recent += records
        self._recent_sizes += map(len, encoded)
        if encoded:
            self._last_record, self._size = encoded[-1], self._size + sum(map(len, encoded))
        del self._recent[:-_RECENT], self._recent_sizes[:-_RECENT]
        self._on_change(before, records, written_here)

    def _head(self, state: State) -> Head:
        assert self.owner is not None
        kind, due = SESSION, wake_at(state)
        if state.erased:
            kind, due = ERASED, state.updated_at + TOMBSTONE_SECONDS
        elif state.parent:
            kind = CHILD
        elif state.keep_seconds:
            kind, due = SCRATCH, due or state.updated_at + state.keep_seconds
        return Head(
            id=self.id,
            kind=kind,
            owner=state.parent.session_id if state.parent else self.owner,
            length=state.length,
            created_at=state.created_at,
            updated_at=round(state.updated_at, 3),  # As exact as the cursor that a client sends back.
            title=state.title or state.preview,
            preview=state.preview,
            entry_count=state.entry_count,
            checkpoint=state.marks[0][0],
            wake_at=due,
        )


def _page_length(sizes: Iterable[int]) -> int:
    """How many records of these sizes make a page: all up to the one with which they reach its bytes."""
    count = total = 0
    for size in sizes:
        count, total = count + 1, total + size
        if total >= _PAGE_BYTES:
            break
    return count


async def _decode_by_pages(encoded: Sequence[bytes]) -> list[r.Record]:
    """Other tasks run between two pages, because one read of the store can give many megabytes."""
    records: list[r.Record] = []
    while rest := encoded[len(records) :]:
        if records:
            await asyncio.sleep(0)
        records += map(r.decode, rest[: _page_length(map(len, rest))])
    return records
