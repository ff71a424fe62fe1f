"""A pool of connections to one Redis server."""

import asyncio
from contextlib import suppress
from typing import Any

from redis.asyncio import BlockingConnectionPool, ConnectionPool
from redis.exceptions import ReadOnlyError, RedisError

from hal_engine.databases.remote import keeping_cancellation

_MAX_CONNECTIONS = 16


def redis_pool(url: str) -> BlockingConnectionPool:
    """Make a pool, without any I/O.

    A bad port or option raises TypeError or ValueError, whose text may quote a password.
    """
    # Without driver_info=None, each connection reads the package's version from disk, on the loop.
    pool: BlockingConnectionPool = BlockingConnectionPool.from_url(
        url, max_connections=_MAX_CONNECTIONS, driver_info=None
    )
    pool.connection_class(**pool.connection_kwargs)  # An unknown option raises only here.
    harden(pool)
    return pool


def harden(pool: ConnectionPool) -> None:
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
