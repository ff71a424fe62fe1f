"""Encodes an answer as the chunks of a UI message stream."""

from collections.abc import Collection, Iterator, Sequence

from hal_engine.core.entries import ToolEntry
from hal_engine.core.errors import HalError
from hal_engine.core.text import JsonObject
from hal_engine.transport.http.event_stream import DONE, event
from hal_engine.transport.protocols import history as h
from hal_engine.transport.protocols import parts as p
from hal_engine.transport.protocols.thread import StreamPosition

LATEST_VERSION = 7
_ERROR_TEXTS = {
    "failed": "The tool failed.",
    "interrupted": "The tool was interrupted.",
    "denied": "The call was denied.",
}


class Encoder:
    """Encodes one stream for a major version of the SDK, whose client throws on a chunk that it lacks.

    Version 6 cannot take text back or be told of a denial, and version 5 also has no approvals. `refused`
    has the ids of the calls that the user has just denied, which the client already shows so.
    """

    def __init__(self, version: int, refused: Collection[str] = ()) -> None:
        self._version, self._refused = version, refused

    def opening(self, position: StreamPosition, *, continues: bool) -> bytes:
        """Encode the start of the stream.

        With `continues`, it adds to the message that the client already shows. A whole answer is one step,
        so that `reset-step` can take back any of it.
        """
        start = {"type": "start", "messageMetadata": {"sessionId": position.session_id}}
        if continues:
            return event(start) + (b"" if position.seen else event({"type": "reset-step"}))
        id = h.answer_id(position.receipt.turn_id, position.receipt.message_id)
        return event({**start, "messageId": id}) + event({"type": "start-step"})

    def encode(self, change: p.Change | h.Missed) -> bytes:
        return b"".join(map(event, self._chunks(change))) + (DONE if isinstance(change, p.Ended) else b"")

    def _chunks(self, change: p.Change | h.Missed) -> Iterator[JsonObject]:
        match change:
            case p.Opened(p.Text() as text):
                yield _text(text, "start")
            case p.Extended(text, delta):
                yield _text(text, "delta") | {"delta": delta}
            case p.Closed(p.Text() as text):
                yield _text(text, "end")
            case p.Opened(p.Call(_, entry)):
                yield _input(entry, entry.tool_input)
            case p.Closed(p.Call() as call):
                yield from self._result(call)
            case p.Replaced(parts) if self._version >= 7:
                yield {"type": "reset-step"}
                yield from self._replay(parts)
            case p.CallUpdate(id, status, review, output):
                details = {"toolCallId": id, "status": status, "review": review, "output": output}
                data = {name: value for name, value in details.items() if value is not None}
                yield {"type": "data-review", "data": data, "transient": True}
            case p.SideEvent(name, data):
                yield {"type": f"data-{name}", "data": data, "transient": True}
            case h.Missed():
                yield from self._missed(change)
            case p.Ended():
                yield from self._end(change)

    def _replay(self, parts: Sequence[p.Part]) -> Iterator[JsonObject]:
        """Yield the chunks that build these parts from nothing."""
        for part in parts:
            yield from self._chunks(p.Opened(part))
            if isinstance(part, p.Text):
                yield from self._chunks(p.Extended(part, part.content))
            if isinstance(part, p.Text) or part.has_result:
                yield from self._chunks(p.Closed(part))

    def _missed(self, missed: h.Missed) -> Iterator[JsonObject]:
        """A stream writes only one message, so what the client missed is a step before the answer."""
        for update in missed.updates:
            yield from self._chunks(update)
        for item in missed.items:
            if isinstance(item, h.Answer):
                yield from self._replay(item.parts)
            elif isinstance(item, h.Post):
                start, *rest = self._replay([p.Text(item.index, "assistant", [item.entry.content])])
                yield from (start | {"providerMetadata": {"hal": {"author": item.entry.author}}}, *rest)
            else:
                yield {"type": "data-user", "data": {"text": item.entry.content}}
        if missed.items:
            yield from ({"type": "finish-step"}, {"type": "start-step"})

    def _result(self, call: p.Call) -> Iterator[JsonObject]:
        id, status = call.entry.tool_call_id, call.status
        # A client sends the result of a call that it ran again and again, until the call has this mark.
        settled = {"toolCallId": id, "providerExecuted": True}
        if review := call.entry.review:
            yield _input(call.entry, call.entry.tool_input) | {
                "providerMetadata": {"hal": {"review": review}}
            }
        if status == "denied" and self._version >= 7 and not p.WaitId.of_browser_call(id):
            # A denied part must hold a refused approval, even if a policy or the clock refused it.
            yield {"type": "tool-approval-request", "toolCallId": id, "approvalId": id}
            yield {"type": "tool-approval-response", "approvalId": id, "approved": False}
            yield {"type": "tool-output-denied", "toolCallId": id}
        elif status == "denied" and id in self._refused:
            yield {"type": "tool-output-denied", "toolCallId": id}
        elif text := error_text(call):
            yield {"type": "tool-output-error", **settled, "errorText": text}
        else:
            yield {"type": "tool-output-available", **settled, "output": output_of(call)}

    def _wait(self, wait: p.Wait) -> Iterator[JsonObject]:
        id, call, frame, delegated, is_deferred = wait
        if wait.is_for_browser:
            yield _input(call, frame.tool_input or {}) | {"toolCallId": id, "providerExecuted": False}
            return
        if self._version < 6:
            yield wait_as_data(wait)
            return
        if delegated:
            # The SDK sends responses by itself only when every other call has an output.
            parent_id, output = delegated.parent_call.tool_call_id, {"status": "waiting"}
            yield {"type": "tool-output-available", "toolCallId": parent_id, "output": output}
            yield _input(call, call.tool_input) | {"title": f"{delegated.agent}: {call.tool_name}"}
        elif is_deferred:
            yield _input(call, call.tool_input)
        request: JsonObject = {
            "type": "tool-approval-request",
            "toolCallId": call.tool_call_id,
            "approvalId": id,
        }
        if question := question_of(wait):
            request |= {"reason": frame.question, "approvalDescriptor": question}
        elif frame.tool_input is not None and frame.tool_input != call.tool_input:
            yield _input(call, frame.tool_input)
        yield request | ({"reason": frame.reason} if frame.reason else {})

    def _end(self, end: p.Ended) -> Iterator[JsonObject]:
        """Yield the chunks that end a stream: a request for each call that waits, and then the status."""
        for wait in end.waits:
            yield from self._wait(wait)
        yield {"type": "finish-step"}
        metadata = {"status": end.status, "usage": end.usage} | (
            {"heldBy": end.held_by} if end.held_by else {}
        )
        yield {"type": "message-metadata", "messageMetadata": metadata}
        if end.failure:
            yield {"type": "error", "errorText": end.failure.message}
        elif end.status == "stopped":
            yield {"type": "abort"}
        elif end.waits:
            yield {"type": "finish", "finishReason": "tool-calls"}
        else:
            yield {"type": "finish", "finishReason": "length" if end.truncated else "stop"}


def error_ending(error: HalError) -> bytes:
    return event({"type": "error", "errorText": error.message}) + DONE


def error_text(call: p.Call) -> str | None:
    """Return what the client shows for a call that did not succeed. The tool's result stays on the server."""
    if call.status == "failed" and isinstance(call.entry.data, str) and call.entry.data:
        return call.entry.data
    return _ERROR_TEXTS.get(call.status)


def output_of(call: p.Call) -> object:
    return {"status": call.status} if call.entry.data is None else call.entry.data


def question_of(wait: p.Wait) -> JsonObject | None:
    """Return the descriptor of an approval that stands for a question, or None for a real approval."""
    frame = wait.frame
    if frame.question is None:
        return None
    return {"question": frame.question, "options": frame.options, "multiple": frame.multiple}


def wait_as_data(wait: p.Wait) -> JsonObject:
    """Describe a wait for version 5, which has no approvals. The result is both a chunk and a part."""
    return {"type": "data-wait", "id": wait.call.tool_call_id, "data": wait.frame}


def _text(text: p.Text, stage: str) -> JsonObject:
    return {"type": f"{'reasoning' if text.role == 'thinking' else 'text'}-{stage}", "id": str(text.index)}


def _input(call: ToolEntry, arguments: JsonObject) -> JsonObject:
    """Return the chunk that announces a call. `providerExecuted` keeps the client from running the tool."""
    return {
        "type": "tool-input-available",
        "toolCallId": call.tool_call_id,
        "toolName": call.tool_name,
        "input": arguments,
        "providerExecuted": True,
    }
