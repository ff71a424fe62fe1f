"""Reads a vendor's streamed response as chunks, with the decoder and the reader for its format."""

import asyncio
import random
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import suppress
from typing import Protocol, TypeVar

import aiohttp

from hal_engine.core.errors import ProviderError, cut_short
from hal_engine.core.messages import FinishReason, Text, Usage
from hal_engine.core.provider import Chunk, Finish
from hal_engine.core.ticks import until_tick
from hal_engine.providers.wire import failures
from hal_engine.providers.wire.http import Body
from hal_engine.providers.wire.incoming import Batch

_END_OF_BODY_SECONDS = 0.25
_EAGER_WINDOWS = 3
_PHASES = 4
"""Streams are read in this many groups in each window, so a new turn never waits for all of them."""
_FULL_READ_BYTES = 8 * 1024
"""After a read of this size, more may be waiting."""
_MALFORMED = (ValueError, KeyError, RecursionError)

Event = TypeVar("Event")
Decoded = TypeVar("Decoded", covariant=True)
Received = TypeVar("Received", contravariant=True)


class Decoder(Protocol[Decoded]):
    def feed(self, received: bytes) -> Iterable[Decoded]:
        """The events that these bytes complete."""


class Reader(Protocol[Received]):
    """Reads one reply's events into its batch. Raises ProviderError, or one of `_MALFORMED`."""

    batch: Batch
    started: bool
    """Whether an event has shown that the server speaks this format."""
    reason: FinishReason | None
    """Why the reply ends. Once the vendor has said so, losing the connection loses no text."""
    done: bool
    """Whether the last event has been read."""

    def read(self, event: Received, /) -> None: ...

    def finish(self) -> None:
        """Add the chunks that are known only at the end of a complete reply."""


class _ReadPacer:
    """Pauses between reads so that a slow stream's tokens gather.

    One read for each token is most of a token's cost.
    """

    def __init__(self, window_seconds: float) -> None:
        self._now, self._window = asyncio.get_running_loop().time, window_seconds
        self._first_text_at: float | None = None
        self._phase = random.randrange(_PHASES) * window_seconds / _PHASES

    def pause_after(self, received: bytes, chunks: list[Chunk]) -> float:
        """The seconds to wait before the next read."""
        if self._first_text_at is None:
            if any(type(chunk) is not Usage and chunk != Text("") for chunk in chunks):
                self._first_text_at = self._now()
            return 0
        # A pause can delay the reply's end. That matters most for a short reply, so the first windows have
        # none.
        now = self._now()
        if now - self._first_text_at <= self._window * _EAGER_WINDOWS or len(received) >= _FULL_READ_BYTES:
            return 0
        return until_tick(now + self._phase, self._window)


async def read_chunks(
    reads: AsyncIterator[bytes], decoder: Decoder[Event], reader: Reader[Event], window_seconds: float
) -> AsyncGenerator[Chunk]:
    """Yield a reply's chunks.

    It raises only ProviderError, and first yields any text that came before that.
    """
    pace = _ReadPacer(window_seconds)
    try:
        async for received in reads:
            failure = _read(received, decoder, reader)
            chunks = reader.batch.take()
            for chunk in chunks:
                yield chunk
            if failure:
                raise failure
            if reader.done:
                await _read_to_the_end(reads)
                break
            if window_seconds and not reader.reason and (seconds := pace.pause_after(received, chunks)):
                if isinstance(reads, Body):
                    reads.pause(seconds)
                else:
                    await asyncio.sleep(seconds)
    except aiohttp.ClientError as error:
        if not reader.reason:
            raise failures.connection_lost(error, replying=True) from None
    if not reader.reason:
        raise cut_short("no terminal event") if reader.started else failures.unreadable("no events")
    reader.finish()
    for chunk in reader.batch.take():
        yield chunk
    yield Finish(reader.reason)


async def _read_to_the_end(reads: AsyncIterator[bytes]) -> None:
    """Only a connection whose body was read to its end can serve the next turn."""
    if not (isinstance(reads, Body) and reads.has_ended):
        with suppress(TimeoutError):
            async with asyncio.timeout(_END_OF_BODY_SECONDS):
                await anext(reads, None)


def _read(received: bytes, decoder: Decoder[Event], reader: Reader[Event]) -> ProviderError | None:
    try:
        for event in decoder.feed(received):
            reader.read(event)
            if reader.done:
                break
    except ProviderError as error:
        return error
    except _MALFORMED as error:
        return failures.unreadable(type(error).__name__)
    return None
