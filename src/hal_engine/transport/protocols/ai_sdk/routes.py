"""The routes of the AI SDK's protocol, and the requests that they read."""

from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal

import msgspec
from fastapi import Response

from hal_engine.core.entries import Wire
from hal_engine.core.errors import HalError
from hal_engine.core.provider import ToolSpec
from hal_engine.core.text import JsonObject
from hal_engine.transport.http.request import Admitted, AuthenticatedRequest
from hal_engine.transport.http.responses import error_response
from hal_engine.transport.protocols import parts as p
from hal_engine.transport.protocols.ai_sdk.chunks import LATEST_VERSION, Encoder, error_ending
from hal_engine.transport.protocols.ai_sdk.messages import ui_message
from hal_engine.transport.protocols.history import ClientView
from hal_engine.transport.protocols.router import protocol_router
from hal_engine.transport.protocols.thread import (
    MAX_COMPARED,
    BrowserResult,
    NewMessage,
    StreamPosition,
    Thread,
    WaitResponse,
)
from hal_engine.transport.protocols.uploads import from_url
from hal_engine.transport.requests import ClientTool, validate

_PROTOCOL = "ai-sdk"


class _Approval(Wire, frozen=True):
    """A request for approval on a tool part, with the user's response once there is one."""

    id: str
    approved: bool | None = None
    reason: str | None = None


class _Part(Wire, frozen=True):
    """One part of a UI message: text, a file or a tool call."""

    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    state: str | None = None
    tool_call_id: str = ""
    approval: _Approval | None = None
    provider_executed: bool | None = None
    output: Any = None
    error_text: str | None = None

    def browser_wait(self) -> p.WaitId | None:
        """Return the wait, if this is a call that the client was given and the server has yet to settle."""
        return None if self.provider_executed else p.WaitId.of_browser_call(self.tool_call_id)


class _AssistantUiTool(Wire, frozen=True):
    """One value of `tools`, in which assistant-ui sends its browser tools by name."""

    parameters: JsonObject
    description: str = ""


class _UiMessage(Wire, frozen=True):
    """A message as the SDK's client keeps it."""

    id: str
    role: str
    parts: list[_Part]

    def as_input(self) -> NewMessage:
        files = [(part.filename or "", from_url(part.url)) for part in self.parts if part.type == "file"]
        text = "\n\n".join(part.text for part in self.parts if part.type == "text")
        return NewMessage(self.id, text, files)

    def open_calls(self) -> list[str]:
        """Return the ids of the tool calls that the client shows without an outcome from the server."""
        return [
            part.tool_call_id
            for part in self.parts
            if part.state in ("approval-requested", "approval-responded") or part.browser_wait()
        ]

    def responses(self) -> Iterator[WaitResponse | BrowserResult]:
        """Yield the user's responses to approvals, and the results of browser tools."""
        for part in self.parts:
            if part.state == "approval-responded" and (given := part.approval):
                yield WaitResponse(
                    p.WaitId.parse(given.id), "allow" if given.approved else "deny", given.reason or ""
                )
            elif part.state == "output-available" and (wait_id := part.browser_wait()):
                yield BrowserResult(wait_id, part.output)
            elif part.state == "output-error" and (wait_id := part.browser_wait()):
                yield BrowserResult(wait_id, part.error_text, is_error=True)


class _Submission(Wire, frozen=True):
    """The body that the SDK's client posts. Of all but its last message, only the ids are read."""

    id: str
    messages: Annotated[list[JsonObject], msgspec.Meta(min_length=1)]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    agent: str | None = None
    context: Any = None
    whole_history: bool | None = None
    client_tools: list[ClientTool] | None = None
    tools: Any = None
    """It is read only if it has assistant-ui's shape, since an app may use this name for something else."""

    def browser_tools(self) -> Iterator[ToolSpec]:
        yield from (tool.spec() for tool in self.client_tools or ())
        for name, value in self.tools.items() if isinstance(self.tools, dict) else ():
            if isinstance(value, dict) and "parameters" in value:
                tool = validate(value, _AssistantUiTool)
                yield ToolSpec(name, tool.description, tool.parameters)

    def view(self) -> ClientView:
        ids = (message.get("id") for message in self.messages[-MAX_COMPARED:-1])
        return ClientView({id for id in ids if isinstance(id, str)}, self.whole_history)


# A refusal is plain text, because the SDK uses the response's body as the message of its error.
router = protocol_router(_PROTOCOL, lambda error: error_response(error, error.message))


@router.post("")
async def submit(request: Admitted) -> Response:
    """Take a new message, or responses to approvals and results of browser tools, and stream the answer."""
    version, body = _version(request), await request.body(_Submission)
    thread, last = Thread(request, _PROTOCOL, body.id), validate(body.messages[-1], _UiMessage)
    if last.role == "user":
        regenerate = body.trigger == "regenerate-message" or body.message_id == last.id
        message = last.as_input()._replace(
            agent=body.agent, context=body.context, tools=[*body.browser_tools()]
        )
        return _stream(
            thread, await thread.send(message, body.view(), regenerate=regenerate), Encoder(version)
        )
    if last.role == "assistant" and (responses := [*last.responses()]):
        position = await thread.respond_to_waits(responses, can_replace=version >= 7)
        position = position._replace(open_calls=last.open_calls() if position.seen else ())
        refused = {
            each.wait_id.call_id
            for each in responses
            if isinstance(each, WaitResponse) and each.verdict == "deny"
        }
        return _stream(thread, position, Encoder(version, refused), continues=True)
    if body.trigger == "regenerate-message":
        raise HalError("INVALID_MESSAGE", "Only the answer to a user's message can be regenerated.")
    raise HalError(
        "INVALID_MESSAGE", "The last message must be the user's, or respond to an approval or a browser tool."
    )


@router.get("/{id:path}/messages")
async def list_messages(id: str, request: Admitted) -> Response:
    """Give the chat's history as UI messages."""
    version = _version(request)
    session_id, items = await Thread(request, _PROTOCOL, id).history()

    async def pieces() -> AsyncIterator[bytes]:
        yield b"["
        for number, item in enumerate(items):
            yield (b"," if number else b"") + msgspec.json.encode(ui_message(item, session_id, version))
        yield b"]"

    return await request.paged(pieces(), "application/json", {"Cache-Control": "private, no-store"})


@router.get("/{id:path}/changes")
async def follow(id: str, request: Admitted) -> Response:
    return Thread(request, _PROTOCOL, id).follow()


@router.get("/{id:path}/stream")
async def resume(id: str, request: Admitted) -> Response:
    """Stream the answer that is under way from its start, or respond with 204 if there is none."""
    thread, encoder = Thread(request, _PROTOCOL, id), Encoder(_version(request))
    position = await thread.running()
    return _stream(thread, position, encoder) if position else Response(status_code=204)


@router.post("/{id:path}/stop")
async def stop(id: str, request: Admitted) -> Response:
    return await Thread(request, _PROTOCOL, id).stop()


def _version(request: AuthenticatedRequest) -> int:
    """Return the client's major version of the SDK, which nothing in the SDK's own requests reveals."""
    given = request.raw.headers.get("ai-sdk-version", str(LATEST_VERSION))
    if given not in ("5", "6", "7"):
        raise HalError("INVALID_MESSAGE", "The header AI-SDK-Version must be 5, 6 or 7.")
    return int(given)


def _stream(
    thread: Thread, position: StreamPosition, encoder: Encoder, *, continues: bool = False
) -> Response:
    opening = encoder.opening(position, continues=continues)
    response = thread.stream(position, opening, encoder.encode, error_ending)
    response.headers["x-vercel-ai-ui-message-stream"] = "v1"
    return response
