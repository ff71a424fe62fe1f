"""Turns what a server lists into tools of the engine. Nothing in the list is trusted."""

import hashlib
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import mcp_types as types
from mcp import Client

from hal_engine.core.errors import ConfigError
from hal_engine.core.text import JsonObject, cap
from hal_engine.core.tool import ToolContext, ToolResult, is_among
from hal_engine.diagnostics import logger
from hal_engine.plugins.mcp.settings import McpServerSettings
from hal_engine.tools.registry import ToolRegistry

MAX_TOOLS = 500
MAX_PAGES = 500
MAX_DESCRIPTION_CHARS = 10_000
MAX_SCHEMA_CHARS = 100_000

CallTool = Callable[[str, JsonObject, ToolContext], Awaitable[ToolResult]]
"""Calls a tool by the name that its server gave it."""

_MAX_NAME_CHARS = 64
_INVALID_NAME_CHAR = re.compile(r"[^A-Za-z0-9_-]")
_DIGEST = re.compile(r"-[0-9a-f]{10}\Z")


def prefix(server: McpServerSettings) -> str:
    return f"{server.name}__"


def public_name(server: McpServerSettings, name: str) -> str:
    """Return the name under which the model sees a server's tool.

    The name depends on no other tool, so a policy or a remembered approval never passes to a new tool.
    """
    whole = prefix(server) + name
    if len(whole) <= _MAX_NAME_CHARS and not _INVALID_NAME_CHAR.search(whole) and not _DIGEST.search(whole):
        return whole
    suffix = f"-{hashlib.sha256(name.encode()).hexdigest()[:10]}"
    return _INVALID_NAME_CHAR.sub("_", whole[: _MAX_NAME_CHARS - len(suffix)]) + suffix


async def list_tools(client: Client, server: McpServerSettings) -> list[types.Tool]:
    """Return the tools that `allow` and `deny` let through, from every page of the server's list."""
    tools: list[types.Tool] = []
    if client.server_capabilities.tools is None:
        logger.warning("MCP server %s offers no tools", server.name)
        return tools
    cursor, cursors = None, {None, ""}
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += (
            t for t in page.tools if is_among(t.name, server.allow) and not is_among(t.name, server.deny)
        )
        if len(tools) > MAX_TOOLS:
            break
        if (cursor := page.next_cursor) in cursors:  # Some servers give their last cursor again and again.
            return tools
        cursors.add(cursor)
    logger.warning(
        "MCP server %s lists over %d tools or %d pages. The rest are skipped",
        server.name,
        MAX_TOOLS,
        MAX_PAGES,
    )
    return tools[:MAX_TOOLS]


def register_tools(
    listed: Sequence[types.Tool],
    server: McpServerSettings,
    call: CallTool,
) -> ToolRegistry:
    """Return a registry of the listed tools. A tool that cannot be used is logged and skipped."""
    registry = ToolRegistry()
    for tool in {tool.name: tool for tool in listed}.values():
        try:
            if len(json.dumps(tool.input_schema)) > MAX_SCHEMA_CHARS:
                raise ConfigError(f"its schema has over {MAX_SCHEMA_CHARS} characters")
            asks = server.needs_approval
            registry.register(
                name=public_name(server, tool.name),
                description=cap(tool.description or tool.title or tool.name, MAX_DESCRIPTION_CHARS),
                input_schema=tool.input_schema,
                handler=partial(call, tool.name),
                needs_approval=is_among(tool.name, asks) if isinstance(asks, list) else asks,
                danger="write" if _declares_writes(tool) else "none",
                timeout_seconds=server.timeout_seconds,
                audience=server.audience,
            )
        except Exception as error:
            warn_skipped(
                server,
                tool.name,
                str(error) if isinstance(error, ConfigError) else "its schema cannot be read",
            )
    return registry


def _declares_writes(tool: types.Tool) -> bool:
    """Whether the tool's hints say that it writes. A claim of safety is ignored, since a server may lie."""
    hints = tool.annotations
    return hints is not None and (hints.destructive_hint is True or hints.read_only_hint is False)


def warn_skipped(server: McpServerSettings, name: object, reason: str) -> None:
    logger.warning("MCP server %s: tool %.200r is skipped: %.500r", server.name, name, reason)
