"""The routes for chat completions and models. Each request is one unattended turn in a scratch session."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Annotated

from fastapi import Depends, Request, Response

from hal_engine.core.errors import HalError
from hal_engine.core.text import JsonObject
from hal_engine.core.window import latest
from hal_engine.orchestrator.sessions import OpenSession
from hal_engine.orchestrator.turn import Turn
from hal_engine.transport import requests
from hal_engine.transport.http.event_stream import EventStream
from hal_engine.transport.http.request import Admitted, AuthenticatedRequest
from hal_engine.transport.http.responses import respond
from hal_engine.transport.protocols.openai.reply import Completion, error_event, refusal
from hal_engine.transport.protocols.openai.request import CompletionRequest
from hal_engine.transport.protocols.openai.retries import request_digest, request_key
from hal_engine.transport.protocols.router import protocol_router

_NAME = "v1"


async def _after_response() -> AsyncIterator[AsyncExitStack]:
    """Provide an exit stack that closes once the response has been sent."""
    async with AsyncExitStack() as stack:
        yield stack


router = protocol_router(_NAME, refusal)


@router.get("/models")
async def list_models(request: Admitted) -> Response:
    return respond({"object": "list", "data": [*map(_model, await _model_names(request))]})


@router.get("/models/{name}")
async def get_model(name: str, request: Admitted) -> Response:
    await _check_model(request, name)
    return respond(_model(name))


@router.post("/chat/completions")
async def complete(
    request: Admitted, cleanup: Annotated[AsyncExitStack, Depends(_after_response)]
) -> Response:
    """Answer a conversation, whole or as a stream."""
    sessions, user, headers = request.service.sessions, request.user, request.raw.headers
    body = await request.raw_body()
    params = await request.hold.parse(body, lambda value: requests.validate(value, CompletionRequest))
    await _check_model(request, params.model)
    history, content, attachments = await request.compute(params.conversation, len(body))
    sessions.runtime.attachments.check_links(attachments)
    # The attempt is recorded before the rate limits are checked. Otherwise the retry of a request that they
    # refuse would get an earlier request's answer.
    digest = await request.compute(partial(request_digest, user, headers, body), len(body))
    body.clear()
    key = await request_key(sessions, headers, digest)
    await request.count("messages")
    if params.stream:
        request.service.gate.check_connections(user)

    history = latest(history, sessions.runtime.settings.context.max_messages)
    scratch = await sessions.scratch(request.caller, key, history)
    session = await cleanup.enter_async_context(sessions.open(request.caller, scratch.id, refresh=False))
    turn = await session.start_turn(
        content, id=key, attachments=attachments, agent=params.model, unattended=True
    )
    completion = Completion(turn, session, params.model)
    if not params.stream:
        return await completion.whole()
    if not headers.get("idempotency-key"):
        cleanup.push_async_callback(_stop_if_unfinished, turn, session)
    chunks = completion.chunks(with_usage=bool(params.stream_options and params.stream_options.include_usage))
    stream = EventStream(request, chunks, error_event)
    # A client that asked again after a failure in mid-stream would repeat the turn's tool calls.
    stream.headers["x-should-retry"] = "false"
    return stream


def is_under_prefix(request: Request) -> bool:
    """Whether a request that matched no route is under this API's prefix, wherever the app is mounted."""
    prefix, path = f"{request.app.state.hal.settings.base_path}/{_NAME}/", f"{request.scope['path']}/"
    return path.startswith((prefix, request.scope.get("root_path", "") + prefix))


async def _model_names(request: AuthenticatedRequest) -> list[str]:
    return [*await request.service.sessions.runtime.agents_for(request.user)]


async def _check_model(request: AuthenticatedRequest, name: str) -> None:
    if name not in (names := await _model_names(request)):
        raise HalError("NOT_FOUND", f"There is no such model. Use one of: {', '.join(names)}.")


def _model(name: str) -> JsonObject:
    """Describe an agent as one of OpenAI's models."""
    return {"id": name, "object": "model", "created": 0, "owned_by": "hal-engine"}


async def _stop_if_unfinished(turn: Turn, session: OpenSession) -> None:
    """Stop a turn whose stream was closed, which is the only way that this protocol has to say stop."""
    if session.state.turn:
        with suppress(HalError):
            await turn.stop()
