"""This process's connection to the broker: it reconnects, and knows whether messages get through."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from hal_engine.core.broker import Broker
from hal_engine.core.errors import ConfigError
from hal_engine.diagnostics import log_failure
from hal_engine.tasks import BackgroundTasks

EVERYONE = "everyone"

_PING_SECONDS = 0.5
_SILENCE_SECONDS = 3
_START_SECONDS = 10


class BrokerLink:
    def __init__(self, broker: Broker, address: str, receive: Callable[[bytes], None]) -> None:
        self._broker, self._receive = broker, receive
        self._topics = EVERYONE, address
        self._live_topics: set[str] = set()

    @property
    def is_up(self) -> bool:
        return len(self._live_topics) == len(self._topics)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with BackgroundTasks().running(*map(self._listen, self._topics), self._ping()):
            await self._wait_until_up()
            yield

    async def send(self, topic: str, data: bytes) -> None:
        """Publish a message.

        This never raises: the log repairs a lost message, and `is_up` reports an outage.
        """
        with suppress(Exception):
            async with asyncio.timeout(_SILENCE_SECONDS):
                await self._broker.publish(topic, data)

    async def _wait_until_up(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_SECONDS):
                while not self.is_up:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                return
        raise ConfigError("The broker does not answer. Check its address and password, and that it is up.")

    async def _ping(self) -> None:
        while True:
            for topic in self._topics:
                await self.send(topic, b"")
            await asyncio.sleep(_PING_SECONDS if self.is_up else _PING_SECONDS / 10)

    async def _listen(self, topic: str) -> None:
        """Stay subscribed. A subscription that misses our own pings is replaced, even if it looks alive."""
        now = asyncio.get_running_loop().time
        while True:
            try:
                async with (
                    asyncio.timeout(_SILENCE_SECONDS) as silence,
                    self._broker.subscribe(topic) as messages,
                ):
                    async for data in messages:
                        if data:
                            self._receive(data)
                        elif not silence.expired():
                            self._live_topics.add(topic)
                            silence.reschedule(now() + _SILENCE_SECONDS)
            except Exception as error:
                if topic in self._live_topics:
                    log_failure("The broker", error)
            finally:
                self._live_topics.discard(topic)
            await asyncio.sleep(_PING_SECONDS / 2)
