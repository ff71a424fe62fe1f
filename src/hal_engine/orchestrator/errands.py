"""A session's business with another: starting and stopping its children, and reporting to its parent.

An errand stays in the log until a `Delivered` record follows it, and doing one twice changes nothing. So a
crash on either side neither loses nor doubles a child.
"""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hal_engine.core import commands
from hal_engine.core import records as r
from hal_engine.core.errands import Errand, Report, StartChild, StopChild, delivered
from hal_engine.core.errors import HalError
from hal_engine.core.state import State
from hal_engine.core.text import cap
from hal_engine.core.user import User
from hal_engine.orchestrator.feed import Feed
from hal_engine.orchestrator.log import Decide
from hal_engine.orchestrator.run import Run

if TYPE_CHECKING:
    from hal_engine.orchestrator.orchestrator import Orchestrator


_RETRY_SECONDS = 0.5


async def run_errand(run: Run, errand: Errand) -> None:
    """Outlasts any outage of the store, as a runner's own writes do."""
    while run.state.held_by(run.claim):
        try:
            await _deliver(run.orchestrator, run.feed, errand)
            break
        except HalError as error:
            if error.code == "NOT_FOUND" and isinstance(errand, Report):
                # It was started as its parent was deleted, so nothing else would ever delete it.
                await run.write(commands.erase)
            if error.code != "SERVICE_UNAVAILABLE":
                break  # A session that has been erased needs no telling.
            await asyncio.sleep(_RETRY_SECONDS)
    await run.write(lambda state, now: [delivered(errand, now)])


async def _deliver(orchestrator: "Orchestrator", feed: Feed, errand: Errand) -> None:
    assert feed.log.owner is not None
    user = User.from_owner(feed.log.owner)
    command: Decide
    match errand:
        case StartChild(_, order):
            id, command = order.child.session_id, lambda state, now: []
            if turn := feed.log.state.turn:
                orchestrator.runtime.credentials.pass_on(turn, order.task.turn_id)
            await orchestrator.create(
                user,
                id,
                lambda now: [r.Created(now, r.FORMAT, parent=order.parent), r.Started(now, 0, order.task)],
            )
        case StopChild(_, order):
            id, command = order.child.session_id, commands.stop
        case Report(parent, content):
            capped = replace(
                errand, content=cap(content, orchestrator.runtime.settings.max_tool_result_chars)
            )
            id, command = parent.session_id, partial(commands.report, report=capped)
    async with orchestrator.open(user, id, refresh=True, limited=False) as other:
        await orchestrator.submit(other, command)


async def descendants(orchestrator: "Orchestrator", user: User, state: State) -> Sequence[tuple[str, State]]:
    """The id and state of each session that this one waits for, however deep."""
    found: list[tuple[str, State]] = []
    for child in state.turn.children if state.turn and not state.turn.stopping else ():
        try:
            async with orchestrator.open(user, child.session_id, refresh=True) as feed:
                found += [(feed.id, feed.log.state), *await descendants(orchestrator, user, feed.log.state)]
        except HalError as error:
            if error.code != "NOT_FOUND":  # Which means that it has not been started yet.
                raise
    return found
