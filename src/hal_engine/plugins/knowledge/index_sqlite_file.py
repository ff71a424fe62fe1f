"""The format of the index's SQLite file."""

import sqlite3
from contextlib import ExitStack
from pathlib import Path

from hal_engine.core.errors import ConfigError
from hal_engine.databases.sqlite_wal import LOCK_TIMEOUT_MS, use_wal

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
