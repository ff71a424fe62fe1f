"""Removes the last traces of deleted logs from a SQLite store's files.

A delete overwrites its own rows. But when SQLite moves rows between pages, it can leave copies of them in a
page's unused space, and only rewriting the file removes those.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

from tenacity import retry, retry_if_not_result, stop_after_delay, wait_fixed

from hal_engine.core.errors import HalError
from hal_engine.databases.sqlite import LOCK_TIMEOUT_MS, checkpoint
from hal_engine.diagnostics import logger
from hal_engine.stores.sqlite.reserve import lacks_room
from hal_engine.threads import run_in_thread

MAX_REWRITTEN_BYTES = 100_000_000
"""Every writer waits while the file is rewritten, so a larger file is left to the operator."""

_REMEDY = "so it may hold stray copies of erased text. Run VACUUM on it when you can."


async def compact(path: Path) -> None:
    """Rewrite the file and empty its WAL. Raises HalError if a reader keeps the WAL from being emptied."""
    await run_in_thread(_compact, path)


def _compact(path: Path) -> None:
    with closing(sqlite3.connect(path.expanduser(), LOCK_TIMEOUT_MS / 1000, isolation_level=None)) as db:
        db.execute("PRAGMA secure_delete = ON")
        _rewrite(db)
        if not _empty_wal(db):
            raise HalError("BUSY", "A long read, such as a backup, keeps erased text in SQLite's WAL.")


def _rewrite(db: sqlite3.Connection) -> None:
    (size,) = db.execute("SELECT page_size * page_count FROM pragma_page_size, pragma_page_count").fetchone()
    if size > MAX_REWRITTEN_BYTES:
        logger.warning("The SQLite store is too large to rewrite while it serves, %s", _REMEDY)
        return
    try:
        db.execute("VACUUM")
    except sqlite3.Error as error:
        if not lacks_room(error):
            raise
        logger.warning("The disk has no room to rewrite the SQLite store, %s", _REMEDY)


@retry(
    retry=retry_if_not_result(bool),
    stop=stop_after_delay(LOCK_TIMEOUT_MS / 1000),
    wait=wait_fixed(0.1),
    retry_error_callback=lambda _: False,
)
def _empty_wal(db: sqlite3.Connection) -> bool:
    return checkpoint(db)
