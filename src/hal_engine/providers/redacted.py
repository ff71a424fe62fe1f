"""Keeps secrets from a model, and out of what it writes."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

from msgspec.structs import replace

from hal_engine.core.messages import Text, Thinking, ToolCall, Usage, UserMessage
from hal_engine.core.provider import Chunk, Provider, Request
from hal_engine.core.redaction import RedactedText, Redactor
from hal_engine.providers.wrappers import close


class Redacted:
    def __init__(self, inner: Provider, redactor: Redactor) -> None:
        self._inner, self._redactor = inner, redactor

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        hide = self._redactor.hide
        system, stable = hide(request.system), hide(request.system[: request.stable_chars])
        request = replace(request, system=system, stable_chars=len(stable) * system.startswith(stable))
        if request.turn_id is None:  # A turn's history was redacted before it was stored.
            messages = (
                replace(m, content=hide(m.content)) if isinstance(m, UserMessage) else m
                for m in request.messages
            )
            request = replace(request, messages=tuple(messages))
        async with self._inner.stream(request) as chunks, aclosing(self._hidden(chunks)) as hidden:
            yield hidden

    async def _hidden(self, chunks: AsyncIterator[Chunk]) -> AsyncGenerator[Chunk]:
        """If the stream fails, the tail that is held back is dropped: it may be half a secret."""
        kind: type[Text | Thinking] = Text
        text = RedactedText(self._redactor)
        async for chunk in chunks:
            if isinstance(chunk, Usage) or chunk == Text(""):
                yield chunk
                continue
            if type(chunk) is not kind:
                yield kind(text.flush())
                text = RedactedText(self._redactor)
            if isinstance(chunk, Text | Thinking):
                kind = type(chunk)
                shown = text.feed(chunk.text) + (text.flush() if chunk.echo else "")
                # A signature no longer fits a text that has changed, and an echo may quote it.
                yield kind(shown, None if text.has_changed else chunk.echo)
                text = RedactedText(self._redactor) if chunk.echo else text
            elif isinstance(chunk, ToolCall):
                yield replace(chunk, arguments=self._redactor.hide_json(chunk.arguments))
            else:
                yield chunk

    async def aclose(self) -> None:
        await close(self._inner)
