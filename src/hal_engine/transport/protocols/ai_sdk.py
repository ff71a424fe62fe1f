"""Serves the Vercel AI SDK's protocol, the UI message stream."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from fastapi import Response

from hal_engine.core.entries import ToolEntry, Wire
from hal_engine.core.errors import HalError
from hal_engine.core.text import JsonObject
from hal_engine.transport.http.event_stream import DONE, event
from hal_engine.transport.http.request import Admitted
from hal_engine.transport.http.responses import error_response
from hal_engine.transport.protocols import parts as p
from hal_engine.transport.protocols.router import protocol_router
from hal_engine.transport.protocols.thread import NewMessage, StreamPosition, Thread, WaitResponse
from hal_engine.transport.protocols.uploads import from_data_url
from hal_engine.transport.requests import validate

_PROTOCOL = "ai-sdk"


class _Approval(Wire, frozen=True):
    """A request for approval on a tool part, with the user's response once there is one."""

    id: str
    approved: bool | None = None
    reason: str | None = None


class _Part(Wire, frozen=True):
    """One part of a UI message: text, a file or a tool call."""

    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    state: str | None = None
    tool_call_id: str = ""
    approval: _Approval | None = None


class _UiMessage(Wire, frozen=True):
    """A message as the SDK's client keeps it."""

    id: str
    role: str
    parts: list[_Part]

    def as_input(self, agent: str | None, context: object) -> NewMessage:
        files = [(part.filename or "", from_data_url(part.url)) for part in self.parts if part.type == "file"]
        text = "\n\n".join(part.text for part in self.parts if part.type == "text")
        return NewMessage(self.id, text, files, agent, context)

    def open_calls(self) -> list[str]:
        """Return the ids of the tool calls that the client shows without an outcome."""
        return [
            part.tool_call_id
            for part in self.parts
            if part.state in ("approval-requested", "approval-responded")
        ]

    def responses(self) -> list[WaitResponse]:
        """Return the user's responses to the approvals in this message."""
        return [
            WaitResponse(p.WaitId.parse(given.id), "allow" if given.approved else "deny", given.reason or "")
            for part in self.parts
            if part.state == "approval-responded" and (given := part.approval)
        ]


class _Submission(Wire, frozen=True):
    """The body that the SDK's client posts. Only its last message is read."""

    id: str
    messages: Annotated[list[JsonObject], msgspec.Meta(min_length=1)]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    agent: str | None = None
    context: Any = None


# A refusal is plain text, because the SDK uses the response's body as the message of its error.
router = protocol_router(_PROTOCOL, lambda error: error_response(error, error.message))


@router.post("")
async def submit(request: Admitted) -> Response:
    """Take a new message or responses to approvals, and stream the answer."""
    body = await request.body(_Submission)
    thread, last = Thread(request, _PROTOCOL, body.id), validate(body.messages[-1], _UiMessage)
    if last.role == "user":
        regenerate = body.trigger == "regenerate-message" or body.message_id == last.id
        return _stream(
            thread, await thread.send(last.as_input(body.agent, body.context), regenerate=regenerate)
        )
    if last.role == "assistant" and (responses := last.responses()):
        position = await thread.respond_to_waits(responses)
        return _stream(
            thread, position._replace(open_calls=last.open_calls() if position.seen else ()), continues=True
        )
    raise HalError("INVALID_MESSAGE", "The last message must be the user's, or respond to an approval.")


@router.get("/{id:path}/stream")
async def resume(id: str, request: Admitted) -> Response:
    """Stream the answer that is under way from its start, or respond with 204 if there is none."""
    thread = Thread(request, _PROTOCOL, id)
    position = await thread.running()
    return _stream(thread, position) if position else Response(status_code=204)


@router.post("/{id:path}/stop")
async def stop(id: str, request: Admitted) -> Response:
    return await Thread(request, _PROTOCOL, id).stop()


def _stream(thread: Thread, position: StreamPosition, *, continues: bool = False) -> Response:
    """Stream an answer.

    With `continues`, it adds to the message that the client already shows. A whole answer is one step, so
    that `reset-step` can take back any of it.
    """
    start = {"type": "start", "messageMetadata": {"sessionId": position.session_id}}
    if continues:
        opening = [start] if position.seen else [start, {"type": "reset-step"}]
    else:
        id = f"{position.receipt.turn_id}-{position.receipt.message_id}"
        opening = [{**start, "messageId": id}, {"type": "start-step"}]
    response = thread.stream(position, b"".join(map(event, opening)), _encode, _ending)
    response.headers["x-vercel-ai-ui-message-stream"] = "v1"
    return response


def _encode(change: p.Change) -> bytes:
    return b"".join(map(event, _chunks(change))) + (DONE if isinstance(change, p.Ended) else b"")


def _ending(error: HalError) -> bytes:
    return event({"type": "error", "errorText": error.message}) + DONE


def _chunks(change: p.Change) -> Iterator[JsonObject]:
    """Translate one change of the answer into the SDK's chunks."""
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
            yield from _outcome(call)
        case p.Replaced(parts):
            yield {"type": "reset-step"}
            for replayed in _replay(parts):
                yield from _chunks(replayed)
        case p.SideEvent(name, data):
            yield {"type": f"data-{name}", "data": data, "transient": True}
        case p.Ended():
            yield from _end(change)


def _replay(parts: Sequence[p.Part]) -> Iterator[p.Change]:
    """Yield the changes that build these parts from nothing."""
    for part in parts:
        yield p.Opened(part)
        if isinstance(part, p.Text):
            yield p.Extended(part, part.content)
        if isinstance(part, p.Text) or part.outcome:
            yield p.Closed(part)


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


def _outcome(call: p.Call) -> Iterator[JsonObject]:
    id = call.entry.tool_call_id
    if call.outcome == "done":
        yield {"type": "tool-output-available", "toolCallId": id, "output": {"status": "done"}}
    elif call.outcome == "denied":
        # A denied part must hold a refused approval, even if a policy or the clock refused it.
        yield {"type": "tool-approval-request", "toolCallId": id, "approvalId": id}
        yield {"type": "tool-approval-response", "approvalId": id, "approved": False}
        yield {"type": "tool-output-denied", "toolCallId": id}
    else:
        text = "The tool failed." if call.outcome == "failed" else "The tool was interrupted."
        yield {"type": "tool-output-error", "toolCallId": id, "errorText": text}


def _end(end: p.Ended) -> Iterator[JsonObject]:
    """Yield the chunks that end a stream: a request for each call that waits, and then the status."""
    for id, call, frame, delegated in end.waits:
        if delegated:
            # The SDK sends responses by itself only when every other call has an output.
            parent_id, output = delegated.parent_call.tool_call_id, {"status": "waiting"}
            yield {"type": "tool-output-available", "toolCallId": parent_id, "output": output}
            yield _input(call, call.tool_input) | {"title": f"{delegated.agent}: {call.tool_name}"}
        request: JsonObject = {
            "type": "tool-approval-request",
            "toolCallId": call.tool_call_id,
            "approvalId": id,
        }
        if frame.question is not None:
            question = {"question": frame.question, "options": frame.options, "multiple": frame.multiple}
            request |= {"reason": frame.question, "approvalDescriptor": question}
        elif frame.tool_input is not None and frame.tool_input != call.tool_input:
            yield _input(call, frame.tool_input)
        yield request | ({"reason": frame.reason} if frame.reason else {})
    yield {"type": "finish-step"}
    yield {"type": "message-metadata", "messageMetadata": {"status": end.status, "usage": end.usage}}
    if end.failure:
        yield {"type": "error", "errorText": end.failure.message}
    elif end.status == "stopped":
        yield {"type": "abort"}
    elif end.waits:
        yield {"type": "finish", "finishReason": "tool-calls"}
    else:
        yield {"type": "finish", "finishReason": "length" if end.truncated else "stop"}
