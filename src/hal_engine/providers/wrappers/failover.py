"""Timeouts, retries and fallbacks. A call is never retried or replaced once its answer has begun."""

import asyncio
import random
from asyncio import sleep
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager

from hal_engine.callbacks import notify
from hal_engine.core.call_report import report_retry
from hal_engine.core.errors import Malformed, ProviderError, cut_short
from hal_engine.core.hooks import Callback, FallbackEvent
from hal_engine.core.messages import Echo, Text, Thinking, Usage
from hal_engine.core.provider import Chunk, Provider, Request
from hal_engine.diagnostics import failure_detail, logger
from hal_engine.providers.wrappers.closing import close

MAX_WAIT_SECONDS = 30
"""The longest wait before a retry. If a vendor asks for more, the call fails at once."""

_FIRST_WAIT_SECONDS = 0.5
_CALLBACK_SECONDS = 5
_FALLBACK_CODES = ("RATE_LIMITED", "SERVICE_UNAVAILABLE", "TIMEOUT", "UPSTREAM_ERROR")
_DISCARDED = Echo("discarded", {})
"""Closes a failed attempt's thinking, so that the next attempt's signature covers only its own."""


class Timed:
    """Fails a call that is too slow to begin, or that falls silent."""

    def __init__(self, inner: Provider, first_seconds: float, idle_seconds: float) -> None:
        self._inner, self._first_seconds, self._idle_seconds = inner, first_seconds, idle_seconds

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        limit = asyncio.timeout(self._first_seconds)
        try:
            async with (
                limit,
                self._inner.stream(request) as chunks,
                aclosing(self._renew_timeout(chunks, limit)) as watched,
            ):
                yield watched
        except TimeoutError:
            if not limit.expired():
                raise
            raise ProviderError("TIMEOUT", "The model fell silent for too long.", retryable=True) from None

    async def _renew_timeout(
        self, chunks: AsyncIterator[Chunk], limit: asyncio.Timeout
    ) -> AsyncGenerator[Chunk]:
        # Moving a timer costs more than a token does, so it is moved at most ten times in each idle period.
        now, slack, moved_until = asyncio.get_running_loop().time, self._idle_seconds / 10, 0.0
        async for chunk in chunks:
            if now() >= moved_until and type(chunk) is not Usage and not limit.expired():
                moved_until = now() + slack
                limit.reschedule(moved_until + self._idle_seconds)
            yield chunk

    async def aclose(self) -> None:
        await close(self._inner)


class Retried:
    """Retries a failed call, after the wait that the vendor asks for or else with exponential backoff."""

    def __init__(self, inner: Provider, retries: int) -> None:
        self._inner, self._retries = inner, retries

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        for attempt in range(self._retries + 1):
            try:
                stack, chunks = await _start_reply(self._inner, request)
                break
            except ProviderError as error:
                if (
                    not error.retryable
                    or attempt == self._retries
                    or (error.retry_after or 0) > MAX_WAIT_SECONDS
                ):
                    raise
                backoff = min(_FIRST_WAIT_SECONDS * 2**attempt, MAX_WAIT_SECONDS) * random.uniform(0.5, 1)
                logger.info(
                    "The model call failed and will be repeated: %s %s", error.code, failure_detail(error)
                )
                report_retry()
                await sleep(backoff if error.retry_after is None else error.retry_after)
        async with stack:
            yield chunks

    async def aclose(self) -> None:
        await close(self._inner)


class Regenerated:
    """Asks again when a model thinks and then writes a malformed call. By then `Retried` no longer can."""

    def __init__(self, inner: Provider, retries: int) -> None:
        self._inner, self._retries = inner, retries

    def stream(self, request: Request) -> AbstractAsyncContextManager[AsyncIterator[Chunk]]:
        return aclosing(self._attempts(request)) if request.tools else self._inner.stream(request)

    async def _attempts(self, request: Request) -> AsyncGenerator[Chunk]:
        has_thought = has_answered = False
        spent = usage = Usage()
        for retries_left in range(self._retries, -1, -1):
            try:
                async with self._inner.stream(request) as chunks:
                    async for chunk in chunks:
                        if type(chunk) is Usage:
                            chunk = usage = spent + chunk if spent.total_tokens else chunk
                        elif type(chunk) is Thinking:
                            has_thought = True
                        elif not has_answered:
                            has_answered = type(chunk) is not Text or bool(chunk.text.strip())
                        yield chunk
                return
            except Malformed:
                if has_answered or not (has_thought and retries_left):
                    raise
            spent = usage
            report_retry()
            yield Thinking("", _DISCARDED)

    async def aclose(self) -> None:
        await close(self._inner)


class Fallbacks:
    """Tries each model in order. A user whom an `api_key` function refuses is not passed on to the next."""

    def __init__(
        self, models: Sequence[tuple[str, Provider]], on_fallback: Callback[FallbackEvent, object] | None
    ) -> None:
        self._models, self._on_fallback = models, on_fallback

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        for number, (label, model) in enumerate(self._models, 1):
            try:
                stack, chunks = await _start_reply(model, request)
                break
            except ProviderError as error:
                if number == len(self._models) or error.code not in _FALLBACK_CODES:
                    raise
                event = FallbackEvent(request.user, label, self._models[number][0], error)
                logger.warning(
                    "%s failed, so %s is next: %s %s", label, event.next, error.code, failure_detail(error)
                )
                report_retry()
                await notify("on_fallback", self._on_fallback, event, _CALLBACK_SECONDS)
        async with stack:
            yield chunks

    async def aclose(self) -> None:
        await close(*(model for _, model in self._models))


async def _start_reply(provider: Provider, request: Request) -> tuple[AsyncExitStack, AsyncIterator[Chunk]]:
    """Start a call, and wait for the first chunk that a user would see.

    Returns a stack that closes the call, and the call's chunks from that one on.
    """
    async with AsyncExitStack() as stack:
        chunks = await stack.enter_async_context(provider.stream(request))
        usage: list[Chunk] = []
        async for chunk in chunks:
            if type(chunk) is Usage:
                usage = [chunk]
            elif chunk != Text(""):
                rest = await stack.enter_async_context(aclosing(_prepend([*usage, chunk], chunks)))
                return stack.pop_all(), rest
    raise cut_short()


async def _prepend(first: Sequence[Chunk], rest: AsyncIterator[Chunk]) -> AsyncGenerator[Chunk]:
    for chunk in first:
        yield chunk
    async for chunk in rest:
        yield chunk
