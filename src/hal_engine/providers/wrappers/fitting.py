"""Fits a request to a model's context window, and to the kinds of file that it accepts."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from msgspec.structs import replace

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.attachments import attached, kind_of, with_files, with_images_after_results
from hal_engine.core.call_report import ModelInfo, report_model
from hal_engine.core.messages import Usage
from hal_engine.core.provider import Chunk, Provider, Request
from hal_engine.core.window import trimmer
from hal_engine.providers.wire.prefix import with_turn_sections_last
from hal_engine.providers.wrappers.closing import close

_USUAL_REPLY_TOKENS = 32_000


def reply_tokens(context_window: int, max_tokens: int | None) -> int:
    """The tokens of the context window that are set aside for the reply."""
    return max_tokens or min(_USUAL_REPLY_TOKENS, context_window // 4)


def room_in(context_window: int, max_tokens: int | None = None) -> int:
    """The tokens that a request may have, so that the reply fits too."""
    return context_window - reply_tokens(context_window, max_tokens)


class Fitted:
    """The outermost wrapper of each model. It tells the caller which model this is, and fits the request.

    It drops the files that the model does not accept, and trims the history to leave room for the reply.
    """

    def __init__(
        self, inner: Provider, info: ModelInfo, context_window: int, settings: ProviderSettings | None = None
    ) -> None:
        self._inner, self._info = inner, info
        self._accepts = settings.accepts if settings else ("image", "pdf")
        self._must_load_prices = settings is not None and settings.type not in ("mock", "custom")
        keeps_prefix = settings is not None and settings.keeps_prefix
        self._moves_sections = keeps_prefix and not (settings and settings.use)
        self._trim = trimmer(
            room_in(context_window, settings.max_tokens if settings else None), in_steps=keeps_prefix
        )

    def stream(self, request: Request) -> AbstractAsyncContextManager[AsyncIterator[Chunk]]:
        if self._must_load_prices:
            return self._first_stream(request)
        report_model(self._info)
        kinds = {kind_of(file) for file in attached(request.messages)}
        if not kinds.issubset(self._accepts):
            messages = with_files(request.messages, lambda f: f if kind_of(f) in self._accepts else None)
            request = replace(request, messages=messages)
        request = self._trim(request)
        if "image" in kinds:
            request = replace(request, messages=tuple(with_images_after_results(request.messages)))
        return self._inner.stream(with_turn_sections_last(request) if self._moves_sections else request)

    @asynccontextmanager
    async def _first_stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        """Load the table of prices in a thread. Pricing the first reply would otherwise block the loop."""
        await asyncio.to_thread(self._info.cost_of, Usage())
        self._must_load_prices = False
        async with self.stream(request) as chunks:
            yield chunks

    async def aclose(self) -> None:
        await close(self._inner)
