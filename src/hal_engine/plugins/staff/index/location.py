"""Chooses the database that holds the staff's index."""

from hal_engine.databases.address import Address
from hal_engine.extras import needs
from hal_engine.plugins.retrieval.settings import index_file
from hal_engine.plugins.staff.index.database import Database
from hal_engine.plugins.staff.index.sqlite import SqliteDatabase
from hal_engine.plugins.staff.settings import IN_MEMORY
from hal_engine.stores import SqliteStore, open_store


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
        if Address.of("session_store", store).is_postgres:
            return store
        store = open_store(store)
    if isinstance(store, SqliteStore):
        return f"{str(store.path).removesuffix('.db')}.staff.db"
    return IN_MEMORY
