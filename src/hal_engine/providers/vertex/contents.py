"""Writes a conversation as Gemini's contents, with each signature on the part that carried it."""

import base64
from collections.abc import Iterator, Sequence

from hal_engine.core.messages import (
    AssistantMessage,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolOutput,
    UserMessage,
)
from hal_engine.core.text import JsonObject
from hal_engine.providers.wire.outgoing import echoed, plain_name

# Google's stand-in for the signature of a call that the model did not make itself.
_UNSIGNED = base64.b64encode(b"skip_thought_signature_validator").decode()


def function_name(name: str) -> str:
    name = plain_name(name)
    return name if name[0].isalpha() or name[0] == "_" else f"_{name}"


def contents(messages: Sequence[Message], vendor: str) -> list[JsonObject]:
    turns: list[JsonObject] = []
    calls: list[ToolCall] = []
    previous: Message | None = None
    for message in messages:
        if isinstance(message, AssistantMessage):
            calls = message.tool_calls
            role, parts = "model", _model_parts(message, vendor)
        elif isinstance(message, UserMessage):
            role, parts = "user", list(_user_parts(message))
        else:
            answered = zip(calls, message.outputs, strict=True)
            role, parts = "user", [_response(call, output, vendor) for call, output in answered]
        # Messages are merged by type and not by role, because Vertex refuses results that share a turn with
        # anything else.
        if type(message) is type(previous):
            turns[-1]["parts"] += parts
        else:
            turns.append({"role": role, "parts": parts})
        previous = message
    return turns


def _user_parts(message: UserMessage) -> Iterator[JsonObject]:
    for file in message.attachments:
        if file.media_type == "image/gif":
            # Sending it would fail this turn and every later one.
            yield {"text": f"[The attachment {file.name} is a GIF, which you cannot see.]"}
        else:
            # msgspec writes bytes as base64.
            yield {"inlineData": {"mimeType": file.media_type, "data": file.data}}
    if message.content or not message.attachments:
        yield {"text": message.content or " "}


def _model_parts(message: AssistantMessage, vendor: str) -> list[JsonObject]:
    parts: list[JsonObject] = []
    stand_in: str | None = _UNSIGNED
    for part in message.parts:
        echo = echoed(part, vendor)
        if isinstance(part, ToolCall):
            call: JsonObject = {"functionCall": _name_and_id(part, vendor) | {"args": part.arguments}}
            if signature := echo.get("signature", stand_in):
                call["thoughtSignature"] = signature
            parts.append(call)
            stand_in = None  # Only the first of parallel calls is signed.
        elif echo or (isinstance(part, Text) and part.text.strip()):
            parts += _text_parts(part, echo.get("signed", ()))
    return parts


def _text_parts(part: Text | Thinking, signed: Sequence[tuple[int, int, str]]) -> Iterator[JsonObject]:
    """Split a text where its signed pieces began and ended."""
    kind: JsonObject = {"thought": True} if isinstance(part, Thinking) else {}
    done = 0
    for start, end, signature in signed:
        if before := part.text[done:start]:
            yield kind | {"text": before}
        yield kind | {"text": part.text[start:end], "thoughtSignature": signature}
        done = end
    if rest := part.text[done:]:
        yield kind | {"text": rest}


def _response(call: ToolCall, output: ToolOutput, vendor: str) -> JsonObject:
    response = {"error" if output.is_error else "output": output.content}
    return {"functionResponse": _name_and_id(call, vendor) | {"response": response}}


def _name_and_id(call: ToolCall, vendor: str) -> JsonObject:
    """A call's name, and its id if this model gave it one. A model that gives no ids may refuse the field."""
    id = echoed(call, vendor).get("id")
    return {"name": function_name(call.name)} | ({"id": id} if id else {})
