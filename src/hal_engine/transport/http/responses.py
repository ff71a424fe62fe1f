"""Reads the bodies of HTTP requests, and builds responses and errors."""

import asyncio
import math
from collections.abc import AsyncGenerator, Mapping
from contextlib import AbstractContextManager, aclosing, suppress

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from hal_engine.core.entries import Wire
from hal_engine.core.errors import ErrorCode, HalError
from hal_engine.transport.limits.admission import SILENCES_PER_INPUT, Hold

_REQUEST_BYTES = 64 * 1024
"""Roughly the memory that the server spends on a request while it waits for the body."""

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
    """The body of every error response."""

    error: str
    code: ErrorCode
    retry_after_ms: int | None = None
    """With the status 429, how long to wait."""


def respond(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Build a JSON response."""
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def error_response(error: HalError, body: object = None) -> Response:
    """Build the response for an error, with its status and headers.

    Another protocol passes a `body` in its own format. A string is sent as text, anything else as JSON.
    """
    status = STATUS[error.code]
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    if status == 429 or error.retry_after is not None:
        headers["Retry-After"] = str(math.ceil(error.retry_after or 1))
    if isinstance(body, str):
        return PlainTextResponse(body, status, headers)
    wait = math.ceil((error.retry_after or 1) * 1000) if status == 429 else None
    return respond(body or ErrorBody(error.message, error.code, wait), status, headers)


def server_fault() -> HalError:
    """Return the error that a client gets for an unexpected exception, whose own text it must not see."""
    return HalError("SERVER_ERROR", "Something went wrong on the server.")


async def read_bytes(request: Request, hold: Hold, limit: int, silence_seconds: float) -> bytearray:
    """Read a body of at most `limit` bytes, and charge its memory to `hold`.

    The sender may pause for `silence_seconds`. The whole body has a deadline too, so that it cannot trickle
    in for ever.
    """
    too_large = HalError("TOO_LARGE", f"The body is larger than {limit} bytes.")
    announced = request.headers.get("content-length", "")
    size = int(announced) if announced.isdecimal() and len(announced) < 20 else 0
    if size > limit:
        raise too_large
    hold.at_least(max(size, _REQUEST_BYTES))
    body, now = bytearray(), asyncio.get_running_loop().time
    end = now() + silence_seconds * SILENCES_PER_INPUT
    try:
        async with asyncio.timeout(silence_seconds) as deadline:
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
                hold.at_least(len(body))
                deadline.reschedule(min(now() + silence_seconds, end))
    except ClientDisconnect:
        raise HalError("INVALID_FORMAT", "The body ended early.") from None
    except TimeoutError:
        raise HalError("INVALID_FORMAT", "The body did not arrive in time.") from None
    return body


class PagedResponse(StreamingResponse):
    """Sends a long body a piece at a time, and gives up on a client that stops reading.

    It holds the connection slot `slot` meanwhile, which limits how many downloads a user can have open.
    """

    def __init__(
        self,
        pieces: AsyncGenerator[bytes, None],
        slot: AbstractContextManager[object],
        send_seconds: float,
        media_type: str,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(pieces, headers=headers, media_type=media_type)
        self._pieces, self._slot, self._send_seconds = pieces, slot, send_seconds

    async def stream_response(self, send: Send) -> None:
        """Send the body, and swallow the errors that end it early.

        Starlette's task group would keep such an error alive, and with it the pages in its traceback.
        """

        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(self._send_seconds):
                await send(message)

        # Once the status has gone out, only an unfinished body can tell the client of a failure.
        with suppress(TimeoutError, HalError):
            async with aclosing(self._pieces):
                await super().stream_response(send_in_time)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._slot:
            await super().__call__(scope, receive, send)
