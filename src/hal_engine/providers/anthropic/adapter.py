"""The provider for Anthropic's Messages API."""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial

import anthropic

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.provider import Chunk, Request
from hal_engine.providers.anthropic.model import Model
from hal_engine.providers.anthropic.reply import MessageReply
from hal_engine.providers.anthropic.request import message_body
from hal_engine.providers.wire import failures
from hal_engine.providers.wire.keys import KEY_PER_REQUEST
from hal_engine.providers.wire.sdk import SdkClient, UsersSdkClient
from hal_engine.providers.wire.sse import EventDecoder
from hal_engine.providers.wire.stream import read_chunks

_CLIENTS = anthropic.AsyncAnthropic, anthropic.AsyncAnthropicVertex, anthropic.AsyncAnthropicBedrockMantle


class Anthropic:
    def __init__(self, settings: ProviderSettings) -> None:
        self._settings = settings
        self._model = Model.of(settings)
        self._client = _connect(settings)
        # A compatible server's signatures mean nothing to another one.
        self._vendor = f"anthropic:{self._client.host}"

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        body, prefix = message_body(request, self._settings, self._model, self._vendor)
        reader = MessageReply(self._vendor, prefix)
        try:
            async with (
                self._client.post("/v1/messages", body, request.user) as reads,
                aclosing(read_chunks(reads, EventDecoder(), reader, request.window_seconds)) as chunks,
            ):
                yield chunks
        except anthropic.AnthropicError as error:
            # The client has translated every failure but that of fetching a token.
            raise failures.refused(401, {"type": type(error).__name__}) from None

    async def aclose(self) -> None:
        await self._client.aclose()


def _connect(settings: ProviderSettings) -> SdkClient:
    if isinstance(settings.client, anthropic.AsyncAnthropicBedrock):
        raise ConfigError(
            "provider.client cannot be an AsyncAnthropicBedrock. Use the type bedrock, "
            "and give your boto3.Session as provider.credentials."
        )
    if settings.client:
        return UsersSdkClient(anthropic, _CLIENTS, settings)
    base_url = settings.base_url or os.environ.get("ANTHROPIC_BASE_URL") or None
    key = (
        settings.api_key
        or os.environ.get("ANTHROPIC_API_KEY", "").strip()
        or os.environ.get("ANTHROPIC_AUTH_TOKEN", "").strip()
    )
    create = partial(anthropic.AsyncAnthropic, api_key=KEY_PER_REQUEST if key else None, base_url=base_url)
    try:
        client = SdkClient(anthropic, create, key, settings.headers)
    except anthropic.AnthropicError as error:
        raise ConfigError(
            f"The anthropic SDK could not load its credentials ({type(error).__name__}). "
            "Check ANTHROPIC_PROFILE and ANTHROPIC_CONFIG_DIR, or set provider.api_key."
        ) from None
    if not (key or base_url or client.sdk.custom_auth):
        raise ConfigError(
            "provider.api_key is missing. Set it, ANTHROPIC_API_KEY or ANTHROPIC_PROFILE, "
            "or set provider.base_url for a server that needs no key."
        )
    return client
