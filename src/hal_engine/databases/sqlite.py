"""Connections to SQLite, which run in threads and share a file through its write-ahead log (WAL)."""

import asyncio
import math
import sqlite3
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, NamedTuple, TypeVar

from tenacity import retry, retry_if_exception, stop_after_delay, wait_random

from hal_engine.core.errors import HalError

LOCK_TIMEOUT_MS = 10_000


T = TypeVar("T")
Scrub = Callable[[sqlite3.Connection], bool]
"""A function that removes the traces of erased text, outside any transaction.

It returns False to be called again later.
"""

MAX_WAITING = 50_000
_MAX_GROUP = 256
_SCRUB_RETRY_SECONDS = 1.0
_STOP_SECONDS = 1.0
_LOCK_POLL_MS = 100


def is_busy(error: BaseException) -> bool:
    return isinstance(error, sqlite3.OperationalError) and error.sqlite_errorname.startswith("SQLITE_BUSY")


@retry(
    retry=retry_if_exception(is_busy),
    stop=stop_after_delay(LOCK_TIMEOUT_MS / 1000),
    wait=wait_random(0, 0.05),
    reraise=True,
)
def use_wal(db: sqlite3.Connection) -> None:
    # SQLite does not wait for the lock that this switch needs, and processes often start together.
    db.execute("PRAGMA journal_mode = WAL").fetchall()


def empty_wal(db: sqlite3.Connection) -> bool:
    """Run `checkpoint`, and return False if it fails for any reason."""
    try:
        return checkpoint(db)
    except sqlite3.Error:
        return False


def checkpoint(db: sqlite3.Connection) -> bool:
    """Drop the old pages that the write-ahead log holds. False if another connection still needs them."""
    (usual,) = db.execute("PRAGMA busy_timeout").fetchone()
    db.execute("PRAGMA busy_timeout = 100")  # Every writer waits while this does.
    try:
        return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
    finally:
        db.execute(f"PRAGMA busy_timeout = {usual}")


@dataclass(slots=True)
class _Job:
    work: Callable[[sqlite3.Connection], object]
    future: asyncio.Future[Any]
    erases: bool = False
    result: object = None
    error: Exception | None = None


class SqliteThread:
    """A thread that owns one connection, and runs the jobs that are waiting as one transaction.

    A group of jobs costs one commit and one wake-up of the event loop. An executor would pay both for each
    job.
    """

    def __init__(self, connect: Callable[[], sqlite3.Connection], scrub: Scrub | None = None) -> None:
        """A thread that is given no `scrub` only reads."""
        self._connect = connect
        self._scrub = scrub
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._opened = _Job(lambda _: None, self._loop.create_future())
        self._closed = _Job(lambda _: None, self._loop.create_future())
        self._scrub_at: float | None = None
        self._lock_seconds = 0.0
        self._give_up_at = math.inf
        # A daemon, so that a store that was never closed cannot keep the process alive.
        self._thread = Thread(target=self._thread_main, name="hal-sqlite", daemon=True)

    async def start(self) -> None:
        self._thread.start()
        await self._opened.future

    async def stop(self) -> None:
        """Finish the jobs already given, then close the connection. Returns within a second.

        Jobs that wait for another process's lock fail. A thread that is still at work ends by itself.
        """
        self._give_up_at = time.monotonic() + _STOP_SECONDS / 2
        self._jobs.put(None)
        await asyncio.wait([self._closed.future], timeout=_STOP_SECONDS)
        if self._closed.future.done():
            self._thread.join()  # The thread has nothing left to do, so this does not block.

    def run(self, work: Callable[[sqlite3.Connection], T], *, erases: bool = False) -> asyncio.Future[T]:
        """Queue `work`, and return a future of its committed result.

        Cancelling the future does not cancel the work. `work` runs a second time if another job of its group
        fails.
        """
        if self._jobs.qsize() >= MAX_WAITING:
            raise HalError("SERVICE_UNAVAILABLE", "The database is overloaded.")
        future: asyncio.Future[T] = self._loop.create_future()
        self._jobs.put(_Job(work, future, erases))
        return future

    def _thread_main(self) -> None:
        try:
            self._serve()
        finally:
            self._report([self._closed])

    def _serve(self) -> None:
        try:
            db = self._connect()
        except Exception as error:
            self._opened.error = error
            return
        finally:
            self._report([self._opened])
        with closing(db):
            if self._scrub:
                # Nothing interrupts SQLite's own wait for a lock, so `_begin` waits in short steps.
                (lock_ms,) = db.execute("PRAGMA busy_timeout").fetchone()
                db.execute(f"PRAGMA busy_timeout = {min(lock_ms, _LOCK_POLL_MS)}")
                self._lock_seconds = lock_ms / 1000
            while (group := self._next_group()) is not None:
                if group:
                    self._commit(db, group)
                self._scrub_if_due(db, group)
                self._report(group)

    def _next_group(self) -> list[_Job] | None:
        """Wait for the next jobs. None means stop, and an empty list lets a pending scrub run."""
        group: list[_Job] = []
        with suppress(Empty):
            job = self._jobs.get(timeout=None if self._scrub_at is None else _SCRUB_RETRY_SECONDS)
            while job is not None:
                group.append(job)
                if len(group) == _MAX_GROUP or self._jobs.empty():
                    return group
                job = self._jobs.get()
            self._jobs.put(None)
            return group or None
        return group

    def _begin(self, db: sqlite3.Connection) -> None:
        deadline = time.monotonic() + self._lock_seconds
        while True:
            try:
                db.execute("BEGIN IMMEDIATE" if self._scrub else "BEGIN")
                return
            except sqlite3.Error as error:
                if not is_busy(error) or time.monotonic() >= min(deadline, self._give_up_at):
                    raise

    def _commit(self, db: sqlite3.Connection, group: list[_Job]) -> None:
        began = False
        try:
            self._begin(db)
            began = True
            with db:
                # Another connection's VACUUM outdates this one's copy of the schema. This read renews it,
                # where a statement that opens a full-text table would fail.
                db.execute("SELECT 1 FROM sqlite_master LIMIT 0")
                for job in group:
                    job.result = job.work(db)
        except Exception as error:
            # A failed group is run again one job at a time, so that no group needs a savepoint for each job.
            for job in group:
                if began and len(group) > 1:
                    self._commit(db, [job])
                else:
                    job.error = error

    def _scrub_if_due(self, db: sqlite3.Connection, group: list[_Job]) -> None:
        retry_is_due = self._scrub_at is not None and self._scrub_at <= time.monotonic()
        if self._scrub and (retry_is_due or any(job.erases for job in group)):
            self._scrub_at = None if self._scrub(db) else time.monotonic() + _SCRUB_RETRY_SECONDS

    def _report(self, group: list[_Job]) -> None:
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            self._loop.call_soon_threadsafe(_resolve_futures, group)


class SqliteThreads(NamedTuple):
    """A database's two threads. Reads have their own, so they never wait for a write."""

    writer: SqliteThread
    reader: SqliteThread


@asynccontextmanager
async def open_threads(
    connect: Callable[[], sqlite3.Connection], scrub: Scrub = empty_wal
) -> AsyncIterator[SqliteThreads]:
    """Start a writer and a reader, and stop them afterwards. Raises whatever `connect` raises."""
    threads = SqliteThreads(SqliteThread(connect, scrub), SqliteThread(connect))
    async with AsyncExitStack() as stack:
        for thread in threads:
            stack.push_async_callback(thread.stop)
            await thread.start()
        yield threads


def _resolve_futures(group: list[_Job]) -> None:
    for job in group:
        if job.future.cancelled():
            continue
        if job.error is None:
            job.future.set_result(job.result)
        else:
            job.future.set_exception(job.error)
