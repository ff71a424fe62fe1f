"""Translates the options that hosts put in a PostgreSQL URL into those that asyncpg knows."""

import ssl

import certifi

from hal_engine.databases.address import Address, is_on
from hal_engine.diagnostics import logger

POOL_OPTIONS = ("pool_size", "statement_cache_size")
"""The session store reads these itself. An index has a pool of a fixed size, and passes over them."""
CONNECTION_OPTIONS = (
    *("host", "port", "dbname", "user", "password", "passfile", "service", "target_session_attrs"),
    *("sslmode", "sslrootcert", "sslcert", "sslkey", "sslpassword", "sslcrl", "sslnegotiation"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version", "krbsrvname", "gsslib"),
    *("application_name", "search_path", "options", "statement_timeout"),
)
_OTHER_NAMES = {
    "applicationname": "application_name",
    "connection_limit": "pool_size",
    "currentschema": "search_path",
    "database": "dbname",
    "pool_max_conns": "pool_size",
    "prepared_statement_cache_size": "statement_cache_size",
    "schema": "search_path",
    "ssl": "sslmode",
    "username": "user",
}
_OTHER_SSL_MODES = {
    "true": "require",
    "1": "require",
    "no-verify": "require",
    "false": "disable",
    "0": "disable",
}
_PASSED_OVER = frozenset(
    {
        *("connect_timeout", "connecttimeout", "pool_timeout", "socket_timeout", "tcp_user_timeout"),
        *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"),
        *("client_encoding", "fallback_application_name", "sslsni", "supa", "uselibpqcompat"),
    }
)
"""These are for other drivers, or set a time limit where every call already has the engine's own."""


def for_asyncpg(address: Address) -> Address:
    options = {_OTHER_NAMES.get(name, name): value for name, value in address.options().items()}
    options = {name: value for name, value in options.items() if name not in _PASSED_OVER}
    if mode := options.get("sslmode", "").lower():
        options["sslmode"] = _OTHER_SSL_MODES.get(mode, mode)
    if options.get("sslrootcert") == "system":  # As in libpq, this also asks that the host be verified.
        options["sslrootcert"] = ssl.get_default_verify_paths().cafile or certifi.where()
        options.setdefault("sslmode", "verify-full")
    if is_on(options.pop("pgbouncer", "")):
        options.setdefault("statement_cache_size", "0")
    if options.get("search_path") == "public":  # It is the default, and PgBouncer refuses the option.
        del options["search_path"]
    if options.get("gssencmode") in ("disable", "prefer"):
        del options["gssencmode"]
    if options.pop("channel_binding", "") == "require" and options.get("sslmode") != "verify-full":
        logger.warning(
            "%s asks for channel_binding, which the driver lacks. To be sure of the server's identity, "
            "set sslmode=verify-full&sslrootcert=system.",
            address.setting,
        )
    return address.with_options(options)


def connection_url(setting: str, url: str) -> str:
    """The URL to give asyncpg."""
    address = for_asyncpg(Address.of(setting, url))
    return address.with_options({k: v for k, v in address.options().items() if k not in POOL_OPTIONS}).url
