"""Takes one call of a server's tool to its result, or to its next question for the user."""

import asyncio
import json

import mcp_types as types
import msgspec
from mcp import MCPError, SessionNotFoundError
from mcp.client.oauth import OAuthError

from hal_engine.core.errors import OutcomeUnknown
from hal_engine.core.text import JsonObject
from hal_engine.core.tool import ToolContext, ToolResult
from hal_engine.diagnostics import log_failure
from hal_engine.plugins.mcp.connection import Connection
from hal_engine.plugins.mcp.forms import Interview, UnusableForm
from hal_engine.plugins.mcp.results import as_tool_result
from hal_engine.plugins.mcp.server import Server
from hal_engine.plugins.mcp.settings import McpServerSettings
from hal_engine.plugins.mcp.transports import HttpRefusal

POLL_SECONDS = 0.25

# The SDK reports a response that it lost or could not read as if the server had sent an error.
_LOST_RESPONSES = ("SSE stream failed", "Failed to parse", "Unexpected content type", "server answered a")


async def call_tool(
    server: Server,
    settings: McpServerSettings,
    name: str,
    arguments: JsonObject,
    context: ToolContext,
    *,
    may_hold: bool = False,
) -> ToolResult:
    """Call a tool. The call is sent again only if the server asks. Raises OutcomeUnknown if it gets lost.

    With `may_hold`, the server is this user's own, so a question in the middle of the call is for them.
    """
    interview = None
    if context.question_state is not None:
        interview = msgspec.convert(context.question_state, Interview)
        interview.take(context.answer)
        if interview.forms:
            return ToolResult(interview.question(settings.name))
    is_open = interview is not None and interview.is_held
    if (connection := server.connection if is_open else await server.live_connection()) is None:
        if is_open:
            raise OutcomeUnknown
        why = server.problem and f" ({server.problem})"
        return _failure(f"The server {settings.name} is unavailable{why}, so the call was not made.")
    try:
        outcome = await _send(connection, name, arguments, context, interview, may_hold)
    except UnusableForm as error:
        return _failure(f"The server {settings.name} has a question that cannot be asked: {error}.")
    except OutcomeUnknown:
        raise
    except Exception as error:
        if (refusal := _refusal(error)) is not None:
            return _failure(f"The server {settings.name} refused the call: {refusal}")
        log_failure(f"Tool {name!r} of MCP server {settings.name}", error)
        raise OutcomeUnknown from None
    if isinstance(outcome, Interview):
        return ToolResult(outcome.question(settings.name))
    return as_tool_result(outcome, with_images=settings.images)


async def _send(
    connection: Connection,
    name: str,
    arguments: JsonObject,
    context: ToolContext,
    answered: Interview | None,
    may_hold: bool,
) -> types.CallToolResult | Interview:
    if answered and answered.is_held:
        outcome = await connection.held_calls.resume(context.call_id, answered)
    elif may_hold and not connection.is_modern:
        call = connection.call(name, arguments, context.progress)
        outcome = await connection.held_calls.start(context.call_id, call)
    elif answered:
        responses: types.InputResponses = {**answered.results()}
        outcome = await connection.call(name, arguments, context.progress, responses, answered.request_state)
    else:
        outcome = await connection.call(name, arguments, context.progress)
    while isinstance(outcome, types.InputRequiredResult):
        if requests := outcome.input_requests:
            forms = {
                key: each.params for key, each in requests.items() if isinstance(each, types.ElicitRequest)
            }
            if len(forms) < len(requests):
                raise UnusableForm("it is for a model or a list of folders, not for the user")
            return Interview.of(forms, outcome.request_state)
        await asyncio.sleep(POLL_SECONDS)  # The server is not done yet. The call's timeout ends this loop.
        outcome = await connection.call(name, arguments, context.progress, None, outcome.request_state)
    return outcome


def _refusal(error: Exception) -> str | None:
    """Return what the server said, or None if the error leaves open whether the tool ran."""
    if isinstance(error, HttpRefusal):
        return str(error) if error.status < 500 or error.status == 503 else None
    if isinstance(error, OAuthError):
        return f"authorization failed, {error.reason}."
    if not isinstance(error, MCPError) or type(error) not in (MCPError, SessionNotFoundError):
        return None
    if error.message.startswith(_LOST_RESPONSES):
        return None
    details = "" if error.data is None else f"\n{json.dumps(error.data, ensure_ascii=False)}"
    return f"{error.message} (error {error.code}){details}"


def _failure(text: str) -> ToolResult:
    return ToolResult(text, is_error=True)
