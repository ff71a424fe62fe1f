"""A request as the body of a chat completion."""

import hashlib
import re

import msgspec

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.messages import AssistantMessage, Part, Thinking, ToolCall, ToolMessage, UserMessage
from hal_engine.core.provider import Request
from hal_engine.core.text import JsonObject

_OPENAI_HOSTS = (".openai.com", ".openai.azure.com")
_MAX_OPENAI_ID = 40
_NOT_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")
_STRICT_KEYWORDS = frozenset(
    {"type", "title", "description", "enum", "const", "anyOf", "$ref", "$defs", "items"}
    | {"properties", "required", "additionalProperties", "minimum", "maximum", "minItems", "maxItems"}
)


def chat_body(request: Request, settings: ProviderSettings, host: str, vendor: str) -> JsonObject:
    at_openai = host.endswith(_OPENAI_HOSTS)
    body: JsonObject = {
        "model": settings.model,
        "messages": _messages(request, vendor, at_openai),
        "stream": True,
        "stream_options": {"include_usage": True},
        # OpenAI's reasoning models refuse the old name, and many other servers know no other.
        "max_completion_tokens" if at_openai else "max_tokens": settings.max_tokens,
    }
    if request.tools:
        body["tools"] = [
            {
                "type": "function",
                "function": {"name": t.name, "description": t.description, "parameters": t.input_schema},
            }
            for t in request.tools
        ]
        body["tool_choice"] = _tool_choice(request, settings.tool_choice)
        body["parallel_tool_calls"] = settings.parallel_tool_calls
    if (schema := request.output_schema) is not None:
        output = {"name": "output", "schema": schema, "strict": _is_strict(schema)}
        body["response_format"] = {"type": "json_schema", "json_schema": output}
    return {name: value for name, value in (body | settings.extra).items() if value is not None}


def _tool_choice(request: Request, choice: str | None) -> str | JsonObject | None:
    if request.must_answer:
        return "none"
    if choice in (None, "auto", "none"):
        return choice
    # Forcing a call after a result too would never let the model answer.
    if isinstance(request.messages[-1], ToolMessage):
        return None
    return choice if choice == "required" else {"type": "function", "function": {"name": choice}}


def _messages(request: Request, vendor: str, at_openai: bool) -> list[JsonObject]:
    messages: list[JsonObject] = [{"role": "system", "content": request.system}] if request.system else []
    for message in request.messages:
        if isinstance(message, AssistantMessage):
            messages.append(_assistant(message, vendor, at_openai))
        elif not isinstance(message, UserMessage):
            messages += (
                {"role": "tool", "tool_call_id": _call_id(output.id, at_openai), "content": output.content}
                for output in message.outputs
            )
        elif messages and messages[-1]["role"] == "user":
            # Many open models' templates refuse roles that do not alternate.
            messages[-1]["content"] += f"\n\n{message.content}"
        else:
            messages.append({"role": "user", "content": message.content})
    return messages


def _assistant(message: AssistantMessage, vendor: str, at_openai: bool) -> JsonObject:
    result: JsonObject = {"role": "assistant", "content": message.text}
    for part in message.parts:
        if isinstance(part, ToolCall):
            result.setdefault("tool_calls", []).append(_call(part, at_openai) | _echoed(part, vendor))
        elif isinstance(part, Thinking):
            echoed = _echoed(part, vendor)
            if field := echoed.get("field"):
                result[field] = result.get(field, "") + part.text
            if details := echoed.get("details"):
                result.setdefault("reasoning_details", []).extend(details)
    return result


def _echoed(part: Part, vendor: str) -> JsonObject:
    return part.echo.data if part.echo and part.echo.vendor == vendor else {}


def _call(call: ToolCall, at_openai: bool) -> JsonObject:
    # A name that the model made up must not make the history unacceptable for ever.
    name = _NOT_IN_NAME.sub("_", call.name)[:64] or "unnamed"
    function = {"name": name, "arguments": msgspec.json.encode(call.arguments).decode()}
    return {"id": _call_id(call.id, at_openai), "type": "function", "function": function}


def _call_id(id: str, at_openai: bool) -> str:
    if at_openai and len(id) > _MAX_OPENAI_ID:
        return hashlib.sha256(id.encode()).hexdigest()[:_MAX_OPENAI_ID]
    return id


def _is_strict(schema: object) -> bool:
    """Whether OpenAI can enforce the schema as it is. Asking that for any other is refused."""
    if not isinstance(schema, dict) or not schema.keys() <= _STRICT_KEYWORDS:
        return False
    if "$ref" in schema:
        return len(schema) == 1
    kinds, fields = schema.get("type", ""), schema.get("properties", {})
    closed = schema.get("additionalProperties") is False and set(schema.get("required", ())) == set(fields)
    if not (kinds or "anyOf" in schema) or ("object" in kinds and not closed):
        return False
    items = [schema.get("items")] if "array" in kinds else []
    return all(
        map(
            _is_strict,
            (*fields.values(), *schema.get("$defs", {}).values(), *schema.get("anyOf", ()), *items),
        )
    )
