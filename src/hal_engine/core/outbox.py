"""The items of a session's outbox: what it still has to send to its children and its parent."""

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


OutboxItem = StartChild | StopChild | Report


def child_of(call_id: str, agent: str) -> r.Child:
    """Name the child of a call.

    Its ids are derived from the call's, so a call that is repeated after a crash finds the same child.
    """
    digest = hashlib.sha256(call_id.encode()).hexdigest()
    return r.Child(str(uuid.UUID(digest[:32])), digest[32:], agent)


def report_of(parent: r.Parent, end: r.Finished, answer: str) -> Report:
    if end.status == "done":
        return Report(parent, answer or "(The agent said nothing.)", False, end.usage)
    cause = end.failure.message if end.failure else "It was stopped."
    return Report(parent, f"The agent did not finish. {cause}", True, end.usage)


def delivered(item: OutboxItem, now: float) -> r.Delivered:
    """The record that takes an item out of the outbox."""
    return (
        r.Delivered(now) if isinstance(item, Report) else r.Delivered(now, item.index, item.child_spec.child)
    )
