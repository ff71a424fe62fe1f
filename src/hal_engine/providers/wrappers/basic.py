"""Providers that wrap providers."""

from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager

from msgspec.structs import replace

from hal_engine.callbacks import call
from hal_engine.core.attachments import attached, kind_of, with_files
from hal_engine.core.messages import Text, Thinking, Usage
from hal_engine.core.provider import Chunk, Provider, Request
from hal_engine.core.window import fit
from hal_engine.providers.wrappers.thinking_tags import ThinkingParser

_USUAL_REPLY_TOKENS = 32_000


async def close(*providers: Provider) -> None:
    """Close those that hold connections. One that fails does not keep the others open."""
    async with AsyncExitStack() as stack:
        for provider in providers:
            if aclose := getattr(provider, "aclose", None):
                stack.push_async_callback(call, aclose)


def reply_tokens(context_window: int, max_tokens: int | None) -> int:
    return max_tokens or min(_USUAL_REPLY_TOKENS, context_window // 4)


def room_in(context_window: int, max_tokens: int | None = None) -> int:
    """The tokens that a request may have, so that the reply fits too."""
    return context_window - reply_tokens(context_window, max_tokens)


class Fitted:
    """Trims a request to the files that the model accepts, and to its window less room for the reply."""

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


class TagThinking:
    """Turns the text between thinking tags into `Thinking` chunks."""

    def __init__(
        self, inner: Provider, *, starts_in_thinking: bool = False, leading_only: bool = False
    ) -> None:
        self._inner = inner
        self._starts_in_thinking, self._leading_only = starts_in_thinking, leading_only

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        parser = ThinkingParser(
            starts_in_thinking=self._starts_in_thinking,
            leading_only=self._leading_only or request.output_schema is not None,
        )
        async with self._inner.stream(request) as chunks, aclosing(_parse(chunks, parser)) as parsed:
            yield parsed

    async def aclose(self) -> None:
        await close(self._inner)


async def _parse(chunks: AsyncIterator[Chunk], parser: ThinkingParser) -> AsyncGenerator[Chunk]:
    failure = None
    try:
        async for chunk in chunks:
            if type(chunk) is Text and chunk.echo is None:
                if chunk.text and not parser.passes(chunk.text):
                    for piece in parser.feed(chunk.text):
                        yield piece
                    continue
            elif type(chunk) is not Usage:  # Some servers report usage with every token, even inside a tag.
                for piece in parser.flush():
                    yield piece
                if type(chunk) is Thinking:
                    parser.saw_native_thinking()
            yield chunk
    except Exception as error:
        failure = error
    for piece in parser.flush():
        yield piece
    if failure is not None:
        raise failure


class Borrowed:
    """A model as a plugin's wrapper gets it. The engine closes the model, so closing this does nothing."""

    def __init__(self, inner: Provider) -> None:
        self._inner = inner

    def stream(self, request: Request) -> AbstractAsyncContextManager[AsyncIterator[Chunk]]:
        return self._inner.stream(request)

    async def aclose(self) -> None:
        pass

    def __getattr__(self, name: str) -> object:
        return getattr(self._inner, name)
