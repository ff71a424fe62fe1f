"""A session's business with another: starting and stopping its children, and reporting to its parent.

An item stays in the log until a `Delivered` record follows it, and doing one twice changes nothing. So a
crash on either side neither loses nor doubles a child.
"""

import asyncio
from collections.abc import Awaitable, Callable

from hal_engine.core import commands
from hal_engine.core import records as r
from hal_engine.core.errors import HalError
from hal_engine.core.outbox import OutboxItem, Report, child_of, delivered
from hal_engine.core.state import Call, State
from hal_engine.core.steps import token_limit
from hal_engine.core.text import JsonObject, fix_surrogates
from hal_engine.core.tool import DELEGATE, Delegation
from hal_engine.orchestrator.live.feed import Feed
from hal_engine.orchestrator.runner.lease import Run

Send = Callable[[Feed, OutboxItem], Awaitable[None]]
"""Carries out an item of a session's outbox in the session that it is for."""

_RETRY_SECONDS = 0.5


async def deliver(run: Run, item: OutboxItem, send: Send) -> None:
    """Carry out an item of the outbox. Like a runner's own writes, this outlasts an outage of the store."""
    while run.state.held_by(run.claim):
        try:
            await send(run.feed, item)
            break
        except HalError as error:
            if error.code == "NOT_FOUND" and isinstance(item, Report):
                # It was started as its parent was deleted, so nothing else would ever delete it.
                await run.write(commands.erase)
            if error.code != "SERVICE_UNAVAILABLE":
                break  # A session that has been erased needs no telling.
            await asyncio.sleep(_RETRY_SECONDS)
    await run.write(lambda state, now: [delivered(item, now)])


def delegate(
    run: Run, call: Call, arguments: JsonObject, given: Delegation, state: State, now: float
) -> list[r.Record]:
    turn, settings = state.turn, run.settings
    assert turn is not None
    assert run.feed.log.owner is not None
    ancestors = (
        *(state.parent.agents if state.parent else ()),
        "" if state.agent == r.DEFAULT_AGENT else state.agent,
    )
    if len(ancestors) > settings.max_delegation_depth or turn.delegations >= settings.max_children:
        refusal = "No more agents may be started here. Do the task yourself."
        return [r.ToolFinished(now, call.id, call.index, "failed", refusal)]
    share = None
    if limit := token_limit(state, run.runtime.limits):
        siblings = [other for other in turn.calls if other.request.name == DELEGATE]
        # What has been reported since the reply came out of the finished siblings' own shares.
        share = max((limit - turn.tokens_at_reply) // len(siblings), 1)
    child, performed = child_of(call.id, given.agent), (*state.performed, *turn.performed)
    spec = r.ChildSpec(
        child,
        r.Parent(
            run.feed.id,
            call.id,
            run.feed.log.owner,
            ancestors,
            share,
            performed,
            state.metadata,
            state.is_scratch,
        ),
        r.Input(
            id=child.turn_id,
            turn_id=child.turn_id,
            content=fix_surrogates(given.task),
            scopes=turn.scopes,
            agent=given.agent,
            granted=tuple(scope for scope in turn.inputs[0].granted if scope in turn.scopes),
            unattended=turn.inputs[-1].unattended,
            context=turn.context,
            allow_lists=turn.allow_lists,
            skills=turn.inputs[0].skills,
        ),
    )
    return [
        r.Parked(now, call.id, call.index, arguments, now + settings.wait_timeout_seconds, child_spec=spec)
    ]
