"""Bodies, responses and errors of the HTTP routes."""

import math
from collections.abc import Mapping
from typing import TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response

from hal_engine.core.entries import Wire
from hal_engine.core.errors import ErrorCode, HalError
from hal_engine.transport import requests

T = TypeVar("T")

STATUS: Mapping[ErrorCode, int] = {
    "INVALID_FORMAT": 400,
    "INVALID_MESSAGE": 400,
    "UNAUTHORIZED": 401,
    "FORBIDDEN": 403,
    "NOT_FOUND": 404,
    "BUSY": 409,
    "TOO_LARGE": 413,
    "TOO_MANY_REQUESTS": 429,
    "BUDGET_EXCEEDED": 429,
    "RATE_LIMITED": 429,
    "SERVER_ERROR": 500,
    "UPSTREAM_ERROR": 502,
    "SERVICE_UNAVAILABLE": 503,
    "TIMEOUT": 504,
}


class ErrorBody(Wire, frozen=True):
    error: str
    code: ErrorCode


def respond(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def error_response(error: HalError, body: object = None) -> Response:
    """Another protocol gives a `body` of its own: a text, or else what is to be sent as JSON."""
    status = STATUS[error.code]
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    if status == 429 or error.retry_after is not None:
        headers["Retry-After"] = str(math.ceil(error.retry_after or 1))
    if isinstance(body, str):
        return PlainTextResponse(body, status, headers)
    return respond(body or ErrorBody(error.message, error.code), status, headers)


def server_fault() -> HalError:
    """What a client is told of an exception, whose own text it must not see."""
    return HalError("SERVER_ERROR", "Something went wrong on the server.")


async def read_bytes(request: Request, limit: int) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise HalError("TOO_LARGE", f"The body is larger than {limit} bytes.")
    except ClientDisconnect:
        raise HalError("INVALID_FORMAT", "The body ended early.") from None
    return bytes(body)


async def read_body(request: Request, shape: type[T], limit: int) -> T:
    """Routes read their own bodies, so that no byte is parsed before the caller and the chat are checked."""
    return requests.validate(requests.load(await read_bytes(request, limit)), shape)
