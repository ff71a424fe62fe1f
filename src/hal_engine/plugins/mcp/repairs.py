"""Repairs lists and results that stray from the protocol, since the SDK would refuse each as a whole."""

import json

from mcp import ClientSession
from mcp.client import ClientMiddleware, MCPMessage, SendNext
from mcp_types import ContentBlock
from mcp_types.methods import validate_server_result
from pydantic import TypeAdapter, ValidationError

from hal_engine.core.text import JsonObject
from hal_engine.plugins.mcp.catalog import warn_skipped
from hal_engine.plugins.mcp.settings import McpServerSettings

_USED_FIELDS = ("name", "title", "description", "annotations")
_BLOCK: TypeAdapter[ContentBlock] = TypeAdapter(ContentBlock)


def repairing(server: McpServerSettings) -> ClientMiddleware:
    """Return middleware that repairs what the server sends, and drops only the tools that it cannot."""

    def is_well_formed(tool: object, page: JsonObject, version: str) -> bool:
        try:
            validate_server_result("tools/list", version, page | {"tools": [tool]})
        except ValidationError:
            name = tool.get("name") if isinstance(tool, dict) else None
            warn_skipped(server, name, "it does not follow the protocol")
            return False
        return True

    async def middleware(message: MCPMessage[ClientSession], call_next: SendNext) -> JsonObject:
        result = await call_next(message)
        if message.method == "tools/list" and isinstance(result.get("tools"), list):
            page, version = _without_nulls(result), message.context.protocol_version or ""
            tools = map(_repaired_tool, page["tools"])
            return page | {"tools": [tool for tool in tools if is_well_formed(tool, page, version)]}
        if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
            return _repaired_result(_without_nulls(result))
        return result

    return middleware


def _without_nulls(fields: JsonObject) -> JsonObject:
    """Servers in Go, C# and Python often write null for a field that is not set."""
    return {name: value for name, value in fields.items() if value is not None}


def _repaired_tool(tool: object) -> object:
    """Keep only the fields that the engine uses, so that a bad icon or output schema costs no tool."""
    if not isinstance(tool, dict):
        return tool
    schema = tool.get("inputSchema") or {}
    if isinstance(schema, dict):
        schema = _without_nulls(schema)
        kinds = schema.get("type", ["object"])
        if isinstance(kinds, list) and "object" in kinds:  # A call's arguments are always an object.
            schema["type"] = "object"
        if schema.get("properties") == []:  # That is how PHP writes an empty object.
            schema["properties"] = {}
    return _without_nulls({name: tool.get(name) for name in _USED_FIELDS}) | {"inputSchema": schema}


def _repaired_result(result: JsonObject) -> JsonObject:
    content = result.get("content", [])
    blocks = [*map(_repaired_block, content if isinstance(content, list) else [content])]
    if not isinstance(data := result.get("structuredContent", {}), dict):  # Before 2026 it had to be one.
        result = result | {"structuredContent": {"result": data}}
    if not result.keys() & {"content", "structuredContent"}:
        others = {name: result[name] for name in result.keys() - {"isError", "resultType", "_meta"}}
        blocks = [_repaired_block(others)] if others else []
    return result | {"content": blocks}


def _repaired_block(block: object) -> object:
    """A block of an unknown or broken kind becomes text, so that the model reads whatever it holds."""
    if isinstance(block, dict) and "type" in block:
        block = {name: value for name, value in block.items() if name != "annotations"}
        try:
            _BLOCK.validate_python(block)
        except ValidationError:
            pass
        else:
            return block
    return {
        "type": "text",
        "text": block if isinstance(block, str) else json.dumps(block, ensure_ascii=False),
    }
