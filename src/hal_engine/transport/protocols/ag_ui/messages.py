"""Writes a chat's history as AG-UI messages, with the ids that its runs gave them."""

from base64 import b64encode
from collections.abc import Iterator

import msgspec
from ag_ui import core as ag

from hal_engine.core.messages import Attachment
from hal_engine.core.text import JsonObject
from hal_engine.transport.protocols import history as h
from hal_engine.transport.protocols import parts as p


def messages_of(item: h.Item) -> Iterator[ag.Message]:
    if isinstance(item, h.Answer):
        for part in item.parts:
            yield from part_messages(item.turn_id, part)
    elif isinstance(item, h.Post):
        yield ag.AssistantMessage(id=item.id, content=item.entry.content, name=item.entry.author)
    else:
        entry = item.entry
        files = [_file(file) for file in entry.attachments if file.data]
        omitted = msgspec.to_builtins([file for file in entry.attachments if not file.data])
        details = {"schedule": entry.schedule, "omittedFiles": omitted}
        yield ag.UserMessage(
            id=item.id,
            content=[ag.TextPart(text=entry.content), *files] if files else entry.content,
            metadata={name: value for name, value in details.items() if value} or None,
        )


def part_id(turn_id: str, part: p.Part) -> str:
    """Return a part's message id.

    A client appends to a message whose id it knows, so the id also holds the role of a draft.
    """
    return f"{turn_id}-{part.index}-{part.role if isinstance(part, p.Text) else 'call'}"


def part_messages(turn_id: str, part: p.Part) -> Iterator[ag.Message]:
    id = part_id(turn_id, part)
    if isinstance(part, p.Call):
        entry = part.entry
        function = ag.FunctionCall(name=entry.tool_name, arguments=json_text(entry.tool_input))
        yield ag.AssistantMessage(id=id, tool_calls=[ag.ToolCall(id=entry.tool_call_id, function=function)])
        if part.has_result:
            yield result_of(part)
    elif part.role == "thinking":
        yield ag.ReasoningMessage(id=id, content=part.content)
    else:
        yield ag.AssistantMessage(id=id, content=part.content)


def result_of(call: p.Call | p.CallUpdate) -> ag.ToolMessage:
    """Return a call's result. Its content is the call's data, or else its status."""
    if isinstance(call, p.Call):
        call = p.CallUpdate(call.entry.tool_call_id, call.status, call.entry.review, call.entry.data)
    metadata: JsonObject = {"review": msgspec.to_builtins(call.review)} if call.review else {}
    if call.data is None:
        content = json_text({"status": call.status})
    else:
        content = call.data if isinstance(call.data, str) else json_text(call.data)
        metadata["status"] = call.status
    return ag.ToolMessage(
        id=f"{call.call_id}-result", tool_call_id=call.call_id, content=content, metadata=metadata or None
    )


def json_text(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _file(file: Attachment) -> ag.DocumentPart | ag.ImagePart:
    source = ag.DataSource(value=b64encode(file.data).decode(), mime_type=file.media_type)
    return (
        ag.ImagePart(source=source)
        if file.media_type.startswith("image/")
        else ag.DocumentPart(source=source)
    )
