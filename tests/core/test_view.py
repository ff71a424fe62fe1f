"""`View`, as tables from drafts and records to the frames that a client gets."""

import pytest

from hal_engine import Thinking, Usage
from hal_engine.core import frames as f
from hal_engine.core import records as r
from hal_engine.core.entries import TextEntry, ToolEntry, UserEntry
from hal_engine.core.view import Draft, View
from tests.support.records import (
    CHILD,
    DOWN,
    LOOK,
    QUESTION,
    call,
    claimed,
    delegated,
    message,
    parked,
    queued,
    replied,
    started,
    tool_finished,
    tool_started,
)

TIME = "1970-01-01T00:00:00.000Z"
EXPIRY = "1970-01-01T00:01:40.000Z"
Delta, Commit = f.EntryDelta, f.EntryCommit


def draft(text, index=1, role="assistant", claim=1):
    result = Draft(claim, index, role, 0)
    result.write(text)
    return result


def opened(index=1, role="assistant", text="", truncated=False):
    return f.EntryUpsert(index, TextEntry(role, text, TIME, True, truncated))


def status(value, **fields):
    return f.ToolStatus(1, call()[0], value, **fields)


RECORDS = {
    "a message": (started(), [f.EntryUpsert(0, UserEntry("user", "Say a", TIME, "a"))]),
    "a queued message": (queued("b"), [f.MessageQueued("b")]),
    "a retry": (r.Retried(0, 0, message("b")), [f.TurnResumed("b", "turn-b")]),
    "a claim": (claimed(), []),
    "a private note": (r.Noted(0, 0, "plan", {"step": 1}), []),
    "a shown note": (r.Noted(0, 0, "plan", {"step": 1}, shown=True), [f.EntryNote(0, "plan", {"step": 1})]),
    "a blank": (r.Shown(0, (r.Line(1, 0),)), [f.EntryUpsert(1, TextEntry("assistant", "", TIME, False))]),
    "a hidden reply": (replied("Secret", hidden=True), [f.EntrySkip(1)]),
    "a request for approval": (
        parked(),
        [status("awaiting_approval", tool_input=LOOK.arguments, expires_at=EXPIRY)],
    ),
    "a question": (
        parked(question=QUESTION),
        [
            status(
                "awaiting_answer",
                question="Which?",
                options=("red", "blue"),
                multiple=False,
                expires_at=EXPIRY,
            )
        ],
    ),
    "a delegation": (delegated(), [status("running", child=CHILD)]),
    "an approval": (r.Decided(0, *call(), "allow"), [status("running")]),
    "a denial, whose result follows": (r.Decided(0, *call(), "deny"), []),
    "a tool's start": (tool_started(), [status("running")]),
    "a result, whose text is only for the model": (
        tool_finished(client_messages=({"type": "map"},)),
        [status("done"), f.ClientMessage({"type": "map"})],
    ),
    "a failure ends each message": (
        r.Finished(0, "turn-a", ("a", "b"), "failed", Usage(3), DOWN),
        [f.Error(DOWN.code, DOWN.message), *(f.StreamEnd("failed", "turn-a", id, Usage(3)) for id in "ab")],
    ),
}


@pytest.mark.parametrize(("record", "frames"), RECORDS.values(), ids=RECORDS)
def test_the_frames_of_a_record(record, frames):
    assert list(View().of_record(record)) == frames


THOUGHT = draft("Hm", 1, "thinking")
THOUGHT_THEN_ANSWER = [opened(1, "thinking"), Delta(1, "Hm"), Commit(1), opened(2), Delta(2, "Hi"), Commit(2)]

# Each case is the lists of drafts and the records that the view sees, and the frames that it gives.
STREAMS = {
    "a reply with no draft": ([replied("Hello")], [opened(), Delta(1, "Hello"), Commit(1)]),
    "only what is new": (
        [[draft("He")], [draft("He")], [draft("Hell")], replied("Hello")],
        [opened(), Delta(1, "He"), Delta(1, "ll"), Delta(1, "o"), Commit(1)],
    ),
    "a quick client": (
        [[THOUGHT], *[[THOUGHT, draft("Hi", 2)]] * 2, replied(Thinking("Hm"), "Hi")],
        THOUGHT_THEN_ANSWER,
    ),
    "a slow client": ([replied(Thinking("Hm"), "Hi")], THOUGHT_THEN_ANSWER),
    "a text is committed after the calls": (
        [[draft("Wait")], replied("Wait", LOOK)],
        [
            opened(),
            Delta(1, "Wait"),
            f.EntryUpsert(2, ToolEntry("tool", "look", LOOK.arguments, TIME, call(2)[0], "running")),
            Commit(1),
        ],
    ),
    "a reply that was cut short": (
        [[draft("Hel")], replied("Hel", reason="length")],
        [opened(), Delta(1, "Hel"), opened(text="Hel", truncated=True), Commit(1)],
    ),
    "the next runner's draft replaces a lost one": (
        [[draft("Lost")], [draft("New", claim=2)]],
        [opened(), Delta(1, "Lost"), opened(), Delta(1, "New")],
    ),
    "the next runner's reply replaces a lost draft": (
        [[draft("Lost")], replied("New", claim=2)],
        [opened(), Delta(1, "Lost"), opened(), Delta(1, "New"), Commit(1)],
    ),
}


@pytest.mark.parametrize(("seen", "frames"), STREAMS.values(), ids=STREAMS)
def test_the_frames_of_a_stream(seen, frames):
    view, sent = View(), []
    for each in seen:
        sent += view.of_drafts(each) if isinstance(each, list) else view.of_record(each)
    assert sent == frames


def test_a_rejoin_opens_a_draft_with_its_text_so_far():
    view = View()
    assert list(view.of_drafts([draft("Hel")], whole=True)) == [opened(text="Hel")]
    assert list(view.of_record(replied("Hello"))) == [Delta(1, "lo"), Commit(1)]


def test_text_that_is_offered_counts_as_sent_only_if_it_is_taken():
    view, text, taken = View(), draft("One"), []

    def take(delta):
        taken.append(delta)
        return True

    assert not view.offer_delta(text, take)  # The client has no entry to add it to yet.
    assert list(view.of_drafts([text])) == [opened(), Delta(1, "One")]
    text.write(" two")
    assert not view.offer_delta(text, lambda delta: False)
    assert not view.offer_delta(draft("A successor's text", claim=2), take)
    text.write(" three")
    assert view.offer_delta(text, take)
    text.write(" four")
    assert (taken, list(view.of_drafts([text]))) == ([Delta(1, " two three")], [Delta(1, " four")])
