"""The SQLite file's format, and how a connection to it is opened."""

import sqlite3
from contextlib import ExitStack
from pathlib import Path

from hal_engine.core.errors import ConfigError
from hal_engine.databases.sqlite_wal import LOCK_TIMEOUT_MS, use_wal
from hal_engine.stores.sqlite_room import lacks_room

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
            _claim(db, path)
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


def _claim(db: sqlite3.Connection, path: Path) -> None:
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
