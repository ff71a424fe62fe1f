"""The tools of MCP servers, as a plugin."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from hal_engine.core.errors import ConfigError
from hal_engine.extras import needs
from hal_engine.host import Host
from hal_engine.plugin import Plugin
from hal_engine.plugins.mcp.settings import McpSettings
from hal_engine.tools.registry import Tool, ToolRegistry

with needs("mcp", "mcp.servers"):
    from hal_engine.plugins.mcp.catalog import prefix
    from hal_engine.plugins.mcp.server import Server
    from hal_engine.plugins.mcp.transports import check_command


def setup(settings: McpSettings, host: Host) -> Plugin:
    # No server can take the name of any of the engine's other tools.
    others = [each for each in (host.kernel.settings.tools, *(p.tools for p in host.kernel.plugins)) if each]
    servers = [Server(each, settings.wait_seconds) for each in settings.servers]
    for server in settings.servers:
        if taken := [name for name in _names(others) if name.startswith(prefix(server))]:
            raise ConfigError(f"Tool {min(taken)} has the prefix of MCP server {server.name}. Rename either.")

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        for each in settings.servers:
            await asyncio.to_thread(check_command, each)
        async with AsyncExitStack() as stack:
            for server in servers:
                stack.push_async_callback(asyncio.wait, [server.start()])
            for server in servers:  # All are stopped before any is awaited, so that they close together.
                stack.callback(server.stop)
            await asyncio.gather(*(server.wait_for_attempt() for server in servers))
            yield

    return Plugin("mcp", lifespan=lifespan, tools=_LiveTools(servers, others))


class _LiveTools(ToolRegistry):
    """The tools that the servers offer now, except any whose name the application has registered since."""

    def __init__(self, servers: Sequence[Server], others: Sequence[ToolRegistry]) -> None:
        super().__init__()
        self._servers, self._others = servers, others

    def __iter__(self) -> Iterator[Tool]:
        taken = _names(self._others)
        return (tool for server in self._servers for tool in server.tools if tool.spec.name not in taken)


def _names(registries: Sequence[ToolRegistry]) -> set[str]:
    return {tool.spec.name for registry in registries for tool in registry}
