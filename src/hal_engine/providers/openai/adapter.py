"""The provider for OpenAI's Responses and Chat Completions APIs."""

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import TYPE_CHECKING

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError, ProviderError
from hal_engine.core.provider import Chunk, Request
from hal_engine.core.text import JsonObject
from hal_engine.providers.openai.address import PATHS, Address, Api
from hal_engine.providers.openai.body import CHAT_ONLY, check_settings
from hal_engine.providers.openai.chat.reply import ChatReply
from hal_engine.providers.openai.chat.request import chat_body
from hal_engine.providers.openai.client import DirectClient
from hal_engine.providers.openai.quirks import Quirks, learn_from, quirks_of
from hal_engine.providers.openai.responses.reply import ResponsesReply
from hal_engine.providers.openai.responses.request import responses_body
from hal_engine.providers.wire.sse import EventDecoder
from hal_engine.providers.wire.stream import Reader, read_chunks

if TYPE_CHECKING:
    from hal_engine.providers.wire.sdk import SdkClient

_OPENAI_URL = "https://api.openai.com/v1"
_MAX_RESENDS = 3
"""How often one call is rewritten for a quirk that the server's refusal reveals."""


class OpenAI:
    def __init__(self, settings: ProviderSettings) -> None:
        self._paths, self._chosen_api = PATHS, settings.api
        self._client: DirectClient | SdkClient
        if settings.client:
            self._client = _users_client(settings)
            self._is_compatible = self._client.host != "api.openai.com"
        else:
            base_url = settings.base_url or os.environ.get("OPENAI_BASE_URL")
            address = Address(base_url or _OPENAI_URL, settings.model)
            settings = settings.model_copy(update={"model": address.model})
            self._client = _connect(settings, base_url, is_azure=address.is_azure)
            self._paths = {api: address.url(api) for api in PATHS}
            self._chosen_api, self._is_compatible = settings.api or address.api, bool(base_url)
        self._settings = settings
        self._quirks = quirks_of(self._client.host, settings.model)
        check_settings(settings, self._quirks, self._api(self._quirks))

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        async with AsyncExitStack() as stack:
            for resends_left in range(_MAX_RESENDS, -1, -1):
                quirks = self._quirks
                path, body, reader = self._call(request, quirks)
                try:
                    reads = await stack.enter_async_context(self._client.post(path, body, request.user))
                    break
                except ProviderError as error:
                    learned = learn_from(error.vendor_text, quirks)
                    if not resends_left or learned == quirks or self._call(request, learned)[1] == body:
                        raise
                    self._quirks = learn_from(error.vendor_text, self._quirks)
            async with aclosing(read_chunks(reads, EventDecoder(), reader, request.window_seconds)) as chunks:
                yield chunks

    async def aclose(self) -> None:
        await self._client.aclose()

    def _api(self, quirks: Quirks) -> Api:
        """OpenAI's newer models reason with tools only on Responses, which many other servers lack."""
        settings = self._settings
        if self._chosen_api or not self._is_compatible:
            return self._chosen_api or "responses"
        if not quirks.needs_responses or settings.extra:  # The fields in `extra` were written for chat.
            return "chat"
        return "chat" if any(getattr(settings, key) not in (None, []) for key in CHAT_ONLY) else "responses"

    def _call(self, request: Request, quirks: Quirks) -> tuple[str, JsonObject, Reader[bytes]]:
        """The path and the body of a call, and the reader of its reply."""
        settings, host = self._settings, self._client.host
        if self._api(quirks) == "chat":
            # One compatible server refuses the fields that another one needs back.
            vendor = f"openai-chat:{host}"
            reader = ChatReply(vendor, [tool.name for tool in request.tools])
            return self._paths["chat"], chat_body(request, settings, quirks, vendor), reader
        # Encrypted reasoning is of use only to the model that wrote it.
        vendor = f"openai-responses:{host}:{settings.model}"
        return (
            self._paths["responses"],
            responses_body(request, settings, quirks, vendor),
            ResponsesReply(vendor),
        )


def _connect(settings: ProviderSettings, base_url: str | None, *, is_azure: bool) -> DirectClient:
    azure_key = os.environ.get("AZURE_OPENAI_API_KEY", "").strip() if is_azure else ""
    key = settings.api_key or azure_key or os.environ.get("OPENAI_API_KEY", "").strip()
    if not (key or base_url):
        raise ConfigError(
            "provider.api_key is missing. Set it or OPENAI_API_KEY, "
            "or set provider.base_url for a server that needs no key."
        )
    return DirectClient(base_url or _OPENAI_URL, key, settings.headers, is_azure=is_azure)


def _users_client(settings: ProviderSettings) -> "SdkClient":
    import openai  # It takes half a second to load, which its user has paid already.

    from hal_engine.providers.wire.sdk import UsersSdkClient

    return UsersSdkClient(openai, (openai.AsyncOpenAI,), settings)
