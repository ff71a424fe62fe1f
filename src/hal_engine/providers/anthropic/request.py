"""Writes a request as the body of a call to the Messages API."""

import base64
import json
from collections.abc import Sequence

from anthropic import transform_schema

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.messages import (
    AssistantMessage,
    Attachment,
    Message,
    Part,
    Text,
    ToolCall,
    ToolMessage,
    ToolOutput,
    UserMessage,
)
from hal_engine.core.provider import Request
from hal_engine.core.text import JsonObject
from hal_engine.providers.anthropic.model import Model
from hal_engine.providers.wire.claude import PrefixDigest, tool_choice_field
from hal_engine.providers.wire.outgoing import echoed, plain_id, plain_name, tool_choice
from hal_engine.providers.wire.prefix import cache_marks, history_last


def message_body(
    request: Request, settings: ProviderSettings, model: Model, vendor: str
) -> tuple[JsonObject, PrefixDigest]:
    """Return the body, and the digest of the prefix to which the reply's thinking will be bound."""
    stable, fresh = request.system[: request.stable_chars], request.system[request.stable_chars :]
    output: JsonObject = {"effort": model.effort} if model.effort else {}
    if request.output_schema is not None:
        if schema := enforceable_schema(request.output_schema):
            output["format"] = {"type": "json_schema", "schema": schema}
        else:
            wanted = json.dumps(request.output_schema)
            fresh += f"\n\nAnswer with only one JSON value, which fits this JSON Schema: {wanted}"
    tools: list[JsonObject] = [
        {"name": t.name, "description": t.description, "input_schema": {"type": "object", **t.input_schema}}
        for t in request.tools
    ]
    stable_blocks = _text(stable)
    system = stable_blocks + _text(fresh)
    prefix = PrefixDigest()
    prefix.add("tools", tools)
    prefix.add("system", system)
    messages, last_blocks = _messages(request.messages, vendor, prefix, model.binds_thinking)
    if settings.prompt_caching:
        # A mark caches everything before it, in the order tools, system, messages.
        marked = (block for position in cache_marks(request.messages) for block in last_blocks[position])
        for block in (*(stable_blocks or tools)[-1:], *marked):
            block["cache_control"] = {"type": "ephemeral"}
    omit_thinking = model.has_budget and _began_without_thinking(request.messages, vendor)
    choice = tool_choice_field(tool_choice(request, settings.tool_choice), settings.parallel_tool_calls)
    body: JsonObject = {
        "model": settings.model,
        "max_tokens": model.max_tokens,
        "stream": True,
        "system": system or None,
        "messages": messages,
        "tools": tools or None,
        "tool_choice": choice if tools else None,
        "thinking": None if omit_thinking else model.thinking,
        "stop_sequences": settings.stop or None,
        **settings.extra,
    }
    output |= body.get("output_config") or {}
    body["output_config"] = output or None
    return history_last(
        {name: value for name, value in body.items() if value is not None}, "messages"
    ), prefix


def blocks_of(part: Part, vendor: str) -> list[JsonObject]:
    """A part as a list of one block.

    The list is empty for blank text and unsigned thinking, which the API refuses.
    """
    if isinstance(part, Text):
        return _text(part.text)
    if isinstance(part, ToolCall):
        name = plain_name(part.name)
        return [{"type": "tool_use", "id": plain_id(part.id), "name": name, "input": part.arguments}]
    echo = echoed(part, vendor)
    if "redacted" in echo:
        return [{"type": "redacted_thinking", "data": echo["redacted"]}]
    return [{"type": "thinking", "thinking": part.text, "signature": echo["signature"]}] if echo else []


def _messages(
    history: Sequence[Message], vendor: str, prefix: PrefixDigest, binds_thinking: bool
) -> tuple[list[JsonObject], list[list[JsonObject]]]:
    """The API's messages, and for each of `history` its last block that can take a cache mark, if any."""
    messages: list[JsonObject] = []
    last_blocks = []
    for message in history:
        if isinstance(message, AssistantMessage):
            role, content = "assistant", []
            for part in message.parts:
                written_after = echoed(part, vendor).get("prefix")
                if not (binds_thinking and written_after) or written_after == prefix.digest:
                    blocks = blocks_of(part, vendor)
                    prefix.add(role, blocks)
                    content += blocks
        else:
            role, content = "user", _user_content(message)
            prefix.add(role, content)
        last_blocks.append([block for block in content if "thinking" not in block["type"]][-1:])
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += content
        else:
            messages.append({"role": role, "content": content})
    return messages, last_blocks


def _began_without_thinking(history: Sequence[Message], vendor: str) -> bool:
    """Whether the running turn began without thinking, as when another vendor made its first call."""
    first = None
    for message in reversed(history):
        if isinstance(message, AssistantMessage):
            if not message.tool_calls:
                break
            first = message
        elif isinstance(message, UserMessage) and first:
            break
    return first is not None and not echoed(first.parts[0], vendor)


def _user_content(message: UserMessage | ToolMessage) -> list[JsonObject]:
    if isinstance(message, ToolMessage):
        return [_result(output) for output in message.outputs]
    return [*map(_file, message.attachments), *_text(message.content)] or _text("(empty)")


def _result(output: ToolOutput) -> JsonObject:
    content = output.content if output.content.strip() else "(empty)"
    id = plain_id(output.id)
    return {"type": "tool_result", "tool_use_id": id, "content": content, "is_error": output.is_error}


def _file(file: Attachment) -> JsonObject:
    source = {"type": "base64", "media_type": file.media_type, "data": base64.b64encode(file.data).decode()}
    if file.media_type == "application/pdf":
        return {"type": "document", "source": source, "title": file.name or None}
    return {"type": "image", "source": source}


def _text(text: str) -> list[JsonObject]:
    return [{"type": "text", "text": text}] if text.strip() else []


def enforceable_schema(schema: JsonObject) -> JsonObject | None:
    """The schema in the subset that Anthropic can enforce, or None if it has no such form.

    Bounds become descriptions, so the reply still needs checking.
    """
    definitions = {f"#/$defs/{name}": each for name, each in schema.get("$defs", {}).items()}
    try:
        return transform_schema(schema) if _can_be_closed(schema, definitions) else None
    except (ValueError, TypeError):
        return None


def _can_be_closed(schema: object, definitions: JsonObject) -> bool:
    """Whether every object can forbid extra keys.

    Anthropic refuses recursion, and closing an object with free keys would leave the model only `{}`.
    """
    if not isinstance(schema, dict):
        return False
    if reference := schema.get("$ref"):
        others = {name: each for name, each in definitions.items() if name != reference}
        return _can_be_closed(definitions.get(reference), others)
    fields = schema.get("properties", {})
    has_free_keys = schema.get("additionalProperties", not fields) or "patternProperties" in schema
    if "object" in schema.get("type", "") and has_free_keys:
        return False
    variants = [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ())]
    items = [schema.get("items")] if "array" in schema.get("type", "") else []
    return all(_can_be_closed(each, definitions) for each in (*fields.values(), *variants, *items))
