"""Writes a request as the body of a chat completion."""

import hashlib
from collections.abc import Mapping
from itertools import groupby

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.messages import (
    AssistantMessage,
    Attachment,
    Message,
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
    output_format,
    whole_body,
)
from hal_engine.providers.openai.breakpoints import BREAKPOINT, breakpoints, cache_options, takes_breakpoints
from hal_engine.providers.openai.quirks import Quirks
from hal_engine.providers.wire.outgoing import echoed, plain_id, tool_choice
from hal_engine.providers.wire.prefix import cache_marks, history_last

_MAX_OPENAI_ID = 40
_STAND_IN_SIGNATURE: JsonObject = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_CACHE_MARK: JsonObject = {"cache_control": {"type": "ephemeral"}}
_Marks = Mapping[int, JsonObject]
"""For a message's position, the fields that ask the vendor to cache up to its end."""


def chat_body(request: Request, settings: ProviderSettings, quirks: Quirks, vendor: str) -> JsonObject:
    # Claude caches only what is marked. OpenRouter passes marks on, and names its models like this.
    has_marks = settings.prompt_caching and settings.model.lstrip("~").startswith("anthropic/")
    has_breakpoints = takes_breakpoints(settings, quirks)
    marks = None
    if has_marks:
        marks = dict.fromkeys(cache_marks(request.messages), _CACHE_MARK)
    elif has_breakpoints:
        marks = dict.fromkeys(breakpoints(request.messages), BREAKPOINT)
    system = {"role": "system", "content": _system(request) if has_marks else request.system}
    history = _messages(request, vendor, quirks, marks)
    body: JsonObject = {
        "messages": [system, *history] if request.system else history,
        "prompt_cache_options": cache_options(request.messages) if has_breakpoints else None,
        "stream_options": {"include_usage": True},
        "max_tokens": settings.max_tokens,
        "reasoning_effort": effort(settings),
    }
    if request.tools:
        body["tools"] = [{"type": "function", "function": function_of(tool)} for tool in request.tools]
        body["tool_choice"] = choice = tool_choice(request, settings.tool_choice)
        if choice not in (None, "auto", "none", "required"):
            body["tool_choice"] = {"type": "function", "function": {"name": choice}}
    if request.output_schema is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": output_format(request.output_schema)}
    return history_last(whole_body(body, request, settings, quirks), "messages")


def _messages(request: Request, vendor: str, quirks: Quirks, marks: _Marks | None) -> list[JsonObject]:
    messages: list[JsonObject] = []
    for kind, run in groupby(enumerate(request.messages), lambda numbered: type(numbered[1])):
        adjacent = dict(run)
        if kind is UserMessage:
            if quirks.needs_reply_after_tool and messages and messages[-1]["role"] == "tool":
                messages.append({"role": "assistant", "content": "(I have the results.)"})
            messages.append(_user(adjacent, marks))
            continue
        for position, message in adjacent.items():
            if isinstance(message, AssistantMessage):
                messages.append(_assistant(message, vendor, quirks))
            elif isinstance(message, ToolMessage):
                messages += (
                    {
                        "role": "tool",
                        "tool_call_id": _call_id(output.id, quirks),
                        "content": output.content,
                    }
                    for output in message.outputs
                )
            if marks and position in marks and messages[-1]["content"].strip():
                messages[-1]["content"] = [_text(messages[-1]["content"]) | marks[position]]
    return messages


def _system(request: Request) -> list[JsonObject]:
    stable, rest = request.system[: request.stable_chars], request.system[request.stable_chars :]
    return [_text(text) | mark for text, mark in ((stable, _CACHE_MARK), (rest, {})) if text.strip()]


def _user(adjacent: Mapping[int, Message], marks: _Marks | None) -> JsonObject:
    """Join adjacent user messages into one, because many open models refuse roles that do not alternate."""
    own = {position: message for position, message in adjacent.items() if isinstance(message, UserMessage)}
    text = "\n\n".join(message.content for message in own.values())
    files = [_file(file) for message in own.values() for file in message.attachments]
    if marks is not None and text.strip():
        # A cache entry ends at the end of a block, so each message stays a block of its own.
        texts = [_text(m.content) | marks.get(n, {}) for n, m in own.items() if m.content.strip()]
        return {"role": "user", "content": [*files, *texts]}
    if not files:
        return {"role": "user", "content": text}
    return {"role": "user", "content": [*files, _text(text)] if text.strip() else files}


def _text(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def _file(file: Attachment) -> JsonObject:
    if file.media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": data_url(file)}}
    return {"type": "file", "file": {"filename": file.name, "file_data": data_url(file)}}


def _assistant(message: AssistantMessage, vendor: str, quirks: Quirks) -> JsonObject:
    result: JsonObject = {"role": "assistant", "content": message.text}
    for part in message.parts:
        echo = echoed(part, vendor)
        if isinstance(part, ToolCall):
            call = {"id": _call_id(part.id, quirks), "type": "function", "function": call_of(part)}
            if quirks.needs_signed_calls and "tool_calls" not in result:
                call["extra_content"] = _STAND_IN_SIGNATURE  # A real signature in the echo replaces this.
            result.setdefault("tool_calls", []).append(call | echo)
        elif isinstance(part, Thinking):
            if field := echo.get("field"):
                result[field] = result.get(field, "") + part.text
            if details := echo.get("details"):
                result.setdefault("reasoning_details", []).extend(details)
    return result


def _call_id(id: str, quirks: Quirks) -> str:
    if quirks.call_ids == "nine_characters" and not (len(id) == 9 and id.isascii() and id.isalnum()):
        return hashlib.sha256(id.encode()).hexdigest()[:9]
    # Some open models read their own ids, such as `functions.weather:0`, so those stay as they are.
    return plain_id(id, _MAX_OPENAI_ID) if quirks.is_openai else id
