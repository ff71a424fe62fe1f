"""Keeps secrets from a model's vendor, and from the plugins that wrap the model."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

from msgspec.structs import replace

from hal_engine.core.messages import UserMessage
from hal_engine.core.provider import Chunk, Finish, Provider, Request
from hal_engine.core.redaction import RedactedChunks, Redactor
from hal_engine.providers.wrappers.closing import close


class Redacted:
    def __init__(self, inner: Provider, redactor: Redactor, *, is_wrapped: bool) -> None:
        """`is_wrapped` says that a plugin wraps this model.

        Only then is the reply redacted here, since the engine redacts every reply that reaches it.
        """
        self._inner, self._redactor, self._is_wrapped = inner, redactor, is_wrapped

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        hide = self._redactor.hide
        system, stable = hide(request.system), hide(request.system[: request.stable_chars])
        stable_chars = len(stable) if system.startswith(stable) else 0
        request = replace(
            request,
            system=system,
            stable_chars=stable_chars,
            turn_sections=tuple(map(hide, request.turn_sections)),
        )
        if request.turn_id is None:  # A turn's history was redacted before it was stored.
            messages = (
                replace(m, content=hide(m.content)) if isinstance(m, UserMessage) else m
                for m in request.messages
            )
            request = replace(request, messages=tuple(messages))
        async with (
            self._inner.stream(request) as chunks,
            aclosing(self._redact_reply(request, chunks)) as hidden,
        ):
            yield hidden if self._is_wrapped else chunks

    async def _redact_reply(self, request: Request, chunks: AsyncIterator[Chunk]) -> AsyncGenerator[Chunk]:
        reply = RedactedChunks(self._redactor)
        reply.begin(request)
        async for chunk in chunks:
            for hidden in [reply.flush(), chunk] if isinstance(chunk, Finish) else reply.feed(chunk):
                yield hidden

    async def aclose(self) -> None:
        await close(self._inner)
