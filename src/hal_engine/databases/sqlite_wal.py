"""SQLite's write-ahead log, which lets several processes share a file."""

import sqlite3

from tenacity import retry, retry_if_exception, stop_after_delay, wait_random

LOCK_TIMEOUT_MS = 10_000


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
    """Like `checkpoint`, but False if it fails for any reason."""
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
