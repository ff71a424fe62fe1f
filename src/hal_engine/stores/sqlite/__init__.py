"""The session store in SQLite."""

from hal_engine.stores.sqlite.store import SqliteStore

__all__ = ["SqliteStore"]
