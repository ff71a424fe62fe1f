"""The tools of MCP servers, as a plugin."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from hal_engine.core.errors import ConfigError
from hal_engine.core.hooks import ContextEvent
from hal_engine.core.prompt import Overlay
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User
from hal_engine.extras import needs
from hal_engine.host import Host
from hal_engine.plugin import Plugin
from hal_engine.plugins.mcp.settings import McpSettings
from hal_engine.tools.registry import Tool, ToolRegistry

with needs("mcp", "mcp.servers"):
    from hal_engine.plugins.mcp.catalog import prefix
    from hal_engine.plugins.mcp.pool import ServerPool
    from hal_engine.plugins.mcp.probe import probe
    from hal_engine.plugins.mcp.transports import check_command


def setup(settings: McpSettings, host: Host) -> Plugin:
    # No server can take the name of any of the engine's other tools.
    others = [each for each in (host.kernel.settings.tools, *(p.tools for p in host.kernel.plugins)) if each]
    servers = [ServerPool(each, settings.wait_seconds) for each in settings.servers]
    for server, pool in zip(settings.servers, servers, strict=True):
        host.kernel.probes[f"MCP server {server.name}"] = partial(probe, server, pool)
        if taken := [name for name in _names(others) if name.startswith(prefix(server))]:
            raise ConfigError(f"Tool {min(taken)} has the prefix of MCP server {server.name}. Rename either.")

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        for each in settings.servers:
            await asyncio.to_thread(check_command, each)
        async with AsyncExitStack() as stack:
            for server in servers:
                server.start()
                stack.push_async_callback(server.wait_closed)
            for server in servers:  # All are stopped before any is awaited, so that they close together.
                stack.callback(server.stop)
            await asyncio.gather(*(server.wait_for_attempt() for server in servers))
            yield

    async def user_tools(user: User) -> ToolRegistry:
        registries = await asyncio.gather(*(server.tools_of(user) for server in servers))
        return ToolRegistry(tool for registry in registries for tool in registry)

    async def prompt(event: ContextEvent) -> list[Overlay]:
        sections = (server.instructions_for(event.user, event.tools) for server in servers)
        return [Overlay(text, "after_tools") for text in sections if text]

    def observe(session_id: str, record: JsonObject) -> None:
        if record["kind"] == "tool_finished":
            for server in servers:
                server.abandon(record["call_id"])

    return Plugin(
        "mcp",
        lifespan=lifespan,
        tools=_LiveTools(servers, others),
        user_tools=user_tools if any(each.token for each in settings.servers) else None,
        prompt=prompt if servers else None,
        observe=observe if any(each.elicitation for each in settings.servers) else None,
    )


class _LiveTools(ToolRegistry):
    """The tools that the servers offer now, except any whose name the application has registered since."""

    def __init__(self, servers: Sequence[ServerPool], others: Sequence[ToolRegistry]) -> None:
        super().__init__()
        self._servers, self._others = servers, others

    def __iter__(self) -> Iterator[Tool]:
        taken = _names(self._others)
        return (
            tool for server in self._servers for tool in server.shared_tools if tool.spec.name not in taken
        )


def _names(registries: Sequence[ToolRegistry]) -> set[str]:
    return {tool.spec.name for registry in registries for tool in registry}
