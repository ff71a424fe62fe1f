"""Tries one connection to a server, for `hal check --connect`."""

import asyncio
import re

import anyio

from hal_engine.core.errors import ConfigError
from hal_engine.core.user import User
from hal_engine.plugins.mcp.catalog import list_tools
from hal_engine.plugins.mcp.connection import connect
from hal_engine.plugins.mcp.pool import ServerPool
from hal_engine.plugins.mcp.server import cause_of
from hal_engine.plugins.mcp.settings import McpServerSettings
from hal_engine.plugins.mcp.transports import check_command

_URL_REMEDIES = (
    ("HTTP 40[13]", "It refused the credentials. Check its headers, oauth or token."),
    ("authorization failed", "It could not be signed in to. Check its oauth or token."),
    ("HTTP (429|5)", "It is busy or failing. Check the server's own log, or try again shortly."),
    ("Connect|Proxy", "It could not be reached. Check its url and certificate, and that the server is up."),
    ("", "It did not answer as an MCP server. Check its transport, and its url, which often ends in /mcp."),
)


async def probe(server: McpServerSettings, pool: ServerPool, user: User, seconds: float) -> str:
    """Connect as this user, and count the tools. Raises TimeoutError, or ConfigError with the remedy."""
    await asyncio.to_thread(check_command, server)
    auth = await pool.auth_for(user)
    if server.token and auth is None:
        raise ConfigError(f"Its token function has no token for {user.id}. Name another user with --user.")
    try:
        with anyio.move_on_after(seconds):
            async with connect(server, auth) as connection:
                count = len(await list_tools(connection.client, server))
            return f"{count} {'tool' if count == 1 else 'tools'}"
    except Exception as error:
        cause = cause_of(error)
        remedy = "Its command ended, or does not speak MCP on standard output. Check its args and env."
        if server.url:
            remedy = next(text for words, text in _URL_REMEDIES if re.search(words, cause))
        raise ConfigError(f"{remedy} ({cause})") from None
    raise TimeoutError
