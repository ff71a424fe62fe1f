"""Reads an AG-UI run's input: a new message, responses to interrupts, or browser tools' results."""

import asyncio
import re
from collections.abc import AsyncGenerator, Sequence
from itertools import takewhile
from typing import Any, TypeVar

from ag_ui import core as ag
from pydantic import TypeAdapter, ValidationError
from starlette.responses import Response

from hal_engine.core.attachments import Link
from hal_engine.core.errors import HalError
from hal_engine.core.provider import ToolSpec
from hal_engine.transport.http.event_stream import EventStream, event
from hal_engine.transport.http.request import AuthenticatedRequest
from hal_engine.transport.protocols.ag_ui import PROTOCOL, run_error
from hal_engine.transport.protocols.ag_ui.events import Approval, Reply, Run
from hal_engine.transport.protocols.ag_ui.messages import messages_of
from hal_engine.transport.protocols.history import Answer, ClientView, turn_of
from hal_engine.transport.protocols.parts import WaitId
from hal_engine.transport.protocols.thread import (
    MAX_COMPARED,
    BrowserResult,
    NewMessage,
    StreamPosition,
    Thread,
    WaitResponse,
)
from hal_engine.transport.protocols.uploads import from_base64, from_url
from hal_engine.transport.requests import validate

T = TypeVar("T")

MAX_PARTS = 1_000

_SERVER_ID = re.compile(r"(post|[0-9a-f]{32})-")
"""Matches the id of a message that this server has sent: a post, or a part of a turn."""
_INPUT = TypeAdapter(ag.RunAgentInput)
_LISTS: dict[str, TypeAdapter[Any]] = {
    "messages": TypeAdapter(ag.Message),
    "tools": TypeAdapter(ag.Tool),
    "context": TypeAdapter(ag.Context),
    "resume": TypeAdapter(ag.ResumeEntry),
}


async def start_run(request: AuthenticatedRequest) -> Response:
    """Apply the run's new message or its responses, and stream the answer. With neither, send the chat."""
    body = await request.hold.parse(await request.raw_body(), _parse)
    thread, entries = Thread(request, PROTOCOL, body.thread_id), body.resume or []
    if not body.messages and not entries:
        return await _connect(request, thread, body)
    last_user_index = max(
        (i for i, message in enumerate(body.messages) if message.role == "user"), default=-1
    )
    history, answer = body.messages[: last_user_index + 1], body.messages[last_user_index + 1 :]
    resolves = any(entry.status == "resolved" for entry in entries)
    responses = [*map(_wait_response, entries)] if resolves or answer or not history else []
    if given := responses or _browser_results(answer):
        position = await thread.respond_to_waits(given)
        position = position._replace(open_calls=_browser_calls(answer) if position.seen else ())
        if history and not answer:  # A new message came with the responses.
            position = await _send(thread, body, history, answer)
        # Posts and other answers may lie between the user's message and the answer that goes on.
        earlier = [*takewhile(lambda message: turn_of(message.id) != position.receipt.turn_id, answer)]
        if all(_SERVER_ID.match(message.id) or message.role == "tool" for message in earlier):
            history, answer = [*history, *earlier], answer[len(earlier) :]
    else:  # A new message withdraws whatever waits, so cancellations need nothing more.
        position = await _send(thread, body, history, answer)
        sources = {turn_of(message.id) for message in answer if _SERVER_ID.match(message.id)}
        if sources - {position.receipt.turn_id}:  # Sending that answer alone would remove the rest.
            return await _connect(request, thread, body)
    run = Run(body, position.session_id, position.receipt.turn_id, history, answer)
    return thread.stream(
        position, run.opening(starts_over=bool(answer and not position.seen)), run.encode, _ending
    )


async def _send(
    thread: Thread, body: ag.RunAgentInput, history: Sequence[ag.Message], answer: Sequence[ag.Message]
) -> StreamPosition:
    """Send the last message of `history`. AG-UI has no word for an edit, so the chat must tell."""
    context = [{"description": each.description, "value": each.value} for each in body.context or ()]
    agent = _forwarded(body, "agent", str, "the name of an agent")
    is_whole = _forwarded(body, "wholeHistory", bool, "true or false")
    message = _message(history)._replace(
        agent=agent, context=context or None, tools=[*map(_spec, body.tools or ())]
    )
    view = ClientView({each.id for each in history[-MAX_COMPARED:-1]}, is_whole)
    regenerate = await thread.is_replacement(message, if_ended=bool(is_whole and not answer))
    return await thread.send(message, view, regenerate=regenerate)


async def _connect(request: AuthenticatedRequest, thread: Thread, body: ag.RunAgentInput) -> Response:
    """Send the chat as a snapshot, and then the answer that is under way or the interrupts that wait."""
    session_id, items = await thread.history()
    last = items[-1] if items and isinstance(items[-1], Answer) else None
    messages = await asyncio.to_thread(lambda: [each for item in items for each in messages_of(item)])
    run = Run(body, session_id, last.turn_id if last else "", messages, ())
    opening = await asyncio.to_thread(run.opening, starts_over=True)
    if (
        last
        and last.status == "running"
        and (position := await thread.answer_to(session_id, last.message_id))
    ):
        return thread.stream(position, opening, run.encode, _ending)

    async def events() -> AsyncGenerator[bytes, None]:
        yield opening + run.finish(last.waits if last else ())

    return EventStream(request, events(), _ending)


def _ending(error: HalError) -> bytes:
    return event(run_error(error))


def _parse(body: object) -> ag.RunAgentInput:
    """Validate a run's input, one list item at a time.

    Pydantic collects every error and holds the GIL meanwhile, so a long list of bad items would stall the
    server.
    """
    if isinstance(body, dict):
        for name, adapter in _LISTS.items():
            if isinstance(items := body.get(name), list):
                body[name] = [_validated(adapter, item, name, place) for place, item in enumerate(items)]
    return _validated(_INPUT, body)


def _validated(adapter: TypeAdapter[T], value: object, *place: str | int) -> T:
    """Validate the value at `place` in the body, or raise a HalError that names its first problem."""
    lists = [each for each in value.values() if isinstance(each, list)] if isinstance(value, dict) else []
    if place and any(len(each) > MAX_PARTS for each in lists):
        raise HalError("TOO_LARGE", f"An item of {place[0]} has a list of more than {MAX_PARTS} parts.")
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        path = ".".join(map(str, (*place, *problem["loc"]))) or "body"
        raise HalError("INVALID_MESSAGE", f"{path}: {problem['msg']}"[:300]) from None


def _forwarded(body: ag.RunAgentInput, name: str, kind: type[T], meaning: str) -> T | None:
    """Return one of `forwardedProps`, or None if it is not given."""
    value = body.forwarded_props.get(name) if isinstance(body.forwarded_props, dict) else None
    if value is None or isinstance(value, kind):
        return value
    raise HalError("INVALID_MESSAGE", f"forwardedProps.{name} must be {meaning}.")


def _message(history: Sequence[ag.Message]) -> NewMessage:
    """Return the last message of `history`, which must be the user's."""
    last = history[-1] if history else None
    if not isinstance(last, ag.UserMessage):
        raise HalError("INVALID_MESSAGE", "A run needs a message from the user, or resume entries.")
    if isinstance(last.content, str):
        return NewMessage(last.id, last.content)
    files = [
        (_name(part), _content(part.source)) for part in last.content if not isinstance(part, ag.TextPart)
    ]
    return NewMessage(last.id, "\n\n".join(p.text for p in last.content if isinstance(p, ag.TextPart)), files)


def _name(part: ag.ImagePart | ag.DocumentPart | ag.AudioPart | ag.VideoPart) -> str:
    name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    return name if isinstance(name, str) else part.type


def _content(source: object) -> bytes | Link:
    if isinstance(source, ag.DataSource):
        return from_base64(source.value)
    if isinstance(source, ag.UrlSource):
        return from_url(source.value)
    raise HalError("INVALID_MESSAGE", "An attachment must hold its bytes in base64, or be a link.")


def _spec(tool: ag.Tool) -> ToolSpec:
    if not isinstance(tool.parameters, dict | None):
        raise HalError(
            "INVALID_MESSAGE", f"The parameters of the tool {tool.name[:64]} must be a JSON Schema."
        )
    return ToolSpec(tool.name, tool.description, tool.parameters or {})


def _browser_calls(answer: Sequence[ag.Message]) -> list[str]:
    """Return the ids of the calls that the client was given to run."""
    messages = (message for message in answer if isinstance(message, ag.AssistantMessage))
    return [call.id for each in messages for call in each.tool_calls or () if WaitId.of_browser_call(call.id)]


def _browser_results(answer: Sequence[ag.Message]) -> list[BrowserResult]:
    """Return the results of the calls that the client was given last. It has sent the earlier ones before."""
    results = [
        BrowserResult(wait_id, message.error or _text_of(message), is_error=bool(message.error))
        for message in answer
        if isinstance(message, ag.ToolMessage) and (wait_id := WaitId.of_browser_call(message.tool_call_id))
    ]
    latest = max((result.wait_id.seen for result in results), default=0)
    return [result for result in results if result.wait_id.seen == latest]


def _text_of(result: ag.ToolMessage) -> str:
    if isinstance(result.content, str):
        return result.content
    return "\n\n".join(
        part.text if isinstance(part, ag.TextPart) else f"[A part of the type {part.type} is left out.]"
        for part in result.content
    )


def _wait_response(entry: ag.ResumeEntry) -> WaitResponse:
    wait_id = WaitId.parse(entry.interrupt_id)
    if entry.status == "cancelled":
        return WaitResponse(wait_id, "deny")
    if wait_id.status != "awaiting_approval":
        return WaitResponse(wait_id, "allow", validate(entry.payload, Reply).answer)
    given = validate(entry.payload, Approval)
    if not given.approved:
        return WaitResponse(wait_id, "deny", given.reason)
    return WaitResponse(wait_id, "allow_and_remember" if given.remember else "allow", given.reason)
