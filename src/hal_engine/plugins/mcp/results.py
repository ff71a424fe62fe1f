"""Turns a server's results and progress into text."""

import json

import mcp_types as types

from hal_engine.core.tool import ToolResult


def as_tool_result(result: types.CallToolResult) -> ToolResult:
    lines = [_text(block) for block in result.content]
    if (data := result.structured_content) is not None and not any(_duplicates(line, data) for line in lines):
        lines.append(json.dumps(data, ensure_ascii=False))
    return ToolResult("\n".join(lines), is_error=result.is_error)


def progress_line(progress: float, total: float | None, message: str | None) -> str:
    return message or (f"{progress:.10g} of {total:.10g}" if total else f"{progress:.10g}")


def _text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.ResourceLink():
            return f"[Link to {block.name}: {block.uri}]"
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[Resource {resource.uri}]\n{resource.text}"
        case types.EmbeddedResource():
            return f"[Not shown: the binary resource {block.resource.uri}]"
        case _:
            return f"[Not shown: {block.type} of type {block.mime_type}]"


def _duplicates(text: str, data: object) -> bool:
    """Whether the text holds the same value as the structured content `data`.

    Most servers send structured content a second time as text, and wrap a plain value in `result`.
    """
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        parsed = text
    return data in (parsed, {"result": parsed}, {"result": text})
