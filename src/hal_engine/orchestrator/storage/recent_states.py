"""Keeps the states of sessions that were open a moment ago, so that an HTTP turn need not load its log."""

from typing import NamedTuple

from cachetools import TTLCache

from hal_engine.core.state import State

MAX_BYTES = 16_000_000
"""The limit on the stored size of the records behind all the kept states."""
KEEP_SECONDS = 120

_MIN_RECORDS = 16
"""A shorter log is as quick to load as to keep."""


class RecentState(NamedTuple):
    state: State
    last_record: bytes
    """The state is used only if the store still has these bytes at its last position."""
    size: int


class RecentStates:
    def __init__(self) -> None:
        self._kept: TTLCache[str, RecentState] = TTLCache(MAX_BYTES, KEEP_SECONDS, getsizeof=lambda r: r.size)

    def keep(self, id: str, recent: RecentState) -> None:
        if recent.state.length >= _MIN_RECORDS and recent.size <= MAX_BYTES // 8 and not recent.state.erased:
            self._kept[id] = recent

    def take(self, id: str) -> RecentState | None:
        return self._kept.pop(id, None)

    def drop_expired(self) -> None:
        """Until this is called, a state that has expired is hidden but still in memory."""
        self._kept.expire()
