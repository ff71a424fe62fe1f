"""Limits how many processes the tools run at once, in all and for each user."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from weakref import WeakValueDictionary

from hal_engine.core.user import User


class NoSlot(Exception):
    """No slot became free in time."""


class Slots:
    def __init__(self, total: int, per_user: int) -> None:
        self._all, self._per_user = asyncio.Semaphore(total), per_user
        self._by_user: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    @asynccontextmanager
    async def held(self, user: User, wait_seconds: float) -> AsyncIterator[None]:
        """Hold a slot for the block. Raises NoSlot if none is free within `wait_seconds`."""
        own = self._by_user.setdefault(user.owner, asyncio.Semaphore(self._per_user))
        async with AsyncExitStack() as held:
            try:
                async with asyncio.timeout(wait_seconds):
                    # The user's own slot comes first, so that one user's backlog never blocks the others.
                    await held.enter_async_context(own)
                    await held.enter_async_context(self._all)
            except TimeoutError:
                raise NoSlot from None
            yield
