"""Pumps a vendor's server-sent events through the reader for its format."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from typing import Protocol

import httpx2

from hal_engine.core.errors import ProviderError
from hal_engine.core.messages import Text, Usage
from hal_engine.core.provider import Chunk
from hal_engine.core.ticks import until_tick
from hal_engine.providers import failures
from hal_engine.providers.sse import EventDecoder

_END_OF_BODY_SECONDS = 0.25
_EAGER_WINDOWS = 3
_FULL_READ_BYTES = 8 * 1024
"""After a read of this size, more may be waiting."""


class Reader(Protocol):
    done: bool
    """No event follows."""
    failure: ProviderError | None
    """Set and not raised by `read`, so that the text before a failure is kept."""

    @property
    def complete(self) -> bool:
        """The vendor has said why the reply ends, so losing the connection now loses no text."""

    def read(self, events: list[bytes]) -> list[Chunk]:
        """The chunks of the events that arrived together. Adjacent deltas become one."""

    def finish(self) -> list[Chunk]:
        """The chunks that are known only at the end. Raises ProviderError if the reply is not complete."""


class Pace:
    """Lets a slow stream's tokens gather between reads. Taking each alone is most of what a token costs."""

    def __init__(self, window_seconds: float) -> None:
        self._now, self._window = asyncio.get_running_loop().time, window_seconds
        self._first_text_at: float | None = None

    async def after(self, received: bytes, chunks: list[Chunk]) -> None:
        if self._first_text_at is None:
            if self._window and any(type(chunk) is not Usage and chunk != Text("") for chunk in chunks):
                self._first_text_at = self._now()
        # A pause may hold back the reply's end, which only a short reply would notice.
        elif (
            self._now() - self._first_text_at > self._window * _EAGER_WINDOWS
            and len(received) < _FULL_READ_BYTES
        ):
            await asyncio.sleep(until_tick(self._now(), self._window))


async def read_chunks(
    reads: AsyncIterator[bytes], reader: Reader, window_seconds: float
) -> AsyncGenerator[Chunk]:
    decoder, pace = EventDecoder(), Pace(window_seconds)
    try:
        async for received in reads:
            for chunk in (chunks := reader.read(decoder.feed(received))):
                yield chunk
            if reader.failure:
                raise reader.failure
            if reader.done:
                # Only a connection whose body was read to its end can serve the next turn.
                with suppress(TimeoutError):
                    async with asyncio.timeout(_END_OF_BODY_SECONDS):
                        await anext(reads, None)
                break
            if not reader.complete:
                await pace.after(received, chunks)
    except httpx2.RequestError as error:
        if not reader.complete:
            raise failures.connection_lost(error, replying=True) from None
    for chunk in reader.finish():
        yield chunk
