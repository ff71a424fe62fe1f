"""Writes a chat's history as UI messages, with the ids and the parts that its streams gave them."""

from base64 import b64encode
from collections.abc import Iterator

from hal_engine.core.messages import Attachment
from hal_engine.core.text import JsonObject
from hal_engine.transport.protocols import history as h
from hal_engine.transport.protocols import parts as p
from hal_engine.transport.protocols.ai_sdk.chunks import error_text, output_of, question_of, wait_as_data


def ui_message(item: h.Item, session_id: str, version: int) -> JsonObject:
    """Return a message for this major version of the SDK."""
    details: JsonObject
    if isinstance(item, h.Prompt):
        entry, role = item.entry, "user"
        parts = [
            *(_file(file) for file in entry.attachments if file.data),
            {"type": "text", "text": entry.content},
        ]
        omitted = [file for file in entry.attachments if not file.data]
        details = {"timestamp": entry.timestamp, "schedule": entry.schedule, "omittedFiles": omitted}
    elif isinstance(item, h.Post):
        author, role = {"author": item.entry.author}, "assistant"
        parts = [_text("text", item.entry.content) | {"providerMetadata": {"hal": author}}]
        details = {"timestamp": item.entry.timestamp, **author}
    else:
        parts, role = [*_answer_parts(item, version)], "assistant"
        error = item.failure and item.failure.message
        details = {"timestamp": item.timestamp, "status": item.status, "usage": item.usage, "error": error}
    metadata = {"sessionId": session_id} | {name: value for name, value in details.items() if value}
    return {"id": item.id, "role": role, "metadata": metadata, "parts": parts}


def _answer_parts(answer: h.Answer, version: int) -> Iterator[JsonObject]:
    waits = {wait.call.tool_call_id: wait for wait in answer.waits}
    yield {"type": "step-start"}
    for part in answer.parts:
        if isinstance(part, p.Text):
            yield _text("reasoning" if part.role == "thinking" else "text", part.content)
        else:
            wait = waits.get(part.entry.tool_call_id) if version >= 6 else None
            yield _call(part) | (_approval(wait) if wait else _result(part, version))
    if version < 6:
        yield from map(wait_as_data, answer.waits)


def _text(kind: str, text: str) -> JsonObject:
    return {"type": kind, "text": text, "state": "done"}


def _file(file: Attachment) -> JsonObject:
    url = f"data:{file.media_type};base64,{b64encode(file.data).decode()}"
    return {"type": "file", "mediaType": file.media_type, "filename": file.name, "url": url}


def _call(call: p.Call) -> JsonObject:
    entry = call.entry
    return {
        "type": f"tool-{entry.tool_name}",
        "toolCallId": entry.tool_call_id,
        "input": entry.tool_input,
        "providerExecuted": True,
    } | ({"callProviderMetadata": {"hal": {"review": entry.review}}} if entry.review else {})


def _result(call: p.Call, version: int) -> JsonObject:
    if not call.has_result:
        return {"state": "input-available"}
    if call.status == "denied" and version >= 6:
        return {"state": "output-denied", "approval": {"id": call.entry.tool_call_id, "approved": False}}
    if text := error_text(call):
        return {"state": "output-error", "errorText": text}
    return {"state": "output-available", "output": output_of(call)}


def _approval(wait: p.Wait) -> JsonObject:
    frame = wait.frame
    details = {
        "id": wait.id,
        "descriptor": question_of(wait),
        "requestReason": frame.question or frame.reason,
    }
    return {
        "state": "approval-requested",
        "input": wait.call.tool_input if frame.tool_input is None else frame.tool_input,
        "approval": {name: value for name, value in details.items() if value},
    }
