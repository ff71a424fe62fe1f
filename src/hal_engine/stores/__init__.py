"""The built-in session stores, chosen by URL."""

from hal_engine.core.errors import ConfigError
from hal_engine.core.store import SessionStore
from hal_engine.databases.address import Address
from hal_engine.extras import needs
from hal_engine.stores.memory import MemoryStore
from hal_engine.stores.sqlite import SqliteStore

__all__ = ["MemoryStore", "SqliteStore", "open_store"]


def open_store(url: str) -> SessionStore:
    """The store that a URL names. Does no I/O: a store connects when it is entered.

    Raises ConfigError, which quotes no value from the URL, since any may be a password.
    """
    address = Address.of("session_store", url)
    location = address.location
    if address.scheme == "memory" and not location:
        address.check_options(("max_logs", "max_bytes"))
        return MemoryStore(**address.numbers("max_logs", "max_bytes"))
    if address.scheme == "sqlite" and location.startswith("/") and location not in ("/", "/:memory:"):
        address.check_options(("synchronous",))
        return SqliteStore(location[1:], **address.options())
    if address.is_redis:
        with needs("redis", "A session store in Redis"):
            from hal_engine.stores.redis import RedisStore
        return RedisStore(url, prefix=address.options().get("prefix", "hal"), **address.numbers("pool_size"))
    if address.is_postgres:
        with needs("postgres", "A session store in PostgreSQL"):
            from hal_engine.databases.postgres import CONNECTION_OPTIONS, POOL_OPTIONS, for_asyncpg
            from hal_engine.stores.postgres import PostgresStore
        address = for_asyncpg(address)
        address.check_options((*POOL_OPTIONS, *CONNECTION_OPTIONS))
        return PostgresStore(address.url, **address.numbers(*POOL_OPTIONS))
    raise ConfigError(
        "session_store is not a supported URL. Use memory://, sqlite:///relative/path.db, "
        "sqlite:////absolute/path.db, postgresql://HOST/DATABASE or redis://HOST."
    )
