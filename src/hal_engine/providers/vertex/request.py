"""A request as the body of a streamGenerateContent call."""

import json

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.provider import Request
from hal_engine.core.text import JsonObject
from hal_engine.providers.vertex.contents import contents, function_name
from hal_engine.providers.vertex.generation import version
from hal_engine.providers.wire.outgoing import tool_choice, with_extra

_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}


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
                "parametersJsonSchema": _schema(t.input_schema),
            }
            for t in request.tools
        ]
        body["tools"] = [{"functionDeclarations": functions}]
        if choice := tool_choice(request, settings.tool_choice):
            body["toolConfig"] = {"functionCallingConfig": _calling(choice)}
    if (schema := request.output_schema) is not None:
        if request.tools and version(settings.model) < 3:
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
    return with_extra(body, extra)


def _calling(choice: str) -> JsonObject:
    if mode := _MODES.get(choice):
        return {"mode": mode}
    return {"mode": "ANY", "allowedFunctionNames": [function_name(choice)]}


def _schema(schema: JsonObject) -> JsonObject:
    return {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
