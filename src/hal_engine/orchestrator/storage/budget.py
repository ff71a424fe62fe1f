"""What users and tenants may spend in a day or a month.

Each period's total is the last record of a small log, which all replicas share.
"""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal
from weakref import WeakValueDictionary

from hal_engine.config.plans import limit_for
from hal_engine.core.entries import iso
from hal_engine.core.errors import HalError
from hal_engine.core.messages import COST_DIGITS, Usage
from hal_engine.core.store import Head
from hal_engine.core.text import JsonObject
from hal_engine.core.user import GUEST_PREFIX, User
from hal_engine.orchestrator.storage.guarded_store import GuardedStore
from hal_engine.orchestrator.storage.kinds import BUDGET
from hal_engine.orchestrator.storage.log import Storage

_DAY = 86_400
_COST_PREFIX = "budget-cost-"


@dataclass(frozen=True, slots=True)
class _Allowance:
    """One of the budget's settings, and the total that it limits."""

    key: str
    holder: Literal["user", "tenant", "guests"]
    period: Literal["day", "month"]
    refusal: str
    unit: Literal["tokens", "cost"] = "tokens"

    @property
    def scale(self) -> int:
        """Totals are whole numbers, so a cost is counted in billionths of a dollar."""
        return 10**COST_DIGITS if self.unit == "cost" else 1

    def amount_of(self, usage: Usage) -> int:
        return round(max(usage.cost or 0, 0) * self.scale) if self.unit == "cost" else usage.total_tokens

    def owner(self, user: User) -> str | None:
        """Who the total belongs to. A user without a tenant counts toward no tenant's."""
        if self.holder == "guests":
            return json.dumps([user.tenant, "all", "guests"]) if user.is_guest else None
        if self.holder == "user":
            # Anyone can become a new guest, so a tenant's guests count as one user.
            return User(GUEST_PREFIX, user.tenant).owner if user.is_guest else user.owner
        return None if user.tenant is None else json.dumps([user.tenant])

    def log_id(self, owner: str, now: float) -> str:
        period = int(now // _DAY) if self.period == "day" else f"{datetime.fromtimestamp(now, UTC):%Y-%m}"
        prefix = _COST_PREFIX if self.unit == "cost" else "budget-"
        return f"{prefix}{period}-{hashlib.sha256(owner.encode()).hexdigest()[:32]}"

    def renewed_at(self, now: float) -> float:
        if self.period == "day":
            return now - now % _DAY + _DAY
        first = datetime.fromtimestamp(now - now % _DAY, UTC).replace(day=1)
        return (first + timedelta(days=32)).replace(day=1).timestamp()


_ALLOWANCES = (
    _Allowance(
        "cost_per_tenant_per_month",
        "tenant",
        "month",
        "Your organisation has used this month's budget. It is renewed on the first, at midnight UTC.",
        "cost",
    ),
    _Allowance(
        "tokens_per_tenant_per_month",
        "tenant",
        "month",
        "Your organisation has used this month's tokens. They are renewed on the first, at midnight UTC.",
    ),
    _Allowance(
        "tokens_per_tenant_per_day",
        "tenant",
        "day",
        "Your organisation has used today's tokens. They are renewed at midnight UTC.",
    ),
    _Allowance(
        "guests.tokens_per_day",
        "guests",
        "day",
        "The assistant can answer no more visitors today. Sign in, or come back after midnight UTC.",
    ),
    _Allowance(
        "tokens_per_user_per_day",
        "user",
        "day",
        "You have used today's tokens. They are renewed at midnight UTC.",
    ),
    _Allowance(
        "cost_per_user_per_day",
        "user",
        "day",
        "You have used today's budget. It is renewed at midnight UTC.",
        "cost",
    ),
)
"""The longest period comes first, so that a refusal names the longest wait."""


class Budget:
    def __init__(self, storage: Storage, limits: Mapping[str, Any]) -> None:
        """`limits` has each allowance's setting by key: a number, a function of the user, or None."""
        self._store, self._now, self._limits = storage.store, storage.now, limits
        self._allowances = [each for each in _ALLOWANCES if limits.get(each.key)]
        self._unwritten = Counter[str]()
        """By log, what has been spent while an earlier write to it was under way."""
        self._writing = WeakValueDictionary[str, asyncio.Lock]()

    @classmethod
    def of(cls, storage: Storage, limits: Mapping[str, Any]) -> "Budget | None":
        """None if the settings limit no total."""
        budget = cls(storage, limits)
        return budget if budget._allowances else None

    async def check(self, user: User) -> None:
        """Raises HalError if the user or their tenant has nothing left."""
        async for allowance, left in self._left(user):
            if left <= 0:
                wait = allowance.renewed_at(self._now()) - self._now()
                raise HalError("BUDGET_EXCEEDED", allowance.refusal, retry_after=wait)

    async def has_room(self, user: User, usage: Usage) -> bool:
        """Whether anything would be left after this usage."""
        return all([left > allowance.amount_of(usage) async for allowance, left in self._left(user)])

    async def spend(self, user: User, usage: Usage) -> None:
        """Add to each total, also to one that has no limit now, since the user's plan may change."""
        for allowance in self._allowances:
            if (amount := allowance.amount_of(usage)) and (owner := allowance.owner(user)):
                await self._add(allowance, owner, amount)

    async def _left(self, user: User) -> AsyncIterator[tuple[_Allowance, float]]:
        for allowance in self._allowances:
            if owner := allowance.owner(user):
                limit = await limit_for(user, self._limits[allowance.key], f"budget.{allowance.key}")
                if limit is not None:
                    _, spent = await self._read(allowance.log_id(owner, self._now()))
                    yield allowance, limit * allowance.scale - spent

    async def _add(self, allowance: _Allowance, owner: str, amount: int) -> None:
        """A tenant's many turns would conflict on its log, so one write carries all that are waiting."""
        now = self._now()
        id, expires_at = allowance.log_id(owner, now), allowance.renewed_at(now) + _DAY
        self._unwritten[id] += amount
        async with self._writing.setdefault(id, asyncio.Lock()):
            waiting = self._unwritten.pop(id, 0)
            while waiting:
                length, spent = await self._read(id)
                head = Head(id, BUDGET, owner, length + 1, now, now, wake_at=expires_at)
                if await self._store.append(id, length, [b"%d" % (spent + waiting)], head):
                    return

    async def _read(self, id: str) -> tuple[int, int]:
        """The log's length, and the total that it ends with."""
        page = await self._store.last(id)
        return (page.head.length, int(page.records[0])) if page else (0, 0)


async def daily_use(store: GuardedStore, user: User) -> list[JsonObject]:
    """The tokens or the dollars that the user spent on each day whose log is still kept."""
    totals: list[JsonObject] = []
    async for head in store.heads(BUDGET, user.owner):
        if page := await store.last(head.id):
            total = int(page.records[0])
            spent = (
                {"cost": total / 10**COST_DIGITS} if head.id.startswith(_COST_PREFIX) else {"tokens": total}
            )
            totals.append({"day": iso(page.head.updated_at)[:10], **spent})
    return totals
