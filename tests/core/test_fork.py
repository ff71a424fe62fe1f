"""`Fork`, as a table from a log and an entry's index to the records that the copy keeps."""

import pytest

from hal_engine import Attachment, Thinking
from hal_engine.core import records as r
from hal_engine.core import steps
from hal_engine.core.fork import Fork, files_of
from tests.support.records import (
    CHILD,
    DOWN,
    LOOK,
    call,
    claimed,
    delegated,
    finished,
    message,
    parked,
    queued,
    replied,
    started,
    state_of,
    tool_finished,
    tool_started,
)

FIRST = [started(), replied("Hi"), finished()]
SECOND = [started("b", 2), replied("Again", index=3, turn="b"), finished("b")]
CALLED = [started(), replied(LOOK)]
FAILED = [started(), finished("a", "failed", DOWN)]
RETRIED = [r.Retried(0, 0, message("again")), replied("Hi", turn="again"), finished("again")]
NOTE = r.Noted(0, 0, "plan", {"step": 1})
STOPPED = finished("a", "stopped")

# Each case is a log, the index of the first entry to leave out, and what is copied.
FORKS = {
    "nothing": (FIRST, 0, []),
    "everything": ([*FIRST, *SECOND], 4, [*FIRST, *SECOND]),
    "the first turn": ([*FIRST, *SECOND], 2, FIRST),
    "a message without its answer": (FIRST, 1, [started(), finished()]),
    "the start of a reply": (
        [started(), replied(LOOK, Thinking("Hm"), " ", "Wait"), tool_finished(3), finished()],
        3,
        [started(), replied(Thinking("Hm"), "Wait"), finished()],
    ),
    "no claim, queue or title": (
        [started(), claimed(), queued("b"), r.Renamed(0, "Title"), *FIRST[1:], r.Released(0)],
        2,
        FIRST,
    ),
    "a result without its approval": (
        [*CALLED, parked(), r.Decided(0, *call(), "allow_and_remember"), tool_finished(), finished()],
        2,
        [*CALLED, tool_finished(), finished()],
    ),
    "a result without its child": (
        [*CALLED, delegated(), r.Delivered(0, 1, CHILD), tool_finished(child=CHILD), finished()],
        2,
        [*CALLED, tool_finished(), finished()],
    ),
    "a waiting call is denied": (
        [*CALLED, parked()],
        2,
        [*CALLED, tool_finished(1, "denied", "The turn ended before this call could run."), STOPPED],
    ),
    "a running call has an unknown outcome": (
        [*CALLED, tool_started()],
        2,
        [*CALLED, tool_started(), tool_finished(1, "interrupted", steps.UNKNOWN_OUTCOME), STOPPED],
    ),
    "an ending names only the copied messages": (
        [*FIRST[:2], r.Joined(0, 2, message("b")), r.Finished(0, "turn-a", ("a", "b"), "done")],
        2,
        FIRST,
    ),
    "what the hooks made of a copied message": (
        [started(), r.Screened(0, "a", "[card]"), *FIRST[1:], SECOND[0], r.Screened(0, "b", "[name]")],
        2,
        [started(), r.Screened(0, "a", "[card]"), *FIRST[1:]],
    ),
    "no note that was written after the cut": (
        [started(), NOTE, replied("Hi"), r.Noted(0, 0, "plan", {"step": 2}), finished()],
        1,
        [started(), NOTE, finished()],
    ),
    "a retry with its answer": ([*FAILED, *RETRIED], 2, [*FAILED, *RETRIED]),
    "no retry without its answer": ([*FAILED, *RETRIED], 1, FAILED),
    "the first lines of a tool's own answer": (
        [started(), r.Shown(0, (r.Line(1, 0, content="One"), r.Line(2, 0, content="Two"))), finished()],
        2,
        [started(), r.Shown(0, (r.Line(1, 0, content="One"),)), finished()],
    ),
}


@pytest.mark.parametrize(("log", "index", "copied"), FORKS.values(), ids=FORKS)
def test_a_fork_is_the_same_however_the_log_is_paged(log, index, copied):
    for pages in [log], [[record] for record in log]:
        fork = Fork(index, now=0, max_messages=10)
        records = [record for page in pages for record in fork.copy(page)] + fork.finish(("paid",))
        assert records == [r.Created(0, r.FORMAT), *copied, r.Forked(0, ("paid",))]
        state = state_of(records)
        assert (state.entry_count, state.turn, state.performed) == (index, None, ("paid",))


def test_a_long_fork_gets_checkpoints_of_its_own():
    log = [record for n in range(150) for record in (started(str(n), n), finished(str(n)))]
    records = Fork(150, now=0, max_messages=10).copy(log)
    [(position, checkpoint)] = [each for each in enumerate(records) if isinstance(each[1], r.Checkpoint)]
    assert (checkpoint.facts.entry_count, checkpoint.facts.marks[-1]) == (100, (position, 100))


def test_the_files_to_copy_are_those_of_messages_and_results():
    sent, joined, made, waiting = (Attachment(id, "a.png", "image/png", 1) for id in "1234")
    log = [
        started(attachments=(sent,)),
        r.Joined(0, 1, message("b", attachments=(joined,))),
        tool_finished(files=(made,)),
        queued("c", attachments=(waiting,)),
    ]
    assert list(files_of(log)) == [sent, joined, made]
