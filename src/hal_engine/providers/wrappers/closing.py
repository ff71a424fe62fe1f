"""Closes providers, and lends out one that its borrower must not close."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack

from hal_engine.callbacks import call
from hal_engine.core.provider import Chunk, Provider, Request


async def close(*providers: Provider) -> None:
    """Close each provider that has `aclose()`. If one fails, the others are still closed."""
    async with AsyncExitStack() as stack:
        for provider in providers:
            if aclose := getattr(provider, "aclose", None):
                stack.push_async_callback(call, aclose)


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
