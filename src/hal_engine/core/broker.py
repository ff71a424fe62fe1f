"""The contracts by which processes that share a store hear from each other."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Protocol, runtime_checkable


@runtime_checkable
class Broker(Protocol):
    """It may drop, repeat or reorder messages: the log repairs that. Either method may raise.

    A broker that is also an async context manager is entered at start-up and left at shutdown.
    """

    async def publish(self, topic: str, data: bytes) -> None:
        """Send to all that subscribe to the topic, in this process too."""
        ...

    def subscribe(self, topic: str) -> AbstractAsyncContextManager[AsyncIterator[bytes]]:
        """The topic's messages from now on. A process holds two subscriptions, however many sessions."""
        ...


@runtime_checkable
class SharedRates(Protocol):
    """A broker that also keeps rate limits for all processes."""

    async def take(self, key: str, per_minute: float, burst: int) -> float:
        """0 if the key may go ahead, or else the seconds that it must wait."""
        ...
