"""Decides what a session does next. Starting, resuming and recovering are all this one question."""

import sys

from msgspec.structs import replace

from hal_engine.core import records as r
from hal_engine.core.hooks import TurnStatus
from hal_engine.core.messages import Value
from hal_engine.core.outbox import OutboxItem
from hal_engine.core.second_person import expired
from hal_engine.core.state import Call, State, TurnState, fold

CHECKPOINT_EVERY = 200

UNKNOWN_OUTCOME = (
    "The call was interrupted, and its outcome is unknown: it may or may not have taken effect. "
    "Check, or ask the user, before repeating it."
)
OUT_OF_TIME = r.Failure("TIMEOUT", "The turn reached its time limit.")
OUT_OF_TOKENS = r.Failure("BUDGET_EXCEEDED", "The turn reached its token limit.")
NO_AGENT = r.Failure("NOT_FOUND", "This chat's agent no longer exists. Start a new chat.")
NOT_RECOVERED = r.Failure("SERVER_ERROR", "The server went down during this turn.")


class Limits(Value, frozen=True):
    """The settings that `next_step` depends on."""

    max_tool_rounds: int
    max_tool_calls: int
    max_recoveries: int
    max_messages: int
    turn_seconds: float | None
    turn_tokens: int | None
    screens_input: bool
    """There are hooks that must see each message before the model does."""
    agents: frozenset[str] | None = None
    starts_turns: bool = True
    """False while the process shuts down, which leaves queued messages to another."""


class Write(Value, frozen=True):
    """Append these records, which need nothing from outside."""

    records: list[r.Record]


class Screen(Value, frozen=True):
    """Give a message to the input hooks."""

    turn: TurnState
    message: r.Input


class CallModel(Value, frozen=True):
    """Get the model's next reply. With `must_answer`, it may call no more tools."""

    turn: TurnState
    must_answer: bool


class RunTools(Value, frozen=True):
    """Check and run these calls."""

    turn: TurnState
    calls: list[Call]


class Deliver(Value, frozen=True):
    """Carry out the oldest item of the outbox."""

    item: OutboxItem


class Rest(Value, frozen=True):
    """There is no turn, or it waits for a person or a child."""


Step = Write | Screen | CallModel | RunTools | Deliver | Rest


def next_step(state: State, limits: Limits, now: float) -> Step:
    if state.outbox:
        return Deliver(state.outbox[0])
    if overdue := expired(state, now):
        return Write(overdue)
    turn = state.turn
    if turn is None:
        if state.queue and limits.starts_turns:
            return Write([begin(state, now, state.queue[0])])
        return Rest()
    if limits.screens_input and turn.unscreened and turn.recoveries <= max(limits.max_recoveries, 1):
        return Screen(turn, turn.unscreened[0])  # Even in a stopped turn: later ones send its message too.
    interjection = next((message for message in state.queue if message.interjects), None)
    if turn.stopping:
        return Write(end_turn(state, now, "stopped"))
    if turn.refusal:
        return Write(end_turn(state, now, "failed", turn.refusal))
    if turn.answered and not interjection:
        return Write(end_turn(state, now, "done"))
    if turn.recoveries > limits.max_recoveries:
        return Write(end_turn(state, now, "failed", NOT_RECOVERED))
    if limits.agents is not None and state.agent not in limits.agents:
        return Write(end_turn(state, now, "failed", NO_AGENT))
    if state.claim and (limit := deadline(turn, limits)) and now >= limit:
        return Write(end_turn(state, now, "failed", OUT_OF_TIME))
    if unanswered := [parked for parked in turn.parked if parked.until <= now]:
        return Write([_time_out(parked, now) for parked in unanswered])
    if runnable := [call for call in turn.calls if call.status not in ("parked", "finished")]:
        return RunTools(turn, runnable)
    if state.hold:
        return Write(end_turn(state, now, "done"))
    if turn.calls:
        return Rest()
    if interjection:
        return Write([r.Joined(now, state.entry_count, interjection)])
    if (tokens := token_limit(state, limits)) and turn.usage.total_tokens >= tokens:
        return Write(end_turn(state, now, "failed", OUT_OF_TOKENS))
    return CallModel(turn, turn.rounds >= limits.max_tool_rounds or turn.call_count >= limits.max_tool_calls)


def begin(state: State, now: float, taken: r.Input) -> r.Record:
    """The record with which an idle session takes up a message, a notice or a post."""
    if taken.is_notice:
        return r.Notified(now, state.last_started, taken)
    return (r.Posted if taken.author else r.Started)(now, state.entry_count, taken)


def bookkeeping(state: State, limits: Limits, now: float) -> list[r.Record]:
    """The records that need no more work, down to the runner's release, so that one append carries them."""
    records: list[r.Record] = []
    while isinstance(step := next_step(state, limits, now), Write):
        records += step.records
        state = fold(state, step.records)
    if isinstance(step, Rest):
        records.append(r.Released(now))
        if needs_checkpoint(state):
            records.append(checkpoint(fold(state, records[-1:]), limits.max_messages, now))
    return records


def token_limit(state: State, limits: Limits) -> int | None:
    """The most tokens that the running turn may use. A child has a share of what its parent had left."""
    if state.parent:
        return state.parent.tokens
    return (state.turn and state.turn.inputs[0].max_tokens) or limits.turn_tokens


def deadline(turn: TurnState, limits: Limits) -> float | None:
    return limits.turn_seconds and turn.clock_started + limits.turn_seconds


def wake_at(state: State) -> float | None:
    """When a sweeper should look at the session, if nothing else happens before then."""
    if state.claim:
        return state.claim.until
    if not isinstance(next_step(state, _NO_LIMITS, state.updated_at), Rest):
        return state.updated_at
    waits = (*(state.turn.parked if state.turn else ()), *state.referrals, state.hold)
    return min((wait.until for wait in waits if wait), default=None)


_NO_LIMITS = Limits(sys.maxsize, sys.maxsize, sys.maxsize, sys.maxsize, None, None, False)


def end_turn(
    state: State, now: float, status: TurnStatus, failure: r.Failure | None = None
) -> list[r.Record]:
    """The records that end the turn. Every call gets a result, and every reserved slot an entry."""
    turn = state.turn
    if turn is None:
        return []
    message_ids = tuple(message.id for message in turn.inputs)
    return [
        *(abandon(call, now) for call in turn.calls if call.status != "finished"),
        *fill_slots(state.entry_count, state.reserved, now),
        r.Finished(now, turn.id, message_ids, status, turn.usage, failure),
    ]


def abandon(call: Call, now: float) -> r.ToolFinished:
    """The result of a call that cannot go on."""
    if call.status == "started" or (call.parked and _may_have_begun(call.parked)):
        return r.ToolFinished(now, call.id, call.index, "interrupted", UNKNOWN_OUTCOME)
    return r.ToolFinished(now, call.id, call.index, "denied", "The turn ended before this call could run.")


def withdraw(parked: r.Parked, now: float, why: str) -> r.ToolFinished:
    """The result of a call that waits no longer."""
    if _may_have_begun(parked):
        return r.ToolFinished(now, parked.call_id, parked.index, "interrupted", UNKNOWN_OUTCOME)
    return r.ToolFinished(now, parked.call_id, parked.index, "denied", why)


def _time_out(parked: r.Parked, now: float) -> r.ToolFinished:
    if parked.for_client and not parked.tab:
        content = "This tool runs in the user's browser, and no open page ran it in time."
        return r.ToolFinished(now, parked.call_id, parked.index, "failed", content)
    return withdraw(parked, now, "The user did not respond in time.")


def _may_have_begun(parked: r.Parked) -> bool:
    """A child, or a client that has claimed the call, may have done part of its work."""
    return bool(parked.child_spec or parked.tab)


def fill_slots(start: int, reserved: int, now: float) -> list[r.Record]:
    """Blank entries to cover the drafts that a crash lost, since a client cannot remove an entry."""
    return [r.Shown(now, tuple(r.Line(i, now) for i in range(start, reserved)))] if reserved > start else []


def needs_checkpoint(state: State) -> bool:
    return not state.turn and not state.queue and state.length - state.marks[-1][0] >= CHECKPOINT_EVERY


def checkpoint(state: State, max_messages: int, now: float) -> r.Checkpoint:
    """A checkpoint holds no history. A load starts at one that is far enough back to refill the window."""
    marks = (*state.marks, (state.length, state.message_count))
    while len(marks) > 1 and state.message_count - marks[1][1] >= max_messages:
        marks = marks[1:]
    fields = {name: getattr(state, name) for name in r.Snapshot.__struct_fields__}
    return r.Checkpoint(now, replace(r.Snapshot(**fields), marks=marks))
