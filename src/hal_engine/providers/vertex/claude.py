"""The provider for Claude on Vertex AI, which is Anthropic's Messages API at Google's address."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.provider import Chunk, Request
from hal_engine.providers.anthropic.model import Model
from hal_engine.providers.anthropic.reply import MessageReply
from hal_engine.providers.anthropic.request import message_body
from hal_engine.providers.vertex.adapter import Client
from hal_engine.providers.wire.sse import EventDecoder
from hal_engine.providers.wire.stream import read_chunks

_VENDOR = "anthropic:vertex"
_VERSION = "vertex-2023-10-16"


class VertexClaude:
    def __init__(self, settings: ProviderSettings) -> None:
        self._settings = settings
        self._model = Model.of(settings)
        self._client = Client(settings)

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        body, prefix = message_body(request, self._settings, self._model, _VENDOR)
        body.pop("model", None)  # The address names the model.
        reader = MessageReply(_VENDOR, prefix)
        async with (
            self._client.post({"anthropic_version": _VERSION} | body, request.user) as reads,
            aclosing(read_chunks(reads, EventDecoder(), reader, request.window_seconds)) as chunks,
        ):
            yield chunks

    async def aclose(self) -> None:
        await self._client.aclose()
