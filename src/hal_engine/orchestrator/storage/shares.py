"""Limits how much of this process's memory one user holds at once, however many requests they make."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from hal_engine.orchestrator.storage.guarded_store import from_store

MAX_FILE_BYTES_IN_MODEL_CALLS = 30_000_000
"""The most bytes of files in one user's running model calls. A request holds each file about four times."""

_READS_AT_ONCE = 2


class Share:
    """One user's limits.

    Work that exceeds them waits for the same user's other work, and for nobody else's.
    """

    def __init__(self) -> None:
        self._reading = asyncio.Semaphore(_READS_AT_ONCE)
        self._copying = asyncio.Lock()
        self._file_bytes = 0
        self._files_released = asyncio.Event()

    @asynccontextmanager
    async def reading_page(self) -> AsyncIterator[None]:
        """Hold this while reading a log.

        A store's pages count records and not bytes, so any read may be large.
        """
        if self._reading.locked():
            await from_store(self._reading.acquire())  # The wait has the deadline of a store call.
        else:
            await self._reading.acquire()
        try:
            yield
        finally:
            self._reading.release()

    @asynccontextmanager
    async def copying(self) -> AsyncIterator[None]:
        """Hold this while writing a fork, or storing a message's attachments."""
        async with self._copying:
            yield

    @asynccontextmanager
    async def holding_files(self, size: int) -> AsyncIterator[None]:
        """Hold this during a model call that has `size` bytes of files."""
        while self._file_bytes and self._file_bytes + size > MAX_FILE_BYTES_IN_MODEL_CALLS:
            self._files_released.clear()
            await self._files_released.wait()
        self._file_bytes += size
        try:
            yield
        finally:
            self._file_bytes -= size
            self._files_released.set()


class Shares:
    """The share of each user. A share exists only while something refers to it."""

    def __init__(self) -> None:
        self._shares: WeakValueDictionary[str, Share] = WeakValueDictionary()

    def of(self, owner: str) -> Share:
        return self._shares.get(owner) or self._shares.setdefault(owner, Share())
