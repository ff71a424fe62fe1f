"""Limits how often each user and each tenant may do something."""

import asyncio
import json
import math
import time
from collections import OrderedDict
from contextlib import suppress
from typing import Literal, NamedTuple

from hal_engine.config.plans import limit_for
from hal_engine.config.transport import RateLimitSettings
from hal_engine.core.broker import SharedRates
from hal_engine.core.errors import HalError
from hal_engine.core.user import User

Rate = Literal["messages", "requests", "renders"]
"""The name of one of a user's rate limits."""

REQUESTS_PER_MESSAGE = 10
"""A request that is not a message may come this many times as often as a message."""
RENDERS_PER_MESSAGE = 40
"""The same factor for rendering Markdown, which a tab may ask for up to ten times a second."""

_FACTORS = {"requests": REQUESTS_PER_MESSAGE, "renders": RENDERS_PER_MESSAGE}
_SHARED_SECONDS = 0.5


class Pace(NamedTuple):
    """A steady rate, and how many uses may come at once."""

    per_minute: float
    burst: int

    def times(self, factor: int) -> "Pace":
        return Pace(self.per_minute * factor, self.burst * factor)


def sender_of(user: User) -> str:
    """Whose limits a request counts against. Anyone can become a new guest, so guests count by address."""
    return f"address {user.claims.get('address')}" if user.is_guest else user.owner


def fixed_pace(settings: RateLimitSettings) -> Pace:
    """The pace of messages in the settings, with the default in place of a function of the user."""
    per_minute, burst = (
        RateLimitSettings.model_fields[key].default if callable(value) else value
        for key, value in (("messages_per_minute", settings.messages_per_minute), ("burst", settings.burst))
    )
    return Pace(per_minute, int(burst))


class Rates:
    """Counts each user's messages and requests, and each tenant's messages, over all replicas."""

    def __init__(self, settings: RateLimitSettings, shared: SharedRates | None, engine_name: str) -> None:
        self._settings, self._shared, self._fixed = settings, shared, fixed_pace(settings)
        self._prefix = engine_name and f"{engine_name}/"
        self._buckets = {name: Buckets() for name in ("messages", "tenant", "guests", *_FACTORS)}

    async def count(self, user: User, rate: Rate) -> None:
        """Count one use. Raises HalError if the user or their tenant is over the limit."""
        pace = await self._pace_of(user)
        if pace and rate != "messages":
            # A small plan limits messages, but must leave enough requests to read the answers.
            pace = Pace(max(pace.per_minute, self._fixed.per_minute), max(pace.burst, self._fixed.burst))
            pace = pace.times(_FACTORS[rate])
        if pace:
            await self.take(rate, sender_of(user), pace, f"Too many {rate}. Wait a moment.")
        # The user's own limit comes first, so that a flood from one user cannot use up their tenant's.
        if rate == "messages" and user.tenant is not None:
            key = "messages_per_tenant_per_minute"
            per_minute = await limit_for(user, getattr(self._settings, key), f"rate_limit.{key}")
            if per_minute is not None:
                refusal = "Your organisation has sent too many messages. Wait a moment."
                await self.take(
                    "tenant", json.dumps(user.tenant), Pace(per_minute, math.ceil(per_minute)), refusal
                )

    async def _pace_of(self, user: User) -> Pace | None:
        per_minute = await limit_for(
            user, self._settings.messages_per_minute, "rate_limit.messages_per_minute"
        )
        burst = await limit_for(user, self._settings.burst, "rate_limit.burst")
        return None if per_minute is None or burst is None else Pace(per_minute, math.ceil(burst))

    async def take(self, bucket: str, holder: str, pace: Pace, refusal: str) -> None:
        if not all(pace):
            raise HalError("FORBIDDEN", "Your plan allows no messages.")
        # The local count comes first. It shields the shared count from a flood, and still works while the
        # broker is unreachable.
        wait = self._buckets[bucket].take(holder, pace)
        if not wait and self._shared:
            with suppress(Exception):
                async with asyncio.timeout(_SHARED_SECONDS):
                    wait = await self._shared.take(f"{self._prefix}{bucket}:{holder}", *pace)
        if wait:
            raise HalError("TOO_MANY_REQUESTS", refusal, retry_after=wait)


class Buckets:
    """A token bucket in this process for each key, kept as the time at which it will be full again."""

    def __init__(self) -> None:
        self._full_at: OrderedDict[str, float] = OrderedDict()

    def take(self, key: str, pace: Pace, count: int = 1) -> float:
        """Take `count` tokens. Return 0 on success, or else the seconds to wait."""
        now, interval = time.monotonic(), 60 / pace.per_minute
        while self._full_at and next(iter(self._full_at.values())) <= now:
            self._full_at.popitem(last=False)
        full_at = max(self._full_at.get(key, now), now)
        if (wait := full_at - now - interval * (pace.burst - 1)) > 0:
            return wait
        self._full_at[key] = full_at + interval * count
        self._full_at.move_to_end(key)
        return 0
