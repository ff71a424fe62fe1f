"""The streamGenerateContent API."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.provider import Chunk, Request
from hal_engine.providers.vertex.client import Client
from hal_engine.providers.vertex.contents import function_name
from hal_engine.providers.vertex.generation import generation_config
from hal_engine.providers.vertex.reply import GeminiReply
from hal_engine.providers.vertex.request import gemini_body
from hal_engine.providers.wire.sse import EventDecoder
from hal_engine.providers.wire.stream import read_chunks


class Vertex:
    def __init__(self, settings: ProviderSettings) -> None:
        self._settings = settings
        self._generation = generation_config(settings)
        self._client = Client(settings)
        # One model need not accept the signatures of another.
        self._vendor = f"vertex:{settings.model}"

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        body = gemini_body(request, self._settings, self._generation, self._vendor)
        tool_names = {function_name(tool.name): tool.name for tool in request.tools}
        reader = GeminiReply(self._vendor, tool_names, one_call=self._settings.parallel_tool_calls is False)
        async with (
            self._client.post(body, request.user) as reads,
            aclosing(read_chunks(reads, EventDecoder(), reader, request.window_seconds)) as chunks,
        ):
            yield chunks

    async def aclose(self) -> None:
        await self._client.aclose()
