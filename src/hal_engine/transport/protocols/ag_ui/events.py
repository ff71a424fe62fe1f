"""Encodes an answer as AG-UI events."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

import msgspec
from ag_ui import core as ag
from ag_ui.encoder import EventEncoder

from hal_engine.core.entries import Wire
from hal_engine.core.messages import Usage
from hal_engine.core.text import JsonObject
from hal_engine.transport.protocols import parts as p
from hal_engine.transport.protocols.thread import StreamPosition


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

    `history` holds the client's own messages up to its newest user message, and `answer` holds those after
    it. They are only ever handed back to the client, because a snapshot must list every message that is to
    stay.
    """

    def __init__(
        self,
        body: ag.RunAgentInput,
        position: StreamPosition,
        history: Sequence[ag.Message],
        answer: Sequence[ag.Message],
    ) -> None:
        self._thread_id, self._run_id, self._position = body.thread_id, body.run_id, position
        self._history, self._answer = history, answer
        self._thoughts = {message.id for message in answer if message.role == "reasoning"}

    def opening(self) -> bytes:
        """Encode the start of the run. If the answer is sent from its start, clear the client's copy."""
        started = ag.RunStartedEvent(
            thread_id=self._thread_id,
            run_id=self._run_id,
            protocol_version=ag.PROTOCOL_VERSION,
            metadata={"sessionId": self._position.session_id},
        )
        starts_over = self._answer and not self._position.seen
        return _encode([started, self._snapshot(())] if starts_over else [started])

    def encode(self, change: p.Change) -> bytes:
        return _encode(self._events(change))

    def _events(self, change: p.Change) -> Iterator[ag.BaseEvent]:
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
                id = entry.tool_call_id
                yield ag.ToolCallStartEvent(
                    tool_call_id=id, tool_call_name=entry.tool_name, parent_message_id=self._id(call)
                )
                yield ag.ToolCallArgsEvent(tool_call_id=id, delta=_json(entry.tool_input))
                yield ag.ToolCallEndEvent(tool_call_id=id)
            case p.Closed(p.Call() as call):
                result = self._result(call)
                yield ag.ToolCallResultEvent(
                    message_id=result.id,
                    tool_call_id=result.tool_call_id,
                    content=result.content,
                    role="tool",
                )
            case p.Replaced(parts):
                yield self._snapshot(parts)
            case p.SideEvent(name, data):
                yield ag.CustomEvent(name=name, value=data)
            case p.Ended():
                yield self._end(change)

    def _id(self, part: p.Part) -> str:
        """Return a part's message id.

        A client appends to a message whose id it knows, so the id also holds the role of a draft.
        """
        role = part.role if isinstance(part, p.Text) else "call"
        return f"{self._position.receipt.turn_id}-{part.index}-{role}"

    def _result(self, call: p.Call) -> ag.ToolMessage:
        id = call.entry.tool_call_id
        return ag.ToolMessage(id=f"{id}-result", tool_call_id=id, content=_json({"status": call.outcome}))

    def _snapshot(self, parts: Sequence[p.Part]) -> ag.MessagesSnapshotEvent:
        """Return the event that replaces the client's messages with its history and `parts`."""
        messages = [*self._history, *(message for part in parts for message in self._messages(part))]
        if not any(message.role == "reasoning" for message in messages):
            # A client keeps its own reasoning unless the snapshot has some.
            messages += [ag.ReasoningMessage(id=id, content="") for id in sorted(self._thoughts)]
        return ag.MessagesSnapshotEvent(messages=messages)

    def _messages(self, part: p.Part) -> Iterator[ag.Message]:
        if isinstance(part, p.Call):
            function = ag.FunctionCall(name=part.entry.tool_name, arguments=_json(part.entry.tool_input))
            call = ag.ToolCall(id=part.entry.tool_call_id, function=function)
            yield ag.AssistantMessage(id=self._id(part), tool_calls=[call])
            if part.outcome:
                yield self._result(part)
        elif part.role == "thinking":
            yield ag.ReasoningMessage(id=self._id(part), content=part.content)
        else:
            yield ag.AssistantMessage(id=self._id(part), content=part.content)

    def _end(self, end: p.Ended) -> ag.BaseEvent:
        usage = None if end.waits else [_usage(end.usage)]  # A turn's tokens count once, in its last run.
        if end.failure:
            return ag.RunErrorEvent(message=end.failure.message, code=end.failure.code, usage=usage)
        outcome: ag.RunFinishedOutcome
        if end.waits:
            outcome = ag.RunFinishedInterruptOutcome(interrupts=[*map(_interrupt, end.waits)])
        elif end.status == "stopped":
            outcome = ag.RunFinishedCancelledOutcome()
        else:
            outcome = ag.RunFinishedSuccessOutcome()
        return ag.RunFinishedEvent(
            thread_id=self._thread_id, run_id=self._run_id, outcome=outcome, usage=usage
        )


def _interrupt(wait: p.Wait) -> ag.Interrupt:
    """Describe a call that waits for a person as an AG-UI interrupt."""
    id, call, frame, delegated = wait
    is_question = frame.question is not None
    details: JsonObject = (
        {"options": frame.options, "multiple": frame.multiple}
        if is_question
        else {"toolInput": frame.tool_input}
    )
    if delegated:
        details |= {"agent": delegated.agent, "toolName": call.tool_name}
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


def _json(value: JsonObject) -> str:
    return msgspec.json.encode(value).decode()


def _encode(events: Iterable[ag.BaseEvent]) -> bytes:
    return "".join(map(EventEncoder().encode, events)).encode()
