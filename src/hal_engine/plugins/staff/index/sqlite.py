"""The staff's index in SQLite: in memory, or in a file that the processes of one machine may share."""

import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path

from hal_engine.core.errors import ConfigError, HalError
from hal_engine.databases.sqlite import LOCK_TIMEOUT_MS, SqliteThread, open_threads, use_wal
from hal_engine.plugins.staff.index.database import FORMAT_VERSION, Batch, Row, shared_schema
from hal_engine.threads import run_in_thread

APPLICATION_ID = int.from_bytes(b"HALs")

_ADD = "INSERT INTO hal_staff_search (rowid, terms) VALUES (new.number, new.terms)"
_REMOVE = (
    "INSERT INTO hal_staff_search (hal_staff_search, rowid, terms) VALUES ('delete', old.number, old.terms)"
)
_SCHEMA = (
    *shared_schema(key="integer", serial="integer", text="text", blob="blob").split(";"),
    """CREATE VIRTUAL TABLE hal_staff_search USING fts5 (
        terms, content = hal_staff_words, content_rowid = number, tokenize = ascii, detail = none,
        columnsize = 0
    )""",
    "CREATE TABLE hal_staff_upkeep AS SELECT 0 AS unscrubbed_deletes",
    f"CREATE TRIGGER words_added AFTER INSERT ON hal_staff_words BEGIN {_ADD}; END",
    f"""CREATE TRIGGER words_changed AFTER UPDATE ON hal_staff_words WHEN old.terms != new.terms
        BEGIN {_REMOVE}; {_ADD}; END""",
    f"""CREATE TRIGGER words_removed AFTER DELETE ON hal_staff_words
        BEGIN {_REMOVE}; UPDATE hal_staff_upkeep SET unscrubbed_deletes = unscrubbed_deletes + 1; END""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_SCRUB_LOCK_SECONDS = 120
"""Another process may be scrubbing the same file."""


class SqliteDatabase:
    find_in_text = "instr"
    has_terms = "+number IN (SELECT rowid FROM hal_staff_search WHERE hal_staff_search MATCH {})"

    def __init__(self, path: Path | None) -> None:
        """Without a path, the index is in memory."""
        self._path = path

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        if self._path:
            async with open_threads(self._connect) as (self._writer, self._reader):
                yield
            return
        # A database in memory has only one connection.
        self._writer = self._reader = SqliteThread(self._connect, scrub=lambda db: True)
        try:
            await self._writer.start()
            yield
        finally:
            await self._writer.stop()

    def encode_terms(self, terms: Sequence[str]) -> str:
        return " ".join(f'"{term}"' for term in terms)  # No term has a quote in it.

    async def read(self, query: str, *values: object) -> Sequence[Row]:
        return await self._reader.run(lambda db: db.execute(_numbered(query), values).fetchall())

    async def write(
        self, query: str, values: Sequence[object], decide: Callable[[Sequence[Row]], Sequence[Batch]]
    ) -> None:
        def work(db: sqlite3.Connection) -> None:
            for statement, runs in decide(db.execute(_numbered(query), values).fetchall()):
                db.executemany(_numbered(statement), runs)

        await self._writer.run(work)

    async def scrub(self) -> None:
        if self._path:
            await run_in_thread(self._rewrite)

    def _rewrite(self) -> None:
        """FTS5 only marks words as deleted, and SQLite leaves copies of rows in the unused parts of pages."""
        with closing(self._connect(_SCRUB_LOCK_SECONDS)) as db:
            (deletes,) = db.execute("SELECT unscrubbed_deletes FROM hal_staff_upkeep").fetchone()
            if not deletes:
                return
            db.execute("INSERT INTO hal_staff_search (hal_staff_search) VALUES ('rebuild')")
            db.execute("VACUUM")
            db.execute(f"PRAGMA busy_timeout = {LOCK_TIMEOUT_MS}")
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise HalError("BUSY", "A long read keeps erased text in the WAL of the staff's index.")
            # If another chat has been deleted meanwhile, the next scrub must run too.
            done = "UPDATE hal_staff_upkeep SET unscrubbed_deletes = 0 WHERE unscrubbed_deletes = ?"
            db.execute(done, [deletes])

    def _connect(self, lock_seconds: float = 3 * LOCK_TIMEOUT_MS / 1000) -> sqlite3.Connection:
        """Open or create the index. A file that is something else raises ConfigError, and is not changed."""
        with ExitStack() as on_failure:
            try:
                if self._path:
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                db = sqlite3.connect(self._path or ":memory:", lock_seconds, isolation_level=None)
                on_failure.callback(db.close)
                db.executescript("PRAGMA secure_delete = ON; PRAGMA synchronous = NORMAL")
                db.executescript("PRAGMA foreign_keys = ON; BEGIN IMMEDIATE")
                with db:
                    _check_or_create_schema(db)
                use_wal(db)
            except (OSError, ValueError, sqlite3.Error) as error:
                remedy = "Give the path of a new file in a writable folder, and the index is built there."
                raise ConfigError(f"staff.index: cannot use {self._path}: {error}. {remedy}") from error
            on_failure.pop_all()
        return db


def _check_or_create_schema(db: sqlite3.Connection) -> None:
    if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
        for statement in _SCHEMA:
            db.execute(statement)
    found = db.execute("SELECT * FROM pragma_application_id, pragma_user_version").fetchone()
    if found != (APPLICATION_ID, FORMAT_VERSION):
        raise ValueError("it is not a staff index of this release")


def _numbered(statement: str) -> str:
    return statement.replace("$", "?")
