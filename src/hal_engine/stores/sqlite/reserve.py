"""Keeps enough room on a full disk for SQLite to delete logs.

SQLite writes every change to its write-ahead log (WAL) first, so even a delete needs room. The WAL can be
emptied only by copying its pages to the database file, which may have to grow. A reserve file holds the room
for both, and the database may grow only if the reserve can too.

When the disk is full, the room for a delete is lent to the WAL, and comes back when that is emptied. The room
for the file's growth is never lent, or the WAL could not be emptied again. The reserve changes only under
SQLite's write lock, so processes do not take each other's room.
"""

import errno
import os
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from hal_engine.core.errors import StoreFull
from hal_engine.databases.sqlite import checkpoint

_MIN_RESERVE_BYTES = 2**20
_MAX_SPARE_BYTES = 16 * 2**20
"""A sixteenth of the database's size, up to this, is also reserved, so that large appends can reuse deleted
pages.
"""
_STEP_BYTES = 32 * 1024
"""How far the database may grow between two checks."""
_HEADROOM_BYTES = 256 * 1024
"""The extra room that is demanded after a refusal.

Otherwise a health check would pass while messages fail.
"""
_PIECE_BYTES = 128 * 1024
"""The most of a record that one transaction overwrites when room is short."""

_SIZES = "SELECT * FROM pragma_page_size, pragma_page_count, pragma_freelist_count"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# A log that is too large to delete at once is first hidden, by a head with no kind and no length.
_HIDE = """
    UPDATE heads SET kind = '', owner = '', length = 0, title = '', preview = '', wake_at = NULL WHERE id = ?
"""
_NEXT_HIDDEN = """
    SELECT id, records.rowid, length(data) FROM heads LEFT JOIN records USING (id)
    WHERE kind = '' AND length = 0 AND id = coalesce(?, id) LIMIT 1
"""


def lacks_room(error: BaseException | None) -> bool:
    if isinstance(error, OSError):
        return error.errno in _NO_ROOM
    # SQLite reports a quota or a limit on file size as a failed write.
    names = "SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE"
    return getattr(error, "sqlite_errorname", None) in names


class DiskReserve:
    """Manages the reserve file. The methods that take a connection run on the writer's thread."""

    def __init__(self, path: Path) -> None:
        # Unlike `Path`'s methods these never raise, so `connect` gets to explain a bad path.
        self._database = Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111
        self._reserve = Path(f"{self._database}-reserve")
        self._filler = os.urandom(2**18)  # Zeros would take no room on a file system that compresses.
        self._allowed_pages = 0
        self._had_shortage = True
        """Whether room has run out since the last check. A scrub then sets the reserve to its least size."""
        self._has_refused = False

    def check(self, db: sqlite3.Connection) -> None:
        """Call before committing an append. Raises OSError if the append would leave no room to delete."""
        if db.execute("PRAGMA page_count").fetchone()[0] <= self._allowed_pages:
            return
        page_bytes, pages, free_pages = db.execute(_SIZES).fetchone()
        size, spare = pages * page_bytes, 0
        if not free_pages:
            pages += _STEP_BYTES // page_bytes
            headroom = min(size, _HEADROOM_BYTES) if self._has_refused else 0
            spare = min(size // 16, _MAX_SPARE_BYTES) + headroom
            if size + 2 * _STEP_BYTES + headroom > _max_file_bytes():  # A delete may split a page too.
                raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        # The WAL fills and empties all the time. The slack keeps the reserve from shrinking each time.
        self._reserve_room(db, _MIN_RESERVE_BYTES + spare, slack=_MAX_SPARE_BYTES)
        self._allowed_pages, self._had_shortage, self._has_refused = pages, False, False

    def check_or_lend(self, db: sqlite3.Connection) -> None:
        """Like `check`, but an append that fits in the pages of deleted logs may use the reserve."""
        if db.execute("PRAGMA freelist_count").fetchone()[0]:
            self._lend(db)
        else:
            self.check(db)
            self.note_shortage()

    def hide(self, db: sqlite3.Connection, log_id: str) -> None:
        """Make a log unreachable, in a few pages of the WAL. `scrub` then deletes it piece by piece."""
        db.execute(_HIDE, (log_id,))
        self._lend(db)

    def note_shortage(self) -> None:
        self._allowed_pages, self._had_shortage = 0, True

    def release(self) -> None:
        """Give up the whole reserve. Nothing may be written until the WAL has been copied to the file."""
        self.note_shortage()
        self._reserve.unlink(missing_ok=True)

    def scrub(self, db: sqlite3.Connection) -> bool:
        """Delete the hidden logs, empty the WAL and restore the reserve. False means try again later."""
        is_done = False
        with suppress(OSError, sqlite3.Error):
            while record := db.execute(_NEXT_HIDDEN, (None,)).fetchone():
                self._delete_hidden(db, record)
            is_done = self._empty_wal(db)
        if self._had_shortage:
            try:
                with _write_lock(db), suppress(OSError):
                    self._reserve_room(db, _MIN_RESERVE_BYTES)
            except sqlite3.Error:
                return False
        return is_done

    def refuse(self, error: Exception) -> StoreFull:
        """Note that a write `lacks_room` even with the reserve, and return the error to raise."""
        self._allowed_pages, self._has_refused = 0, True
        code = getattr(error, "errno", None)
        if code == errno.ENOSPC or getattr(error, "sqlite_errorname", None) == "SQLITE_FULL":
            cause = f"The disk that holds {self._database} is full. Free or add space"
        elif code == errno.EDQUOT or (limit := _max_file_bytes()) == sys.maxsize:
            cause = f"The disk quota for {self._database} is used up, or its disk is failing. Raise the quota"
        else:
            cause = f"{self._database} has reached the limit of {limit} bytes a file. Raise `ulimit -f`"
        return StoreFull(f"{cause}, delete chats, or lower retention_days.")

    def _delete_hidden(self, db: sqlite3.Connection, record: tuple[str, int | None, int | None]) -> None:
        """Delete a small record of a hidden log, empty a large one, or delete the head if none is left."""
        log_id, rowid, size = record

        def overwrite(start: int, end: int) -> None:
            with db.blobopen("records", "data", rowid or 0) as blob:
                blob.seek(start)
                blob.write(bytes(end - start))

        def commit(change: Callable[[], object], *, lend: bool = False) -> None:
            try:
                with _write_lock(db):
                    # Another process may have deleted the record, and given its rowid to a new one.
                    if db.execute(_NEXT_HIDDEN, (log_id,)).fetchone() == record:
                        change()
                    if lend:
                        self._lend(db)
            except sqlite3.Error as error:
                if lend or not lacks_room(error):
                    raise
                self._empty_wal(db)
                commit(change, lend=True)

        if size is None:
            commit(partial(db.execute, "DELETE FROM heads WHERE id = ?", (log_id,)))
        elif size <= _PIECE_BYTES:
            commit(partial(db.execute, "DELETE FROM records WHERE rowid = ?", (rowid,)))
        else:
            for start in range(0, size, _PIECE_BYTES):
                commit(partial(overwrite, start, min(start + _PIECE_BYTES, size)))
            # FAST frees the pages without writing all those zeros again. The row is only emptied, since
            # deleting it could also free a page that holds copies of its neighbours.
            db.execute("PRAGMA secure_delete = FAST")
            try:
                commit(partial(db.execute, "UPDATE records SET data = x'' WHERE rowid = ?", (rowid,)))
            finally:
                db.execute("PRAGMA secure_delete = ON")

    def _empty_wal(self, db: sqlite3.Connection) -> bool:
        try:
            return checkpoint(db)
        except sqlite3.Error as error:
            if not lacks_room(error):
                raise
        # A passive checkpoint needs no write lock, so holding that keeps writers from the released room.
        with _write_lock(db), closing(sqlite3.connect(self._database)) as copier:
            self.release()
            try:
                copier.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            finally:
                self._lend(db)
        return checkpoint(db)

    def _lend(self, db: sqlite3.Connection) -> None:
        """Shrink the reserve, so that the WAL can use its room."""
        self.note_shortage()
        with suppress(OSError):
            self._reserve_room(db, _STEP_BYTES)

    def _reserve_room(self, db: sqlite3.Connection, extra: int, slack: int = 0) -> None:
        """Hold the room by which the database file has yet to grow, and `extra` bytes more."""
        page_bytes, pages, _ = db.execute(_SIZES).fetchone()
        only_in_wal = max(0, pages * page_bytes - self._database.stat().st_size)
        wanted = min(only_in_wal + extra, _max_file_bytes())
        if not os.access(self._reserve, os.W_OK):  # A command that ran as root may have made it.
            self._reserve.unlink(missing_ok=True)
        with self._reserve.open("ab", buffering=0) as file:
            if file.tell() > wanted + slack:
                file.truncate(wanted)
            while (missing := wanted - file.tell()) > 0:
                file.write(self._filler[:missing])


@contextmanager
def _write_lock(db: sqlite3.Connection) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


def _max_file_bytes() -> int:
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit
