"""Fits a request to a model's context window, and to the kinds of file that it accepts."""

from collections.abc import AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager

from msgspec.structs import replace

from hal_engine.core.attachments import attached, kind_of, with_files
from hal_engine.core.provider import Chunk, Provider, Request
from hal_engine.core.window import fit
from hal_engine.providers.wrappers.closing import close

_USUAL_REPLY_TOKENS = 32_000


def reply_tokens(context_window: int, max_tokens: int | None) -> int:
    """The tokens of the context window that are set aside for the reply."""
    return max_tokens or min(_USUAL_REPLY_TOKENS, context_window // 4)


def room_in(context_window: int, max_tokens: int | None = None) -> int:
    """The tokens that a request may have, so that the reply fits too."""
    return context_window - reply_tokens(context_window, max_tokens)


class Fitted:
    """Drops the files that the model does not accept, and trims the history to leave room for the reply."""

    def __init__(
        self,
        inner: Provider,
        context_window: int,
        max_tokens: int | None = None,
        accepts: Collection[str] = ("image", "pdf"),
    ) -> None:
        self._inner, self._accepts = inner, accepts
        self._room = room_in(context_window, max_tokens)

    def stream(self, request: Request) -> AbstractAsyncContextManager[AsyncIterator[Chunk]]:
        if any(kind_of(file) not in self._accepts for file in attached(request.messages)):
            messages = with_files(request.messages, lambda f: f if kind_of(f) in self._accepts else None)
            request = replace(request, messages=messages)
        return self._inner.stream(fit(request, self._room))

    async def aclose(self) -> None:
        await close(self._inner)
