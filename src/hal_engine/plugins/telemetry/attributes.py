"""Describes calls as span attributes, with the names of OpenTelemetry's GenAI conventions, version 0.1."""

from collections.abc import Sequence
from urllib.parse import urlsplit

import msgspec
from opentelemetry.util.types import AttributeValue

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import HalError
from hal_engine.core.messages import (
    AssistantMessage,
    FinishReason,
    Message,
    Part,
    Text,
    ToolCall,
    Usage,
    UserMessage,
)
from hal_engine.core.provider import Provider, Request
from hal_engine.core.text import JsonObject, cap

Attributes = dict[str, AttributeValue]
Source = ProviderSettings | Provider

MAX_TEXT_CHARS = 8_000
MAX_MESSAGES = 20

_VENDORS = {"bedrock": "aws.bedrock", "vertex": "gcp.vertex_ai", "gemini": "gcp.gemini"}
_PARAMETERS = (
    "model",
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "seed",
    "frequency_penalty",
    "presence_penalty",
)


def operation(name: str, session_id: str | None, turn_id: str | None) -> Attributes:
    return _without_empty(
        {"gen_ai.operation.name": name, "gen_ai.conversation.id": session_id, "hal.turn.id": turn_id}
    )


def model(source: Source) -> Attributes:
    if not isinstance(source, ProviderSettings):
        return {"gen_ai.provider.name": type(source).__name__}
    address = urlsplit(source.base_url or "")
    return _without_empty(
        {
            "gen_ai.provider.name": type(source.use).__name__
            if source.use
            else _VENDORS.get(source.type, source.type),
            **{f"gen_ai.request.{name}": getattr(source, name) for name in _PARAMETERS},
            "server.address": address.hostname,
            "server.port": address.port or {"http": 80, "https": 443}.get(address.scheme),
        }
    )


def usage(used: Usage) -> Attributes:
    return _without_empty(
        {
            "gen_ai.usage.input_tokens": used.input_tokens,
            "gen_ai.usage.output_tokens": used.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": used.cached_tokens or None,
            "gen_ai.usage.cache_write.input_tokens": used.cache_write_tokens or None,
            "gen_ai.usage.reasoning.output_tokens": used.reasoning_tokens or None,
            "hal.usage.cost": used.cost,
            "hal.usage.estimated": used.estimated or None,
        }
    )


def finish_reason(reason: FinishReason, has_calls: bool) -> str:
    if reason == "refusal":
        return "content_filter"
    return "tool_call" if reason == "stop" and has_calls else reason


def error_type(error: Exception) -> str:
    """Name an error for a span. Its text is left out, because that may hold a credential or a message."""
    if isinstance(error, HalError):
        return error.code
    return "TIMEOUT" if isinstance(error, TimeoutError) else type(error).__qualname__


def content(request: Request, parts: Sequence[Part], reason: str) -> Attributes:
    reply = _message(AssistantMessage(tuple(parts))) | {"finish_reason": reason}
    return {
        "gen_ai.system_instructions": _json([_part(Text(request.system))]),
        "gen_ai.input.messages": _json([*map(_message, request.messages[-MAX_MESSAGES:])]),
        "gen_ai.output.messages": _json([reply]),
    }


def arguments(given: JsonObject) -> str:
    return cap(_json(given), MAX_TEXT_CHARS)


def _message(message: Message) -> JsonObject:
    if isinstance(message, UserMessage):
        return {"role": "user", "parts": [_part(Text(message.content))]}
    if isinstance(message, AssistantMessage):
        return {"role": "assistant", "parts": [*map(_part, message.parts)]}
    parts = [
        {"type": "tool_call_response", "id": output.id, "response": cap(output.content, MAX_TEXT_CHARS)}
        for output in message.outputs
    ]
    return {"role": "tool", "parts": parts}


def _part(part: Part) -> JsonObject:
    if isinstance(part, ToolCall):
        is_short = len(_json(part.arguments)) <= MAX_TEXT_CHARS
        given = part.arguments if is_short else arguments(part.arguments)
        return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": given}
    kind = "text" if isinstance(part, Text) else "reasoning"
    return {"type": kind, "content": cap(part.text, MAX_TEXT_CHARS)}


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _without_empty(values: dict[str, AttributeValue | None]) -> Attributes:
    return {name: value for name, value in values.items() if value not in (None, "")}
