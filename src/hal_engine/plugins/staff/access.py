"""Who is staff, and whose chats they reach."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from cachetools import TTLCache

from hal_engine.audience import FUNCTION_SECONDS
from hal_engine.callbacks import call
from hal_engine.core import records as r
from hal_engine.core.errors import HalError
from hal_engine.core.second_person import Actor
from hal_engine.core.state import LABEL_CHARS
from hal_engine.core.text import fix_surrogates, one_line
from hal_engine.core.user import User
from hal_engine.diagnostics import log_failure
from hal_engine.orchestrator.sessions import OpenSession, Sessions
from hal_engine.plugins.staff.settings import StaffSettings
from hal_engine.transport.http.request import Admitted

READ_RECORDED_EVERY_SECONDS = 600
"""A console reads an open chat again after each change, and those reads count as one."""


class Access:
    def __init__(self, settings: StaffSettings, sessions: Sessions) -> None:
        self.settings, self._sessions = settings, sessions
        self._recent_reads: TTLCache[tuple[str, str], None] = TTLCache(
            10_000, READ_RECORDED_EVERY_SECONDS, timer=sessions.now
        )

    def is_staff(self, user: User) -> bool:
        return self.settings.scope in user.scopes

    async def require_staff(self, request: Admitted) -> None:
        """The dependency of every route under `/staff`."""
        if not self.is_staff(request.user):
            raise HalError("FORBIDDEN", "This is for staff only.")

    async def reaches(self, staff: User, owner: User) -> bool:
        """Whether a member of staff may see and act in this owner's chats. A function that fails says no."""
        if self.settings.access is None:
            return staff.tenant == owner.tenant
        try:
            async with asyncio.timeout(FUNCTION_SECONDS):
                return bool(await call(self.settings.access, staff, owner))
        except Exception as error:
            log_failure("staff.access", error)
            return False

    @asynccontextmanager
    async def open(self, request: Admitted, id: str) -> AsyncIterator[OpenSession]:
        """Open a chat as staff. One that is out of their reach does not exist."""
        await self.require_staff(request)
        async with self._sessions.open(
            request.caller, id, may_open=partial(self.reaches, request.user)
        ) as chat:
            yield chat

    async def record_read(self, chat: OpenSession) -> None:
        """Store who reads the chat. Call it before anything is shown, so that no read goes unrecorded."""
        reader = chat.user.owner
        if (chat.id, reader) not in self._recent_reads:
            await chat.submit(lambda state, now: [r.Viewed(now, reader)])
            self._recent_reads[chat.id, reader] = None


def actor_of(staff: User) -> Actor:
    """Customers see the `name` claim of a member of staff, or else their id."""
    claimed = staff.claims.get("name")
    name = one_line(fix_surrogates(claimed), LABEL_CHARS) if isinstance(claimed, str) else ""
    return Actor(staff.owner, name or one_line(fix_surrogates(staff.id), LABEL_CHARS) or "Staff")
