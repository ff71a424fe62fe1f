"""Keeps schedules in a store that can only append and delete, in a bounded space.

A schedule takes turns between two logs. A version's number says where it goes, so the conditional append
picks one writer even for the version that starts the other log. The full one is then deleted.
"""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import msgspec
from msgspec.structs import replace

from hal_engine.core.errors import HalError
from hal_engine.core.store import Head, SessionStore
from hal_engine.orchestrator.storage.guarded_store import from_store
from hal_engine.orchestrator.storage.kinds import ALIAS, SCHEDULE
from hal_engine.plugins.schedules.state import ScheduleState

VERSIONS_PER_LOG = 32
_PAGE = 200
_LOCK_SECONDS = 30
_LOCK_WAIT_SECONDS = 10
_LOCK_POLL_SECONDS = 0.05


class ScheduleLogs:
    def __init__(self, store: SessionStore) -> None:
        self._store = store

    async def read(self, id: str) -> ScheduleState | None:
        while True:
            heads = [head for side in (0, 1) if (head := await self._head(id, side))]
            # It may have moved from the second log to the first between those two reads.
            if not heads and (moved := await self._head(id, 0)):
                heads = [moved]
            if not heads:
                return None
            *older, head = sorted(heads, key=lambda head: head.entry_count)
            for full in older:
                await from_store(self._store.delete(full.id))
            page = await from_store(self._store.read(head.id, head.length - 1, 1))
            if page and page.records:
                return msgspec.json.decode(page.records[0], type=ScheduleState)

    async def of(self, owner: str) -> list[ScheduleState]:
        """Oldest first."""
        ids: list[str] = []
        before = None
        while heads := await from_store(self._store.find(SCHEDULE, owner, before, _PAGE)):
            ids += (schedule_id(head.id) for head in heads)
            before = heads[-1].updated_at, heads[-1].id
        return [found for id in dict.fromkeys(reversed(ids)) if (found := await self.read(id))]

    @asynccontextmanager
    async def locked(self, owner: str) -> AsyncIterator[None]:
        """Lets in one caller at a time for each owner, across all processes.

        The lock is a log that only one can create. If its holder dies, it falls due and is swept away.
        """
        id = f"adding-schedule-{hashlib.sha256(owner.encode()).hexdigest()[:32]}"
        give_up_at = time.time() + _LOCK_WAIT_SECONDS
        while (now := time.time()) < give_up_at:
            head = Head(id, ALIAS, owner, 1, now, now, wake_at=now + _LOCK_SECONDS)
            if await from_store(self._store.append(id, 0, [b""], head)):
                break
            await asyncio.sleep(_LOCK_POLL_SECONDS)
        else:
            raise HalError("BUSY", "Another of your schedules is being added.", retry_after=_LOCK_SECONDS)
        try:
            yield
        finally:
            with suppress(HalError):
                await from_store(self._store.delete(id))

    async def create(self, first: ScheduleState) -> bool:
        return await self._append(first)

    async def write(self, changed: ScheduleState) -> bool:
        """False means that the version which was changed is no longer the latest."""
        return await self._append(replace(changed, version=changed.version + 1))

    async def update(
        self, standing: ScheduleState, change: Callable[[ScheduleState], ScheduleState]
    ) -> ScheduleState:
        """`change` is asked again if another writer comes first. Nothing revives a deleted schedule."""
        while (changed := change(standing)) != standing and not await self.write(changed):
            latest = await self.read(standing.id)
            if latest is None or (latest.is_retired and not latest.from_config):
                break
            standing = latest
        return changed

    async def delete(self, standing: ScheduleState) -> None:
        await from_store(self._store.delete(_place(standing)[0]))

    async def _head(self, id: str, side: int) -> Head | None:
        page = await from_store(self._store.read(_log_id(id, side), 0, 0))
        return page.head if page else None

    async def _append(self, standing: ScheduleState) -> bool:
        id, position = _place(standing)
        at = standing.created_at  # As the time of the update too, so that paging skips none that fires.
        head = Head(
            id, SCHEDULE, standing.owner, position + 1, at, at,
            entry_count=standing.version, wake_at=standing.wake_at,
        )  # fmt: skip
        return await from_store(self._store.append(id, position, [msgspec.json.encode(standing)], head))


def schedule_id(log_id: str) -> str:
    return log_id.split("-")[1]


def _log_id(id: str, side: int) -> str:
    return f"schedule-{id}-{side}"


def _place(standing: ScheduleState) -> tuple[str, int]:
    logs, position = divmod(standing.version, VERSIONS_PER_LOG)
    return _log_id(standing.id, logs % 2), position
