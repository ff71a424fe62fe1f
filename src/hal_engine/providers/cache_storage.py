"""Where the response cache keeps its replies."""

import math
from typing import Protocol, cast

from cachetools import TTLCache

from hal_engine.config.provider import CacheSettings
from hal_engine.core.errors import ConfigError
from hal_engine.extras import needs

_ENTRY_OVERHEAD_BYTES = 512


class Storage(Protocol):
    """May forget a value at any time, and does once its time is up."""

    async def get(self, key: str) -> bytes | None: ...

    async def set(self, key: str, value: bytes) -> None: ...

    async def aclose(self) -> None: ...


def open_storage(settings: CacheSettings) -> Storage:
    """Connects on first use. Raises ConfigError, which never quotes the address: it may hold a password."""
    if settings.url == "memory://":
        return _Memory(settings)
    if settings.url.startswith(("redis://", "rediss://")):
        return _Redis(settings)
    raise ConfigError("provider.cache.url must be memory://, or start with redis:// or rediss://.")


class _Memory:
    def __init__(self, settings: CacheSettings) -> None:
        self._values: TTLCache[str, bytes] = TTLCache(
            settings.max_bytes, settings.ttl_seconds, getsizeof=_size
        )

    async def get(self, key: str) -> bytes | None:
        return self._values.get(key)

    async def set(self, key: str, value: bytes) -> None:
        if _size(value) <= self._values.maxsize:
            self._values[key] = value

    async def aclose(self) -> None:
        self._values.clear()


def _size(value: bytes) -> int:
    return len(value) + _ENTRY_OVERHEAD_BYTES


class _Redis:
    def __init__(self, settings: CacheSettings) -> None:
        with needs("redis", "A response cache in Redis"):
            from redis.asyncio import Redis

            from hal_engine.databases.redis import redis_pool
        try:
            pool = redis_pool(settings.url)
        except (TypeError, ValueError):
            raise ConfigError(
                "provider.cache.url has a port or an option that is not valid. "
                "Write it as redis://:PASSWORD@HOST:6379/0."
            ) from None
        self._client = Redis.from_pool(pool)
        self._ttl_ms = math.ceil(settings.ttl_seconds * 1000)

    async def get(self, key: str) -> bytes | None:
        return cast(bytes | None, await self._client.get(key))

    async def set(self, key: str, value: bytes) -> None:
        await self._client.set(key, value, px=self._ttl_ms)

    async def aclose(self) -> None:
        await self._client.aclose()
