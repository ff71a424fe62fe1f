"""A broker on Redis pub/sub, which also keeps the rate limits that replicas share."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Self

from redis.asyncio.client import PubSub
from redis.exceptions import ResponseError

from hal_engine.databases.redis import RedisServer
from hal_engine.databases.remote import close_promptly, keeping_cancellation

_ROLE_CHECK_SECONDS = 1

# A token bucket is stored as the time at which it will be full again. All replicas use Redis's clock.
_TAKE_TOKEN = """
local time = redis.call('TIME')
local now, interval, tolerance = time[1] + time[2] / 1e6, tonumber(ARGV[1]), tonumber(ARGV[2])
local full_at = math.max(tonumber(redis.call('GET', KEYS[1]) or 0), now)
if full_at - now > tolerance then return tostring(full_at - now - tolerance) end
full_at = full_at + interval
redis.call('SET', KEYS[1], string.format('%.6f', full_at), 'PX', math.ceil((full_at - now) * 1000))
return '0'
"""


class RedisBroker:
    def __init__(self, url: str) -> None:
        self._server = RedisServer("broker", url)
        self._prefix = self._server.prefix

    async def __aenter__(self) -> Self:
        # In a cluster any node passes messages on to the others, but a key has a node of its own.
        self._pubsub_client = self._server.node()
        self._keys_client = self._server.client() if self._server.is_cluster else self._pubsub_client
        self._take_token = self._keys_client.register_script(_TAKE_TOKEN)
        self._check_role_at = 0.0
        return self

    async def __aexit__(self, *exception: object) -> None:
        await close_promptly(*(client.aclose() for client in {self._keys_client, self._pubsub_client}))

    async def publish(self, topic: str, data: bytes) -> None:
        with keeping_cancellation():
            await self._check_role()
            await self._pubsub_client.publish(f"{self._prefix}:{topic}", data)

    @asynccontextmanager
    async def subscribe(self, topic: str) -> AsyncIterator[AsyncIterator[bytes]]:
        async with self._pubsub_client.pubsub(ignore_subscribe_messages=True) as subscription:
            with keeping_cancellation():
                await subscription.subscribe(f"{self._prefix}:{topic}")
            async with aclosing(_payloads(subscription)) as messages:
                yield messages

    async def take(self, key: str, per_minute: float, burst: int) -> float:
        interval = 60 / per_minute
        with keeping_cancellation():
            return float(
                await self._take_token([f"{self._prefix}:rate:{key}"], [interval, interval * (burst - 1)])
            )

    async def _check_role(self) -> None:
        """Detect that the server has become a replica, which would keep messages from the primary's
        subscribers.

        Only a write reveals that. This write changes nothing, and if it is refused the pool drops its
        connections.
        """
        if not self._server.is_cluster and time.monotonic() >= self._check_role_at:
            self._check_role_at = time.monotonic() + _ROLE_CHECK_SECONDS
            with suppress(ResponseError):  # Whatever the refusal, the message may still get through.
                await self._pubsub_client.persist(f"{self._prefix}:role")


async def _payloads(subscription: PubSub) -> AsyncGenerator[bytes]:
    async for message in subscription.listen():
        yield message["data"]
