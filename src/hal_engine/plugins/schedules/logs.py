"""Keeps schedules in bounded space, in a store that can only append and delete.

A schedule alternates between two logs. A version's number says where it goes, so the conditional append picks
one writer even for the version that starts the other log. The full log is then deleted.
"""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import msgspec
from msgspec.structs import replace

from hal_engine.core.errors import HalError
from hal_engine.core.store import Head
from hal_engine.core.user import User
from hal_engine.host import Host
from hal_engine.plugins.schedules.state import ScheduleState

SCHEDULE = "schedule"
VERSIONS_PER_LOG = 32
_LOCK_SECONDS = 30
_LOCK_WAIT_SECONDS = 10
_LOCK_POLL_SECONDS = 0.05


class ScheduleLogs:
    def __init__(self, host: Host) -> None:
        self._logs, self._locks, self._now = host.logs(SCHEDULE), host.logs("schedule_lock"), host.now

    async def read(self, id: str) -> ScheduleState | None:
        """Return the schedule's latest version, or None if there is no such schedule."""
        while True:
            heads = [head for side in (0, 1) if (head := await self._head(id, side))]
            # The schedule may have moved from the second log to the first between those two reads.
            if not heads and (moved := await self._head(id, 0)):
                heads = [moved]
            if not heads:
                return None
            *older, head = sorted(heads, key=lambda head: head.entry_count)
            for full in older:
                await self._logs.delete(full.id)
            if page := await self._logs.read(head.id, head.length - 1, 1):
                return msgspec.json.decode(page.records[0], type=ScheduleState)

    async def of(self, user: User) -> list[ScheduleState]:
        """Return the user's schedules, oldest first."""
        ids = dict.fromkeys(schedule_id(head.id) for head in reversed(await self._logs.find(user)))
        return [found for id in ids if (found := await self.read(id))]

    @asynccontextmanager
    async def locked(self, user: User) -> AsyncIterator[None]:
        """Hold the user's lock, which admits one caller at a time across all processes.

        The lock is a log that only one caller can create. If its holder dies, the sweeper deletes it.
        """
        name = hashlib.sha256(user.owner.encode()).hexdigest()[:32]
        give_up_at = time.monotonic() + _LOCK_WAIT_SECONDS
        while not await self._locks.append(name, user, [b"lock"], wake_at=self._now() + _LOCK_SECONDS):
            if time.monotonic() > give_up_at:
                raise HalError("BUSY", "Another of your schedules is being added.", retry_after=_LOCK_SECONDS)
            await asyncio.sleep(_LOCK_POLL_SECONDS)
        try:
            yield
        finally:
            with suppress(HalError):
                await self._locks.delete(name)

    async def create(self, first: ScheduleState) -> bool:
        return await self._append(first)

    async def write(self, changed: ScheduleState) -> bool:
        """Store the next version. Return False if another writer has stored one since this one was read."""
        written = replace(changed, version=changed.version + 1)
        if not await self._append(written):
            return False
        if written.version % VERSIONS_PER_LOG:
            return True
        # Reading deletes the full log. Left due and unchanged, it would make the sweeper pass over its name
        # for a while, and so delay the schedule when that name is used again.
        latest = await self.read(written.id)
        # A writer that was stalled for a whole log has only started a log that was already deleted.
        return latest is not None and latest.version < written.version + VERSIONS_PER_LOG

    async def update(
        self, schedule: ScheduleState, change: Callable[[ScheduleState], ScheduleState]
    ) -> ScheduleState:
        """Apply `change` to the schedule and store the result.

        If another writer comes first, `change` is applied to that version. A deleted schedule stays deleted.
        """
        while (changed := change(schedule)) != schedule and not await self.write(changed):
            latest = await self.read(schedule.id)
            if latest is None or (latest.is_retired and not latest.from_config):
                break
            schedule = latest
        return changed

    async def delete(self, schedule: ScheduleState) -> None:
        await self._logs.delete(_location(schedule)[0])

    async def _head(self, id: str, side: int) -> Head | None:
        page = await self._logs.read(_log_name(id, side), 0, 0)
        return page.head if page else None

    async def _append(self, schedule: ScheduleState) -> bool:
        name, position = _location(schedule)
        return await self._logs.append(
            name,
            User.from_owner(schedule.owner),
            [msgspec.json.encode(schedule)],
            expected_length=position,
            wake_at=schedule.wake_at,
            entry_count=schedule.version,
            updated_at=schedule.created_at,  # A fixed time keeps the order of a paged list stable.
        )


def schedule_id(log_name: str) -> str:
    return log_name.partition("-")[0]


def _log_name(id: str, side: int) -> str:
    return f"{id}-{side}"


def _location(schedule: ScheduleState) -> tuple[str, int]:
    """Return the name of the log in which this version belongs, and its position there."""
    logs, position = divmod(schedule.version, VERSIONS_PER_LOG)
    return _log_name(schedule.id, logs % 2), position
