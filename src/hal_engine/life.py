"""Holds a context open in a task of its own."""

import asyncio
import contextvars
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager


class Life:
    """Any task may begin or end it, while the context is entered and left by one, as task groups require."""

    def __init__(self, context: Callable[[], AbstractAsyncContextManager[object]]) -> None:
        self._has_begun, self._must_end = asyncio.Event(), asyncio.Event()
        self._is_open = False
        self._task = asyncio.create_task(self._live(context), context=contextvars.Context())

    @property
    def has_ended(self) -> bool:
        return self._task.done()

    async def begun(self) -> None:
        """Raises what entering the context raised."""
        await self._has_begun.wait()
        if not self._is_open:
            await self._task

    async def end(self) -> None:
        self._must_end.set()
        if not self.has_ended:
            await asyncio.shield(self._task)

    async def _live(self, context: Callable[[], AbstractAsyncContextManager[object]]) -> None:
        try:
            async with context():
                self._is_open = True
                self._has_begun.set()
                await self._must_end.wait()
        finally:
            self._has_begun.set()
