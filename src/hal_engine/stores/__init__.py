"""The built-in session stores, chosen by URL."""

from urllib.parse import parse_qsl, urlencode

from hal_engine.core.errors import ConfigError
from hal_engine.core.store import SessionStore
from hal_engine.extras import needs
from hal_engine.stores.memory import MemoryStore
from hal_engine.stores.sqlite import SqliteStore

__all__ = ["MemoryStore", "SqliteStore", "open_store"]

# The options that are passed on to the drivers.
_REDIS_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs", "ssl_check_hostname")
_POSTGRES_OPTIONS = (
    *("host", "port", "dbname", "user", "password", "passfile", "target_session_attrs"),
    *("sslmode", "sslrootcert", "sslcert", "sslkey", "sslpassword", "sslcrl", "sslnegotiation"),
    *("application_name", "search_path", "options"),
)


def open_store(url: str) -> SessionStore:
    """The store that a URL names. Does no I/O: a store connects when it is entered.

    Raises ConfigError, which quotes no part of the URL, since any part may be a password.
    """
    address, _, query = url.strip().partition("?")
    scheme, separator, location = address.partition("://")
    match scheme.lower() + separator:
        case "memory://" if not location:
            options = _options(query, "max_logs", "max_bytes")
            return MemoryStore(**_take_numbers(options, "max_logs", "max_bytes"))
        case "sqlite://" if location.startswith("/") and location not in ("/", "/:memory:"):
            return SqliteStore(location[1:], **_options(query, "synchronous"))
        case "redis://" | "rediss://" | "redis+cluster://" | "rediss+cluster://":
            with needs("redis", "A session store in Redis"):
                from hal_engine.stores.redis import RedisStore
            options = _options(
                query, "prefix", "pool_size", *(_REDIS_TLS_OPTIONS if "rediss" in scheme.lower() else ())
            )
            prefix, numbers = options.pop("prefix", "hal"), _take_numbers(options, "pool_size")
            return RedisStore(_with_options(address, options), prefix=prefix, **numbers)
        case "postgresql://" | "postgres://":
            with needs("postgres", "A session store in PostgreSQL"):
                from hal_engine.stores.postgres import PostgresStore
            options = _options(query, "pool_size", "statement_cache_size", *_POSTGRES_OPTIONS)
            numbers = _take_numbers(options, "pool_size", "statement_cache_size")
            return PostgresStore(_with_options(address, options), **numbers)
    raise ConfigError(
        "session_store is not a supported URL. Use memory://, sqlite:///relative/path.db, "
        "sqlite:////absolute/path.db, postgresql://HOST/DATABASE or redis://HOST."
    )


def _options(query: str, *known: str) -> dict[str, str]:
    pairs = parse_qsl(query, keep_blank_values=True)
    options = dict(pairs)
    if len(options) < len(pairs) or not options.keys() <= set(known):
        raise ConfigError(
            f"session_store has an unknown or repeated option. This store takes: {', '.join(known)}."
        )
    return options


def _with_options(address: str, options: dict[str, str]) -> str:
    return f"{address}?{urlencode(options)}"


def _take_numbers(options: dict[str, str], *names: str) -> dict[str, int]:
    return {name: _whole_number(name, options.pop(name)) for name in names if name in options}


def _whole_number(name: str, value: str) -> int:
    try:
        return int(value)
    except ValueError:
        raise ConfigError(f"session_store: {name} must be a whole number, such as 50000.") from None
