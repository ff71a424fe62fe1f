"""The Chat Completions API."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.provider import Chunk, Request
from hal_engine.providers.openai.chat_reply import ChatReply
from hal_engine.providers.openai.chat_request import chat_body
from hal_engine.providers.openai.client import Client
from hal_engine.providers.stream import read_chunks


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
            aclosing(read_chunks(reads, ChatReply(self._vendor))) as chunks,
        ):
            yield chunks

    async def aclose(self) -> None:
        await self._client.aclose()
