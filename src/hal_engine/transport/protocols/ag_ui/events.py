"""Encodes an answer as AG-UI events."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

import msgspec
from ag_ui import core as ag
from ag_ui.encoder import EventEncoder

from hal_engine.core.entries import Wire
from hal_engine.core.messages import Usage
from hal_engine.core.text import JsonObject
from hal_engine.transport.protocols import history as h
from hal_engine.transport.protocols import parts as p
from hal_engine.transport.protocols.ag_ui.messages import (
    json_text,
    messages_of,
    part_id,
    part_messages,
    result_of,
)


class Approval(Wire, frozen=True):
    """Whether the call may run. With `remember`, so may its tool for the rest of the thread."""

    approved: bool
    reason: str = ""
    remember: bool = False


class Reply(Wire, frozen=True):
    """The answer to a question. It may be a list if the question allows several choices."""

    answer: str | Annotated[list[str], msgspec.Meta(max_length=100)]


class Run:
    """Encodes the events of one AG-UI run.

    `history` holds the client's messages before the answer of the turn `turn_id`, and `answer` holds the
    rest. They are only ever handed back to the client, because a snapshot must list every message that is to
    stay.
    """

    def __init__(
        self,
        body: ag.RunAgentInput,
        session_id: str,
        turn_id: str,
        history: Sequence[ag.Message],
        answer: Sequence[ag.Message],
    ) -> None:
        self._thread_id, self._run_id = body.thread_id, body.run_id
        self._session_id, self._turn_id, self._history = session_id, turn_id, [*history]
        self._thoughts = {message.id for message in answer if message.role == "reasoning"}
        self._own_results = {
            message.tool_call_id
            for message in answer
            if isinstance(message, ag.ToolMessage) and p.WaitId.of_browser_call(message.tool_call_id)
        }
        """The ids of the calls that the client ran, and whose results it therefore has."""

    def opening(self, *, starts_over: bool) -> bytes:
        """Encode the start of the run. With `starts_over`, the client is left with only the history."""
        started = ag.RunStartedEvent(
            thread_id=self._thread_id,
            run_id=self._run_id,
            protocol_version=ag.PROTOCOL_VERSION,
            metadata={"sessionId": self._session_id} if self._session_id else None,
        )
        return _encode([started, self._snapshot(())] if starts_over else [started])

    def encode(self, change: p.Change | h.Missed) -> bytes:
        return _encode(self._events(change))

    def finish(self, waits: Sequence[p.Wait]) -> bytes:
        """Encode the end of a run that streamed no answer."""
        outcome = _interrupted(waits) if waits else ag.RunFinishedSuccessOutcome()
        return _encode([ag.RunFinishedEvent(thread_id=self._thread_id, run_id=self._run_id, outcome=outcome)])

    def _events(self, change: p.Change | h.Missed) -> Iterator[ag.BaseEvent]:
        match change:
            case p.Opened(p.Text(role="thinking") as text):
                id = self._id(text)
                self._thoughts.add(id)
                yield ag.ReasoningStartEvent(message_id=id)
                yield ag.ReasoningMessageStartEvent(message_id=id)
            case p.Extended(p.Text(role="thinking") as text, delta):
                yield ag.ReasoningMessageContentEvent(message_id=self._id(text), delta=delta)
            case p.Closed(p.Text(role="thinking") as text):
                yield ag.ReasoningMessageEndEvent(message_id=self._id(text))
                yield ag.ReasoningEndEvent(message_id=self._id(text))
            case p.Opened(p.Text() as text):
                yield ag.TextMessageStartEvent(message_id=self._id(text), role="assistant")
            case p.Extended(text, delta):
                yield ag.TextMessageContentEvent(message_id=self._id(text), delta=delta)
            case p.Closed(p.Text() as text):
                yield ag.TextMessageEndEvent(message_id=self._id(text))
            case p.Opened(p.Call(_, entry) as call):
                yield from _call_events(self._id(call), entry.tool_call_id, entry.tool_name, entry.tool_input)
            case p.Closed(p.Call() as call) if call.entry.tool_call_id not in self._own_results:
                yield _result_event(result_of(call))
            case p.CallUpdate():
                yield from map(_result_event, self._update_results([change]))
            case h.Missed():
                yield from self._missed(change)
            case p.Replaced(parts):
                yield self._snapshot(parts)
            case p.SideEvent(name, data):
                yield ag.CustomEvent(name=name, value=data)
            case p.Ended():
                for id, entry, frame, *_ in (wait for wait in change.waits if wait.is_for_browser):
                    message_id = self._id(p.Call(frame.index, entry))
                    yield from _call_events(message_id, id, entry.tool_name, frame.tool_input or {})
                yield self._end(change)

    def _id(self, part: p.Part) -> str:
        return part_id(self._turn_id, part)

    def _update_results(self, updates: Sequence[p.CallUpdate]) -> Iterator[ag.ToolMessage]:
        """Bring the results in the history up to date, and yield each one that has changed."""
        results = {result.id: result for result in map(result_of, updates)}
        for place, old in enumerate(self._history):
            if (result := results.get(old.id)) and result.content != old.content:
                result.metadata = result.metadata or old.metadata
                self._history[place] = result
                yield result

    def _missed(self, missed: h.Missed) -> Iterator[ag.BaseEvent]:
        """Put what the client has missed before its new message."""
        yield from map(_result_event, self._update_results(missed.updates))
        if missed.items:
            new_message = self._history.pop()
            self._history += (message for item in missed.items for message in messages_of(item))
            # A client adds a snapshot's new messages after its own, so its last one is removed and put back.
            yield self._snapshot(())
            self._history.append(new_message)
            yield self._snapshot(())

    def _snapshot(self, parts: Sequence[p.Part]) -> ag.MessagesSnapshotEvent:
        """Return the event that replaces the client's messages with its history and `parts`."""
        messages = [
            *self._history,
            *(message for part in parts for message in part_messages(self._turn_id, part)),
        ]
        if not any(message.role == "reasoning" for message in messages):
            # A client keeps its own reasoning unless the snapshot has some.
            messages += [ag.ReasoningMessage(id=id, content="") for id in sorted(self._thoughts)]
        return ag.MessagesSnapshotEvent(messages=messages)

    def _end(self, end: p.Ended) -> ag.BaseEvent:
        usage = None if end.waits else [_usage(end.usage)]  # A turn's tokens count once, in its last run.
        if end.failure:
            return ag.RunErrorEvent(message=end.failure.message, code=end.failure.code, usage=usage)
        outcome: ag.RunFinishedOutcome
        if pending := [wait.id for wait in end.waits if wait.is_for_browser]:
            outcome = ag.RunFinishedSuccessOutcome(pending_tool_call_ids=pending)
        elif end.waits:
            outcome = _interrupted(end.waits)
        elif end.status == "stopped":
            outcome = ag.RunFinishedCancelledOutcome()
        else:
            outcome = ag.RunFinishedSuccessOutcome()
        return ag.RunFinishedEvent(
            thread_id=self._thread_id,
            run_id=self._run_id,
            outcome=outcome,
            usage=usage,
            metadata={"heldBy": end.held_by} if end.held_by else None,
        )


def _call_events(message_id: str, id: str, name: str, arguments: JsonObject) -> Iterator[ag.BaseEvent]:
    yield ag.ToolCallStartEvent(tool_call_id=id, tool_call_name=name, parent_message_id=message_id)
    yield ag.ToolCallArgsEvent(tool_call_id=id, delta=json_text(arguments))
    yield ag.ToolCallEndEvent(tool_call_id=id)


def _result_event(result: ag.ToolMessage) -> ag.ToolCallResultEvent:
    return ag.ToolCallResultEvent(
        message_id=result.id,
        tool_call_id=result.tool_call_id,
        content=result.content,
        role="tool",
        metadata=result.metadata,
    )


def _interrupted(waits: Sequence[p.Wait]) -> ag.RunFinishedInterruptOutcome:
    return ag.RunFinishedInterruptOutcome(interrupts=[*map(_interrupt, waits)])


def _interrupt(wait: p.Wait) -> ag.Interrupt:
    """Describe a call that waits for a person as an AG-UI interrupt."""
    id, call, frame, delegated, is_deferred = wait
    is_question = frame.question is not None
    details: JsonObject = (
        {"options": frame.options, "multiple": frame.multiple}
        if is_question
        else {"toolInput": frame.tool_input}
    )
    if delegated:
        details |= {"agent": delegated.agent, "toolName": call.tool_name}
    elif is_deferred:
        details["toolName"] = call.tool_name
    (schema,) = msgspec.json.schema(Reply if is_question else Approval)["$defs"].values()
    return ag.Interrupt(
        id=id,
        reason="input_required" if is_question else "tool_call",
        message=frame.question if is_question else f"Allow {call.tool_name}? {frame.reason or ''}".strip(),
        tool_call_id=(delegated.parent_call if delegated else call).tool_call_id,
        response_schema=schema,
        expires_at=frame.expires_at,
        metadata=details,
    )


def _usage(usage: Usage) -> ag.TokenUsage:
    return ag.TokenUsage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        total_tokens=usage.total_tokens,
        reasoning_tokens=usage.reasoning_tokens,
        cached_input_tokens=usage.cached_tokens,
        cache_write_input_tokens=usage.cache_write_tokens,
    )


def _encode(events: Iterable[ag.BaseEvent]) -> bytes:
    return "".join(map(EventEncoder().encode, events)).encode()
