"""The SQLite file's format, and how a connection to it is opened."""

import sqlite3
from contextlib import ExitStack
from pathlib import Path

from tenacity import retry, retry_if_exception, stop_after_delay, wait_random

from hal_engine.core.errors import ConfigError

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"HALe")
LOCK_TIMEOUT_MS = 10_000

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
        raise ConfigError(
            f"session_store: cannot use {path}: {error}. "
            "It must be a HAL Engine database or a new file, and both it and its folder must be writable."
        ) from error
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
    # Written every time, so that a read-only file fails at start-up and not at the first message.
    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    db.execute("COMMIT")


def _is_busy(error: BaseException) -> bool:
    return isinstance(error, sqlite3.OperationalError) and error.sqlite_errorname.startswith("SQLITE_BUSY")


@retry(
    retry=retry_if_exception(_is_busy),
    stop=stop_after_delay(LOCK_TIMEOUT_MS / 1000),
    wait=wait_random(0, 0.05),
    reraise=True,
)
def use_wal(db: sqlite3.Connection) -> None:
    # SQLite does not wait for the lock that this switch needs, and processes often start together.
    db.execute("PRAGMA journal_mode = WAL").fetchall()


def empty_wal(db: sqlite3.Connection) -> bool:
    """Drop the old pages that the write-ahead log holds. False if another connection still needs them."""
    db.execute("PRAGMA busy_timeout = 100")  # Every writer waits while this does.
    try:
        return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
    except sqlite3.Error:
        return False
    finally:
        db.execute(f"PRAGMA busy_timeout = {LOCK_TIMEOUT_MS}")
