"""Parks a tool call until a child session has done its task."""

from hal_engine.core import records as r
from hal_engine.core.errands import child_of
from hal_engine.core.state import Call, State
from hal_engine.core.steps import token_limit
from hal_engine.core.text import JsonObject, mend
from hal_engine.core.tool import DELEGATE, Delegation
from hal_engine.orchestrator.run import Run


def delegate(
    run: Run, call: Call, arguments: JsonObject, given: Delegation, state: State, now: float
) -> list[r.Record]:
    turn, settings = state.turn, run.settings
    assert turn is not None
    assert run.feed.log.owner is not None
    ancestors = (*(state.parent.agents if state.parent else ()), state.agent)
    if len(ancestors) > settings.max_delegation_depth or turn.delegations >= settings.max_children:
        refusal = "No more agents may be started here. Do the task yourself."
        return [r.ToolFinished(now, call.id, call.index, "failed", refusal)]
    share = None
    if limit := token_limit(state, run.runtime.limits):
        siblings = [other for other in turn.calls if other.request.name == DELEGATE]
        # What has been reported since the reply came out of the finished siblings' own shares.
        share = max((limit - turn.tokens_at_reply) // len(siblings), 1)
    child = child_of(call.id, given.agent)
    order = r.Order(
        child,
        r.Parent(
            run.feed.id, call.id, run.feed.log.owner, ancestors, share, (*state.performed, *turn.performed)
        ),
        r.Input(
            id=child.turn_id,
            turn_id=child.turn_id,
            content=mend(given.task),
            scopes=turn.scopes,
            agent=given.agent,
            granted=tuple(scope for scope in turn.inputs[0].granted if scope in turn.scopes),
            unattended=turn.inputs[-1].unattended,
        ),
    )
    return [r.Parked(now, call.id, call.index, arguments, now + settings.wait_timeout_seconds, order=order)]
