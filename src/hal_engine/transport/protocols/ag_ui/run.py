"""Reads the input of an AG-UI run, which holds a new message or responses to interrupts."""

from collections.abc import Sequence
from typing import Any, TypeVar

from ag_ui import core as ag
from pydantic import TypeAdapter, ValidationError
from starlette.responses import Response

from hal_engine.core.errors import HalError
from hal_engine.transport.http.event_stream import event
from hal_engine.transport.http.request import AuthenticatedRequest
from hal_engine.transport.protocols.ag_ui import PROTOCOL, run_error
from hal_engine.transport.protocols.ag_ui.events import Approval, Reply, Run
from hal_engine.transport.protocols.parts import WaitId
from hal_engine.transport.protocols.thread import NewMessage, Thread, WaitResponse
from hal_engine.transport.protocols.uploads import from_base64, not_inline
from hal_engine.transport.requests import validate

T = TypeVar("T")

MAX_PARTS = 1_000

_INPUT = TypeAdapter(ag.RunAgentInput)
_LISTS: dict[str, TypeAdapter[Any]] = {
    "messages": TypeAdapter(ag.Message),
    "tools": TypeAdapter(ag.Tool),
    "context": TypeAdapter(ag.Context),
    "resume": TypeAdapter(ag.ResumeEntry),
}


async def start_run(request: AuthenticatedRequest) -> Response:
    """Apply the run's new message or its responses, and stream the answer."""
    body = await request.hold.parse(await request.raw_body(), _parse)
    thread, entries = Thread(request, PROTOCOL, body.thread_id), body.resume or []
    last_user_index = max(
        (i for i, message in enumerate(body.messages) if message.role == "user"), default=-1
    )
    history, answer = body.messages[: last_user_index + 1], body.messages[last_user_index + 1 :]
    resolves = any(entry.status == "resolved" for entry in entries)
    if entries and (resolves or answer or not history):
        position = await thread.respond_to_waits([*map(_wait_response, entries)])
        if history and not answer:  # A new message came with the responses.
            position = await thread.send(_new_message(body, history))
    else:  # A new message withdraws whatever waits, so cancellations need nothing more.
        position = await thread.send(_new_message(body, history))
    run = Run(body, position, history, answer)
    return thread.stream(position, run.opening(), run.encode, lambda error: event(run_error(error)))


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


def _new_message(body: ag.RunAgentInput, history: Sequence[ag.Message]) -> NewMessage:
    context = [{"description": each.description, "value": each.value} for each in body.context or ()]
    return _message(history)._replace(agent=_agent(body), context=context or None)


def _agent(body: ag.RunAgentInput) -> str | None:
    """Return the agent that `forwardedProps` names, if any."""
    agent = body.forwarded_props.get("agent") if isinstance(body.forwarded_props, dict) else None
    if agent is None or isinstance(agent, str):
        return agent
    raise HalError("INVALID_MESSAGE", "forwardedProps.agent must be the name of an agent.")


def _message(history: Sequence[ag.Message]) -> NewMessage:
    """Return the last message of `history`, which must be the user's."""
    last = history[-1] if history else None
    if not isinstance(last, ag.UserMessage):
        raise HalError("INVALID_MESSAGE", "A run needs a message from the user, or resume entries.")
    if isinstance(last.content, str):
        return NewMessage(last.id, last.content)
    files = [(part.type, _bytes(part.source)) for part in last.content if not isinstance(part, ag.TextPart)]
    return NewMessage(last.id, "\n\n".join(p.text for p in last.content if isinstance(p, ag.TextPart)), files)


def _bytes(source: object) -> bytes:
    if not isinstance(source, ag.DataSource):
        raise not_inline()
    return from_base64(source.value)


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
