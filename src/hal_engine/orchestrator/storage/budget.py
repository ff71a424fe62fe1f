"""Tokens per user per day. Each day's total is the last record of a small log, which all replicas share."""

import hashlib

from hal_engine.core.errors import HalError
from hal_engine.core.store import Head
from hal_engine.core.user import User
from hal_engine.orchestrator.storage.kinds import BUDGET
from hal_engine.orchestrator.storage.log import Storage

_DAY = 86_400


class DailyBudget:
    def __init__(self, storage: Storage, tokens: int) -> None:
        self._store, self._now, self._tokens = storage.store, storage.now, tokens

    async def left(self, user: User) -> int:
        _, spent = await self._read(_log_id(user, self._now()))
        return self._tokens - spent

    async def check(self, user: User) -> None:
        if await self.left(user) <= 0:
            message = "You have used today's tokens. They are renewed at midnight UTC."
            raise HalError("BUDGET_EXCEEDED", message, retry_after=_DAY - self._now() % _DAY)

    async def spend(self, user: User, tokens: int) -> None:
        now = self._now()
        id = _log_id(user, now)
        while tokens:
            length, spent = await self._read(id)
            head = Head(id, BUDGET, user.owner, length + 1, now, now, wake_at=now + _DAY)
            if await self._store.append(id, length, [b"%d" % (spent + tokens)], head):
                return

    async def _read(self, id: str) -> tuple[int, int]:
        """The log's length, and the total that it ends with."""
        page = await self._store.last(id)
        return (page.head.length, int(page.records[0])) if page else (0, 0)


def _log_id(user: User, now: float) -> str:
    return f"budget-{int(now // _DAY)}-{hashlib.sha256(user.owner.encode()).hexdigest()[:32]}"
