"""The parts of a request's body that both of OpenAI's APIs share."""

import base64
import hashlib

import msgspec

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.messages import Attachment, ToolCall
from hal_engine.core.provider import Request, ToolSpec
from hal_engine.core.text import JsonObject
from hal_engine.providers.openai.quirks import Quirks
from hal_engine.providers.wire.outgoing import plain_name

_PENALTIES = ("frequency_penalty", "presence_penalty")
CHAT_ONLY = ("stop", "seed", *_PENALTIES)
"""The settings that OpenAI's Responses API lacks."""
_MAX_STOPS = 4
_MIN_OUTPUT_TOKENS = 16
_STRICT_KEYWORDS = frozenset(
    {"type", "title", "description", "enum", "const", "anyOf", "$ref", "$defs", "items"}
    | {"properties", "required", "additionalProperties", "minimum", "maximum", "minItems", "maxItems"}
)


def check_settings(settings: ProviderSettings, quirks: Quirks, api: str) -> None:
    """Raise ConfigError for a setting that OpenAI refuses.

    Other servers accept more, so they are not checked.
    """
    if not quirks.is_openai:
        return
    settings.refuse("top_k", because="OpenAI has no such setting")
    if settings.thinking not in (None, "off"):
        settings.refuse(
            "temperature", "top_p", *_PENALTIES, because="OpenAI refuses it while the model is thinking"
        )
    if api == "responses":
        settings.refuse(*CHAT_ONLY, because="OpenAI takes it only with provider.api: chat")
        if settings.max_tokens and settings.max_tokens < _MIN_OUTPUT_TOKENS:
            raise ConfigError(f"provider.max_tokens must be at least {_MIN_OUTPUT_TOKENS} for OpenAI.")
    if len(settings.stop) > _MAX_STOPS:
        raise ConfigError(f"provider.stop can hold at most {_MAX_STOPS} texts for OpenAI.")


def whole_body(own: JsonObject, request: Request, settings: ProviderSettings, quirks: Quirks) -> JsonObject:
    """Join the shared fields, an API's own fields and `extra`. A field that is None is left out."""
    shared = {
        "model": settings.model,
        "stream": True,
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "top_k": settings.top_k,
        "stop": settings.stop or None,
        "seed": settings.seed,
        "frequency_penalty": settings.frequency_penalty,
        "presence_penalty": settings.presence_penalty,
        "parallel_tool_calls": settings.parallel_tool_calls if request.tools else None,
        "prompt_cache_key": _cache_key(request) if settings.prompt_caching and quirks.is_openai else None,
    }
    ours = {quirks.renamed.get(name, name): value for name, value in (shared | own).items()}
    return {name: value for name, value in (ours | settings.extra).items() if name and value is not None}


def _cache_key(request: Request) -> str:
    """A key that is the same for requests which start alike.

    It is hashed, so the vendor learns no id of ours.
    """
    source = request.session_id or request.system[: request.stable_chars]
    return hashlib.sha256(source.encode()).hexdigest()[:32]


def effort(settings: ProviderSettings) -> str | None:
    return "none" if settings.thinking == "off" else settings.thinking


def function_of(tool: ToolSpec) -> JsonObject:
    # OpenAI refuses an object without `properties`.
    parameters = {"properties": {}, **tool.input_schema}
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def call_of(call: ToolCall) -> JsonObject:
    return {"name": plain_name(call.name), "arguments": msgspec.json.encode(call.arguments).decode()}


def data_url(file: Attachment) -> str:
    return f"data:{file.media_type};base64,{base64.b64encode(file.data).decode()}"


def output_format(schema: JsonObject) -> JsonObject:
    return {"name": "output", "schema": schema, "strict": _is_strict(schema)}


def _is_strict(schema: object) -> bool:
    """Whether OpenAI can enforce the schema as it is. OpenAI refuses `strict` for any other schema."""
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
