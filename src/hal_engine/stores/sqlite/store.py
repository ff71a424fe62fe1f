"""A store in one SQLite file, which several processes on one machine may share."""

import asyncio
import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Self, TypeVar

from hal_engine.core.errors import ConfigError
from hal_engine.core.store import Head, Page
from hal_engine.databases.sqlite import LOCK_TIMEOUT_MS, SqliteThreads, open_threads, use_wal
from hal_engine.stores.sqlite.reserve import DiskReserve, lacks_room

T = TypeVar("T")

_COLUMNS = "id, kind, owner, length, created_at, updated_at, title, preview, entry_count, checkpoint, wake_at"
_head_values = attrgetter(*_COLUMNS.split(", "))

_CREATE_HEAD = f"INSERT INTO heads ({_COLUMNS}) VALUES (?,?,?,?,?,?,?,?,?,?,?) ON CONFLICT (id) DO NOTHING"
_REPLACE_HEAD = """
    UPDATE heads SET kind = ?2, owner = ?3, length = ?4, created_at = ?5, updated_at = ?6, title = ?7,
        preview = ?8, entry_count = ?9, checkpoint = ?10, wake_at = ?11
    WHERE id = ?1 AND length = ?12
"""


FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"HALe")

_SCHEMA = (
    """CREATE TABLE heads (
        id TEXT PRIMARY KEY, kind TEXT NOT NULL, owner TEXT NOT NULL, length INTEGER NOT NULL,
        created_at REAL NOT NULL, updated_at REAL NOT NULL, title TEXT NOT NULL, preview TEXT NOT NULL,
        entry_count INTEGER NOT NULL, checkpoint INTEGER NOT NULL, wake_at REAL
    ) WITHOUT ROWID""",
    "CREATE INDEX heads_by_kind ON heads (kind, updated_at, id)",
    "CREATE INDEX heads_by_owner ON heads (kind, owner, updated_at, id)",
    "CREATE INDEX heads_by_wake ON heads (wake_at) WHERE wake_at IS NOT NULL",
    """CREATE TABLE records (
        id TEXT NOT NULL, position INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (id, position)
    )""",
)


class SqliteStore:
    """Use it in `async with`, which raises ConfigError if the file cannot be used.

    An append that has returned survives the death of the process. With `synchronous="normal"`, a power
    cut may undo the latest appends, each one whole; "full" prevents that with a disk flush per commit.
    """

    def __init__(self, path: str | os.PathLike[str], *, synchronous: str = "normal") -> None:
        if synchronous.lower() not in ("normal", "full"):
            raise ConfigError("session_store: synchronous must be normal or full.")
        self.path = Path(path)
        self._synchronous = synchronous
        self._threads: SqliteThreads | None = None
        self._cleanup = AsyncExitStack()

    async def __aenter__(self) -> Self:
        if self._threads is not None:
            raise RuntimeError("This SqliteStore is already open. Give each engine its own.")
        self._reserve = await asyncio.to_thread(DiskReserve, self.path)
        self._reserve_lock = asyncio.Lock()
        async with AsyncExitStack() as stack:
            threads = await stack.enter_async_context(open_threads(self._connect, self._reserve.scrub))
            # This scrub makes the reserve, and finishes any delete that a crash interrupted.
            await threads.writer.run(lambda _: None, erases=True)
            self._threads, self._cleanup = threads, stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._threads = None
        await self._cleanup.aclose()

    @property
    def _open_threads(self) -> SqliteThreads:
        if self._threads is None:
            raise RuntimeError("This SqliteStore is not open. Start the engine, or use `async with store`.")
        return self._threads

    async def append(
        self, session_id: str, expected_length: int, records: Sequence[bytes], head: Head
    ) -> bool:
        rows = [(session_id, position, data) for position, data in enumerate(records, expected_length)]
        values = _head_values(head)

        def write(check_room: Callable[[sqlite3.Connection], None], db: sqlite3.Connection) -> bool:
            if expected_length == 0:
                accepted = db.execute(_CREATE_HEAD, values).rowcount == 1
            else:
                accepted = db.execute(_REPLACE_HEAD, (*values, expected_length)).rowcount == 1
            if accepted:
                db.executemany("INSERT INTO records VALUES (?,?,?)", rows)
                check_room(db)
            return accepted

        try:
            return await self._open_threads.writer.run(partial(write, self._reserve.check))
        except (OSError, sqlite3.Error) as error:
            return await self._retry_with_reserve(error, partial(write, self._reserve.check_or_lend))

    async def read(self, session_id: str, after: int, limit: int) -> Page | None:
        def select(db: sqlite3.Connection) -> Page | None:
            query = f"SELECT {_COLUMNS} FROM heads WHERE id = ? AND length > 0"  # See `Room.hide`.
            row = db.execute(query, (session_id,)).fetchone()
            if row is None:
                return None
            head = Head(*row)
            count = min(limit, head.length - after)
            if count <= 0:
                return Page(head, [])
            rows = db.execute(
                "SELECT data FROM records WHERE id = ? AND position >= ? ORDER BY position LIMIT ?",
                (session_id, after, count),
            )
            return Page(head, [data for (data,) in rows])

        return await self._open_threads.reader.run(select)

    async def find(
        self, kind: str, owner: str | None, before: tuple[float, str] | None, limit: int
    ) -> Sequence[Head]:
        query = f"SELECT {_COLUMNS} FROM heads WHERE kind = ?"
        values: list[object] = [kind]
        if owner is not None:
            query += " AND owner = ?"
            values.append(owner)
        if before is not None:
            query += " AND (updated_at, id) < (?, ?)"
            values.extend(before)
        query += " ORDER BY updated_at DESC, id DESC LIMIT ?"
        values.append(limit)
        return await self._open_threads.reader.run(
            lambda db: [Head(*row) for row in db.execute(query, values)]
        )

    async def due(self, now: float, limit: int) -> Sequence[str]:
        query = "SELECT id FROM heads WHERE wake_at <= ? ORDER BY wake_at LIMIT ?"
        return await self._open_threads.reader.run(
            lambda db: [row[0] for row in db.execute(query, (now, limit))]
        )

    async def delete(self, session_id: str) -> None:
        def erase(db: sqlite3.Connection) -> None:
            db.execute("DELETE FROM records WHERE id = ?", (session_id,))
            db.execute("DELETE FROM heads WHERE id = ?", (session_id,))

        try:
            await self._open_threads.writer.run(erase, erases=True)
        except sqlite3.Error as error:
            # Another process may use up the lent room first.
            await self._retry_with_reserve(error, partial(self._reserve.hide, log_id=session_id), attempts=3)

    async def _retry_with_reserve(
        self, error: Exception, work: Callable[[sqlite3.Connection], T], attempts: int = 1
    ) -> T:
        """If `error` is a lack of room, empty the WAL and run `work`. Otherwise raise it."""
        while lacks_room(error):
            if not attempts:
                raise self._reserve.refuse(error) from error
            attempts -= 1
            async with self._reserve_lock:  # The reserve has room for one write at a time.
                try:
                    await self._open_threads.writer.run(lambda _: self._reserve.note_shortage(), erases=True)
                    return await self._open_threads.writer.run(work, erases=True)
                except (OSError, sqlite3.Error) as again:
                    error = again
        raise error

    def _connect(self) -> sqlite3.Connection:
        try:
            return connect(self.path, self._synchronous)
        except ConfigError as error:
            if not lacks_room(error.__cause__):
                raise
        self._reserve.release()  # Even opening the file needs room, for the WAL's index.
        return connect(self.path, self._synchronous)


def connect(path: Path, synchronous: str) -> sqlite3.Connection:
    """Open the file, creating it and its folder if need be. A file that is refused is left unchanged."""
    try:
        path = path.expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as on_failure:
            db = sqlite3.connect(path, timeout=LOCK_TIMEOUT_MS / 1000, isolation_level=None)
            on_failure.callback(db.close)
            db.execute(f"PRAGMA synchronous = {synchronous}")
            db.execute("PRAGMA secure_delete = ON")
            _check_or_create_schema(db, path)
            use_wal(db)
            on_failure.pop_all()
    except (OSError, RuntimeError, sqlite3.Error) as error:
        remedy = (
            "It must be a HAL Engine database or a new file, and both it and its folder must be writable."
        )
        if lacks_room(error):
            remedy = "Its disk or quota is full. Free 2 MB, which is enough to start and to delete chats."
        raise ConfigError(f"session_store: cannot use {path}: {error}. {remedy}") from error
    return db


def _check_or_create_schema(db: sqlite3.Connection, path: Path) -> None:
    db.execute("BEGIN IMMEDIATE")
    application, version, tables = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application == version == tables == 0:
        for statement in _SCHEMA:
            db.execute(statement)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    elif application != APPLICATION_ID:
        raise ConfigError(f"session_store: {path} is another program's database. Choose another file.")
    elif version > FORMAT_VERSION:
        raise ConfigError(
            f"session_store: {path} has format {version}, and this release reads format {FORMAT_VERSION}. "
            "Upgrade HAL Engine."
        )
    # Set every time, so that a read-only file fails at start-up and not at the first message.
    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    db.execute("ROLLBACK" if version == FORMAT_VERSION else "COMMIT")  # A commit needs room on the disk.
