"""A bounded store in this process's memory, for tests and for chats that need not outlive it."""

import math
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter, itemgetter

from hal_engine.core.errors import ConfigError, HalError
from hal_engine.core.store import Head, Page

_RECORD_OVERHEAD = 48
"""About how many bytes Python needs for a record beyond its content. It bounds tiny records too."""
_MAX_SHARES = 10
"""The most shares into which the store is divided, so that each user may hold at least a tenth of it."""
_OWNED_BY_LOGS = ("file", "file-link", "file-use", "alias", "child")
"""The kinds of log whose owner is not a user."""

_Index = list[tuple[float, str]]
"""Pairs of a time and a log's id, in ascending order."""


@dataclass(frozen=True, slots=True)
class _Log:
    head: Head
    records: list[bytes]
    size: int
    user: str | None
    """The user whose share the log counts against.

    Logs that belong to no user have one share between them.
    """


class _Logs:
    """Logs in the order in which they are evicted."""

    def __init__(self) -> None:
        self.size = self.count = 0
        self._idle: OrderedDict[str, _Log] = OrderedDict()
        self._waking: OrderedDict[str, _Log] = OrderedDict()

    def get(self, id: str) -> _Log | None:
        return self._idle.get(id) or self._waking.get(id)

    def add(self, id: str, log: _Log) -> None:
        (self._idle if log.head.wake_at is None else self._waking)[id] = log
        self.size += log.size
        self.count += 1

    def remove(self, id: str) -> None:
        self.size -= (self._idle.pop(id, None) or self._waking.pop(id)).size
        self.count -= 1

    def oldest(self, except_id: str) -> str:
        return next(id for id in chain(self._idle, self._waking) if id != except_id)


class MemoryStore:
    """Keeps logs in memory. When it is full, it evicts those that were written longest ago.

    Idle logs go before those with a `wake_at`, and a user who holds more than a fair share loses logs before
    anyone else does. An append never evicts its own log. It raises if that log would exceed `max_bytes`, or
    would need the room of other users' fair shares.
    """

    def __init__(self, *, max_logs: int = 10_000, max_bytes: int = 256 * 2**20) -> None:
        if max_logs < 1 or max_bytes < 1:
            raise ConfigError("session_store: max_logs and max_bytes must be at least 1.")
        self._max_logs = max_logs
        self._max_bytes = max_bytes
        self._logs = _Logs()
        self._by_user: dict[str | None, _Logs] = {}
        self._large_users: dict[str | None, _Logs] = {}
        """The few users who hold over a tenth of the store. Only they can exceed a fair share."""
        self._by_update: dict[tuple[str, str | None], _Index] = {}
        self._by_wake: _Index = []

    async def append(
        self, session_id: str, expected_length: int, records: Sequence[bytes], head: Head
    ) -> bool:
        log = self._logs.get(session_id) or _Log(head, [], 0, None)
        if len(log.records) != expected_length:
            return False
        size = log.size + sum(map(len, records)) + _RECORD_OVERHEAD * len(records)
        user = self._user_of(head)
        shares = min(len(self._by_user) + (user not in self._by_user), _MAX_SHARES)
        fair_bytes, fair_logs = self._max_bytes // shares, math.ceil(self._max_logs / shares)
        if size > fair_bytes and size + self._bytes_owed_to_others(user, fair_bytes) > self._max_bytes:
            raise HalError("TOO_LARGE", "The session is too large for the memory store's max_bytes.")
        self._remove(session_id)
        log.records.extend(records)
        self._add(session_id, _Log(head, log.records, size, user))
        self._evict("size", self._max_bytes, fair_bytes, session_id)
        self._evict("count", self._max_logs, fair_logs, session_id)
        return True

    async def read(self, session_id: str, after: int, limit: int) -> Page | None:
        log = self._logs.get(session_id)
        return Page(log.head, log.records[after : after + limit]) if log else None

    async def find(
        self, kind: str, owner: str | None, before: tuple[float, str] | None, limit: int
    ) -> Sequence[Head]:
        index = self._by_update.get((kind, owner), [])
        end = len(index) if before is None else bisect_left(index, before)
        newest_first = reversed(index[max(0, end - limit) : end])
        return [log.head for _, session_id in newest_first if (log := self._logs.get(session_id))]

    async def due(self, now: float, limit: int) -> Sequence[str]:
        end = bisect_right(self._by_wake, now, key=itemgetter(0))
        return [session_id for _, session_id in self._by_wake[: min(end, limit)]]

    async def delete(self, session_id: str) -> None:
        self._remove(session_id)

    def _user_of(self, head: Head) -> str | None:
        if parent := self._logs.get(head.owner):
            return parent.user
        return None if head.kind in _OWNED_BY_LOGS else head.owner

    def _bytes_owed_to_others(self, user: str | None, fair_bytes: int) -> int:
        """What the other users hold within their fair shares."""
        own = self._by_user[user].size if user in self._by_user else 0
        others = (logs for other, logs in self._large_users.items() if other != user)
        return self._logs.size - own - sum(max(0, logs.size - fair_bytes) for logs in others)

    def _evict(self, measure: str, limit: int, fair_share: int, except_id: str) -> None:
        held = attrgetter(measure)
        while held(self._logs) > limit:
            over_share = [
                logs
                for logs in self._large_users.values()
                if held(logs) > fair_share and (logs.count > 1 or not logs.get(except_id))
            ]
            self._remove(max(over_share, key=held, default=self._logs).oldest(except_id))

    def _add(self, session_id: str, log: _Log) -> None:
        head = log.head
        self._logs.add(session_id, log)
        self._by_user.setdefault(log.user, _Logs()).add(session_id, log)
        self._update_large_users(log.user)
        for key in (head.kind, head.owner), (head.kind, None):
            insort(self._by_update.setdefault(key, []), (head.updated_at, session_id))
        if head.wake_at is not None:
            insort(self._by_wake, (head.wake_at, session_id))

    def _remove(self, session_id: str) -> None:
        log = self._logs.get(session_id)
        if log is None:
            return
        head = log.head
        self._logs.remove(session_id)
        self._by_user[log.user].remove(session_id)
        self._update_large_users(log.user)
        for key in (head.kind, head.owner), (head.kind, None):
            index = self._by_update[key]
            del index[bisect_left(index, (head.updated_at, session_id))]
            if not index:
                del self._by_update[key]
        if head.wake_at is not None:
            del self._by_wake[bisect_left(self._by_wake, (head.wake_at, session_id))]

    def _update_large_users(self, user: str | None) -> None:
        logs = self._by_user[user]
        if logs.size * _MAX_SHARES > self._max_bytes or logs.count * _MAX_SHARES > self._max_logs:
            self._large_users[user] = logs
        else:
            self._large_users.pop(user, None)
        if not logs.count:
            del self._by_user[user]
