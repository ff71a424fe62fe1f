"""The session store in Redis."""

from hal_engine.stores.redis.store import RedisStore

__all__ = ["RedisStore"]
