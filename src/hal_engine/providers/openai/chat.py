"""The Chat Completions API."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

import httpx2

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.provider import Chunk, Request
from hal_engine.providers import failures
from hal_engine.providers.openai.chat_reply import ChatReply
from hal_engine.providers.openai.chat_request import chat_body
from hal_engine.providers.openai.client import Client
from hal_engine.providers.sse import EventDecoder

_END_OF_BODY_SECONDS = 0.25


class OpenAIChat:
    def __init__(self, settings: ProviderSettings) -> None:
        self._settings = settings
        self._client = Client(settings)
        # One compatible server refuses the fields that another one needs back.
        self._vendor = f"openai-chat:{self._client.host}"

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        body = chat_body(request, self._settings, self._client.host, self._vendor)
        async with (
            self._client.post("/chat/completions", body, request.user) as reads,
            aclosing(_chunks(reads, ChatReply(self._vendor))) as chunks,
        ):
            yield chunks

    async def aclose(self) -> None:
        await self._client.aclose()


async def _chunks(reads: AsyncIterator[bytes], reply: ChatReply) -> AsyncGenerator[Chunk]:
    decoder = EventDecoder()
    try:
        async for received in reads:
            for chunk in reply.read(decoder.feed(received)):
                yield chunk
            if reply.failure:
                raise reply.failure
            if reply.done:
                # Only a connection whose body was read to its end can serve the next turn.
                with suppress(TimeoutError):
                    async with asyncio.timeout(_END_OF_BODY_SECONDS):
                        await anext(reads, None)
                break
    except httpx2.RequestError as error:
        if not reply.complete:
            raise failures.connection_lost(error, replying=True) from None
    for chunk in reply.finish():
        yield chunk
