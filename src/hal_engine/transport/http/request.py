"""An HTTP request that the gate has let in. A route gets one by taking `request: Admitted`."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, Request, Response
from fastapi.security import HTTPBearer

from hal_engine.core.user import User
from hal_engine.orchestrator.credentials import Caller
from hal_engine.transport.http.responses import PagedResponse, read_bytes
from hal_engine.transport.limits.admission import MAX_INLINE_BYTES, Hold
from hal_engine.transport.limits.rates import Rate, sender_of
from hal_engine.transport.requests import validate
from hal_engine.transport.service import Service

T = TypeVar("T")

ADMITTED = "hal.admitted"
"""The key under which an ASGI scope keeps its `AuthenticatedRequest`, so that it is counted only once."""
READING = "hal.reading"
"""The key that marks an ASGI scope whose body `raw_body` reads. That method applies the limits itself."""

_WHOLE_BODY_BYTES = 128 * 1024
"""A response up to this size is sent whole, and a larger one is streamed."""


@dataclass(frozen=True, slots=True)
class AuthenticatedRequest:
    """A request with its caller, and the means to read and answer it within that user's limits."""

    service: Service
    raw: Request
    """FastAPI's own request, for its headers and its ASGI scope."""
    caller: Caller
    hold: Hold
    """The memory that the request's body takes. It is released when the response has been sent."""

    @property
    def user(self) -> User:
        return self.caller.user

    async def count(self, rate: Rate) -> None:
        """Count one use against a rate limit of the user. Raises HalError if they are over the limit."""
        await self.service.gate.count(self.user, rate)

    async def body(self, shape: type[T], limit: int | None = None) -> T:
        """Read the JSON body as a `shape`.

        Routes read their own bodies, so that no byte is parsed before the caller and the chat are checked.
        """
        return await self.hold.parse(await self.raw_body(limit), lambda value: validate(value, shape))

    async def raw_body(self, limit: int | None = None) -> bytearray:
        """Read the body's bytes. Raises HalError if there are more than `limit`, or `max_frame_bytes`."""
        self.raw.scope[READING] = True
        settings = self.service.settings
        return await read_bytes(
            self.raw, self.hold, limit or settings.max_frame_bytes, settings.receive_timeout_seconds
        )

    async def compute(self, function: Callable[[], T], size: int) -> T:
        """Run work on an input of `size` bytes.

        Work on a large input runs in a thread, and is charged to the user's share of CPU time.
        """
        if size <= MAX_INLINE_BYTES:
            return function()
        return await self.service.gate.admission.compute(sender_of(self.user), function)

    async def paged(
        self, pieces: AsyncIterator[bytes], media_type: str, headers: Mapping[str, str] | None = None
    ) -> Response:
        """Respond with `pieces`. A short body is sent whole, and a longer one only as fast as it is read."""
        start = b""
        async for piece in pieces:
            start += piece
            if len(start) > _WHOLE_BODY_BYTES:
                self.service.gate.check_connections(self.user)
                slot = self.service.gate.connection(self.user, "download")
                seconds = self.service.settings.send_timeout_seconds
                return PagedResponse(_chain(start, pieces), slot, seconds, media_type, headers)
        return Response(start, headers=headers, media_type=media_type)


async def _chain(first: bytes, rest: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    yield first
    del first
    async for piece in rest:
        yield piece


@asynccontextmanager
async def admitted(
    service: Service, raw: Request, rate: Rate = "requests"
) -> AsyncIterator[AuthenticatedRequest]:
    """Authenticate a request and count it against `rate`. Its body's memory is released on exit."""
    caller = await service.admit(raw, rate)
    with service.gate.admission.hold(sender_of(caller.user)) as hold:
        yield AuthenticatedRequest(service, raw, caller, hold)


async def _admit(raw: Request) -> AsyncIterator[AuthenticatedRequest]:
    """The FastAPI dependency behind `Admitted`. It admits each request only once."""
    if earlier := raw.scope.get(ADMITTED):
        yield earlier
        return
    async with admitted(raw.app.state.hal, raw) as request:
        raw.scope[ADMITTED] = request
        yield request


Admitted = Annotated[AuthenticatedRequest, Depends(_admit)]


GUARDS = (Depends(HTTPBearer(auto_error=False)), Depends(_admit))
"""The dependencies of a route that needs a user. The first only tells the OpenAPI document so."""
