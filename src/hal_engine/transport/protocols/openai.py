"""OpenAI's chat completions and models. Each request is one unattended turn in a scratch session."""

from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute

from hal_engine.callbacks import log_failure
from hal_engine.config.settings import DEFAULT_AGENT
from hal_engine.core.errors import HalError
from hal_engine.core.text import JsonObject
from hal_engine.core.window import latest
from hal_engine.orchestrator.feed import Feed
from hal_engine.orchestrator.named import scratch_session
from hal_engine.orchestrator.turn import Turn
from hal_engine.transport import requests
from hal_engine.transport.chats import Admitted
from hal_engine.transport.http import read_bytes, respond
from hal_engine.transport.protocols.openai_reply import Completion, error_event, refusal
from hal_engine.transport.protocols.openai_request import CompletionRequest
from hal_engine.transport.protocols.openai_retries import request_key
from hal_engine.transport.service import Service
from hal_engine.transport.streaming import EventStream

PREFIX = "/v1"


class _Route(APIRoute):
    """Gives OpenAI's shape to whatever a route or its dependencies raise."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[object, object, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                return await handler(request)
            except HalError as error:
                return refusal(error)
            except Exception as error:
                log_failure("A chat completion", error)
                return refusal(HalError("SERVER_ERROR", "Something went wrong on the server."))

        return handle


async def _after_response() -> AsyncIterator[AsyncExitStack]:
    async with AsyncExitStack() as stack:
        yield stack


router = APIRouter(prefix=PREFIX, route_class=_Route, include_in_schema=False)


@router.get("/models")
async def list_models(request: Request, caller: Admitted) -> Response:
    return respond({"object": "list", "data": [_model(request, name) for name in _names(request)]})


@router.get("/models/{name}")
async def get_model(name: str, request: Request, caller: Admitted) -> Response:
    return respond(_model(request, name))


@router.post("/chat/completions")
async def complete(
    request: Request, caller: Admitted, afterwards: Annotated[AsyncExitStack, Depends(_after_response)]
) -> Response:
    service: Service = request.app.state.hal
    orchestrator, user = service.orchestrator, caller.user
    body = await read_bytes(request, service.settings.max_frame_bytes)
    asked = requests.validate(requests.load(body), CompletionRequest)
    _model(request, asked.model)
    history, content, attachments = asked.conversation()
    # Before the limits, or the retry of a request that they refuse would get an earlier request's answer.
    key = await request_key(orchestrator.store, user, request.headers, body)
    await service.gate.count(user, "messages")
    if asked.stream:
        service.gate.check_connections(user)

    history = latest(history, orchestrator.runtime.settings.context.max_messages)
    session = await scratch_session(orchestrator, caller, key, history)
    feed = await afterwards.enter_async_context(orchestrator.open(user, session.id))
    turn = await session.start_turn(
        content, id=key, attachments=attachments, agent=asked.model, unattended=True
    )
    completion = Completion(turn, feed.log, asked.model)
    if not asked.stream:
        return await completion.whole()
    if not request.headers.get("idempotency-key"):
        afterwards.push_async_callback(_stop_if_unfinished, turn, feed)
    chunks = completion.chunks(with_usage=bool(asked.stream_options and asked.stream_options.include_usage))
    return EventStream(service, request, user, chunks, error_event)


def is_for_us(request: Request) -> bool:
    """Whether a request that matched no route is under our prefix, wherever the app is mounted."""
    prefix, path = f"{request.app.state.hal.settings.base_path}{PREFIX}/", f"{request.scope['path']}/"
    return path.startswith((prefix, request.scope.get("root_path", "") + prefix))


def _names(request: Request) -> list[str]:
    return [name or DEFAULT_AGENT for name in request.app.state.hal.orchestrator.runtime.agents]


def _model(request: Request, name: str) -> JsonObject:
    if name not in _names(request):
        raise HalError("NOT_FOUND", f"There is no such model. Use one of: {', '.join(_names(request))}.")
    return {"id": name, "object": "model", "created": 0, "owned_by": "hal-engine"}


async def _stop_if_unfinished(turn: Turn, feed: Feed) -> None:
    """Closing the stream is the only way that this protocol has to say stop."""
    if feed.log.state.turn:
        with suppress(HalError):
            await turn.stop()
