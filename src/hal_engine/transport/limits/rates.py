"""Limits how often each user may do something."""

import asyncio
import time
from collections import OrderedDict
from contextlib import suppress

from hal_engine.core.broker import SharedRates

_SHARED_SECONDS = 0.5


class RateLimiter:
    """A token bucket for each key, stored as the time at which the bucket will be full again."""

    def __init__(self, per_minute: float, burst: int, shared: SharedRates | None) -> None:
        self._per_minute, self._burst, self._shared = per_minute, burst, shared
        self._interval = 60 / per_minute
        self._tolerance = self._interval * (burst - 1)
        self._full_at: OrderedDict[str, float] = OrderedDict()

    async def take(self, key: str) -> float:
        """Take a token, counting over all replicas. Return 0 on success, or else the seconds to wait."""
        # The local count comes first. It shields the shared count from a flood, and still works while the
        # broker is unreachable.
        if (wait := self.take_locally(key)) or not self._shared:
            return wait
        with suppress(Exception):
            async with asyncio.timeout(_SHARED_SECONDS):
                return await self._shared.take(key, self._per_minute, self._burst)
        return 0

    def take_locally(self, key: str, count: int = 1) -> float:
        """Take `count` tokens, counting in this process only. Return 0, or else the seconds to wait."""
        now = time.monotonic()
        while self._full_at and next(iter(self._full_at.values())) <= now:
            self._full_at.popitem(last=False)
        full_at = max(self._full_at.get(key, now), now)
        if (wait := full_at - now - self._tolerance) > 0:
            return wait
        self._full_at[key] = full_at + self._interval * count
        self._full_at.move_to_end(key)
        return 0
