"""A session's state, and the fold that makes it from the log."""

import hashlib
from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec.structs import asdict, replace

from hal_engine.core import records as r
from hal_engine.core.attachments import attached, with_files
from hal_engine.core.entries import call_id, layout
from hal_engine.core.messages import (
    FOLLOW_UP,
    AssistantMessage,
    Message,
    Text,
    ToolCall,
    ToolMessage,
    ToolOutput,
    Usage,
    UserMessage,
    Value,
    without_unanswered,
)
from hal_engine.core.outbox import OutboxItem, StartChild, StopChild, report_of
from hal_engine.core.provider import ToolSpec
from hal_engine.core.text import JsonObject, one_line

ONLY_FILES = "[See the attachment.]"
"""What the model reads for a message with files and no text. Vendors refuse a message without text."""
WITHHELD = "[This message was withheld.]"
"""What the model reads in place of a message that an input hook refused."""
LABEL_CHARS = 120
ENDINGS_KEPT = 100
INTERRUPTED_KEPT = 100
PERFORMED_KEPT = 1_000
PENDING = (
    "This call has NOT been made yet. It needs the approval of a member of staff, who has been asked. "
    "Tell the user so, and do not repeat the call. You will be told the outcome."
)
"""What the model reads as the result of a call that was referred to an approver."""


def fingerprint(tool_name: str, arguments: JsonObject) -> str:
    """A short hash that is equal for two calls that ask for the same thing."""
    return hashlib.sha256(msgspec.json.encode((tool_name, arguments), order="sorted")).hexdigest()[:16]


class Call(Value, frozen=True):
    """A tool call of the model's last reply, and how far it has come."""

    id: str
    index: int
    number: int
    """The call's number within its turn, from 1."""
    request: ToolCall
    arguments: JsonObject
    """The model's arguments, or what a hook made of them."""
    status: Literal["new", "parked", "approved", "started", "finished"] = "new"
    parked: r.Parked | None = None
    output: ToolOutput | None = None
    question_state: JsonObject | None = None
    answer: tuple[str, ...] = ()
    """The answer to the call's last question, if its tool is to go on from `question_state`."""

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.request.name, self.request.arguments)


class TurnState(Value, frozen=True):
    """The turn that is running or waiting."""

    id: str
    position: int
    """The position in the log at which the turn starts."""
    index: int
    """The index of the turn's first entry."""
    clock_started: float
    """When the turn started, moved forward by any time in which it had no runner."""
    inputs: tuple[r.Input, ...]
    unscreened: tuple[r.Input, ...]
    """The messages that the input hooks have not seen yet."""
    credentials_id: str
    """Names the request that the turn acts for: its first message, or the owner's last decision or answer."""
    scopes: tuple[str, ...]
    retried: tuple[r.Input, ...] = ()
    """If the turn is a retry, the messages of the failed turn."""
    performed: tuple[str, ...] = ()
    """If the turn is a retry, the fingerprints of the failed turn's side effects."""
    answered_by: tuple[str, str, str] = ("", "", "")
    """The provider, the model and the prompt's version of the last reply."""
    reply_index: int = 0
    """The index of the last reply's first entry."""
    calls: tuple[Call, ...] = ()
    """The calls of the last reply. They stay here until all have finished."""
    text_blanks: tuple[r.Line, ...] = ()
    """A blank for each text entry that the model has shown, in case a tool withdraws them."""
    usage: Usage = Usage()
    released_at: float | None = None
    rounds: int = 0
    call_count: int = 0
    delegations: int = 0
    tokens_at_reply: int = 0
    recoveries: int = 0
    answered: bool = False
    """The model's last reply made no calls, so the turn can end."""
    filtered: bool = False
    """The last reply was a refusal without words, as when a vendor's filter blocks the prompt."""
    suppressed: bool = False
    """A tool asked that the model's text in this turn be hidden."""
    stopping: bool = False
    refusal: r.Failure | None = None
    """A policy has ruled that the turn must fail."""

    @property
    def messages(self) -> tuple[r.Input, ...]:
        """The user's messages that the turn answers. A retry's own input is not one: it has no content."""
        return (*self.retried, *self.inputs[1:]) if self.retried else self.inputs

    def is_approved(self, call: Call) -> bool:
        """Whether this is the call that an approver allowed, and for which the turn was started."""
        approved = self.inputs[0].call
        return approved is not None and approved.call_id == call.id

    @property
    def context(self) -> object:
        """The context of the turn's latest message that has one."""
        return next((m.context for m in reversed(self.messages) if m.context is not None), None)

    @property
    def allow_lists(self) -> tuple[tuple[str, ...], ...]:
        """The lists of tools to which the turn's messages have narrowed it."""
        return tuple(patterns for message in self.inputs for patterns in message.allow_lists)

    @property
    def client_tools(self) -> tuple[ToolSpec, ...]:
        """The tools that came with the turn's latest message."""
        return self.messages[-1].client_tools

    @property
    def parked(self) -> list[r.Parked]:
        return [call.parked for call in self.calls if call.parked]

    @property
    def asked(self) -> list[r.Parked]:
        """The calls that wait for the user, or for their client."""
        return [parked for parked in self.parked if not parked.child_spec]

    @property
    def children(self) -> list[r.Child]:
        return [parked.child_spec.child for parked in self.parked if parked.child_spec]


class FailedTurn(Value, frozen=True):
    """What a retry goes on from."""

    turn: TurnState
    history: tuple[Message, ...]
    """The history as the turn left it, with all its attachments."""


class State(r.Snapshot, frozen=True):
    """All that follows from a session's log."""

    length: int = 0
    """How many records the log holds."""
    updated_at: float = 0
    history: tuple[Message, ...] = ()
    turn: TurnState | None = None
    failed: FailedTurn | None = None
    """The last turn, if it failed and no other has started since."""
    queue: tuple[r.Input, ...] = ()
    claim: r.Claimed | None = None
    reserved: int = 0
    """Clients may have seen a draft at any index below this one."""
    outbox: tuple[OutboxItem, ...] = ()
    erased: bool = False

    def notes_for(self, plugin: str) -> dict[str, JsonObject]:
        """The notes as a plugin reads them: under each name its own, or else the latest of anyone's."""
        return self.notes | self.notes_by.get(plugin, {})

    def held_by(self, claim: int) -> bool:
        return self.claim is not None and self.claim.number == claim

    @property
    def is_waiting(self) -> bool:
        """Nothing will happen until a person or a child acts, or their time runs out."""
        is_owing = any(not isinstance(item, r.Emitted) for item in self.outbox)
        return self.claim is None and not is_owing and self.turn is not None and bool(self.turn.parked)

    @property
    def is_scratch(self) -> bool:
        return self.parent.is_scratch if self.parent else self.keep_seconds is not None

    @property
    def queued_messages(self) -> list[r.Input]:
        """The queue without its notices and posts."""
        return [each for each in self.queue if not each.is_notice and not each.author]


def fold(state: State, records: Iterable[r.Record]) -> State:
    """The state after these records."""
    for record in records:
        state = apply(state, record)
    return state


def apply(state: State, record: r.Record) -> State:
    updated_at = state.updated_at if type(record) is r.Viewed else record.at
    return replace(_change(state, record), length=state.length + 1, updated_at=updated_at)


def _change(state: State, record: r.Record) -> State:
    match record:
        case r.Claimed():
            return _claim(state, record)
        case r.Released(at):
            return replace(state, claim=None, turn=state.turn and replace(state.turn, released_at=at))
        case r.Started(at, index, message):
            state = replace(state, turn=_new_turn(state, at, index, message), failed=None, last_started=index)
            return _add_input(
                state if state.entry_count else replace(state, agent=message.agent), index, message
            )
        case r.Retried():
            return _retry(state, record)
        case r.Notified():
            return _notify(state, record)
        case r.Posted(_, index, post):
            return _post(state, index, post)
        case r.Held():
            return replace(state, hold=record)
        case r.HandedBack():
            return replace(state, hold=None)
        case r.Reviewed():
            pending = tuple(each for each in state.referrals if each.call_id != record.call_id)
            return replace(_amend(state, record.index), referrals=pending)
        case r.Noted(_, _, name, data, _, usage, by):
            notes_by = state.notes_by | {by: state.notes_by.get(by, {}) | {name: data}}
            turn = state.turn and replace(state.turn, usage=state.turn.usage + usage)
            return replace(state, notes=state.notes | {name: data}, notes_by=notes_by, turn=turn)
        case r.Emitted():
            return replace(state, outbox=(*state.outbox, record))
        case r.Forked(_, performed):
            return replace(state, performed=(*state.performed, *performed)[-PERFORMED_KEPT:])
        case r.Finished():
            return _finish(state, record)
        case r.Queued(_, message):
            return replace(state, queue=(*state.queue, message))
        case r.Shown(_, lines):
            return replace(state, entry_count=max(state.entry_count, *(line.index + 1 for line in lines)))
        case r.Created(at, _, keep_seconds, parent):
            state = replace(state, created_at=at, keep_seconds=keep_seconds, parent=parent)
            return replace(state, performed=parent.performed, metadata=parent.metadata) if parent else state
        case r.Delivered():
            return replace(state, outbox=state.outbox[1:])
        case r.Seeded(_, messages):
            return replace(state, history=messages, message_count=len(messages))
        case r.Renamed(_, title):
            return replace(state, title=title)
        case r.MetadataSet(_, metadata):
            return replace(state, metadata=metadata)
        case r.Erased():
            return State(created_at=state.created_at, erased=True)
        case r.Checkpoint(_, snapshot):
            kept = snapshot.message_count - snapshot.marks[0][1]
            return replace(state, **asdict(snapshot), history=state.history[-kept:] if kept else ())
    return _change_turn(state, state.turn, record) if state.turn else state


def _change_turn(state: State, turn: TurnState, record: r.Record) -> State:
    match record:
        case r.Replied():
            return _reply(state, turn, record)
        case (
            r.Parked()
            | r.TabClaimed()
            | r.Decided()
            | r.Answered()
            | r.Referred()
            | r.ToolStarted()
            | r.ToolFinished()
        ):
            return _change_call(_amend(state, record.index), turn, record)
        case r.Reserved(_, slots):
            return replace(state, reserved=max(state.reserved, slots))
        case r.Judged(fails_turn=True):
            refusal = r.Failure("FORBIDDEN", record.reason or "A rule forbids what was asked.")
            return replace(state, turn=replace(turn, refusal=refusal))
        case r.StopAsked():
            return replace(state, turn=replace(turn, stopping=True))
        case r.Authorized(_, credentials_id, scopes):
            scopes = tuple(dict.fromkeys((*scopes, *turn.inputs[0].granted)))
            return replace(state, turn=replace(turn, credentials_id=credentials_id, scopes=scopes))
        case r.Joined(_, index, message):
            turn = replace(
                turn,
                inputs=(*turn.inputs, message),
                unscreened=(*turn.unscreened, message),
                # A message that joins must not get more done than its own scopes allow.
                scopes=tuple(scope for scope in turn.scopes if scope in message.scopes),
                answered=False,
                suppressed=False,
                text_blanks=(),
                rounds=0,
            )
            return _add_input(replace(state, turn=turn), index, message)
        case r.Screened(_, message_id, content):
            if content is not None:
                state = _rewrite_input(state, turn, message_id, content)
            return replace(state, turn=replace(turn, unscreened=turn.unscreened[1:]))
    return state


def _rewrite_input(state: State, turn: TurnState, message_id: str, content: str) -> State:
    rewritten = {each.id: _user_message(each, content) for each in turn.messages if each.id == message_id}
    history = (
        rewritten.get(each.id, each) if isinstance(each, UserMessage) else each for each in state.history
    )
    return replace(state, history=tuple(history))


def _user_message(message: r.Input, content: str) -> UserMessage:
    """A message as the model reads it, given its own text or what an input hook made of that."""
    if content == WITHHELD:
        return UserMessage(content, message.id)
    content = content or ONLY_FILES
    if message.schedule and not message.is_verbatim:
        content = f"[The schedule {message.schedule} sent this. The user may be away.]\n{content}"
    return UserMessage(content, message.id, message.attachments)


def _new_turn(state: State, at: float, index: int, message: r.Input) -> TurnState:
    return TurnState(
        id=message.turn_id,
        position=state.length,
        index=index,
        clock_started=at,
        inputs=(message,),
        unscreened=(message,),
        credentials_id=message.turn_id,
        scopes=message.scopes,
    )


def _retry(state: State, retry: r.Retried) -> State:
    turn, history = _new_turn(state, retry.at, retry.index, retry.input), state.history
    turn = replace(turn, unscreened=(retry.input, *retry.unscreened), performed=retry.performed)
    if failed := state.failed:  # It is unknown only if the load began between the failure and an old retry.
        turn = replace(turn, retried=failed.turn.messages, suppressed=failed.turn.suppressed)
        history = failed.history
    if retry.drops_reply:
        state, history = replace(state, message_count=state.message_count - 1), history[:-1]
    return replace(state, turn=turn, history=history, failed=None)


def _notify(state: State, notified: r.Notified) -> State:
    """Start a notice's turn. To the model, an approved call looks as if it had just made that call again."""
    notice = notified.input
    turn = _new_turn(state, notified.at, notified.index, notice)
    state = _add_to_history(_dequeue(state, notice), UserMessage(notice.content, FOLLOW_UP))
    if approved := notice.call:
        request = ToolCall(approved.tool_name, approved.arguments, f"call_{notice.turn_id[:24]}")
        call = Call(approved.call_id, approved.index, 1, request, approved.arguments, "approved")
        turn = replace(turn, calls=(call,), call_count=1, performed=(call.fingerprint,))
        state = _add_to_history(state, AssistantMessage((request,)))
    return replace(state, turn=turn, failed=None)


def _post(state: State, index: int, post: r.Input) -> State:
    """The model reads a post in the assistant's role, which no user can forge, after its author's name."""
    credit = UserMessage(f"[{post.author} wrote the next message to the user. You did not.]", FOLLOW_UP)
    state = _add_to_history(_add_to_history(state, credit), AssistantMessage((Text(post.content),)))
    return replace(
        _dequeue(state, post),
        entry_count=index + 1,
        preview=state.preview or one_line(post.content, LABEL_CHARS),
        post_ids=(*state.post_ids, post.id)[-ENDINGS_KEPT:],
        failed=None,
    )


def _amend(state: State, index: int) -> State:
    """If the record that is being applied changes an entry of an earlier turn, remember its position."""
    if index >= state.last_started:
        return state
    positions = (*state.amendments.get(index, ()), state.length)
    return replace(state, amendments=state.amendments | {index: positions})


def _dequeue(state: State, taken: r.Input) -> State:
    return replace(state, queue=tuple(waiting for waiting in state.queue if waiting.id != taken.id))


def _claim(state: State, claim: r.Claimed) -> State:
    turn, reserved = state.turn, state.reserved
    if turn and not state.held_by(claim.number):
        if not turn.calls and not turn.suppressed:
            # The last runner may have shown a first draft, for which it needed no reservation.
            reserved = max(reserved, state.entry_count + 1)
        turn = replace(
            turn,
            recoveries=turn.recoveries + (state.claim is not None),
            clock_started=turn.clock_started + max(claim.at - (turn.released_at or state.updated_at), 0),
            released_at=None,
        )
    return replace(state, claim=claim, claim_count=claim.number, turn=turn, reserved=reserved)


def _add_input(state: State, index: int, message: r.Input) -> State:
    label = message.content or ", ".join(file.name for file in message.attachments)
    preview = state.preview or one_line(label, LABEL_CHARS)
    state = replace(_dequeue(state, message), entry_count=index + 1, preview=preview)
    return state if message.is_answer else _add_to_history(state, _user_message(message, message.content))


def _add_to_history(state: State, message: Message) -> State:
    return replace(state, history=(*state.history, message), message_count=state.message_count + 1)


def _reply(state: State, turn: TurnState, reply: r.Replied) -> State:
    texts, requests = layout(reply)
    calls = tuple(
        Call(call_id(reply.turn_id, index), index, number, request, request.arguments)
        for number, (index, request) in enumerate(requests, turn.call_count + 1)
    )
    said_something = calls or any(line.role == "assistant" for line in texts)
    turn = replace(
        turn,
        calls=calls,
        reply_index=reply.index,
        answered_by=(reply.provider, reply.model, reply.prompt_version),
        text_blanks=(*turn.text_blanks, *(replace(line, content="") for line in texts if not reply.hidden)),
        unscreened=(),
        usage=turn.usage + reply.usage,
        tokens_at_reply=turn.usage.total_tokens + reply.usage.total_tokens,
        rounds=turn.rounds + bool(calls),
        call_count=turn.call_count + len(calls),
        answered=not calls,
        filtered=reply.reason == "refusal" and not said_something,
    )
    state = replace(state, turn=turn, entry_count=reply.index + len(texts) + len(calls))
    return _add_to_history(state, AssistantMessage(reply.parts)) if said_something else state


def _change_call(state: State, turn: TurnState, record: r.CallChange) -> State:
    call = next(call for call in turn.calls if call.id == record.call_id)
    match record:
        case r.Parked():
            call = replace(call, status="parked", parked=record, arguments=record.arguments)
            if record.child_spec:
                state = replace(state, outbox=(*state.outbox, StartChild(call.index, record.child_spec)))
                turn = replace(turn, delegations=turn.delegations + 1)
        case r.TabClaimed() if call.parked:
            call = replace(call, parked=replace(call.parked, tab=record.tab))
        case r.Decided(verdict="deny"):
            return state  # Its result is the next record.
        case r.Decided():
            approved = (call.fingerprint, *(call.parked.repeats if call.parked else ()))
            call = replace(call, status="approved", parked=None)
            turn = replace(turn, performed=_without(turn.performed, approved))
            state = replace(
                state,
                interrupted=_without(state.interrupted, approved),
                performed=_without(state.performed, approved),
            )
            if record.verdict == "allow_and_remember" and call.request.name not in state.allowed:
                state = replace(state, allowed=(*state.allowed, call.request.name))
        case r.Answered() if call.parked and call.parked.question:
            kept = call.parked.question.state
            call = replace(call, status="approved", parked=None, question_state=kept, answer=record.answer)
        case r.Referred():
            call = replace(
                call, status="finished", output=ToolOutput(call.request.id, record.tool_name, PENDING)
            )
            state = replace(state, referrals=(*state.referrals, record))
        case r.ToolStarted():
            call = replace(call, status="started", arguments=record.arguments)
        case r.ToolFinished():
            if record.child:
                turn = replace(turn, usage=turn.usage + record.usage)
            elif call.parked and call.parked.child_spec:
                state = replace(state, outbox=(*state.outbox, StopChild(call.index, call.parked.child_spec)))
            output = ToolOutput(
                call.request.id, call.request.name, record.content, record.status != "done", record.images
            )
            call = replace(call, status="finished", parked=None, output=output)
            if record.suppress:
                turn = replace(turn, suppressed=True, text_blanks=())
            if record.status == "interrupted":
                state = replace(state, interrupted=(*state.interrupted, call.fingerprint)[-INTERRUPTED_KEPT:])
    calls = tuple(call if other.id == call.id else other for other in turn.calls)
    outputs = tuple(call.output for call in calls if call.output)
    if len(outputs) < len(calls):
        return replace(state, turn=replace(turn, calls=calls))
    return _add_to_history(replace(state, turn=replace(turn, calls=())), ToolMessage(outputs))


def _without(fingerprints: tuple[str, ...], removed: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(each for each in fingerprints if each not in removed)


def _finish(state: State, end: r.Finished) -> State:
    """Ends the running turn, or a message that never left the queue."""
    running = state.turn if state.turn and state.turn.id == end.turn_id else None
    position = running.position if running else state.length
    retried = tuple(message.id for message in running.retried) if running else ()
    endings = (
        r.Ending(id, end.turn_id, end.status, position, end.usage, end.failure, retried)
        for id in end.message_ids
    )
    if running and state.parent:
        answer = next((m.text for m in reversed(state.history) if isinstance(m, AssistantMessage)), "")
        state = replace(
            state, outbox=(*state.outbox, report_of(state.parent, running.inputs[0], end, answer))
        )
    history = state.history
    if running and end.failure and end.failure.code == "UPSTREAM_ERROR":
        # The vendor may have refused a damaged file, which must not fail every later turn too.
        if running.usage.total_tokens:
            suspects = {id(file) for file in attached(history[-1:]) if isinstance(history[-1], ToolMessage)}
        else:
            suspects = {id(file) for message in running.messages for file in message.attachments}
        history = with_files(history, lambda file: None if id(file) in suspects else file)
    if running and (running.filtered or (end.failure and end.failure.filtered)):
        history = without_unanswered(history)
    return replace(
        state,
        history=history,
        turn=None if running else state.turn,
        failed=FailedTurn(running, state.history) if running and end.status == "failed" else state.failed,
        queue=tuple(waiting for waiting in state.queue if waiting.id not in end.message_ids),
        endings=(*state.endings, *endings)[-ENDINGS_KEPT:],
    )
