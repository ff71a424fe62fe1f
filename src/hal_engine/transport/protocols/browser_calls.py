"""Decides which of a chat's streams gives a call to its client, so that a browser tool runs in one tab."""

import asyncio
import uuid
from functools import partial

from hal_engine.core import commands
from hal_engine.core import records as r
from hal_engine.orchestrator.sessions import OpenSession

FOLLOWER_DELAY_SECONDS = 0.5
"""How long a stream that only follows an answer leaves a call to the tab in which the user wrote."""


class BrowserCalls:
    """Claims calls for one stream, since the clients of other protocols cannot claim for themselves.

    The stream claims a call after `delay` seconds, or never if that is None.
    """

    def __init__(self, session: OpenSession, delay: float | None) -> None:
        self._session, self._delay, self._tab = session, delay, uuid.uuid4().hex

    def waiting(self) -> list[r.Parked]:
        turn = self._session.state.turn
        return [parked for parked in turn.asked if parked.for_client] if turn else []

    def claimed(self) -> list[r.Parked]:
        """Return the waiting calls that this stream has won."""
        return [parked for parked in self.waiting() if parked.tab == self._tab]

    async def claim(self) -> None:
        """Claim each waiting call that no tab has."""
        if self._delay is None or all(parked.tab for parked in self.waiting()):
            return
        await asyncio.sleep(self._delay)
        for parked in self.waiting():
            await self._session.submit(partial(commands.claim, call_id=parked.call_id, tab=self._tab))


def may_run_in_browser(session: OpenSession, tool_name: str) -> bool:
    """Whether a tool is a browser tool. One that the agent lacks may have come with a message."""
    tool = session.agent.tools().get(tool_name)
    return tool is None or tool.runs_on == "client"
