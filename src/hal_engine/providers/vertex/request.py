"""Writes a request as the body of a streamGenerateContent call, as each generation of Gemini takes it."""

import json
import re

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.provider import Request
from hal_engine.core.text import JsonObject
from hal_engine.providers.vertex.contents import contents, function_name
from hal_engine.providers.wire.outgoing import tool_choice, with_extra
from hal_engine.providers.wire.prefix import history_last

_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}


_MAX_STOPS = 5
_BUDGETS = {"off": 0, "low": 1024, "medium": 8192, "high": 24576}
_LEAST_PRO_BUDGET = 128


def gemini_body(
    request: Request, settings: ProviderSettings, generation: JsonObject, vendor: str
) -> JsonObject:
    body: JsonObject = {"contents": contents(request.messages, vendor)}
    system = [request.system] if request.system else []
    if request.tools:
        functions = [
            {
                "name": function_name(t.name),
                "description": t.description,
                "parametersJsonSchema": t.input_schema,
            }
            for t in request.tools
        ]
        body["tools"] = [{"functionDeclarations": functions}]
        if choice := tool_choice(request, settings.tool_choice):
            body["toolConfig"] = {"functionCallingConfig": _function_calling_config(choice)}
    if (schema := request.output_schema) is not None:
        if request.tools and gemini_version(settings.model) < 3:
            # These models refuse a response schema beside tools.
            system.append(f"Your final answer is only JSON that fits this schema: {json.dumps(schema)}")
        else:
            generation = generation | {
                "responseMimeType": "application/json",
                "responseJsonSchema": _schema(schema),
            }
    if system:
        body["systemInstruction"] = {"parts": [{"text": text} for text in system]}
    extra = settings.extra
    if request.tools and isinstance(extra.get("tools"), list):
        extra = extra | {"tools": body["tools"] + extra["tools"]}
    body["generationConfig"] = {name: value for name, value in generation.items() if value is not None}
    return history_last(with_extra(body, extra), "contents")


def _function_calling_config(choice: str) -> JsonObject:
    if mode := _MODES.get(choice):
        return {"mode": mode}
    return {"mode": "ANY", "allowedFunctionNames": [function_name(choice)]}


def _schema(schema: JsonObject) -> JsonObject:
    return {keyword: value for keyword, value in schema.items() if keyword != "$schema"}


def gemini_version(model: str) -> float:
    """The version in a model's name. A name without one, such as an alias, counts as the newest."""
    found = re.search(r"gemini-(\d(?:\.\d)?)", model)
    return float(found[1]) if found else float("inf")


def generation_config(settings: ProviderSettings) -> JsonObject:
    """The sampling and thinking fields. Raises ConfigError for a setting that Vertex would always refuse."""
    if len(settings.stop) > _MAX_STOPS:
        settings.refuse("stop", because=f"Gemini takes at most {_MAX_STOPS} stop sequences")
    if not -(2**31) <= (settings.seed or 0) < 2**31:
        settings.refuse("seed", because="Gemini takes only a signed 32-bit seed")
    if gemini_version(settings.model) < 2.5 and settings.thinking != "off":
        settings.refuse("thinking", because=f"{settings.model} does not think")
    return {
        "maxOutputTokens": settings.max_tokens,
        "temperature": settings.temperature,
        "topP": settings.top_p,
        "topK": settings.top_k,
        "stopSequences": settings.stop or None,
        "seed": settings.seed,
        "frequencyPenalty": settings.frequency_penalty,
        "presencePenalty": settings.presence_penalty,
        "thinkingConfig": _thinking(settings.model, settings.thinking),
    }


def _thinking(model: str, level: str | None) -> JsonObject | None:
    """The `thinkingConfig` field. For `off`, a model that must think does so as little as it can, unseen."""
    number = gemini_version(model)
    if level is None or number < 2.5:
        return None
    shown = level != "off"
    if number < 3:
        least = _LEAST_PRO_BUDGET if "-pro" in model else 0
        return {"thinkingBudget": max(_BUDGETS[level], least), "includeThoughts": shown}
    if level == "off":
        level = "minimal" if "-flash" in model and number < 3.7 else "low"
    elif level == "medium" and "gemini-3-pro" in model:
        level = "high"
    return {"thinkingLevel": level.upper(), "includeThoughts": shown}
