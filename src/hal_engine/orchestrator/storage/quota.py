"""Limits the bytes that one user keeps in the store.

No total is stored, so none can drift and a turn pays for no extra write. A process counts what it writes for
a user, and measures their logs each time that comes to a sixteenth of the limit.
"""

import asyncio
import time
from dataclasses import dataclass, field

from cachetools import LRUCache

from hal_engine.core.errors import ChatLost, HalError
from hal_engine.core.store import Head
from hal_engine.orchestrator.storage.guarded_store import GuardedStore
from hal_engine.orchestrator.storage.kinds import CHILD, FILE, FILE_LINK, SCRATCH, SESSION

_MEASUREMENTS_PER_LIMIT = 16
_MAX_ACCOUNTS = 50_000
_MAX_REMEMBERED_LOGS = 100_000
_RECORDS_PER_READ = 32
_MIN_PAUSE_SECONDS = 5
_PAUSE_PER_SECOND_MEASURING = 10


@dataclass(slots=True)
class _Account:
    room: int
    """The bytes that may be written before the user's logs are measured."""
    next_measurement_at: float = 0
    """A user who is over the limit is not measured again before this, unless they erase a chat."""
    measuring: asyncio.Lock = field(default_factory=asyncio.Lock)


class Quota:
    def __init__(self, store: GuardedStore, limit: int | None) -> None:
        self._store, self._limit = store, limit or 0
        self._step = max(self._limit // _MEASUREMENTS_PER_LIMIT, 1)
        self._accounts = LRUCache[str, _Account](_MAX_ACCOUNTS)
        self._sizes = LRUCache[tuple[str, float], tuple[int, int]](_MAX_REMEMBERED_LOGS)
        """By a log's id and time of creation: how many of its records have been measured, and their bytes."""

    def charge(self, owner: str, size: int) -> None:
        if self._limit:
            account = self._accounts.get(owner) or self._accounts.setdefault(owner, _Account(self._step))
            account.room -= size

    def erased(self, owner: str) -> None:
        if account := self._accounts.get(owner):
            account.next_measurement_at = 0

    async def check(self, owner: str) -> None:
        """Raises HalError if the user has reached the limit."""
        account = self._accounts.get(owner)
        if account is None or account.room > 0:
            return
        async with account.measuring:
            if account.room <= 0 and (started := time.monotonic()) >= account.next_measurement_at:
                account.room = min(self._limit - await self._measure(owner), self._step)
                pause = max((time.monotonic() - started) * _PAUSE_PER_SECOND_MEASURING, _MIN_PAUSE_SECONDS)
                account.next_measurement_at = time.monotonic() + pause if account.room <= 0 else 0
        if account.room <= 0:
            raise HalError("TOO_LARGE", f"Your chats have reached {self._limit} bytes. Delete some to go on.")

    async def _measure(self, owner: str) -> int:
        sizes: dict[str, int] = {}
        for kind in SESSION, SCRATCH:
            async for head in self._store.heads(kind, owner):
                await self._measure_session(head, sizes)
        return sum(sizes.values())

    async def _measure_session(self, session: Head, sizes: dict[str, int]) -> None:
        """Sizes are kept by id, so that a file which several forks share counts once."""
        sizes[session.id] = await self._size(session)
        async for file in self._store.heads(FILE, session.id):
            sizes[file.id] = await self._size(file)
        async for link in self._store.heads(FILE_LINK, session.id):
            if shared := await self._store.head(link.title):
                sizes[shared.id] = await self._size(shared)
        async for child in self._store.heads(CHILD, session.id):
            await self._measure_session(child, sizes)

    async def _size(self, head: Head) -> int:
        await asyncio.sleep(0)  # A store that never waits must not let a long measurement hold the loop.
        position, size = self._sizes.get((head.id, head.created_at), (0, 0))
        try:
            while position < head.length and (
                page := await self._store.read(head.id, position, _RECORDS_PER_READ)
            ):
                if not page.records:
                    break
                position, size = position + len(page.records), size + sum(map(len, page.records))
        except ChatLost:
            return 0
        self._sizes[head.id, head.created_at] = position, size
        return size
