"""Writes a request as the body of a chat completion."""

from collections.abc import Sequence
from itertools import groupby

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.messages import (
    AssistantMessage,
    Attachment,
    Thinking,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from hal_engine.core.provider import Request
from hal_engine.core.text import JsonObject
from hal_engine.providers.openai.body import (
    call_of,
    data_url,
    effort,
    function_of,
    is_openai,
    output_format,
    whole_body,
)
from hal_engine.providers.wire.outgoing import echoed, plain_id, tool_choice

_MAX_OPENAI_ID = 40


def chat_body(request: Request, settings: ProviderSettings, host: str, vendor: str) -> JsonObject:
    at_openai = is_openai(host)
    body: JsonObject = {
        "messages": _messages(request, vendor, at_openai),
        "stream_options": {"include_usage": True},
        # OpenAI's reasoning models refuse the old name, and many other servers know no other.
        "max_completion_tokens" if at_openai else "max_tokens": settings.max_tokens,
        "reasoning_effort": effort(settings),
    }
    if request.tools:
        body["tools"] = [{"type": "function", "function": function_of(tool)} for tool in request.tools]
        body["tool_choice"] = choice = tool_choice(request, settings.tool_choice)
        if choice not in (None, "auto", "none", "required"):
            body["tool_choice"] = {"type": "function", "function": {"name": choice}}
    if request.output_schema is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": output_format(request.output_schema)}
    return whole_body(body, request, settings, host)


def _messages(request: Request, vendor: str, at_openai: bool) -> list[JsonObject]:
    messages: list[JsonObject] = [{"role": "system", "content": request.system}] if request.system else []
    for _, run in groupby(request.messages, type):
        user_messages = []
        for message in run:
            if isinstance(message, AssistantMessage):
                messages.append(_assistant(message, vendor, at_openai))
            elif isinstance(message, ToolMessage):
                messages += (
                    {
                        "role": "tool",
                        "tool_call_id": _call_id(output.id, at_openai),
                        "content": output.content,
                    }
                    for output in message.outputs
                )
            else:
                user_messages.append(message)
        if user_messages:
            messages.append(_user(user_messages))
    return messages


def _user(adjacent: Sequence[UserMessage]) -> JsonObject:
    """Join adjacent user messages into one, because many open models refuse roles that do not alternate."""
    text = "\n\n".join(message.content for message in adjacent)
    if not (files := [_file(file) for message in adjacent for file in message.attachments]):
        return {"role": "user", "content": text}
    return {"role": "user", "content": [*files, {"type": "text", "text": text}] if text.strip() else files}


def _file(file: Attachment) -> JsonObject:
    if file.media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": data_url(file)}}
    return {"type": "file", "file": {"filename": file.name, "file_data": data_url(file)}}


def _assistant(message: AssistantMessage, vendor: str, at_openai: bool) -> JsonObject:
    result: JsonObject = {"role": "assistant", "content": message.text}
    for part in message.parts:
        echo = echoed(part, vendor)
        if isinstance(part, ToolCall):
            call = {"id": _call_id(part.id, at_openai), "type": "function", "function": call_of(part)}
            result.setdefault("tool_calls", []).append(call | echo)
        elif isinstance(part, Thinking):
            if field := echo.get("field"):
                result[field] = result.get(field, "") + part.text
            if details := echo.get("details"):
                result.setdefault("reasoning_details", []).extend(details)
    return result


def _call_id(id: str, at_openai: bool) -> str:
    # Some open models read their own ids, such as `functions.weather:0`, so those stay as they are.
    return plain_id(id, _MAX_OPENAI_ID) if at_openai else id
