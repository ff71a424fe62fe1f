"""The index in a SQLite file, which the processes of one machine may share."""

import asyncio
import sqlite3
from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from hal_engine.core.errors import ConfigError
from hal_engine.databases.sqlite import LOCK_TIMEOUT_MS, open_threads, use_wal
from hal_engine.diagnostics import logger
from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.index.contract import Ranking, Row, Vector, Version
from hal_engine.plugins.retrieval.index.sqlite_keywords import CREATE_WORD_USES, KeywordSearch, scoped_terms
from hal_engine.stores.sqlite.compaction import MAX_REWRITTEN_BYTES, compact

if TYPE_CHECKING:
    from hal_engine.plugins.retrieval.index.sqlite_vectors import VectorSearch

_OF_SOURCE = "FROM passages WHERE collection = ? AND source = ?"
_ADD_WORDS = "INSERT INTO words (rowid, terms) VALUES (?, ?)"
_LAST_PASSAGE = "max(last_passage, coalesce((SELECT max(id) FROM passages), 0))"
"""The highest id that a passage has ever had. No id is used twice, since searches cache by id."""
_CLOSING_PURGE_SECONDS = 1
_MAX_LEVELS = 1_000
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
        self._vectors: VectorSearch | None = None

    async def __aenter__(self) -> Self:
        self._keywords, self._rewriting = KeywordSearch(), asyncio.Lock()
        async with AsyncExitStack() as stack:
            threads = open_threads(partial(connect, self._path))
            self._writer, self._reader = await stack.enter_async_context(threads)
            await self._writer.run(_purge, erases=True)  # The last process may not have finished its purge.
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        """Returns within three seconds. A purge that cannot finish by then is left to the next start."""
        async with self._stack:
            self._vectors = None
            with suppress(TimeoutError, sqlite3.Error):
                async with asyncio.timeout(_CLOSING_PURGE_SECONDS):
                    await self._writer.run(_purge, erases=True)

    async def versions(self, collection: str) -> dict[str, Version]:
        def read(db: sqlite3.Connection) -> dict[str, Version]:
            query = "SELECT name, fingerprint, model FROM sources WHERE collection = ?"
            rows = db.execute(query, [_collection_id(db, collection)])
            return {name: Version(*rest) for name, *rest in rows}

        return await self._reader.run(read)

    async def put(self, collection: str, source: str, version: Version, rows: Sequence[Row]) -> None:
        def write(db: sqlite3.Connection) -> None:
            db.execute("INSERT OR IGNORE INTO collections (name) VALUES (?)", [collection])
            id = _collection_id(db, collection)
            _delete(db, id, source)
            db.execute(
                "INSERT INTO sources VALUES (?, ?, ?, ?)", (id, source, version.fingerprint, version.model)
            )
            (last_passage,) = db.execute(f"SELECT {_LAST_PASSAGE} FROM upkeep").fetchone()
            for key, row in enumerate(rows, last_passage + 1):
                db.execute(
                    "INSERT INTO passages VALUES (?, ?, ?, ?, ?, ?)",
                    (key, id, source, row.passage.text, row.passage.heading, row.terms),
                )
                db.execute(_ADD_WORDS, (key, scoped_terms(id, row.terms)))
                if row.vector:
                    db.execute(
                        "INSERT INTO vectors VALUES (?, ?, ?, ?)", (key, id, version.model, row.vector)
                    )

        await self._writer.run(write)

    async def remove(self, collection: str, sources: Collection[str]) -> None:
        def write(db: sqlite3.Connection) -> int | None:
            id = _collection_id(db, collection)
            for source in sources:
                _delete(db, id, source)
            if not db.execute("SELECT 1 FROM sources WHERE collection = ?", [id]).fetchone():
                db.execute("DELETE FROM collections WHERE id = ?", [id])
            _purge(db)
            return id

        changed = await self._writer.run(write, erases=True)

        def drop_cached_vectors(db: sqlite3.Connection) -> None:
            if self._vectors and changed:
                self._vectors.drop_deleted(db, changed, _revisions(db, [collection]).get(changed))

        await self._reader.run(drop_cached_vectors)
        # A search that began before the write kept the old pages in the write-ahead log. It has ended now.
        await self._writer.run(lambda _: None, erases=True)

    async def rewrite(self) -> None:
        """When SQLite moves rows between pages, it can leave copies in unused space. VACUUM removes them."""
        query = "SELECT page_size * page_count FROM pragma_page_size, pragma_page_count"
        if await self._reader.run(lambda db: db.execute(query).fetchone()[0]) > MAX_REWRITTEN_BYTES:
            logger.warning(
                "The index %s is too large to rewrite while it serves, so it may hold stray copies "
                "of erased text. Run VACUUM on it when you can.",
                self._path,
            )
            return
        async with self._rewriting:
            await compact(self._path)

    async def matching(self, collections: Sequence[str], terms: Sequence[str], limit: int) -> Ranking:
        def read(db: sqlite3.Connection) -> Ranking:
            return _passages(db, self._keywords.matching(db, _revisions(db, collections), terms, limit))

        return await self._reader.run(read)

    async def nearest(
        self, collections: Sequence[str], model: str, vector: Vector, floor: float, limit: int
    ) -> Ranking:
        def read(db: sqlite3.Connection) -> Ranking:
            from hal_engine.plugins.retrieval.index.sqlite_vectors import VectorSearch  # It needs numpy.

            vectors = self._vectors = self._vectors or VectorSearch()
            return _passages(
                db, vectors.nearest(db, _revisions(db, collections), model, vector, floor, limit)
            )

        return await self._reader.run(read)


def _collection_id(db: sqlite3.Connection, collection: str) -> int | None:
    return next(iter(_revisions(db, [collection])), None)


def _revisions(db: sqlite3.Connection, collections: Sequence[str]) -> dict[int, int]:
    """Return the revision of each of these collections that exists, by its id. Every write raises it."""
    query = "SELECT id, revision FROM collections WHERE name = ?"
    return dict(row for name in collections for row in db.execute(query, [name]))


def _passages(db: sqlite3.Connection, scores: dict[int, float]) -> Ranking:
    query = "SELECT source, text, heading FROM passages WHERE id = ?"
    return {Passage(*db.execute(query, [key]).fetchone()): score for key, score in scores.items()}


def _delete(db: sqlite3.Connection, collection: int | None, source: str) -> None:
    which = collection, source
    db.execute(f"UPDATE upkeep SET last_passage = {_LAST_PASSAGE}")
    for key, terms in db.execute(f"SELECT id, terms {_OF_SOURCE}", which).fetchall():
        db.execute(
            "INSERT INTO words (words, rowid, terms) VALUES ('delete', ?, ?)",
            (key, scoped_terms(collection, terms)),
        )
        db.execute("DELETE FROM vectors WHERE passage = ?", [key])
    if db.execute(f"DELETE {_OF_SOURCE}", which).rowcount:
        db.execute("UPDATE upkeep SET has_deleted_words = 1")
    db.execute("DELETE FROM sources WHERE collection = ? AND name = ?", which)
    db.execute("UPDATE collections SET revision = revision + 1 WHERE id = ?", [collection])


def _purge(db: sqlite3.Connection) -> None:
    """FTS5 only marks words as deleted. They stay in the file until it merges its segments."""
    is_due = db.execute("UPDATE upkeep SET has_deleted_words = 0 WHERE has_deleted_words").rowcount
    if _levels(db) > _MAX_LEVELS:
        # In SQLite 3.40 each 'optimize' adds an empty level, and FTS5 takes over 2,000 for corruption.
        db.execute("INSERT INTO words (words) VALUES ('delete-all')")
        for key, collection, terms in db.execute("SELECT id, collection, terms FROM passages"):
            db.execute(_ADD_WORDS, (key, scoped_terms(collection, terms)))
    elif is_due:
        db.execute("INSERT INTO words (words) VALUES ('optimize')")


def _levels(db: sqlite3.Connection) -> int:
    """Return how many levels of segments FTS5 has: the varint after four bytes of its structure record."""
    first, second = db.execute("SELECT substr(block, 5, 2) FROM words_data WHERE id = 10").fetchone()[0]
    return int(first if first < 128 else (first - 128) * 128 + second)


def connect(path: Path) -> sqlite3.Connection:
    """Open or create the index. A file that is something else raises ConfigError, and is not changed."""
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
            db.execute(CREATE_WORD_USES)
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
    if not db.execute("SELECT 1 FROM pragma_table_info('upkeep') WHERE name = 'last_passage'").fetchone():
        # The first release does not know this column, and can still use a file that has it.
        db.execute("ALTER TABLE upkeep ADD COLUMN last_passage INTEGER NOT NULL DEFAULT 0")
    db.execute("UPDATE upkeep SET has_deleted_words = has_deleted_words")  # Fails if it is read-only.
