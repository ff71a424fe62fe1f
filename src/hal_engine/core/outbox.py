"""The items of a session's outbox: what it still has to send to its children, its parent and plugins."""

import hashlib
import uuid

from hal_engine.core import records as r
from hal_engine.core.messages import Usage, Value


class StartChild(Value, frozen=True):
    index: int
    child_spec: r.ChildSpec


class StopChild(Value, frozen=True):
    index: int
    child_spec: r.ChildSpec


class Report(Value, frozen=True):
    """A child's answer or failure, for the parent's call that waits for it."""

    parent: r.Parent
    content: str
    is_error: bool
    usage: Usage
    notice: r.Input | None = None
    """Set if the parent's call has had its result, since the child went on later, after an approval."""


OutboxItem = StartChild | StopChild | Report | r.Emitted


def child_of(call_id: str, agent: str) -> r.Child:
    """Name the child of a call.

    Its ids are derived from the call's, so a call that is repeated after a crash finds the same child.
    """
    digest = hashlib.sha256(call_id.encode()).hexdigest()
    return r.Child(str(uuid.UUID(digest[:32])), digest[32:], agent)


def report_of(parent: r.Parent, first: r.Input, end: r.Finished, answer: str) -> Report:
    """The report of a child's turn, which began with the input `first`."""
    notice = None
    if first.is_notice:
        id = hashlib.sha256(end.turn_id.encode()).hexdigest()[:32]
        notice = r.Input(
            id,
            id,
            "",
            first.scopes,
            granted=first.granted,
            unattended=first.unattended,
            context=first.context,
            allow_lists=first.allow_lists,
            skills=first.skills,
            is_notice=True,
        )
    if end.status == "done":
        return Report(parent, answer or "(The agent said nothing.)", False, end.usage, notice)
    cause = end.failure.message if end.failure else "It was stopped."
    return Report(parent, f"The agent did not finish. {cause}", True, end.usage, notice)


def delivered(item: OutboxItem, now: float) -> r.Delivered:
    """The record that takes an item out of the outbox."""
    if isinstance(item, StartChild | StopChild):
        return r.Delivered(now, item.index, item.child_spec.child)
    return r.Delivered(now)
