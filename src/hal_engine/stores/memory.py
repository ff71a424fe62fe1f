"""A bounded store in this process's memory, for tests and for chats that need not outlive it."""

from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter

from hal_engine.core.errors import ConfigError, HalError
from hal_engine.core.store import Head, Page

_RECORD_OVERHEAD = 48
"""About what Python spends on a record beyond its bytes, so that tiny records are bounded too."""

_Index = list[tuple[float, str]]
"""Times and ids in ascending order."""


@dataclass(frozen=True, slots=True)
class _Log:
    head: Head
    records: list[bytes]
    size: int


class MemoryStore:
    """When full, forgets the least recently written logs: first idle ones, then those with a `wake_at`.

    An append never evicts its own log, and raises if that log alone would exceed `max_bytes`.
    """

    def __init__(self, *, max_logs: int = 10_000, max_bytes: int = 256 * 2**20) -> None:
        if max_logs < 1 or max_bytes < 1:
            raise ConfigError("session_store: max_logs and max_bytes must be at least 1.")
        self._max_logs = max_logs
        self._max_bytes = max_bytes
        self._size = 0
        self._idle: OrderedDict[str, _Log] = OrderedDict()
        self._waking: OrderedDict[str, _Log] = OrderedDict()
        self._by_update: dict[tuple[str, str | None], _Index] = {}
        self._by_wake: _Index = []

    async def append(
        self, session_id: str, expected_length: int, records: Sequence[bytes], head: Head
    ) -> bool:
        log = self._get(session_id) or _Log(head, [], 0)
        if len(log.records) != expected_length:
            return False
        size = log.size + sum(map(len, records)) + _RECORD_OVERHEAD * len(records)
        if size > self._max_bytes:
            raise HalError("TOO_LARGE", "The session is larger than the memory store's max_bytes.")
        self._remove(session_id)
        while len(self._idle) + len(self._waking) >= self._max_logs or self._size + size > self._max_bytes:
            self._remove(next(chain(self._idle, self._waking)))
        log.records.extend(records)
        self._add(session_id, _Log(head, log.records, size))
        return True

    async def read(self, session_id: str, after: int, limit: int) -> Page | None:
        log = self._get(session_id)
        return Page(log.head, log.records[after : after + limit]) if log else None

    async def find(
        self, kind: str, owner: str | None, before: tuple[float, str] | None, limit: int
    ) -> Sequence[Head]:
        index = self._by_update.get((kind, owner), [])
        end = len(index) if before is None else bisect_left(index, before)
        newest_first = reversed(index[max(0, end - limit) : end])
        return [log.head for _, session_id in newest_first if (log := self._get(session_id))]

    async def due(self, now: float, limit: int) -> Sequence[str]:
        end = bisect_right(self._by_wake, now, key=itemgetter(0))
        return [session_id for _, session_id in self._by_wake[: min(end, limit)]]

    async def delete(self, session_id: str) -> None:
        self._remove(session_id)

    def _get(self, session_id: str) -> _Log | None:
        return self._idle.get(session_id) or self._waking.get(session_id)

    def _add(self, session_id: str, log: _Log) -> None:
        head = log.head
        self._size += log.size
        for key in (head.kind, head.owner), (head.kind, None):
            insort(self._by_update.setdefault(key, []), (head.updated_at, session_id))
        if head.wake_at is None:
            self._idle[session_id] = log
        else:
            self._waking[session_id] = log
            insort(self._by_wake, (head.wake_at, session_id))

    def _remove(self, session_id: str) -> None:
        log = self._idle.pop(session_id, None) or self._waking.pop(session_id, None)
        if log is None:
            return
        head = log.head
        self._size -= log.size
        for key in (head.kind, head.owner), (head.kind, None):
            index = self._by_update[key]
            del index[bisect_left(index, (head.updated_at, session_id))]
            if not index:
                del self._by_update[key]
        if head.wake_at is not None:
            del self._by_wake[bisect_left(self._by_wake, (head.wake_at, session_id))]
