"""Carries out a due schedule: sends its message, or gives the last turn's outcome to its handler."""

import copy
import json
import math

from msgspec.structs import replace

from hal_engine.callbacks import call, notify
from hal_engine.core import commands
from hal_engine.core.errors import HalError
from hal_engine.core.hooks import Callback
from hal_engine.core.state import State
from hal_engine.core.text import JsonObject, clean_json
from hal_engine.core.user import User
from hal_engine.diagnostics import logger
from hal_engine.host import Host
from hal_engine.orchestrator.credentials import Caller
from hal_engine.orchestrator.session import Session
from hal_engine.orchestrator.turn import Turn
from hal_engine.plugins.schedules.logs import ScheduleLogs
from hal_engine.plugins.schedules.state import ScheduleEvent, ScheduleState

Handler = Callback[ScheduleEvent, float | None]

MAX_CHECKPOINT_BYTES = 16_000
_LONGEST_WAIT_SECONDS = 10


async def titled_session(host: Host, user: User, title: str) -> Session:
    session = await host.create_session(user)
    await session.rename(title)
    return session


class Firing:
    """One attempt to carry out a due schedule.

    Any number of processes may make the attempt at once, and any of them may die at any point.
    """

    def __init__(self, host: Host, schedule: ScheduleState, handler: Handler | None) -> None:
        self._host, self._schedule, self._handler = host, schedule, handler
        self._sessions, self._logs = host.kernel.sessions, ScheduleLogs(host)
        self._settings = host.kernel.settings.orchestrator
        owner = User.from_owner(schedule.owner)
        self._user = User(owner.id, owner.tenant, schedule.job.scopes)

    async def send(self) -> None:
        """Send the schedule's message, and then move the schedule to its next time.

        A second attempt uses the same message id, so the message starts only one turn.
        """
        schedule, job = self._schedule, self._schedule.job
        message_id, error = schedule.message_id, None
        try:
            caller, granted = Caller(self._user), job.scopes if schedule.from_config else ()
            async with self._sessions.open(caller, schedule.session_id) as chat:
                if not chat.turn_of(message_id):
                    if self._needs_new_session(chat.state):
                        return await self._move_to_new_session()
                    session = self._sessions.handle(caller, chat.id, schedule=job.name, granted=granted)
                    await session.start_turn(job.message, id=message_id, agent=job.agent)
        except HalError as refusal:
            if refusal.code == "NOT_FOUND":
                return await self._move_to_new_session()
            if refusal.code == "BUSY":
                return await self._postpone()
            if refusal.code != "INVALID_MESSAGE":
                raise
            error = refusal.message
            logger.warning("Schedule %s did not fire: %s", schedule.id, error)
        unhandled = message_id if self._handler and not error else None

        def advance(latest: ScheduleState) -> ScheduleState:
            if latest.firings != schedule.firings:
                return latest
            now = self._host.now()
            return replace(latest.fired(now, error), unhandled=unhandled, not_before=now)

        await self._logs.update(schedule, advance)

    async def prepare_session(self) -> None:
        """Move the schedule to a new session now, if its next firing would have to."""
        try:
            state = await self._sessions.state_of(self._user, self._schedule.session_id)
        except HalError as error:
            if error.code != "NOT_FOUND":
                raise
            state = None
        if state is None or self._needs_new_session(state):
            await self._move_to_new_session()

    async def claim_outcome(self) -> Turn | None:
        """Return the last turn if it has ended and this process has won the right to `handle` it."""
        schedule, turn = self._schedule, None
        assert schedule.unhandled is not None
        try:
            async with self._sessions.open(Caller(self._user), schedule.session_id) as chat:
                turn = chat.turn_of(schedule.unhandled)
        except HalError as error:
            if error.code != "NOT_FOUND":
                raise
        lease = self._settings.hook_seconds + self._settings.lease_seconds
        if turn is None or self._handler is None:
            await self._logs.write(replace(schedule, unhandled=None))
        elif turn.receipt.ending is None:
            await self._postpone()
        elif await self._logs.write(replace(schedule, not_before=self._host.now() + lease)):
            return turn
        return None

    async def handle(self, turn: Turn, min_seconds: float) -> None:
        """Call the handler with the turn's outcome, and store its checkpoint and any firing it asks for."""
        schedule, result = self._schedule, await turn
        assert result.status != "waiting"
        who = self._user, schedule.session_id, result.turn_id
        event = ScheduleEvent(
            *who,
            result.status,
            result.usage,
            schedule.job.name,
            result.text,
            copy.deepcopy(schedule.checkpoint),
        )
        label, timeout = f"The handler of schedule {schedule.job.name}", self._settings.hook_seconds
        handler: Callback[ScheduleEvent, tuple[float | None, JsonObject]] = self._call_handler
        outcome = await notify(label, handler, event, timeout)
        delay, checkpoint = outcome or (None, schedule.checkpoint)

        def settle(latest: ScheduleState) -> ScheduleState:
            if latest.unhandled != schedule.unhandled:
                return latest
            if type(delay) in (int, float) and delay is not None and math.isfinite(delay):
                at = self._host.now() + max(delay, min_seconds)
                latest = latest if latest.paused else latest.with_extra_firing(at)
            return replace(latest, unhandled=None, not_before=0, checkpoint=checkpoint)

        await self._logs.update(schedule, settle)

    async def _call_handler(self, event: ScheduleEvent) -> tuple[float | None, JsonObject]:
        """Return the handler's answer, and the checkpoint to keep: the last one, if its own is unfit."""
        assert self._handler
        delay = await call(self._handler, event)
        try:
            text = json.dumps(event.checkpoint, ensure_ascii=False, allow_nan=False)
            if len(text.encode()) <= MAX_CHECKPOINT_BYTES:
                return delay, clean_json(json.loads(text))
            problem = f"it has over {MAX_CHECKPOINT_BYTES} bytes"
        except (TypeError, ValueError, RecursionError):
            problem = "it is not JSON"
        logger.error("The checkpoint of schedule %s was not stored: %s", self._schedule.id, problem)
        return delay, self._schedule.checkpoint

    def _needs_new_session(self, state: State) -> bool:
        """Whether the session is idle, and is either full or held with another agent than the schedule's."""
        has_other_agent = state.entry_count > 0 and state.agent != self._schedule.job.agent
        is_idle = not (state.turn or state.queue)
        return is_idle and (has_other_agent or state.entry_count >= commands.MAX_ENTRIES)

    async def _move_to_new_session(self) -> None:
        """Move the schedule to a new session. The schedule stays due."""
        session = await titled_session(self._host, self._user, self._schedule.job.name)
        if not await self._logs.write(replace(self._schedule, session_id=session.id)):
            await session.erase()

    async def _postpone(self) -> None:
        """Put the schedule off while a turn runs. The longer that has taken, the longer the pause."""
        schedule, now = self._schedule, self._host.now()
        since = (schedule.last_at if schedule.unhandled else schedule.next_at) or now
        pause = min((now - since) / 10, _LONGEST_WAIT_SECONDS)
        await self._logs.write(replace(schedule, not_before=now + pause))
