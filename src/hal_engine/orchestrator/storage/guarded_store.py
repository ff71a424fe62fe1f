"""The session store as the engine uses it: every call has a deadline, and fails with a HalError."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Sequence
from typing import TypeVar

from hal_engine.core.errors import ChatLost, HalError, StoreFull
from hal_engine.core.store import Head, Page, SessionStore
from hal_engine.diagnostics import log_failure, logger
from hal_engine.orchestrator.storage.kinds import CONVERSATIONS, ERASED, PROBE

T = TypeVar("T")

STORE_TIMEOUT_SECONDS = 10

_HEADS_PER_PAGE = 100
_PROBE_EVERY_SECONDS = 1
_MAX_PROBE_BYTES = 256 * 1024
_REPORT_FULL_EVERY_SECONDS = 10


def unavailable() -> HalError:
    return HalError(
        "SERVICE_UNAVAILABLE", "The session store cannot be reached. Try again shortly.", retry_after=1
    )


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


class GuardedStore:
    """Wraps the five methods of a `SessionStore`, and adds a few that are built from them."""

    def __init__(self, store: SessionStore) -> None:
        self._store = store
        self._failed_bytes = 0
        """The size of the last append that failed, until a probe of that size succeeds."""
        self._next_probe_at = self._next_report_at = 0.0

    async def append(
        self, session_id: str, expected_length: int, records: Sequence[bytes], head: Head
    ) -> bool:
        try:
            kept = await from_store(self._store.append(session_id, expected_length, records, head))
        except HalError as error:
            if error.code == "SERVICE_UNAVAILABLE":
                self._failed_bytes = min(sum(map(len, records)), _MAX_PROBE_BYTES)
            if isinstance(error, StoreFull) and time.monotonic() >= self._next_report_at:
                self._next_report_at = time.monotonic() + _REPORT_FULL_EVERY_SECONDS
                logger.error("The session store is full: %s", error.cause)
            raise
        if kept is None:  # None would count as a refusal, and the append would be repeated for ever.
            logger.error("The session store's append must return True or False, not None.")
            raise HalError("SERVER_ERROR", "The session store is faulty. See the server's log.")
        return kept

    async def read(self, session_id: str, after: int, limit: int) -> Page | None:
        """Read a page, and handle a log that has a head but no records, as when Redis has evicted them.

        For a session that raises ChatLost. Any other log is deleted, so that it can be written anew.
        """
        page = await from_store(self._store.read(session_id, after, limit))
        if page is None or page.records or not limit or after >= page.head.length:
            return page
        logger.error("The session store has lost the records of %s %s.", page.head.kind, session_id)
        if page.head.kind in (*CONVERSATIONS, ERASED):
            raise ChatLost
        await self.delete(session_id)
        return None

    async def find(
        self, kind: str, owner: str | None, before: tuple[float, str] | None, limit: int
    ) -> Sequence[Head]:
        return await from_store(self._store.find(kind, owner, before, limit))

    async def due(self, now: float, limit: int) -> Sequence[str]:
        return await from_store(self._store.due(now, limit))

    async def delete(self, session_id: str) -> None:
        await from_store(self._store.delete(session_id))

    async def head(self, id: str) -> Head | None:
        page = await self.read(id, 0, 0)
        return page.head if page else None

    async def last(self, id: str) -> Page | None:
        """A log's head with its last record, for logs in which each record replaces the one before."""
        while head := await self.head(id):
            page = await self.read(id, head.length - 1, 1)
            if page and page.head.length == head.length:
                return page
        return None

    async def heads(
        self, kind: str, owner: str | None, before: tuple[float, str] | None = None
    ) -> AsyncIterator[Head]:
        """Every head of a kind, newest first. The caller may delete logs meanwhile."""
        while True:
            heads = await self.find(kind, owner, before, _HEADS_PER_PAGE)
            if not heads:
                return
            for head in heads:
                yield head
            before = heads[-1].updated_at, heads[-1].id

    async def check_writable(self) -> None:
        """Raise HalError unless the store accepts writes.

        A read proves nothing, since a full store answers those.
        """
        if time.monotonic() < self._next_probe_at and not self._failed_bytes:
            await self.head(PROBE)
            return
        self._next_probe_at = time.monotonic() + _PROBE_EVERY_SECONDS
        id, now = f"probe-{uuid.uuid4().hex}", time.time()
        head = Head(id, PROBE, PROBE, 1, now, now, wake_at=now + STORE_TIMEOUT_SECONDS)
        await self.append(id, 0, [b"." * max(self._failed_bytes, 1)], head)
        self._failed_bytes = 0
        await self.delete(id)
