"""A pool of connections to one Redis server."""

from redis.asyncio import BlockingConnectionPool

_MAX_CONNECTIONS = 16


def redis_pool(url: str) -> BlockingConnectionPool:
    """Does no I/O. A bad port or option raises TypeError or ValueError, which may quote a password."""
    # Without driver_info=None, each connection reads the package's version from disk, on the loop.
    pool: BlockingConnectionPool = BlockingConnectionPool.from_url(
        url, max_connections=_MAX_CONNECTIONS, driver_info=None
    )
    pool.connection_class(**pool.connection_kwargs)  # An unknown option shows only here.
    return pool
