"""Short ways to write a log, for the tests that call `core` directly. Everything happens at time 0."""

from hal_engine import Question, Text, ToolCall, Usage
from hal_engine.core import records as r
from hal_engine.core.state import State, fold

DOWN = r.Failure("SERVICE_UNAVAILABLE", "The model is down.")
LOOK = ToolCall("look", {"at": "sky"}, "vendor-id")
QUESTION = Question("Which?", ("red", "blue"))
CHILD = r.Child("child-session", "child-turn", "researcher")


def message(id, **fields):
    """The message `a` says "Say a" and starts the turn `turn-a`."""
    return r.Input(id, f"turn-{id}", f"Say {id}", **fields)


def started(id="a", index=0, **fields):
    return r.Started(0, index, message(id, **fields))


def queued(id, **fields):
    return r.Queued(0, message(id, **fields))


def claimed(number=1):
    return r.Claimed(0, number, "runner", until=30)


def replied(*parts, index=1, turn="a", claim=1, tokens=0, **fields):
    parts = tuple(Text(part) if isinstance(part, str) else part for part in parts)
    return r.Replied(0, f"turn-{turn}", claim, index, 0, parts, Usage(tokens), **fields)


def call(index=1):
    """The id and the index by which a record names a call of the turn `turn-a`."""
    return f"turn-a-{index}", index


def parked(index=1, until=100, **fields):
    return r.Parked(0, *call(index), LOOK.arguments, until, **fields)


def parent(index=1):
    return r.Parent("parent-session", call(index)[0], "ada", ("",))


def delegated(index=1):
    return parked(index, child_spec=r.ChildSpec(CHILD, parent(index), message("task")))


def tool_started(index=1):
    return r.ToolStarted(0, *call(index), LOOK.arguments)


def tool_finished(index=1, status="done", content="Blue.", **fields):
    return r.ToolFinished(0, *call(index), status, content, **fields)


def finished(id="a", status="done", failure=None, tokens=0):
    return r.Finished(0, f"turn-{id}", (id,), status, Usage(tokens), failure)


def state_of(records):
    return fold(State(), records)
