"""The provider for Gemini, on Vertex AI or on the Gemini API."""

import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial
from urllib.request import getproxies

import aiohttp
import msgspec

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ProviderError
from hal_engine.core.provider import Chunk, Request
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User
from hal_engine.providers.vertex.address import GeminiAddress, VertexAddress
from hal_engine.providers.vertex.contents import function_name
from hal_engine.providers.vertex.events import ApiError
from hal_engine.providers.vertex.reply import GeminiReply
from hal_engine.providers.vertex.request import gemini_body, generation_config
from hal_engine.providers.wire.http import MAX_ERROR_BYTES, HttpClient
from hal_engine.providers.wire.sse import EventDecoder
from hal_engine.providers.wire.stream import read_chunks

_BARE_ERROR = re.compile(rb'^\{\s*"error".*', re.MULTILINE | re.DOTALL)


class Vertex:
    def __init__(self, settings: ProviderSettings) -> None:
        self._settings = settings
        self._generation = generation_config(settings)
        self._client = Client(settings)
        # One model need not accept the signatures of another.
        self._vendor = f"{settings.type}:{settings.model}"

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


class Client:
    """The connection to Google. It yields raw bytes, and translates failures."""

    def __init__(self, settings: ProviderSettings) -> None:
        self._address = GeminiAddress(settings) if settings.type == "gemini" else VertexAddress(settings)
        self._headers = {name.lower(): value for name, value in settings.headers.items()}
        refusal = partial(_refusal, is_vertex=settings.type == "vertex")
        # Consulting the environment costs aiohttp a trip to a thread on every call.
        self._http = HttpClient(refusal, trust_env=bool(getproxies()))

    @asynccontextmanager
    async def post(self, body: JsonObject, user: User | None) -> AsyncIterator[AsyncIterator[bytes]]:
        url, headers = await self._address.for_call(user)
        headers = {"content-type": "application/json"} | headers | self._headers
        async with (
            self._http.post(url, headers, msgspec.json.encode(body)) as reads,
            aclosing(_with_bare_error(reads)) as completed,
        ):
            yield completed

    async def aclose(self) -> None:
        await self._http.aclose()


def _refusal(response: aiohttp.ClientResponse, body: bytes, *, is_vertex: bool) -> ProviderError:
    return ApiError.of_response(response.status, body).as_error(is_vertex=is_vertex)


async def _with_bare_error(reads: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
    """Pass the bytes on. Vertex ends a failed stream with bare JSON, which becomes one more event here."""
    tail = b""
    async for received in reads:
        tail = (tail + received)[-MAX_ERROR_BYTES:]
        yield received
    if bare := _BARE_ERROR.search(tail):
        yield b"\n\ndata: " + bare[0].replace(b"\n", b"") + b"\n\n"
