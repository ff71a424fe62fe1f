"""Writes a request as the body of a call to the Responses API."""

from collections.abc import Iterator

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.messages import (
    AssistantMessage,
    Attachment,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
)
from hal_engine.core.provider import Request
from hal_engine.core.text import JsonObject
from hal_engine.providers.openai.body import call_of, data_url, effort, function_of, output_format, whole_body
from hal_engine.providers.openai.breakpoints import BREAKPOINT, breakpoints, cache_options, takes_breakpoints
from hal_engine.providers.openai.quirks import Quirks
from hal_engine.providers.wire.outgoing import echoed, plain_id, tool_choice
from hal_engine.providers.wire.prefix import history_last


def responses_body(request: Request, settings: ProviderSettings, quirks: Quirks, vendor: str) -> JsonObject:
    has_breakpoints = takes_breakpoints(settings, quirks)
    marked = breakpoints(request.messages) if has_breakpoints else set()
    body: JsonObject = {
        "instructions": request.system or None,
        "input": [
            item for n, each in enumerate(request.messages) for item in _items(each, vendor, n in marked)
        ],
        "prompt_cache_options": cache_options(request.messages) if has_breakpoints else None,
        "store": False,
        "max_output_tokens": settings.max_tokens,
    }
    if settings.thinking:
        body["reasoning"] = {"effort": effort(settings)}
        if settings.thinking != "off":
            body["reasoning"]["summary"] = "auto"
            body["include"] = ["reasoning.encrypted_content"]
    if request.tools:
        # Unless told otherwise, this API makes every optional parameter a required one.
        body["tools"] = [{"type": "function", **function_of(tool), "strict": False} for tool in request.tools]
        body["tool_choice"] = choice = tool_choice(request, settings.tool_choice)
        if choice not in (None, "auto", "none", "required"):
            body["tool_choice"] = {"type": "function", "name": choice}
    if request.output_schema is not None:
        body["text"] = {"format": {"type": "json_schema", **output_format(request.output_schema)}}
    return history_last(whole_body(body, request, settings, quirks), "input")


def _items(message: Message, vendor: str, is_marked: bool) -> Iterator[JsonObject]:
    if isinstance(message, AssistantMessage):
        yield from _assistant(message, vendor)
    elif isinstance(message, ToolMessage):
        for output in message.outputs:
            yield {"type": "function_call_output", "call_id": plain_id(output.id), "output": output.content}
    elif message.attachments or (is_marked and message.content.strip()):
        text = [{"type": "input_text", "text": message.content}] if message.content.strip() else []
        blocks = [*map(_file, message.attachments), *text]
        if is_marked:
            blocks[-1] |= BREAKPOINT
        yield {"role": "user", "content": blocks}
    else:
        yield {"role": "user", "content": message.content}


def _file(file: Attachment) -> JsonObject:
    if file.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": data_url(file), "detail": "auto"}
    return {"type": "input_file", "filename": file.name, "file_data": data_url(file)}


def _assistant(message: AssistantMessage, vendor: str) -> Iterator[JsonObject]:
    """Yield the input items of an assistant's message.

    OpenAI refuses reasoning without the item that followed it, and that item's id without the reasoning. So
    where a stop or a failure has separated them, the reasoning is left out and the rest goes without ids.
    """
    held: list[JsonObject] = []
    follows_reasoning = False
    for part in message.parts:
        echo = echoed(part, vendor)
        if isinstance(part, Thinking):
            if echo:
                held.append(_reasoning(part.text, echo))
            continue
        is_blank = isinstance(part, Text) and not part.text.strip()
        follows_reasoning = bool(held or follows_reasoning) and "id" in echo and not is_blank
        if follows_reasoning:
            yield from held
        held = []
        id = echo["id"] if follows_reasoning else None
        if isinstance(part, ToolCall):
            yield _call(part, id)
        elif not is_blank:
            yield _text(part.text, id, echo.get("phase"))


def _reasoning(text: str, echo: JsonObject) -> JsonObject:
    item = {"type": "reasoning", "summary": [], **echo}
    if "encrypted_content" not in echo:
        item["content"] = [{"type": "reasoning_text", "text": text}]
    elif text:
        item["summary"] = [{"type": "summary_text", "text": text}]
    return item


def _call(call: ToolCall, id: str | None) -> JsonObject:
    item = {"type": "function_call", "call_id": plain_id(call.id), **call_of(call)}
    return item | {"id": id} if id else item


def _text(text: str, id: str | None, phase: str | None) -> JsonObject:
    item: JsonObject = {"type": "message", "role": "assistant", "content": text}
    if id:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        item |= {"id": id, "status": "completed", "content": content}
    return item | {"phase": phase} if phase else item
