"""The contracts of a broker, which carries messages between the processes that share a store."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Protocol, runtime_checkable


@runtime_checkable
class Broker(Protocol):
    """Publishes messages to topics. It may drop, repeat or reorder them, since the log repairs that.

    Either method may raise. A broker that is also an async context manager is entered at start-up and left at
    shutdown.
    """

    async def publish(self, topic: str, data: bytes) -> None:
        """Send a message to every subscriber of the topic, including those in this process."""
        ...

    def subscribe(self, topic: str) -> AbstractAsyncContextManager[AsyncIterator[bytes]]:
        """Receive the topic's messages from now on. A process holds two subscriptions in all."""
        ...


@runtime_checkable
class SharedRates(Protocol):
    """A broker that also keeps rate limits for all processes."""

    async def take(self, key: str, per_minute: float, burst: int) -> float:
        """Count one request. Returns 0 if it may go ahead, or else the seconds that it must wait."""
        ...
