"""Clients for one Redis server, for a cluster, and for the primary that Sentinel names."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, ConnectionPool, Redis, RedisCluster
from redis.asyncio.connection import parse_url
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.exceptions import ReadOnlyError, RedisError

from hal_engine.core.errors import ConfigError
from hal_engine.databases.address import Address, is_on
from hal_engine.databases.remote import keeping_cancellation

_MAX_CONNECTIONS = 16
_SENTINEL_PORT = 26379
_SENTINEL_SECONDS = 1
_OWN_OPTIONS = ("prefix", "pool_size", "sentinel_username", "sentinel_password")
_DRIVER_OPTIONS = (
    *("db", "username", "password", "client_name", "protocol", "max_connections", "timeout"),
    *("socket_timeout", "socket_connect_timeout", "socket_keepalive", "socket_read_size"),
    *("health_check_interval", "retry_on_timeout", "encoding", "encoding_errors"),
)
_TLS_OPTIONS = (
    *("ssl_ca_certs", "ssl_ca_path", "ssl_ca_data", "ssl_certfile", "ssl_keyfile", "ssl_password"),
    *("ssl_cert_reqs", "ssl_check_hostname", "ssl_min_version", "ssl_ciphers"),
)
_PASSED_OVER = ("family", "decode_responses", "abortconnect")
"""These are for other drivers, or would change the replies that the engine reads."""


class RedisServer:
    """A checked Redis URL. Making one does no I/O, and raises ConfigError if the URL is not valid."""

    def __init__(self, setting: str, url: str) -> None:
        address = Address.of(setting, url)
        scheme, _, topology = address.scheme.partition("+")
        self.is_cluster = topology == "cluster"
        options = {name: value for name, value in address.options().items() if name not in _PASSED_OVER}
        if is_on(options.pop("ssl", "") or options.pop("tls", "")):
            scheme = "rediss"
        if "ssl_cert_reqs" in options:  # Celery writes CERT_NONE where the driver wants none.
            options["ssl_cert_reqs"] = options["ssl_cert_reqs"].lower().removeprefix("cert_")
        tls_options = _TLS_OPTIONS if scheme == "rediss" else ()
        address.with_options(options).check_options((*_OWN_OPTIONS, *_DRIVER_OPTIONS, *tls_options))
        self._own = {name: options.pop(name) for name in _OWN_OPTIONS if name in options}
        self.prefix = self._own.get("prefix", "hal")
        self._sentinels: list[tuple[str, int]] = []
        try:
            location = self._take_sentinels(address.location) if topology == "sentinel" else address.location
            self._url = replace(address.with_options(options), scheme=scheme, location=location).url
            int(urlsplit(self._url).path.strip("/") or 0)  # Otherwise the driver silently uses database 0.
            self.node().connection_pool.make_connection()  # type: ignore[no-untyped-call]
        except (TypeError, ValueError, RedisError):  # Their text may quote a password.
            form = "redis+sentinel://HOST,HOST/SERVICE" if topology == "sentinel" else "redis://HOST:6379/0"
            raise ConfigError(
                f"{setting} is not a valid Redis URL. Check its port, database and options, and "
                f"percent-encode any @ / ? # [ ] or & in the password. Write it as {form}."
            ) from None

    def client(self, max_connections: int = _MAX_CONNECTIONS, **arguments: Any) -> Redis | RedisCluster:
        """A client that reaches every key. A cluster's follows a failover by itself."""
        if not self.is_cluster:
            return self.node(max_connections, **arguments)
        return RedisCluster.from_url(
            self._url, max_connections=max_connections, driver_info=None, **arguments
        )

    def node(self, max_connections: int = _MAX_CONNECTIONS, **arguments: Any) -> Redis:
        """A client for one server. In a cluster, that is the one which the URL names."""
        # Without driver_info=None, each connection reads the package's version from disk, on the loop.
        given: dict[str, Any] = {"max_connections": max_connections, "driver_info": None}
        given |= {**parse_url(self._url), **arguments}
        pool = self._sentinel_pool(given) if self._sentinels else BlockingConnectionPool(**given)
        _harden(pool)
        return Redis.from_pool(pool)

    def _take_sentinels(self, location: str) -> str:
        """Read `LOGIN@HOST,HOST/SERVICE/DATABASE`, and return it with the service in place of the hosts."""
        login, at, rest = location.rpartition("@")
        hosts, self._service, *database = rest.split("/")
        if not self._service:
            raise ValueError
        for host in (urlsplit(f"//{each}") for each in hosts.split(",")):
            self._sentinels.append((host.hostname or "", host.port or _SENTINEL_PORT))
        return f"{login}{at}primary/{'/'.join(database)}"

    def _sentinel_pool(self, arguments: dict[str, Any]) -> ConnectionPool:
        is_secure = arguments.pop("connection_class", None) is not None
        to_sentinels = {name: value for name, value in arguments.items() if name in _TLS_OPTIONS} | {
            "username": self._own.get("sentinel_username"),
            "password": self._own.get("sentinel_password"),
            "socket_timeout": _SENTINEL_SECONDS,
            "socket_connect_timeout": _SENTINEL_SECONDS,
            "ssl": is_secure,
            "driver_info": None,
            "retry": None,
        }
        sentinel = Sentinel(self._sentinels, sentinel_kwargs=to_sentinels)
        return _SentinelPool(self._service, sentinel, ssl=is_secure, **arguments)  # type: ignore[no-untyped-call]


class _SentinelPool(SentinelConnectionPool, BlockingConnectionPool):  # type: ignore[misc]
    """Makes callers wait for a free connection, and closes those to the sentinels with its own."""

    async def disconnect(self, inuse_connections: bool = True) -> None:
        await super().disconnect(inuse_connections)
        if inuse_connections:
            await self.sentinel_manager.aclose()


def _harden(pool: ConnectionPool) -> None:
    """Make the connections of a new pool follow a failover, and never lose a cancellation."""

    class Connection(pool.connection_class):  # type: ignore[name-defined,misc]
        async def send_packed_command(self, *args: Any, **kwargs: Any) -> None:
            try:
                with keeping_cancellation():
                    await super().send_packed_command(*args, **kwargs)
            except asyncio.CancelledError:
                await self.disconnect(nowait=True)  # Otherwise the next call would get this one's reply.
                raise

        async def read_response(self, *args: Any, **kwargs: Any) -> Any:
            try:
                return await super().read_response(*args, **kwargs)
            except ReadOnlyError:
                # The server has become a replica. New connections reach whatever now has its address.
                with suppress(RedisError):
                    await pool.disconnect()
                raise

    pool.connection_class = Connection
