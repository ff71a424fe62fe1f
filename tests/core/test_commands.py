"""The commands, as tables from a log and a request to the records that it adds, or its refusal."""

from functools import partial

import pytest
from msgspec.structs import replace

from hal_engine import HalError, Question, Usage
from hal_engine.core import commands, steps
from hal_engine.core import records as r
from hal_engine.core.outbox import Report
from tests.support.records import (
    CHILD,
    DOWN,
    LOOK,
    QUESTION,
    call,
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

RUNNING = [started()]
ANSWERED = [started(), replied("Hi"), finished()]
FAILED = [started(), finished("a", "failed", DOWN)]
CALLED = [started(), replied(LOOK)]
AWAITS_APPROVAL = [*CALLED, parked()]
AWAITS_ANSWER = [*CALLED, parked(question=QUESTION)]
AWAITS_CHILD = [*CALLED, delegated()]
SCRATCH = [r.Created(0, r.FORMAT, keep_seconds=60)]

STOP = r.StopAsked(0)
RETRY = r.Input("again", "turn-again", "")
AS_SENDER = r.Authorized(0, "turn-b")
NOT_MADE = tool_finished(
    1, "denied", "The user wrote a new message instead of responding, so this call was not made."
)
UNKNOWN = tool_finished(1, "interrupted", steps.UNKNOWN_OUTCOME)


def send(id="b", if_busy="queue", child_asks=False):
    return partial(
        commands.send,
        now=0,
        message=message(id),
        if_busy=if_busy,
        max_queued=2,
        child_asks=child_asks,
        as_answer=message(id).content,
    )


def retry(*performed):
    return partial(commands.retry, now=0, request=RETRY, performed=performed)


def stop(message_id=None):
    return partial(commands.stop, now=0, message_id=message_id)


def decide(verdict="allow", reason="", now=0, index=1):
    return partial(commands.decide, now=now, call_id=call(index)[0], verdict=verdict, reason=reason)


def answer(*choices):
    return partial(commands.answer, now=0, call_id=call()[0], choices=choices)


def report(is_error=False):
    return partial(commands.report, now=0, report=Report(parent(), "Found.", is_error, Usage(7)))


def expire(now):
    return partial(commands.expire, now=now)


ACCEPTED = {
    "a message starts a turn": (ANSWERED, send(), [started("b", 2)]),
    "a message waits for the turn": (RUNNING, send(), [queued("b")]),
    "a message never passes the queue": ([started(), queued("c"), finished()], send(), [queued("b")]),
    "a message interjects": (RUNNING, send("b", "interject"), [queued("b", interjects=True)]),
    "a message replaces the turn": (RUNNING, send("b", "replace"), [STOP, queued("b")]),
    "a running message is sent again": (RUNNING, send("a", "reject"), []),
    "a queued message is sent again": ([*RUNNING, queued("b")], send(), []),
    "an ended message is sent again": (ANSWERED, send("a"), []),
    "a message withdraws a request for approval": (
        AWAITS_APPROVAL,
        send(),
        [AS_SENDER, NOT_MADE, queued("b", interjects=True)],
    ),
    "a message answers a question": (
        AWAITS_ANSWER,
        send("b", "reject"),
        [
            AS_SENDER,
            tool_finished(1, "done", "Say b", outcome=r.ShownOutcome(QUESTION.text)),
            queued("b", interjects=True, is_answer=True),
        ],
    ),
    "a replacing message answers no question": (AWAITS_ANSWER, send("b", "replace"), [STOP, queued("b")]),
    "a message answers no question of a stopped turn": ([*AWAITS_ANSWER, STOP], send(), [queued("b")]),
    "a message waits for a child that works": (AWAITS_CHILD, send(), [queued("b")]),
    "a message withdraws a child that asks": (
        AWAITS_CHILD,
        send(child_asks=True),
        [AS_SENDER, UNKNOWN, queued("b", interjects=True)],
    ),
    "a retry names the side effects so far": (
        [*CALLED, tool_finished(), FAILED[1]],
        retry("paid", "paid"),
        [r.Retried(0, 0, RETRY, performed=("paid",))],
    ),
    "a retry screens what the hooks never saw": (
        FAILED,
        retry(),
        [r.Retried(0, 0, RETRY, unscreened=(message("a"),))],
    ),
    "a retry keeps the turn's route": (
        [started(route="fast"), r.Screened(0, "a"), FAILED[1]],
        retry(),
        [r.Retried(0, 0, replace(RETRY, route="fast"))],
    ),
    "a retry blanks a reply that was cut short": (
        [started(), replied("Hal", reason="cut"), FAILED[1]],
        retry(),
        [r.Retried(0, 0, RETRY, drops_reply=True), r.Shown(0, (r.Line(1, 0),))],
    ),
    "a retry is sent again": ([*FAILED, r.Retried(0, 0, RETRY)], retry(), []),
    "a stop": (RUNNING, stop(), [STOP]),
    "a second stop": ([*RUNNING, STOP], stop(), []),
    "a stop with no turn": (ANSWERED, stop(), []),
    "a stop of the running message": (RUNNING, stop("a"), [STOP]),
    "a stop of a queued message": ([*RUNNING, queued("b")], stop("b"), [finished("b", "stopped")]),
    "a stop of an ended message spares the next": ([*ANSWERED, started("b", 2)], stop("a"), []),
    "an approval": (AWAITS_APPROVAL, decide(), [r.Decided(0, *call(), "allow")]),
    "a denial": (
        AWAITS_APPROVAL,
        decide("deny", "Too dear."),
        [
            r.Decided(0, *call(), "deny", "Too dear."),
            tool_finished(
                1, "denied", "The user declined. Too dear.", outcome=r.ShownOutcome(reason="Too dear.")
            ),
        ],
    ),
    "an answer": (
        AWAITS_ANSWER,
        answer("red"),
        [tool_finished(1, "done", "red", outcome=r.ShownOutcome(QUESTION.text, ("red",)))],
    ),
    "several answers": (
        [*CALLED, parked(question=Question("Which?", multiple=True))],
        answer("red", "blue"),
        [tool_finished(1, "done", "red\nblue", outcome=r.ShownOutcome("Which?", ("red", "blue")))],
    ),
    "a child's answer": (
        AWAITS_CHILD,
        report(),
        [tool_finished(1, "done", "Found.", child=CHILD, usage=Usage(7))],
    ),
    "a child's failure": (
        AWAITS_CHILD,
        report(is_error=True),
        [
            tool_finished(
                1, "failed", "Found.", child=CHILD, usage=Usage(7), outcome=r.ShownOutcome(error="Found.")
            )
        ],
    ),
    "a child's report comes too late": ([*AWAITS_CHILD, UNKNOWN], report(), []),
    "erasing ends every message": (
        [*CALLED, tool_started(), queued("b")],
        partial(commands.erase, now=0),
        [UNKNOWN, finished("a", "stopped"), finished("b", "stopped"), r.Erased(0)],
    ),
    "a scratch session expires": (SCRATCH, expire(60), [r.Erased(60)]),
    "a scratch session has time left": (SCRATCH, expire(59), []),
    "a busy scratch session stays": ([*SCRATCH, started()], expire(60), []),
    "an ordinary session stays": (ANSWERED, expire(1e9), []),
}


@pytest.mark.parametrize(("log", "command", "expected"), ACCEPTED.values(), ids=ACCEPTED)
def test_an_accepted_command(log, command, expected):
    assert command(state_of(log)) == expected


NOT_WAITING = "INVALID_MESSAGE", "No tool call with that id is waiting"
REFUSED = {
    "a message that will not wait": (RUNNING, send("b", "reject"), ("BUSY", "still being written")),
    "a full queue": ([*RUNNING, queued("c"), queued("d")], send(), ("BUSY", "2 messages")),
    "a full session": (
        [started("a", commands.MAX_ENTRIES - 1), finished()],
        send(),
        ("TOO_LARGE", "50000 entries"),
    ),
    "a message to a child": (
        [r.Created(0, r.FORMAT, parent=parent())],
        send(),
        ("INVALID_MESSAGE", "delegated"),
    ),
    "a retry of a turn that went well": (ANSWERED, retry(), ("INVALID_MESSAGE", "nothing to retry")),
    "a retry after a later turn": (
        [*FAILED, started("b", 1), finished("b")],
        retry(),
        ("INVALID_MESSAGE", "nothing to retry"),
    ),
    "a retry during a turn": (RUNNING, retry(), ("BUSY", "still being written")),
    "a decision on another call": (AWAITS_APPROVAL, decide(index=2), NOT_WAITING),
    "a late decision": (AWAITS_APPROVAL, decide(now=100), NOT_WAITING),
    "a second decision": ([*AWAITS_APPROVAL, r.Decided(0, *call(), "allow")], decide(), NOT_WAITING),
    "a decision after a stop": ([*AWAITS_APPROVAL, STOP], decide(), NOT_WAITING),
    "a decision on a delegation": (AWAITS_CHILD, decide(), NOT_WAITING),
    "a decision on a question": (AWAITS_ANSWER, decide(), ("INVALID_MESSAGE", "waits for an answer")),
    "an answer in place of a decision": (
        AWAITS_APPROVAL,
        answer("yes"),
        ("INVALID_MESSAGE", "waits for a decision"),
    ),
    "too many answers": (AWAITS_ANSWER, answer("red", "blue"), ("INVALID_MESSAGE", "takes one answer")),
}


@pytest.mark.parametrize(("log", "command", "error"), REFUSED.values(), ids=REFUSED)
def test_a_refused_command(log, command, error):
    code, words = error
    with pytest.raises(HalError, match=words) as refusal:
        command(state_of(log))
    assert refusal.value.code == code
