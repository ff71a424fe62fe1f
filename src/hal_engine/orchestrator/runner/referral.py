"""Refers a tool call to an approver. The turn does not wait for the decision, which can take hours."""

from hal_engine.core import records as r
from hal_engine.core.state import Call, State, fingerprint
from hal_engine.core.text import JsonObject
from hal_engine.core.turn_ids import new_turn_id
from hal_engine.orchestrator.runner.lease import Run

MAX_REFERRALS = 10
"""How many calls of one session can wait for an approver at once."""


def refer(
    run: Run,
    call: Call,
    arguments: JsonObject,
    approvers: tuple[str, ...],
    reason: str,
    state: State,
    now: float,
) -> list[r.Record]:
    turn, name = state.turn, call.request.name
    assert turn is not None
    if refusal := _refusal(state, fingerprint(name, arguments)):
        return [r.ToolFinished(now, call.id, call.index, "denied", refusal)]
    first, id = turn.inputs[0], new_turn_id(run.feed.id)
    notice = r.Input(
        id=id,
        turn_id=id,
        content="",
        scopes=turn.scopes,
        granted=first.granted,
        prompt=first.prompt,
        route=first.route,
        allow_lists=turn.allow_lists,
        skills=first.skills,
        unattended=turn.inputs[-1].unattended,
        context=turn.context,
        client_tools=turn.client_tools,
        max_tokens=first.max_tokens,
        is_notice=True,
    )
    run.runtime.credentials.pass_on(turn, id)
    until = now + run.settings.wait_timeout_seconds
    return [r.Referred(now, call.id, call.index, name, arguments, approvers, until, notice, reason)]


def _refusal(state: State, wanted: str) -> str | None:
    if state.is_scratch:
        return "This call needs a member of staff's approval, which a request without a chat cannot wait for."
    undone: list[r.Referred | r.ApprovedCall] = [
        *state.referrals,
        *(waiting.call for waiting in state.queue if waiting.call),
    ]
    if any(fingerprint(each.tool_name, each.arguments) == wanted for each in undone):
        return "The same call is already with a member of staff. You will be told the outcome."
    if len(state.referrals) >= MAX_REFERRALS:
        return f"{MAX_REFERRALS} calls already wait for a member of staff, so this one was not passed on."
    return None
