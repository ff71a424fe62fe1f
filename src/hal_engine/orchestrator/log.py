"""One session's log, as this process knows it."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import closing
from typing import TypeVar

from msgspec.structs import replace

from hal_engine.callbacks import log_failure, logger
from hal_engine.core import records as r
from hal_engine.core.errors import HalError, OutcomeUnknown
from hal_engine.core.redaction import Redactor
from hal_engine.core.state import State, fold
from hal_engine.core.steps import wake_at
from hal_engine.core.store import Head, SessionStore
from hal_engine.orchestrator.kinds import CHILD, CONVERSATIONS, ERASED, SCRATCH, SESSION

T = TypeVar("T")
Decide = Callable[[State, float], Sequence[r.Record]]
"""Says what to append, given the state and the time. It is asked again if another writer comes first."""

STORE_TIMEOUT_SECONDS = 10
TOMBSTONE_SECONDS = 5
"""An erased log lingers this long, so that its watchers in other processes read how it ended."""

_PAGE = 256
_RECENT = 32
_ATTEMPTS = 3


def unavailable() -> HalError:
    return HalError(
        "SERVICE_UNAVAILABLE", "The session store cannot be reached. Try again shortly.", retry_after=1
    )


def not_found() -> HalError:
    return HalError("NOT_FOUND", "There is no such chat.")


async def from_store(operation: Awaitable[T]) -> T:
    """Await a store's answer. However it fails, the caller gets one error that is safe to show."""
    try:
        async with asyncio.timeout(STORE_TIMEOUT_SECONDS):
            return await operation
    except HalError:
        raise
    except Exception as error:
        log_failure("The session store", error)
        raise unavailable() from error


class SessionLog:
    def __init__(
        self,
        store: SessionStore,
        id: str,
        on_change: Callable[[Sequence[r.Record], bool], None],
        redactor: Redactor | None = None,
    ) -> None:
        """`on_change` gets the records that moved the state on, and whether this process wrote them."""
        self.id = id
        self.owner: str | None = None
        """None until the log is loaded, and for one that does not exist."""
        self.state = State()
        self.is_lost = False
        """The store came back from a failover with less than this process had seen. Load the log anew."""
        self._store = store
        self._on_change, self._redactor = on_change, redactor
        self._recent: list[r.Record] = []
        self._lock = asyncio.Lock()

    def gone(self) -> HalError:
        """The error for a log whose state is erased. One that is only lost will load again."""
        return unavailable() if self.is_lost else not_found()

    async def refresh(self) -> bool:
        """Read what other processes have appended. True if there was anything."""
        return bool(await self._locked(self._catch_up()))

    async def write(self, decide: Decide, *, patient: bool = False) -> Sequence[r.Record]:
        """Append what `decide` says, in one piece. A `patient` write outlasts any outage of the store."""
        if patient:
            async with self._lock:
                return await self._write(decide, patient)
        return await self._locked(self._write(decide, patient))

    async def read(self, after: int) -> Sequence[r.Record]:
        """Some of the records that follow the first `after`: at least one, if this process knows of any."""
        missing = self.state.length - after
        if missing <= len(self._recent):
            return self._recent[len(self._recent) - missing :]
        page = await from_store(self._store.read(self.id, after, min(missing, _PAGE)))
        if page is None or not page.records:
            raise not_found()
        await asyncio.sleep(0)  # A store that never waits must not let a long replay hold the loop.
        return [r.decode(data) for data in page.records]

    async def replay(self) -> AsyncIterator[r.Record]:
        """Every record, up to wherever the log stands when the last has been taken."""
        position = 0
        while position < self.state.length:
            for record in await self.read(position):
                position += 1
                yield record

    async def _locked(self, work: Coroutine[object, object, T]) -> T:
        with closing(work):
            await (from_store(self._lock.acquire()) if self._lock.locked() else self._lock.acquire())
            try:
                return await work
            finally:
                self._lock.release()

    async def _write(self, decide: Decide, patient: bool) -> Sequence[r.Record]:
        while True:
            now = time.time()
            if self.state.erased:
                raise self.gone()
            records = decide(self.state, now)
            if not records:
                return records
            if self._redactor:
                records = [*map(self._redactor.hide_record, records)]
            if not self.state.length and not isinstance(records[0], r.Created):
                records = [r.Created(now, r.FORMAT), *records]
            if await self._append(records, patient):
                return records

    async def _append(self, records: Sequence[r.Record], patient: bool) -> bool:
        """False means that another writer came first, and that the state now includes what it wrote."""
        position, after = self.state.length, fold(self.state, records)
        batch, head = [r.encode(record) for record in records], self._head(after)
        for data in batch:
            r.decode(data)  # Encoding checks no types, and one unreadable record would cost the whole log.
        failures = 0
        while True:
            try:
                kept = await from_store(self._store.append(self.id, position, batch, head))
                if kept is None:  # Taken for a refusal, it would have the records appended without end.
                    logger.error("The session store's append must return True or False, not None.")
                    raise HalError("SERVER_ERROR", "The session store is faulty. See the server's log.")
                if kept:
                    self._advance(after, records, True)
                    return True
                # An attempt that raised may have been kept. Its times and ids make its bytes a nonce.
                page = await from_store(self._store.read(self.id, position, len(batch))) if failures else None
                if page and list(page.records) == batch:
                    self._advance(after, records, True)
                    return True
                if not await self._catch_up() and not self.state.erased:
                    logger.error("The session store refused an append, but shows no newer records.")
                    raise unavailable()
                return False
            except HalError as error:
                if error.code != "SERVICE_UNAVAILABLE":
                    raise
                failures += 1
                if not patient and (failures == _ATTEMPTS or isinstance(error.__cause__, TimeoutError)):
                    raise OutcomeUnknown from error
                await asyncio.sleep(min(0.05 * failures**2, 1))

    async def _catch_up(self) -> int:
        """Returns how far the log has grown."""
        start = self.state.length
        while not self.state.erased:
            page = await from_store(self._store.read(self.id, self.state.length, _PAGE))
            if page is None or page.head.length < self.state.length:
                if self.state.length:
                    self.is_lost = page is not None
                    self._advance(replace(self.state, erased=True, claim=None), (), False)
                break
            if page.head.kind not in (*CONVERSATIONS, ERASED):
                break
            if not self.state.length and page.head.checkpoint:
                self.state = State(length=page.head.checkpoint)
                continue
            records = [r.decode(data) for data in page.records]
            if records and isinstance(first := records[0], r.Created) and first.format > r.FORMAT:
                raise HalError("SERVER_ERROR", "This chat was stored by a later version of HAL Engine.")
            if records:
                self._advance(fold(self.state, records), records, False)
            if self.state.length >= page.head.length:
                self.owner = self.state.parent.owner if self.state.parent else page.head.owner
                break
        return self.state.length - start

    def _advance(self, state: State, records: Sequence[r.Record], written_here: bool) -> None:
        self.state = state
        self._recent += records
        del self._recent[:-_RECENT]
        self._on_change(records, written_here)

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
