"""Pumps a vendor's server-sent events through the reader for its format."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from typing import Protocol

import httpx2

from hal_engine.core.errors import ProviderError
from hal_engine.core.provider import Chunk
from hal_engine.providers import failures
from hal_engine.providers.sse import EventDecoder

_END_OF_BODY_SECONDS = 0.25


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


async def read_chunks(reads: AsyncIterator[bytes], reader: Reader) -> AsyncGenerator[Chunk]:
    decoder = EventDecoder()
    try:
        async for received in reads:
            for chunk in reader.read(decoder.feed(received)):
                yield chunk
            if reader.failure:
                raise reader.failure
            if reader.done:
                # Only a connection whose body was read to its end can serve the next turn.
                with suppress(TimeoutError):
                    async with asyncio.timeout(_END_OF_BODY_SECONDS):
                        await anext(reads, None)
                break
    except httpx2.RequestError as error:
        if not reader.complete:
            raise failures.connection_lost(error, replying=True) from None
    for chunk in reader.finish():
        yield chunk
