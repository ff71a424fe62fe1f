"""The index in a SQLite file, which the processes of one machine may share."""

import sqlite3
from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from hal_engine.core.errors import ConfigError
from hal_engine.databases.sqlite import LOCK_TIMEOUT_MS, open_threads, use_wal
from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.index.contract import Row, Vector, Version

if TYPE_CHECKING:
    from hal_engine.plugins.retrieval.index.sqlite_vectors import Vectors

_OF_SOURCE = "FROM passages WHERE collection = ? AND source = ?"
_MATCHING = "SELECT rowid FROM words WHERE words MATCH ? ORDER BY bm25(words), rowid LIMIT ?"
FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"HALi")

# A collection's id is never used again, since other processes may still hold its vectors.
_SCHEMA = f"""
CREATE TABLE collections (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE, revision INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE sources (
    collection INTEGER, name TEXT, fingerprint TEXT NOT NULL, model TEXT NOT NULL,
    PRIMARY KEY (collection, name)
) WITHOUT ROWID;
CREATE TABLE passages (
    id INTEGER PRIMARY KEY, collection INTEGER NOT NULL, source TEXT NOT NULL,
    text TEXT NOT NULL, heading TEXT NOT NULL, terms TEXT NOT NULL
);
CREATE INDEX passages_by_source ON passages (collection, source);
CREATE TABLE vectors (
    passage INTEGER PRIMARY KEY, collection INTEGER NOT NULL, model TEXT NOT NULL, data BLOB NOT NULL
);
CREATE INDEX vectors_by_model ON vectors (collection, model);
CREATE VIRTUAL TABLE words USING fts5 (terms, content = '', tokenize = 'ascii');
CREATE TABLE upkeep AS SELECT 0 AS has_deleted_words;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION}
"""


class SqliteIndex:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._vectors: Vectors | None = None

    async def __aenter__(self) -> Self:
        self._stack = AsyncExitStack()
        threads = open_threads(partial(connect, self._path))
        self._writer, self._reader = await self._stack.enter_async_context(threads)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        async with self._stack:
            self._vectors = None
            await self._writer.run(_purge, erases=True)

    async def versions(self, collection: str) -> dict[str, Version]:
        def read(db: sqlite3.Connection) -> dict[str, Version]:
            query = "SELECT name, fingerprint, model FROM sources WHERE collection = ?"
            return {name: Version(*rest) for name, *rest in db.execute(query, [_number(db, collection)])}

        return await self._reader.run(read)

    async def put(self, collection: str, source: str, version: Version, rows: Sequence[Row]) -> None:
        def write(db: sqlite3.Connection) -> None:
            db.execute("INSERT OR IGNORE INTO collections (name) VALUES (?)", [collection])
            number = _number(db, collection)
            _delete(db, number, source)
            db.execute(
                "INSERT INTO sources VALUES (?, ?, ?, ?)",
                (number, source, version.fingerprint, version.model),
            )
            for row in rows:
                key = db.execute(
                    "INSERT INTO passages VALUES (NULL, ?, ?, ?, ?, ?)",
                    (number, source, row.passage.text, row.passage.heading, row.terms),
                ).lastrowid
                db.execute(
                    "INSERT INTO words (rowid, terms) VALUES (?, ?)", (key, _scoped(number, row.terms))
                )
                if row.vector:
                    db.execute(
                        "INSERT INTO vectors VALUES (?, ?, ?, ?)", (key, number, version.model, row.vector)
                    )

        await self._writer.run(write)

    async def remove(self, collection: str, sources: Collection[str]) -> None:
        def write(db: sqlite3.Connection) -> int | None:
            number = _number(db, collection)
            for source in sources:
                _delete(db, number, source)
            if not db.execute("SELECT 1 FROM sources WHERE collection = ?", [number]).fetchone():
                db.execute("DELETE FROM collections WHERE id = ?", [number])
            _purge(db)
            return number

        number = await self._writer.run(write, erases=True)
        if (vectors := self._vectors) and number:
            await self._reader.run(lambda _: vectors.forget(number))

    async def matching(self, collection: str, terms: Sequence[str], limit: int) -> list[Passage]:
        def read(db: sqlite3.Connection) -> list[Passage]:
            if (number := _number(db, collection)) is None:
                return []
            query = " OR ".join(f'"{_scoped(number, term)}"' for term in terms)
            return _passages(db, [key for (key,) in db.execute(_MATCHING, (query, limit))])

        return await self._reader.run(read)

    async def nearest(
        self, collection: str, model: str, vector: Vector, floor: float, limit: int
    ) -> list[Passage]:
        def read(db: sqlite3.Connection) -> list[Passage]:
            from hal_engine.plugins.retrieval.index.sqlite_vectors import Vectors  # It needs numpy.

            if (number := _number(db, collection)) is None:
                return []
            vectors = self._vectors = self._vectors or Vectors()
            return _passages(db, vectors.nearest(db, number, model, vector, floor, limit))

        return await self._reader.run(read)


def _number(db: sqlite3.Connection, collection: str) -> int | None:
    row = db.execute("SELECT id FROM collections WHERE name = ?", [collection]).fetchone()
    return row[0] if row else None


def _scoped(collection: int | None, terms: str) -> str:
    """Each collection has terms of its own, so a search never reads another's entries."""
    return " ".join(f"{collection}x{term}" for term in terms.split())


def _passages(db: sqlite3.Connection, keys: Sequence[int]) -> list[Passage]:
    query = "SELECT source, text, heading FROM passages WHERE id = ?"
    return [Passage(*db.execute(query, [key]).fetchone()) for key in keys]


def _delete(db: sqlite3.Connection, collection: int | None, source: str) -> None:
    which = collection, source
    for key, terms in db.execute(f"SELECT id, terms {_OF_SOURCE}", which).fetchall():
        db.execute(
            "INSERT INTO words (words, rowid, terms) VALUES ('delete', ?, ?)",
            (key, _scoped(collection, terms)),
        )
        db.execute("DELETE FROM vectors WHERE passage = ?", [key])
    if db.execute(f"DELETE {_OF_SOURCE}", which).rowcount:
        db.execute("UPDATE upkeep SET has_deleted_words = 1")
    db.execute("DELETE FROM sources WHERE collection = ? AND name = ?", which)
    db.execute("UPDATE collections SET revision = revision + 1 WHERE id = ?", [collection])


def _purge(db: sqlite3.Connection) -> None:
    """FTS5 only marks words as deleted. They stay in the file until it merges its segments."""
    if db.execute("UPDATE upkeep SET has_deleted_words = 0 WHERE has_deleted_words").rowcount:
        db.execute("INSERT INTO words (words) VALUES ('optimize')")


def connect(path: Path) -> sqlite3.Connection:
    """Raises ConfigError for a file that is not an index, and leaves it unchanged."""
    with ExitStack() as on_failure:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Another process may be writing a whole book.
            db = sqlite3.connect(path, timeout=6 * LOCK_TIMEOUT_MS / 1000, isolation_level=None)
            on_failure.callback(db.close)
            db.executescript("PRAGMA secure_delete = ON; PRAGMA synchronous = NORMAL; BEGIN IMMEDIATE")
            with db:
                _prepare(db)
            use_wal(db)
        except (OSError, ValueError, sqlite3.Error) as error:
            raise ConfigError(
                f"index: cannot use {path}: {error}. Give the path of a new file in a writable folder."
            ) from error
        on_failure.pop_all()
    return db


def _prepare(db: sqlite3.Connection) -> None:
    if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
        for statement in _SCHEMA.split(";"):
            db.execute(statement)
    application, version = db.execute("SELECT * FROM pragma_application_id, pragma_user_version").fetchone()
    if application != APPLICATION_ID:
        raise ValueError("it is a database of something else")
    if version != FORMAT_VERSION:
        raise ValueError(f"it has format {version}, and this release reads format {FORMAT_VERSION}")
    db.execute("UPDATE upkeep SET has_deleted_words = has_deleted_words")  # Fails if it is read-only.
