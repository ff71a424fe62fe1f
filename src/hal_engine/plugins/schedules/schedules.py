"""Schedules: those of the config, those that are added, and waking one that is due."""

import asyncio
import hashlib
import json
import re
import time
import uuid
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from hal_engine.config.settings import DEFAULT_AGENT, Settings
from hal_engine.core.errors import HalError
from hal_engine.core.text import fix_surrogates
from hal_engine.core.user import User
from hal_engine.orchestrator.orchestrator import Orchestrator
from hal_engine.plugins.schedules.firing import Firing, titled_session
from hal_engine.plugins.schedules.logs import ScheduleLogs, schedule_id
from hal_engine.plugins.schedules.settings import ScheduleSettings
from hal_engine.plugins.schedules.state import MAX_SECONDS, Job, ScheduleState, Timing

GRACE_SECONDS = 60
"""How long a firing that this process cannot make is left for one that can, as during a rolling deploy."""


@dataclass(frozen=True, slots=True)
class Schedule:
    """Its times are Unix seconds."""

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


class Schedules:
    """The methods that take a user refuse with `HalError`."""

    def __init__(self, orchestrator: Orchestrator, settings: Settings) -> None:
        self._orchestrator, self._logs = orchestrator, ScheduleLogs(orchestrator.store)
        self.limits = settings.scheduling
        self._configured = {
            hashlib.sha256(json.dumps([each.owner, each.name]).encode()).hexdigest()[:32]: each
            for each in settings.schedules
        }

    async def of(self, user: User) -> list[Schedule]:
        return [_shown(each) for each in await self._logs.of(user.owner) if self._is_live(each)]

    async def add(
        self, user: User, name: str, message: str, timing: Timing, agent: str | None, session_id: str | None
    ) -> Schedule:
        if session_id is not None:
            agent = await self._agent_in(user, session_id, agent)
        job = Job(name, fix_surrogates(message), timing, _stored_name(agent), tuple(user.scopes))
        await self._check(job)
        async with self._logs.locked(user.owner):
            return await self._add(user, job, session_id)

    async def _add(self, user: User, job: Job, session_id: str | None) -> Schedule:
        await self._check_room(user, 1)
        own = None if session_id else await titled_session(self._orchestrator, user, job.name)
        standing = _first(uuid.uuid4().hex, user.owner, self._hidden(job), own.id if own else str(session_id))
        await self._logs.create(standing)
        try:
            await self._check_room(user, 0)  # The lock may have expired while this process was stalled.
        except HalError:
            await self.delete(user, standing.id)
            if own:
                await own.erase()
            raise
        return _shown(standing)

    async def pause(self, user: User, id: str) -> Schedule:
        return await self._change(user, id, lambda standing: replace(standing, paused=True, asked_at=None))

    async def resume(self, user: User, id: str) -> Schedule:
        return await self._change(user, id, lambda standing: standing.resumed(time.time()))

    async def run(self, user: User, id: str, in_seconds: float = 0) -> Schedule:
        if not 0 <= in_seconds <= MAX_SECONDS:
            raise _invalid("in_seconds must be from 0 to ten years.")
        seconds = in_seconds and max(in_seconds, self.limits.min_interval_seconds)
        return await self._change(user, id, lambda standing: standing.asked(time.time() + seconds))

    async def delete(self, user: User, id: str) -> None:
        def retire(standing: ScheduleState) -> ScheduleState:
            if standing.from_config:
                raise HalError("FORBIDDEN", "That schedule is in the server's config. Pause it instead.")
            # It lingers, so that a write which is under way meets it and not an empty place.
            return replace(standing, is_retired=True, not_before=time.time() + GRACE_SECONDS)

        await self._change(user, id, retire)

    async def reconcile(self) -> None:
        """Make the store agree with this process's config. What the config lacks is left to `wake`."""
        for id, wanted in self._configured.items():
            job = self._job_of(wanted)
            if standing := await self._logs.read(id):
                await self._logs.update(standing, partial(ScheduleState.configured, job=job, now=time.time()))
                continue
            session = await titled_session(self._orchestrator, User.from_owner(wanted.owner), job.name)
            first = replace(_first(id, wanted.owner, job, session.id), from_config=True)
            if not await self._logs.create(first):
                await session.erase()

    async def wake(self, log_id: str, spawn: Callable[[Coroutine[object, object, None]], object]) -> bool:
        """Do what is due, giving `spawn` what may be slow. False means that it is for another process."""
        standing, now = await self._logs.read(schedule_id(log_id)), time.time()
        if standing is None or standing.wake_at is None or standing.wake_at > now:
            return True
        if standing.is_retired:
            await self._logs.delete(standing)
            return True
        if wanted := self._configured.get(standing.id):
            standing = standing.configured(self._job_of(wanted), now)
        is_possible = self._is_live(standing) and standing.job.agent in self._orchestrator.runtime.agents
        if not is_possible and now < (standing.wake_at or 0) + GRACE_SECONDS:
            return False
        firing = Firing(self._orchestrator, standing, wanted.handler if wanted else None)
        if not self._is_live(standing):
            await self._logs.write(replace(standing, is_retired=True))
        elif not standing.unhandled:
            await firing.send()
        elif turn := await firing.claim_outcome():
            spawn(firing.handle(turn, self.limits.min_interval_seconds))
        return True

    def _job_of(self, wanted: ScheduleSettings) -> Job:
        return self._hidden(wanted.as_job(_stored_name(wanted.agent)))

    def _hidden(self, job: Job) -> Job:
        redactor = self._orchestrator.runtime.redactor
        return replace(job, message=redactor.hide(job.message)) if redactor else job

    def _is_live(self, standing: ScheduleState) -> bool:
        return standing.id in self._configured if standing.from_config else not standing.is_retired

    async def _change(
        self, user: User, id: str, change: Callable[[ScheduleState], ScheduleState]
    ) -> Schedule:
        standing = await self._logs.read(id) if re.fullmatch("[0-9a-f]{32}", id) else None
        if standing is None or standing.owner != user.owner or not self._is_live(standing):
            raise HalError("NOT_FOUND", "You have no such schedule.")
        return _shown(await self._logs.update(standing, change))

    async def _agent_in(self, user: User, session_id: str, wanted: str | None) -> str | None:
        async with self._orchestrator.open(user, session_id, refresh=True) as feed:
            state = feed.log.state
        if state.parent or state.keep_seconds:
            raise _invalid("A schedule can only write to a chat of your own list.")
        if state.entry_count and wanted is not None and _stored_name(wanted) != state.agent:
            raise _invalid(f"That chat is with the agent {state.agent or DEFAULT_AGENT}.")
        return state.agent if wanted is None else wanted

    async def _check(self, job: Job) -> None:
        runtime = self._orchestrator.runtime
        try:
            await asyncio.to_thread(job.check, time.time())  # It reads the time zone from disk.
        except ValueError as error:
            raise _invalid(f"{error}.") from None
        if job.agent not in runtime.agents:
            raise _invalid(f"agent must be one of {', '.join(a or DEFAULT_AGENT for a in runtime.agents)}.")
        if len(job.message) > (limit := runtime.settings.max_message_chars):
            raise _invalid(f"message has {len(job.message)} characters, and the limit is {limit}.")
        if job.timing.shortest_gap < (floor := self.limits.min_interval_seconds):
            raise _invalid(f"Firings must be at least {floor:g} seconds apart.")

    async def _check_room(self, user: User, more: int) -> None:
        if sum(not each.from_config for each in await self.of(user)) + more > self.limits.max_per_user:
            raise _invalid(f"You may have {self.limits.max_per_user} schedules. Delete one first.")


def _first(id: str, owner: str, job: Job, session_id: str) -> ScheduleState:
    now = time.time()
    return ScheduleState(id, owner, job, session_id, now, job.timing.after(now, now))


def _stored_name(agent: str | None) -> str:
    return "" if agent is None or agent == DEFAULT_AGENT else agent


def _shown(standing: ScheduleState) -> Schedule:
    job, timing = standing.job, standing.job.timing
    return Schedule(
        id=standing.id,
        name=job.name,
        message=job.message,
        cron=timing.cron,
        every_seconds=timing.every_seconds,
        timezone=timing.timezone,
        agent=job.agent or DEFAULT_AGENT,
        session_id=standing.session_id,
        from_config=standing.from_config,
        paused=standing.paused,
        next_at=standing.next_at,
        last_at=standing.last_at,
        error=standing.error,
    )


def _invalid(message: str) -> HalError:
    return HalError("INVALID_MESSAGE", message)
