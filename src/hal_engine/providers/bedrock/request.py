"""Writes a request as the parameters of a ConverseStream call."""

import json

from hal_engine.core.provider import Request, ToolSpec
from hal_engine.core.text import JsonObject
from hal_engine.providers.bedrock.history import CACHE_POINT, History
from hal_engine.providers.bedrock.model import Model
from hal_engine.providers.wire.claude import tool_choice_field
from hal_engine.providers.wire.outgoing import tool_choice, with_extra
from hal_engine.providers.wire.prefix import history_last

_KEPT = ("type", "description", "enum", "const", "required")
_MAX_NODES = 2000
_MAX_DEPTH = 16


def converse_call(request: Request, model: Model) -> tuple[JsonObject, str | None]:
    """Return the parameters, and the digest of the prefix to which the reply's thinking will be bound."""
    settings = model.settings
    choice = tool_choice(request, settings.tool_choice)
    # Converse has no choice "none". Claude has its own, and any other model is not shown the tools.
    tools = [_tool(tool) for tool in request.tools] if choice != "none" or model.is_claude else []
    system = _system(request, model)
    history = History(model, [*system, *tools], has_tools=bool(tools))
    history.write(request.messages)
    messages = history.messages

    fields = model.top_k()
    if model.budget and _began_without_thinking(messages):
        for message in messages:
            message["content"] = [block for block in message["content"] if "reasoningContent" not in block]
    else:
        fields |= model.thinking
    if model.caches:
        history.add_cache_points()

    parameters: JsonObject = {
        "modelId": settings.model,
        "system": system,
        "messages": messages,
        "inferenceConfig": model.inference_config(),
        "additionalModelRequestFields": fields,
    }
    if tools:
        parameters["toolConfig"] = {"tools": tools}
        if choice == "none" or settings.parallel_tool_calls is False:
            fields["tool_choice"] = tool_choice_field(choice, settings.parallel_tool_calls)
        elif choice not in (None, "auto"):
            forced = {"any": {}} if choice == "required" else {"tool": {"name": choice}}
            parameters["toolConfig"]["toolChoice"] = forced
    if (
        request.output_schema
        and model.enforces_schemas
        and (schema := enforceable_schema(request.output_schema))
    ):
        structure = {"jsonSchema": {"name": "output", "schema": json.dumps(schema)}}
        parameters["outputConfig"] = {"textFormat": {"type": "json_schema", "structure": structure}}
    merged = with_extra(parameters, settings.extra)
    return history_last({name: value for name, value in merged.items() if value}, "messages"), history.prefix


def _system(request: Request, model: Model) -> list[JsonObject]:
    cut = request.stable_chars if model.caches else 0
    stable, fresh = request.system[:cut], request.system[cut:]
    blocks: list[JsonObject] = [{"text": stable}, CACHE_POINT] if stable.strip() else []
    if fresh.strip():
        blocks.append({"text": fresh})
    if request.output_schema is not None:
        # Few models enforce a schema, and none of them its bounds.
        ask = "Reply with one JSON value that fits this JSON Schema, with no other text and no code fence:"
        blocks.append({"text": f"{ask}\n{json.dumps(request.output_schema, ensure_ascii=False)}"})
    return blocks


def _tool(tool: ToolSpec) -> JsonObject:
    description = tool.description.strip() or tool.name
    return {
        "toolSpec": {
            "name": tool.name,
            "description": description,
            "inputSchema": {"json": tool.input_schema},
        }
    }


def _began_without_thinking(messages: list[JsonObject]) -> bool:
    """Whether the running turn began without thinking.

    A model with a thinking budget cannot start in mid-turn.
    """
    start = len(messages)
    while start > 1 and "toolResult" in messages[start - 1]["content"][0]:
        start -= 2
    return start < len(messages) and "reasoningContent" not in messages[start]["content"][0]


class _Unenforceable(Exception):
    pass


def enforceable_schema(schema: JsonObject) -> JsonObject | None:
    """The schema as Bedrock can enforce it, with closed objects and without bounds.

    Returns None if that would rule out valid answers, as for a map or a tree.
    """
    nodes = 0

    def reduce(node: object, depth: int) -> JsonObject:
        nonlocal nodes
        nodes += 1
        if not isinstance(node, dict) or depth > _MAX_DEPTH or nodes > _MAX_NODES:
            raise _Unenforceable
        if "$ref" in node:
            return reduce(schema.get("$defs", {}).get(node["$ref"].removeprefix("#/$defs/")), depth + 1)
        if node.keys() & {"allOf", "oneOf", "if", "prefixItems", "patternProperties"}:
            raise _Unenforceable
        kept = {key: node[key] for key in _KEPT if key in node}
        if "anyOf" in node:
            kept["anyOf"] = [reduce(option, depth + 1) for option in node["anyOf"]]
        if "array" in node.get("type", ()):
            kept["items"] = reduce(node.get("items"), depth + 1)
        if "object" in node.get("type", ()):
            fields = node.get("properties", {})
            if not fields or node.get("additionalProperties") or set(node.get("required", ())) - set(fields):
                raise _Unenforceable
            kept["properties"] = {name: reduce(field, depth + 1) for name, field in fields.items()}
            kept["additionalProperties"] = False
        if not kept.keys() & {"type", "anyOf", "enum", "const"}:
            raise _Unenforceable
        return kept

    try:
        return reduce(schema, 0)
    except _Unenforceable:
        return None
