"""Manages the schedules of the config and those that users add, and wakes the ones that are due."""

import asyncio
import dataclasses
import hashlib
import json
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from hal_engine.core.errors import HalError
from hal_engine.core.records import DEFAULT_AGENT
from hal_engine.core.text import JsonObject, fix_surrogates
from hal_engine.core.turn_ids import turn_id_of
from hal_engine.core.user import User
from hal_engine.host import Host
from hal_engine.plugins.schedules.firing import Firing, titled_session
from hal_engine.plugins.schedules.logs import ScheduleLogs, schedule_id
from hal_engine.plugins.schedules.settings import ScheduleSettings
from hal_engine.plugins.schedules.state import MAX_SECONDS, Job, ScheduleState, Timing
from hal_engine.tasks import BackgroundTasks

GRACE_SECONDS = 60
"""How long a firing that this process cannot make is left for one that can, as during a rolling deploy."""


@dataclass(frozen=True, slots=True)
class Schedule:
    """A schedule as the application sees it. Its times are Unix seconds."""

    id: str
    name: str
    message: str
    cron: str | None
    every_seconds: float | None
    timezone: str
    agent: str
    session_id: str
    from_config: bool
    paused: bool
    next_at: float | None
    last_at: float | None
    error: str | None
    """Why the last firing sent nothing."""
    turn_id: str | None = None
    """Only from `run`: the id of the next firing's turn, which exists once the chat is idle and it is due."""
    checkpoint: JsonObject = dataclasses.field(default_factory=dict, hash=False)
    """What its handler last kept. No route gives it."""


class Schedules:
    """Adds, changes and wakes schedules. The methods that take a user raise `HalError` to refuse."""

    def __init__(self, host: Host) -> None:
        settings = host.kernel.settings
        self._host, self._logs = host, ScheduleLogs(host)
        self.limits = settings.scheduling
        self.handlers = BackgroundTasks()
        """The handlers that are running. They may be slow, so no timer waits for them."""
        self._configured = {
            hashlib.sha256(json.dumps([each.owner, each.name]).encode()).hexdigest()[:32]: each
            for each in settings.schedules
        }

    async def of(self, user: User) -> list[Schedule]:
        return [_public_view(each) for each in await self._logs.of(user) if self._is_live(each)]

    async def add(
        self, user: User, name: str, message: str, timing: Timing, agent: str | None, session_id: str | None
    ) -> Schedule:
        if session_id is not None:
            agent = await self._agent_for_session(user, session_id, agent)
        job = Job(name, fix_surrogates(message), timing, agent or DEFAULT_AGENT, tuple(user.scopes))
        await self._check(user, job)
        async with self._logs.locked(user):
            return await self._add(user, job, session_id)

    async def _add(self, user: User, job: Job, session_id: str | None) -> Schedule:
        await self._check_quota(user, 1)
        new_session = None if session_id else await titled_session(self._host, user, job.name)
        schedule = _first_version(
            uuid.uuid4().hex,
            user.owner,
            self._redacted(job),
            new_session.id if new_session else str(session_id),
            self._host.now(),
        )
        await self._logs.create(schedule)
        try:
            await self._check_quota(user, 0)  # The lock may have expired while this process was stalled.
        except HalError:
            await self.delete(user, schedule.id)
            if new_session:
                await new_session.erase()
            raise
        return _public_view(schedule)

    async def pause(self, user: User, id: str) -> Schedule:
        return await self._change(user, id, lambda schedule: replace(schedule, paused=True, asked_at=None))

    async def resume(self, user: User, id: str) -> Schedule:
        return await self._change(user, id, lambda schedule: schedule.resumed(self._host.now()))

    async def run(self, user: User, id: str, in_seconds: float = 0) -> Schedule:
        if not 0 <= in_seconds <= MAX_SECONDS:
            raise _invalid("in_seconds must be from 0 to ten years.")
        seconds = in_seconds and max(in_seconds, self.limits.min_interval_seconds)
        await Firing(self._host, await self._own(user, id), None).prepare_session()
        at = self._host.now() + seconds
        asked = await self._logs.update(await self._own(user, id), lambda each: each.with_extra_firing(at))
        if not seconds and asked.job.agent in self._host.kernel.agents and not asked.unhandled:
            wanted = self._configured.get(id)
            await Firing(self._host, asked, wanted.handler if wanted else None).send()
        return dataclasses.replace(
            _public_view(asked), turn_id=turn_id_of(asked.session_id, asked.message_id)
        )

    async def delete(self, user: User, id: str) -> None:
        def retire(schedule: ScheduleState) -> ScheduleState:
            if schedule.from_config:
                raise HalError("FORBIDDEN", "That schedule is in the server's config. Pause it instead.")
            # A tombstone stays for a while, so that a write which is under way cannot create it anew.
            return replace(schedule, is_retired=True, not_before=self._host.now() + GRACE_SECONDS)

        await self._change(user, id, retire)

    async def reconcile(self) -> None:
        """Store the schedules of this process's config. `wake` retires those that it no longer has."""
        for id, wanted in self._configured.items():
            job = self._job_of(wanted)
            if schedule := await self._logs.read(id):
                await self._logs.update(
                    schedule, partial(ScheduleState.configured, job=job, now=self._host.now())
                )
                continue
            session = await titled_session(self._host, User.from_owner(wanted.owner), job.name)
            first = replace(
                _first_version(id, wanted.owner, job, session.id, self._host.now()), from_config=True
            )
            if not await self._logs.create(first):
                await session.erase()

    async def wake(self, log_name: str) -> None:
        """Carry out a schedule that is due. If this process cannot, leave it for a while to one that can."""
        schedule, now = await self._logs.read(schedule_id(log_name)), self._host.now()
        if schedule is None or schedule.wake_at is None or schedule.wake_at > now:
            return None
        if schedule.is_retired:
            return await self._logs.delete(schedule)
        if wanted := self._configured.get(schedule.id):
            schedule = schedule.configured(self._job_of(wanted), now)
        is_possible = self._is_live(schedule) and schedule.job.agent in self._host.kernel.agents
        if not is_possible and now < (schedule.wake_at or 0) + GRACE_SECONDS:
            return None
        firing = Firing(self._host, schedule, wanted.handler if wanted else None)
        if not self._is_live(schedule):
            await self._logs.write(replace(schedule, is_retired=True))
        elif not schedule.unhandled:
            await firing.send()
        elif turn := await firing.claim_outcome():
            self.handlers.start(firing.handle(turn, self.limits.min_interval_seconds))

    def _job_of(self, wanted: ScheduleSettings) -> Job:
        return self._redacted(wanted.as_job())

    def _redacted(self, job: Job) -> Job:
        return replace(job, name=self._host.redact(job.name), message=self._host.redact(job.message))

    def _is_live(self, schedule: ScheduleState) -> bool:
        """Whether the schedule is still in this process's config or, if a user added it, not deleted."""
        return schedule.id in self._configured if schedule.from_config else not schedule.is_retired

    async def _change(
        self, user: User, id: str, change: Callable[[ScheduleState], ScheduleState]
    ) -> Schedule:
        return _public_view(await self._logs.update(await self._own(user, id), change))

    async def _own(self, user: User, id: str) -> ScheduleState:
        schedule = await self._logs.read(id) if re.fullmatch("[0-9a-f]{32}", id) else None
        if schedule is None or schedule.owner != user.owner or not self._is_live(schedule):
            raise HalError("NOT_FOUND", "You have no such schedule.")
        return schedule

    async def _agent_for_session(self, user: User, session_id: str, wanted: str | None) -> str | None:
        """Return the agent for a schedule that writes to an existing chat, or refuse that chat."""
        state = await self._host.kernel.sessions.state_of(user, session_id)
        if state.parent or state.keep_seconds:
            raise _invalid("A schedule can only write to a chat of your own list.")
        if state.entry_count and wanted is not None and (wanted or DEFAULT_AGENT) != state.agent:
            raise _invalid(f"That chat is with the agent {state.agent}.")
        return state.agent if wanted is None else wanted

    async def _check(self, user: User, job: Job) -> None:
        runtime = self._host.kernel.sessions.runtime
        try:
            await asyncio.to_thread(job.check, self._host.now())  # It reads the time zone from disk.
        except ValueError as error:
            raise _invalid(f"{error}.") from None
        if job.agent not in (agents := await runtime.agents_for(user)):
            raise _invalid(f"agent must be one of {', '.join(agents)}.")
        if len(job.message) > (limit := runtime.settings.max_message_chars):
            raise _invalid(f"message has {len(job.message)} characters, and the limit is {limit}.")
        if job.timing.shortest_gap < (minimum := self.limits.min_interval_seconds):
            raise _invalid(f"Firings must be at least {minimum:g} seconds apart.")

    async def _check_quota(self, user: User, more: int) -> None:
        if sum(not each.from_config for each in await self.of(user)) + more > self.limits.max_per_user:
            raise _invalid(f"You may have {self.limits.max_per_user} schedules. Delete one first.")


def _first_version(id: str, owner: str, job: Job, session_id: str, now: float) -> ScheduleState:
    return ScheduleState(id, owner, job, session_id, now, job.timing.after(now, now))


def _public_view(schedule: ScheduleState) -> Schedule:
    job, timing = schedule.job, schedule.job.timing
    return Schedule(
        id=schedule.id,
        name=job.name,
        message=job.message,
        cron=timing.cron,
        every_seconds=timing.every_seconds,
        timezone=timing.timezone,
        agent=job.agent,
        session_id=schedule.session_id,
        from_config=schedule.from_config,
        paused=schedule.paused,
        next_at=schedule.next_at,
        last_at=schedule.last_at,
        error=schedule.error,
        checkpoint=schedule.checkpoint,
    )


def _invalid(message: str) -> HalError:
    return HalError("INVALID_MESSAGE", message)
