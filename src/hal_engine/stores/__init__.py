"""The built-in session stores, chosen by URL."""

from urllib.parse import parse_qsl

from hal_engine.core.errors import ConfigError
from hal_engine.core.store import SessionStore
from hal_engine.stores.memory import MemoryStore
from hal_engine.stores.sqlite import SqliteStore

__all__ = ["MemoryStore", "SqliteStore", "open_store"]


def open_store(url: str) -> SessionStore:
    """The store that a URL names. Does no I/O: a store connects when it is entered.

    Raises ConfigError, which quotes no part of the URL, since any part may be a password.
    """
    address, _, query = url.strip().partition("?")
    scheme, separator, location = address.partition("://")
    match scheme.lower() + separator:
        case "memory://" if not location:
            options = _options(query, "max_logs", "max_bytes")
            return MemoryStore(**{name: _whole_number(name, value) for name, value in options.items()})
        case "sqlite://" if location.startswith("/") and location not in ("/", "/:memory:"):
            return SqliteStore(location[1:], **_options(query, "synchronous"))
    raise ConfigError(
        "session_store is not a supported URL. "
        "Use memory://, sqlite:///relative/path.db or sqlite:////absolute/path.db."
    )


def _options(query: str, *known: str) -> dict[str, str]:
    pairs = parse_qsl(query, keep_blank_values=True)
    options = dict(pairs)
    if len(options) < len(pairs) or not options.keys() <= set(known):
        raise ConfigError(
            f"session_store has an unknown or repeated option. This store takes: {', '.join(known)}."
        )
    return options


def _whole_number(name: str, value: str) -> int:
    try:
        return int(value)
    except ValueError:
        raise ConfigError(f"session_store: {name} must be a whole number, such as 50000.") from None
