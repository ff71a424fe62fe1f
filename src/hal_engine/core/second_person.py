"""What someone other than its owner can ask of a session: review a call, take over, write, and hand back.

Like the owner's commands, each gives the records to append, or refuses. Who may ask is decided elsewhere.
"""

from typing import Literal

from msgspec.structs import replace

from hal_engine.core import records as r
from hal_engine.core.errors import HalError
from hal_engine.core.messages import Value
from hal_engine.core.state import State


class Actor(Value, frozen=True):
    """The person who acts: their `User.owner` for the record, and the name that the session's owner sees."""

    owner: str
    name: str


def referral_of(state: State, now: float, call_id: str) -> r.Referred:
    for referral in state.referrals:
        if referral.call_id == call_id and referral.until > now:
            return referral
    raise HalError(
        "INVALID_MESSAGE",
        "No call with that id waits for an approver. It may have been decided, or have expired.",
    )


def review(
    state: State, now: float, call_id: str, verdict: Literal["allow", "deny"], reason: str, actor: Actor
) -> list[r.Record]:
    referral = referral_of(state, now, call_id)
    return _conclude(
        referral, r.Reviewed(now, call_id, referral.index, verdict, actor.owner, actor.name, reason)
    )


def expired(state: State, now: float) -> list[r.Record]:
    """The records that end a hold, and the waits for approvers, whose time is up."""
    records: list[r.Record] = [r.HandedBack(now)] if state.hold and state.hold.until <= now else []
    for referral in state.referrals:
        if referral.until <= now:
            records += _conclude(referral, r.Reviewed(now, referral.call_id, referral.index, "expired"))
    return records


def _conclude(referral: r.Referred, reviewed: r.Reviewed) -> list[r.Record]:
    """Store the verdict, and queue the turn that tells the user. That turn makes an allowed call."""
    earlier_call = f"your earlier call of {referral.tool_name}"
    outcome = {
        "allow": f"{reviewed.author} has allowed {earlier_call}, so it is made now.",
        "deny": f"{reviewed.author} has declined {earlier_call}. It was not made.",
        "expired": f"Nobody decided on {earlier_call} in time. It was not made.",
    }[reviewed.verdict]
    reason = reviewed.reason and f" Their reason: {reviewed.reason}"
    notice = replace(referral.notice, content=f"[{outcome}{reason} Tell the user the outcome.]")
    if reviewed.verdict == "allow":
        call = r.ApprovedCall(
            referral.call_id, referral.index, referral.tool_name, referral.arguments, referral.approvers
        )
        notice = replace(notice, call=call)
    return [reviewed, r.Queued(reviewed.at, notice)]


def take(state: State, now: float, actor: Actor, seconds: float) -> list[r.Record]:
    """Take the session over, or renew one's own hold. The model is cut short, but a running tool is not."""
    if state.parent:
        raise HalError("INVALID_MESSAGE", "This is the work of a delegated agent. Take the chat above it.")
    if (hold := state.hold) and hold.until > now and hold.by != actor.owner:
        raise HalError("BUSY", f"{hold.author} has this chat. It is free once they hand it back.")
    held, turn = r.Held(now, actor.owner, actor.name, now + seconds), state.turn
    is_model_writing = not hold and turn and not turn.calls and not turn.stopping
    return [held, r.StopAsked(now)] if is_model_writing else [held]


def renew(state: State, now: float, actor: Actor, seconds: float) -> list[r.Record]:
    """As `take`, but it refuses someone who does not hold the session now."""
    if not (state.hold and state.hold.until > now):
        raise HalError("BUSY", "The assistant has this chat. Take it over before you write.")
    return take(state, now, actor, seconds)


def hand_back(state: State, now: float, actor: Actor) -> list[r.Record]:
    if not (hold := state.hold):
        return []
    if hold.until > now and hold.by != actor.owner:
        raise HalError("BUSY", f"{hold.author} has this chat, so only they can hand it back.")
    return [r.HandedBack(now, actor.owner)]
