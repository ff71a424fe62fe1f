"""What a due schedule does: send its message, or show the last turn's outcome to its handler."""

import math
import time

from msgspec.structs import replace

from hal_engine.callbacks import notify
from hal_engine.config.settings import DEFAULT_AGENT
from hal_engine.core import commands
from hal_engine.core.errors import HalError
from hal_engine.core.hooks import Callback
from hal_engine.core.state import State
from hal_engine.core.user import User
from hal_engine.diagnostics import logger
from hal_engine.orchestrator.credentials import Caller
from hal_engine.orchestrator.orchestrator import Orchestrator
from hal_engine.orchestrator.session import Session, create_session
from hal_engine.orchestrator.turn import Turn
from hal_engine.plugins.schedules.logs import ScheduleLogs
from hal_engine.plugins.schedules.state import ScheduleEvent, ScheduleState

Handler = Callback[ScheduleEvent, float | None]

_LONGEST_WAIT_SECONDS = 10


async def titled_session(orchestrator: Orchestrator, user: User, title: str) -> Session:
    session, _ = await create_session(orchestrator, Caller(user))
    await session.rename(title)
    return session


class Firing:
    """Any number of processes may do this at once, and any may die at any point."""

    def __init__(self, orchestrator: Orchestrator, standing: ScheduleState, handler: Handler | None) -> None:
        self._orchestrator, self._standing, self._handler = orchestrator, standing, handler
        self._logs, self._settings = ScheduleLogs(orchestrator.store), orchestrator.runtime.settings
        named = User.from_owner(standing.owner)
        self._user = User(named.id, named.tenant, standing.job.scopes)

    async def send(self) -> None:
        """The message goes first, under an id that a second attempt repeats. Then the schedule moves on."""
        standing, job = self._standing, self._standing.job
        message_id, error = f"schedule-{standing.id}-{standing.next_at}", None
        try:
            async with self._orchestrator.open(self._user, standing.session_id, refresh=True) as feed:
                if not commands.receipt(feed.log.state, message_id):
                    if self._is_outgrown(feed.log.state):
                        return await self._move()
                    session = Session(
                        self._orchestrator,
                        Caller(self._user),
                        feed.id,
                        schedule=job.name,
                        granted=job.scopes if standing.from_config else (),
                    )
                    await session.start_turn(job.message, id=message_id, agent=job.agent or DEFAULT_AGENT)
        except HalError as refusal:
            if refusal.code == "NOT_FOUND":
                return await self._move()
            if refusal.code == "BUSY":
                return await self._wait()
            if refusal.code != "INVALID_MESSAGE":
                raise
            logger.warning("Schedule %s did not fire: %s", standing.id, error := refusal.message)
        unhandled = message_id if self._handler and not error else None

        def advance(latest: ScheduleState) -> ScheduleState:
            if latest.firings != standing.firings:
                return latest
            return replace(latest.fired(now := time.time(), error), unhandled=unhandled, not_before=now)

        await self._logs.update(standing, advance)

    async def claim_outcome(self) -> Turn | None:
        """The last turn, if it has ended and this process is the one to `handle` it."""
        standing, receipt = self._standing, None
        assert standing.unhandled is not None
        try:
            async with self._orchestrator.open(self._user, standing.session_id, refresh=True) as feed:
                receipt = commands.receipt(feed.log.state, standing.unhandled)
        except HalError as error:
            if error.code != "NOT_FOUND":
                raise
        lease = self._settings.tool_timeout_seconds + self._settings.lease_seconds
        if receipt is None or self._handler is None:
            await self._logs.write(replace(standing, unhandled=None))
        elif receipt.ending is None:
            await self._wait()
        elif await self._logs.write(replace(standing, not_before=time.time() + lease)):
            return Turn(self._orchestrator, self._user, standing.session_id, receipt)
        return None

    async def handle(self, turn: Turn, floor_seconds: float) -> None:
        standing, result = self._standing, await turn
        assert result.status != "waiting"
        who = self._user, standing.session_id, result.turn_id
        event = ScheduleEvent(*who, result.status, result.usage, standing.job.name, result.text)
        timeout = self._settings.tool_timeout_seconds
        wanted = await notify(f"The handler of schedule {standing.job.name}", self._handler, event, timeout)

        def settle(latest: ScheduleState) -> ScheduleState:
            if latest.unhandled != standing.unhandled:
                return latest
            if type(wanted) in (int, float) and wanted is not None and math.isfinite(wanted):
                at = time.time() + max(wanted, floor_seconds)
                latest = latest if latest.paused else latest.asked(at)
            return replace(latest, unhandled=None, not_before=0)

        await self._logs.update(standing, settle)

    def _is_outgrown(self, state: State) -> bool:
        has_other_agent = state.entry_count > 0 and state.agent != self._standing.job.agent
        is_idle = not (state.turn or state.queue)
        return is_idle and (has_other_agent or state.entry_count >= commands.MAX_ENTRIES)

    async def _move(self) -> None:
        """To a new session. The schedule stays due."""
        session = await titled_session(self._orchestrator, self._user, self._standing.job.name)
        if not await self._logs.write(replace(self._standing, session_id=session.id)):
            await session.erase()

    async def _wait(self) -> None:
        """The longer a turn has taken, the less often it is looked at."""
        standing, now = self._standing, time.time()
        since = (standing.last_at if standing.unhandled else standing.next_at) or now
        pause = min((now - since) / 10, _LONGEST_WAIT_SECONDS)
        await self._logs.write(replace(standing, not_before=now + pause))
