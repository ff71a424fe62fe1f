"""The provider for OpenAI's Responses and Chat Completions APIs."""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial

import openai

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.provider import Chunk, Request
from hal_engine.providers.openai.body import check_settings
from hal_engine.providers.openai.chat.reply import ChatReply
from hal_engine.providers.openai.chat.request import chat_body
from hal_engine.providers.openai.responses.reply import ResponsesReply
from hal_engine.providers.openai.responses.request import responses_body
from hal_engine.providers.wire.keys import KEY_PER_REQUEST
from hal_engine.providers.wire.sdk import SdkClient
from hal_engine.providers.wire.sse import EventDecoder
from hal_engine.providers.wire.stream import Reader, read_chunks


class OpenAI:
    def __init__(self, settings: ProviderSettings) -> None:
        # OpenAI's newer models reason with tools only on Responses, which many other servers lack.
        has_base_url = settings.base_url or os.environ.get("OPENAI_BASE_URL")
        self._api = settings.api or ("chat" if has_base_url else "responses")
        self._settings = settings
        self._client = _connect(settings)
        check_settings(settings, self._client.host, self._api)

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        settings, host = self._settings, self._client.host
        reader: Reader[bytes]
        if self._api == "chat":
            # One compatible server refuses the fields that another one needs back.
            vendor = f"openai-chat:{host}"
            path, make_body, reader = (
                "/chat/completions",
                chat_body,
                ChatReply(vendor, [tool.name for tool in request.tools]),
            )
        else:
            # Encrypted reasoning is of use only to the model that wrote it.
            vendor = f"openai-responses:{host}:{settings.model}"
            path, make_body, reader = "/responses", responses_body, ResponsesReply(vendor)
        async with (
            self._client.post(path, make_body(request, settings, host, vendor), request.user) as reads,
            aclosing(read_chunks(reads, EventDecoder(), reader, request.window_seconds)) as chunks,
        ):
            yield chunks

    async def aclose(self) -> None:
        await self._client.aclose()


def _connect(settings: ProviderSettings) -> SdkClient:
    base_url = settings.base_url or os.environ.get("OPENAI_BASE_URL") or None
    key = settings.api_key or os.environ.get("OPENAI_API_KEY", "").strip()
    if not (key or base_url):
        raise ConfigError(
            "provider.api_key is missing. Set it or OPENAI_API_KEY, "
            "or set provider.base_url for a server that needs no key."
        )
    create = partial(openai.AsyncOpenAI, api_key=KEY_PER_REQUEST, base_url=base_url)
    return SdkClient(openai, create, key, settings.headers)
