"""`next_step` and its companions, as tables from a log to what happens next."""

import pytest
from msgspec.structs import replace

from hal_engine.core import records as r
from hal_engine.core import steps
from hal_engine.core.outbox import StartChild
from hal_engine.core.steps import CallModel, Deliver, Limits, Rest, RunTools, Screen, Write
from tests.support.records import (
    LOOK,
    call,
    claimed,
    delegated,
    finished,
    message,
    parent,
    parked,
    queued,
    replied,
    started,
    state_of,
    tool_finished,
    tool_started,
)

LIMITS = Limits(
    max_tool_rounds=5,
    max_tool_calls=5,
    max_recoveries=1,
    max_messages=10,
    turn_seconds=None,
    turn_tokens=None,
    screens_input=False,
)
ASKED = [claimed(), started()]
CALLED = [*ASKED, replied(LOOK, tokens=10)]
LOOKED = [*CALLED, tool_finished()]
NEVER_RAN = tool_finished(1, "denied", "The turn ended before this call could run.")
UNKNOWN = tool_finished(1, "interrupted", steps.UNKNOWN_OUTCOME)


def failed(failure, tokens=0):
    return finished("a", "failed", failure, tokens)


def summary(step):
    """A step without the turn that it carries."""
    match step:
        case Write(records):
            return [replace(record, at=0) for record in records]
        case Screen(_, screened):
            return f"screen {screened.id}"
        case CallModel(_, must_answer):
            return "call the model for its last reply" if must_answer else "call the model"
        case RunTools(_, calls):
            return f"run {[each.index for each in calls]}"
        case Deliver(item):
            return item
        case Rest():
            return "rest"


# Each case is a log, the limits that differ, the time, and the step.
NEXT_STEPS = {
    "an empty log": ([], {}, 0, "rest"),
    "a new message": (ASKED, {}, 0, "call the model"),
    "an answer ends the turn": ([*ASKED, replied("Hi", tokens=3)], {}, 0, [finished(tokens=3)]),
    "the oldest queued message starts": (
        [*ASKED, queued("b"), queued("c"), replied("Hi"), finished()],
        {},
        0,
        [started("b", 2)],
    ),
    "no turn starts during a shutdown": (
        [*ASKED, queued("b"), finished()],
        {"starts_turns": False},
        0,
        "rest",
    ),
    "hooks see a message first": (ASKED, {"screens_input": True}, 0, "screen a"),
    "hooks see a message once": ([*ASKED, r.Screened(0, "a")], {"screens_input": True}, 0, "call the model"),
    "hooks see the message of a stopped turn": (
        [*ASKED, r.StopAsked(0)],
        {"screens_input": True},
        0,
        "screen a",
    ),
    "calls run together": ([*ASKED, replied("Wait", LOOK, LOOK)], {}, 0, "run [2, 3]"),
    "parked and finished calls do not run": (
        [*ASKED, replied(LOOK, LOOK, LOOK), parked(1), tool_finished(2)],
        {},
        0,
        "run [3]",
    ),
    "a parked call waits": ([*CALLED, parked()], {}, 99, "rest"),
    "a parked call expires": (
        [*CALLED, parked()],
        {},
        100,
        [tool_finished(1, "denied", "The user did not respond in time.")],
    ),
    "an approved call runs": ([*CALLED, parked(), r.Decided(0, *call(), "allow")], {}, 0, "run [1]"),
    "the outbox comes before a stop": (
        [*CALLED, delegated(), r.StopAsked(0)],
        {},
        0,
        StartChild(1, delegated().child_spec),
    ),
    "an expired child may have done work": ([*CALLED, delegated(), r.Delivered(0)], {}, 100, [UNKNOWN]),
    "results go to the model": (LOOKED, {"max_tool_rounds": 2, "max_tool_calls": 2}, 0, "call the model"),
    "the last round": (LOOKED, {"max_tool_rounds": 1}, 0, "call the model for its last reply"),
    "the last call": (LOOKED, {"max_tool_calls": 1}, 0, "call the model for its last reply"),
    "a stop denies a call that never ran": (
        [*CALLED, r.StopAsked(0)],
        {},
        0,
        [NEVER_RAN, finished("a", "stopped", tokens=10)],
    ),
    "a stop interrupts a running call": (
        [*CALLED, tool_started(), r.StopAsked(0)],
        {},
        0,
        [UNKNOWN, finished("a", "stopped", tokens=10)],
    ),
    "an interjection waits for the calls": ([*CALLED, queued("b", interjects=True)], {}, 0, "run [1]"),
    "an interjection keeps an answered turn going": (
        [*ASKED, queued("b"), queued("c", interjects=True), replied("Hi")],
        {},
        0,
        [r.Joined(0, 2, message("c", interjects=True))],
    ),
    "a crash is recovered": ([*ASKED, claimed(2)], {}, 0, "call the model"),
    "one crash too many blanks the lost drafts": (
        [*ASKED, r.Reserved(0, 3), claimed(2), claimed(3)],
        {},
        0,
        [r.Shown(0, (r.Line(1, 0), r.Line(2, 0))), failed(steps.NOT_RECOVERED)],
    ),
    "a release is no crash": (
        [*ASKED, r.Released(0), claimed(2)],
        {"max_recoveries": 0},
        0,
        "call the model",
    ),
    "the agent is gone": (
        [claimed(), started(agent="old")],
        {"agents": frozenset({"default"})},
        0,
        [failed(steps.NO_AGENT)],
    ),
    "time is left": (ASKED, {"turn_seconds": 20}, 19, "call the model"),
    "time is up": (ASKED, {"turn_seconds": 20}, 20, [failed(steps.OUT_OF_TIME)]),
    "waiting for a person takes none of the turn's time": (
        [*CALLED, parked(), r.Released(1), r.Decided(90, *call(), "allow"), r.Claimed(90, 2, "runner", 120)],
        {"turn_seconds": 20},
        108,
        "run [1]",
    ),
    "tokens are left": (LOOKED, {"turn_tokens": 11}, 0, "call the model"),
    "tokens are spent": (LOOKED, {"turn_tokens": 10}, 0, [failed(steps.OUT_OF_TOKENS, 10)]),
    "a message's own token limit counts": (
        [claimed(), started(max_tokens=11), *LOOKED[2:]],
        {"turn_tokens": 10},
        0,
        "call the model",
    ),
    "a child has its share of tokens": (
        [r.Created(0, r.FORMAT, parent=replace(parent(), tokens=10)), *LOOKED],
        {"turn_tokens": 99},
        0,
        [failed(steps.OUT_OF_TOKENS, 10)],
    ),
}


@pytest.mark.parametrize(("log", "limits", "now", "expected"), NEXT_STEPS.values(), ids=NEXT_STEPS)
def test_next_step(log, limits, now, expected):
    assert summary(steps.next_step(state_of(log), replace(LIMITS, **limits), now)) == expected


BOOKKEEPING = {
    "work is left": (CALLED, []),
    "an answer": ([*ASKED, replied("Hi")], [finished(), r.Released(0)]),
    "an answer and a queued message": ([*ASKED, queued("b"), replied("Hi")], [finished(), started("b", 2)]),
    "a parked call": ([*CALLED, parked()], [r.Released(0)]),
}


@pytest.mark.parametrize(("log", "expected"), BOOKKEEPING.values(), ids=BOOKKEEPING)
def test_bookkeeping(log, expected):
    assert steps.bookkeeping(state_of(log), LIMITS, 0) == expected


def test_a_long_log_gets_a_checkpoint_once_it_is_idle():
    renewals = [claimed()] * steps.CHECKPOINT_EVERY
    *_, last = steps.bookkeeping(state_of([*ASKED, *renewals, replied("Hi")]), LIMITS, 0)
    assert (last.facts.entry_count, last.facts.marks) == (2, ((0, 0), (len(renewals) + 5, 2)))
    assert steps.bookkeeping(state_of([*CALLED, *renewals, parked()]), LIMITS, 0) == [r.Released(0)]


WAKE_TIMES = {
    "never, when idle": ([*ASKED, finished(), r.Released(5)], None),
    "when the claim ends": (ASKED, 30),
    "when the first wait ends": (
        [*ASKED, replied(LOOK, LOOK), parked(1, 90), parked(2, 70), r.Released(5)],
        70,
    ),
    "at once, for a turn without a runner": ([*ASKED, r.Released(5)], 5),
    "at once, for a queued message": ([*ASKED, queued("b"), finished(), r.Released(5)], 5),
}


@pytest.mark.parametrize(("log", "expected"), WAKE_TIMES.values(), ids=WAKE_TIMES)
def test_wake_at(log, expected):
    assert steps.wake_at(state_of(log)) == expected
