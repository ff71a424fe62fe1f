"""What a user can ask of a session. Each command gives the records to append, or refuses."""

from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from hal_engine.core import records as r
from hal_engine.core.errors import HalError
from hal_engine.core.messages import AssistantMessage, UserMessage, Value
from hal_engine.core.outbox import Report
from hal_engine.core.state import ONLY_FILES, PERFORMED_KEPT, WITHHELD, State
from hal_engine.core.steps import begin, end_turn, withdraw

IfBusy = Literal["queue", "reject", "interject", "replace"]
UserVerdict = Literal[r.Decision, "allow_always"]
"""What a user can say to a call. The log stores `allow_always` as `allow`, and the rule apart from it."""

MAX_ENTRIES = 50_000
MAX_ID_CHARS = 128
"""The longest id of a session or a message."""


class Receipt(Value, frozen=True):
    """Where an accepted message stands."""

    message_id: str
    turn_id: str
    position: int
    """The message's turn starts at or after this position of the log."""
    ending: r.Ending | None = None


def receipt(state: State, message_id: str) -> Receipt | None:
    """Where a message stands, or None if the session does not know its id."""
    turn = state.turn
    if turn and any(message.id == message_id for message in turn.inputs):
        return Receipt(message_id, turn.id, turn.position)
    for message in state.queue:
        if message.id == message_id:
            turn_id = turn.id if turn and message.interjects else message.turn_id
            return Receipt(message_id, turn_id, turn.position if turn else state.length)
    for ending in state.endings:
        if ending.message_id == message_id:
            return Receipt(message_id, ending.turn_id, ending.position, ending)
    return None


def receipt_of_turn(state: State, turn_id: str) -> Receipt | None:
    """Where the message stands that began this turn, or that was to begin it."""
    inputs = (*(state.turn.inputs if state.turn else ()), *state.queue)
    ids = [each.id for each in inputs if each.turn_id == turn_id]
    ids += [ending.message_id for ending in state.endings if ending.turn_id == turn_id]
    return receipt(state, ids[0]) if ids else None


def last_retry(state: State, message_id: str) -> Receipt | None:
    """The latest retry of the turn that answered this message, if there has been one."""
    ids = [ending.message_id for ending in state.endings if message_id in ending.retried]
    if state.turn and any(message.id == message_id for message in state.turn.retried):
        ids.append(state.turn.inputs[0].id)
    return receipt(state, ids[-1]) if ids else None


def send(
    state: State,
    now: float,
    message: r.Input,
    if_busy: IfBusy,
    max_queued: int,
    child_asks: bool,
    as_answer: str | None,
) -> list[r.Record]:
    """Start a turn with a message, or queue it. A message whose id is known changes nothing.

    `child_asks` means that a child waits for a person. The message then withdraws that delegation, since an
    older client cannot show the child's question. `as_answer` is the text that a waiting question gets. With
    None, the question is withdrawn.
    """
    if receipt(state, message.id):
        return []
    _check_writable(state)
    turn = state.turn
    if turn is None and not state.queue:
        return [begin(state, now, message)]
    waiting = (turn.parked if child_asks else turn.asked) if turn and not turn.stopping else []
    if waiting and if_busy != "replace":
        return _reply_to_parked(waiting, now, message, as_answer, state.entry_count)
    if if_busy == "reject":
        raise HalError("BUSY", "An answer is still being written. Wait for it, or stop it.")
    if len(state.queued_messages) >= max_queued:
        raise HalError("BUSY", f"{max_queued} messages are already waiting. Wait for their answers.")
    if if_busy == "replace":
        return [*stop(state, now), r.Queued(now, message)]
    return [r.Queued(now, replace(message, interjects=if_busy == "interject"))]


def _reply_to_parked(
    parked: list[r.Parked], now: float, message: r.Input, as_answer: str | None, index: int
) -> list[r.Record]:
    """Answer the first question and withdraw the other calls, so a client without buttons is not stuck."""
    questions = (call for call in parked if call.question and as_answer is not None)
    # Files are for the model, so a message with files is no answer for a tool.
    question = next((call for call in questions if not (message.attachments and _goes_on(call))), None)
    shown = r.ShownOutcome(question.question.text) if question and question.question else None
    withdrawn = "The user wrote a new message instead of responding, so this call was not made."
    results: list[r.Record] = [
        _answered(call, now, [as_answer or ONLY_FILES], shown)
        if call is question
        else withdraw(call, now, withdrawn)
        for call in parked
    ]
    is_answer = question is not None and not message.attachments
    message = replace(message, interjects=True, is_answer=is_answer)
    # A queued message joins once every call has ended, which is too late if the tool asks again.
    taken = r.Joined(now, index, message) if question and _goes_on(question) else r.Queued(now, message)
    return [r.Authorized(now, message.turn_id, message.scopes), *results, taken]


def _goes_on(parked: r.Parked) -> bool:
    """Whether the call waits for an answer with which its tool is called again."""
    return parked.question is not None and parked.question.state is not None


def post(state: State, now: float, post: r.Input, max_queued: int) -> list[r.Record]:
    """Add a post, or queue it behind a turn. A post whose id is known changes nothing."""
    if post.id in state.post_ids or receipt(state, post.id):
        return []
    _check_writable(state)
    if not state.turn and not state.queue:
        return [begin(state, now, post)]
    if sum(bool(waiting.author) for waiting in state.queue) >= max(max_queued, 1):
        raise HalError("BUSY", "Too many posts wait for the running turn to end.")
    return [r.Queued(now, post)]


def retry(state: State, now: float, request: r.Input, performed: tuple[str, ...]) -> list[r.Record]:
    """Go on with the failed turn. `request` has the retry's own ids and scopes, and no content."""
    if receipt(state, request.id):
        return []
    _check_writable(state)
    if state.turn or state.queue:
        raise HalError("BUSY", "An answer is still being written. Wait for it, or stop it.")
    if state.failed is None:
        raise HalError("INVALID_MESSAGE", "There is nothing to retry: the last turn did not fail.")
    turn, history = state.failed.turn, state.failed.history
    first, last = turn.inputs[0], turn.inputs[-1]
    withheld = {m.id for m in history if isinstance(m, UserMessage) and m.content == WITHHELD}
    retried = r.Retried(
        now,
        turn.index,
        replace(
            request,
            prompt=first.prompt,
            route=first.route,
            allow_lists=turn.allow_lists,
            skills=first.skills,
            agent=state.agent,
            unattended=last.unattended,
        ),
        drops_reply=bool(history) and isinstance(history[-1], AssistantMessage),
        unscreened=tuple(m for m in turn.messages if m.id in withheld or m in turn.unscreened),
        performed=tuple(dict.fromkeys((*turn.performed, *performed)))[-PERFORMED_KEPT:],
    )
    # A client cannot remove an entry, so the text of a reply that was cut short is blanked.
    cut_short = tuple(line for line in turn.text_blanks if turn.answered and line.index >= turn.reply_index)
    return [retried, r.Shown(now, cut_short)] if cut_short else [retried]


def stop(state: State, now: float, message_id: str | None = None) -> list[r.Record]:
    """Stop the running turn, or only the given message's, which may still be queued."""
    for message in state.queue:
        if message.id == message_id:
            return [_unqueue(message, now)]
    turn = state.turn
    if turn is None or turn.stopping or (message_id and all(m.id != message_id for m in turn.inputs)):
        return []
    return [r.StopAsked(now)]


def decide(state: State, now: float, call_id: str, verdict: r.Decision, reason: str) -> list[r.Record]:
    parked = _parked(state, now, call_id)
    if parked.question or parked.for_client:
        raise HalError("INVALID_MESSAGE", "That tool call waits for an answer, not for a decision.")
    decision = r.Decided(now, call_id, parked.index, verdict, reason)
    if verdict != "deny":
        return [decision]
    content, shown = f"The user declined. {reason}".strip(), r.ShownOutcome(reason=reason) if reason else None
    return [decision, r.ToolFinished(now, call_id, parked.index, "denied", content, outcome=shown)]


def answer(state: State, now: float, call_id: str, choices: Sequence[str]) -> list[r.Record]:
    parked = _parked(state, now, call_id)
    if not parked.question:
        raise HalError("INVALID_MESSAGE", "That tool call waits for a decision, not for an answer.")
    if len(choices) > 1 and not parked.question.multiple:
        raise HalError("INVALID_MESSAGE", "That question takes one answer.")
    return [_answered(parked, now, choices, r.ShownOutcome(parked.question.text, tuple(choices)))]


def _answered(parked: r.Parked, now: float, choices: Sequence[str], shown: r.ShownOutcome | None) -> r.Record:
    if _goes_on(parked):
        return r.Answered(now, parked.call_id, parked.index, tuple(choices))
    return r.ToolFinished(now, parked.call_id, parked.index, "done", "\n".join(choices), outcome=shown)


def claim(state: State, now: float, call_id: str, tab: str) -> list[r.Record]:
    """The first client to claim a call runs it. A later claim changes nothing."""
    waiting = (parked for parked in (state.turn.asked if state.turn else ()) if parked.call_id == call_id)
    return [r.TabClaimed(now, call_id, p.index, tab) for p in waiting if p.for_client and not p.tab]


def waits_for_client(state: State, call_id: str) -> bool:
    return state.turn is not None and any(p.for_client and p.call_id == call_id for p in state.turn.asked)


def client_result(
    state: State, now: float, call_id: str, content: str, data: object, is_error: bool
) -> list[r.Record]:
    index = _parked(state, now, call_id).index
    return [r.ToolFinished(now, call_id, index, "failed" if is_error else "done", content, data=data)]


def report(state: State, now: float, report: Report) -> list[r.Record]:
    """A child's answer becomes the result of its call, unless that has one already.

    What a child says after a later approval starts a turn instead, in which the model passes it on.
    """
    if notice := report.notice:
        content = (
            f"[An agent to which you gave a task earlier reports again. Tell the user.]\n{report.content}"
        )
        return [] if receipt(state, notice.id) else [r.Queued(now, replace(notice, content=content))]
    status: r.Outcome = "failed" if report.is_error else "done"
    shown = r.ShownOutcome(error=report.content) if report.is_error else None
    return [
        r.ToolFinished(
            now,
            p.call_id,
            p.index,
            status,
            report.content,
            child=p.child_spec.child,
            usage=report.usage,
            outcome=shown,
        )
        for p in (state.turn.parked if state.turn else ())
        if p.child_spec and p.call_id == report.parent.call_id
    ]


def erase(state: State, now: float) -> list[r.Record]:
    return [
        *end_turn(state, now, "stopped"),
        *(_unqueue(m, now) for m in state.queued_messages),
        r.Erased(now),
    ]


def expire(state: State, now: float) -> list[r.Record]:
    """Erase a scratch session whose time is up."""
    is_idle = not state.turn and not state.queue and not state.outbox
    is_over = state.keep_seconds is not None and state.updated_at + state.keep_seconds <= now
    return [r.Erased(now)] if is_idle and is_over else []


def _check_writable(state: State) -> None:
    if state.parent:
        raise HalError(
            "INVALID_MESSAGE", "This is the work of a delegated agent. Write to the chat above it."
        )
    if state.entry_count >= MAX_ENTRIES:
        raise HalError("TOO_LARGE", f"This conversation has {MAX_ENTRIES} entries. Start a new one.")


def _unqueue(message: r.Input, now: float) -> r.Finished:
    return r.Finished(now, message.turn_id, (message.id,), "stopped")


def _parked(state: State, now: float, call_id: str) -> r.Parked:
    if any(referral.call_id == call_id for referral in state.referrals):
        raise HalError("FORBIDDEN", "Only a member of staff can decide on that tool call.")
    for parked in state.turn.asked if state.turn and not state.turn.stopping else ():
        if parked.call_id == call_id and parked.until > now:
            return parked
    raise HalError(
        "INVALID_MESSAGE",
        "No tool call with that id is waiting here. It may have been settled, or have expired.",
    )
