"""Records a span for each model call."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, cast

from opentelemetry import context
from opentelemetry.trace import Span

from hal_engine.callbacks import call
from hal_engine.config.provider import ProviderSettings
from hal_engine.core.call_report import reported_model
from hal_engine.core.hooks import FallbackEvent
from hal_engine.core.messages import FinishReason, Text, ToolCall, Usage
from hal_engine.core.provider import Chunk, Finish, Provider, Request
from hal_engine.core.reply import ReplyBuilder
from hal_engine.plugins.telemetry import attributes
from hal_engine.plugins.telemetry.attributes import Attributes, Source
from hal_engine.plugins.telemetry.spans import fail, running

StartSpan = Callable[[Request, str, Attributes], Span]


class TracedModel:
    """Traces one model with its fallbacks. Each span is named after the last model that was asked."""

    def __init__(
        self, source: Source, build: Callable[[Source], Provider], start: StartSpan, with_content: bool
    ) -> None:
        self._start, self._with_content = start, with_content
        self._key = context.create_key("hal.chat")
        self._models, self._on_fallback = [attributes.model(source)], None
        if isinstance(source, ProviderSettings):
            self._models += map(attributes.model, source.fallbacks)
            self._on_fallback = source.on_fallback
            source = source.model_copy(update={"on_fallback": self._fell_back})
        self._inner = build(source)

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        first = self._models[0]
        # A span cannot lose an attribute, so it starts with only those that every fallback overwrites.
        known = {name: value for name, value in first.items() if all(name in m for m in self._models)}
        with running(self._start(request, _name(first), known)) as span:
            chat = _ChatSpan(span, ReplyBuilder() if self._with_content and span.is_recording() else None)
            token = context.attach(context.set_value(self._key, chat))
            try:
                async with self._inner.stream(request) as chunks, aclosing(chat.watch(chunks)) as watched:
                    yield watched if span.is_recording() else chunks
            finally:
                context.detach(token)
                chat.describe(request, self._models[chat.fallbacks])

    async def aclose(self) -> None:
        await cast(Any, self._inner).aclose()

    async def _fell_back(self, event: FallbackEvent) -> None:
        chat = cast(_ChatSpan, context.get_value(self._key))
        chat.span.add_event("hal.fallback", self._models[chat.fallbacks] | {"error.type": event.error.code})
        chat.fallbacks += 1
        if self._on_fallback:
            await call(self._on_fallback, event)


class _ChatSpan:
    """Collects what the span of one model call reports, while the reply streams."""

    def __init__(self, span: Span, reply: ReplyBuilder | None) -> None:
        self.span, self.fallbacks = span, 0
        self._reply, self._started = reply, time.perf_counter()
        self._usage: Usage | None = None
        self._reason: FinishReason | None = None
        self._has_calls = False

    async def watch(self, chunks: AsyncIterator[Chunk]) -> AsyncGenerator[Chunk]:
        reply, is_first = self._reply, True
        async for chunk in chunks:
            if is_first:
                is_first, waited = False, time.perf_counter() - self._started
                self.span.set_attribute("gen_ai.response.time_to_first_chunk", waited)
            if reply:
                reply.add(chunk)
            if type(chunk) is not Text:
                self._record(chunk)
            yield chunk
        if self._reason is None:
            fail(self.span, "UPSTREAM_ERROR")

    def _record(self, chunk: Chunk) -> None:
        if isinstance(chunk, Usage):
            self._usage = chunk
        elif isinstance(chunk, Finish):
            self._reason = chunk.reason
        elif isinstance(chunk, ToolCall):
            self._has_calls = True

    def describe(self, request: Request, model: Attributes) -> None:
        span, reason = self.span, "error"
        span.update_name(_name(model))
        span.set_attributes(model | {"gen_ai.request.stream": True})
        if request.prompt_version:
            span.set_attribute("hal.prompt.version", request.prompt_version)
        if request.output_schema is not None:
            span.set_attribute("gen_ai.output.type", "json")
        if self._usage:
            span.set_attributes(attributes.usage(reported_model().priced(self._usage)))
        if self._reason:
            reason = attributes.finish_reason(self._reason, self._has_calls)
            span.set_attribute("gen_ai.response.finish_reasons", [reason])
        if self._reply:
            span.set_attributes(attributes.content(request, self._reply.parts(), reason))


def _name(model: Attributes) -> str:
    return f"chat {model.get('gen_ai.request.model', '')}".rstrip()
