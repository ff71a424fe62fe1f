"""Chooses the database that holds the staff's index."""

from urllib.parse import parse_qsl, urlencode

from hal_engine.extras import needs
from hal_engine.plugins.retrieval.settings import index_file
from hal_engine.plugins.staff.index.database import Database
from hal_engine.plugins.staff.index.sqlite import SqliteDatabase
from hal_engine.plugins.staff.settings import IN_MEMORY
from hal_engine.stores import SqliteStore, open_store

_OPTIONS_OF_THE_STORE = ("pool_size", "statement_cache_size")


def database_for(index: str | None, session_store: object) -> Database:
    """The database that `staff.index` names, or else the one that suits the store. Does no I/O."""
    address = index or _default_address(session_store)
    if address == IN_MEMORY:
        return SqliteDatabase(None)
    if file := index_file(address):
        return SqliteDatabase(file)
    with needs("postgres", "The staff's index in PostgreSQL"):
        from hal_engine.plugins.staff.index.postgres import PostgresDatabase
    return PostgresDatabase(address)


def _default_address(store: object) -> str:
    if isinstance(store, str):
        scheme, _, rest = store.strip().partition("://")
        if scheme.lower() in ("postgresql", "postgres"):
            location, _, query = rest.partition("?")
            options = [pair for pair in parse_qsl(query) if pair[0] not in _OPTIONS_OF_THE_STORE]
            return f"postgresql://{location}?{urlencode(options)}"
        store = open_store(store)
    if isinstance(store, SqliteStore):
        return f"{str(store.path).removesuffix('.db')}.staff.db"
    return IN_MEMORY
