"""An HTTP request that the gate has let in. A route gets one by taking `visit: Admitted`."""

from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import APIRouter, Depends, Request
from fastapi.security import HTTPBearer

from hal_engine.core.user import User
from hal_engine.orchestrator.feed import Caller
from hal_engine.transport.gate import Rate
from hal_engine.transport.http import read_body, read_bytes
from hal_engine.transport.service import Service

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Visit:
    service: Service
    request: Request
    caller: Caller

    @property
    def user(self) -> User:
        return self.caller.user

    async def count(self, rate: Rate) -> None:
        await self.service.gate.count(self.user, rate)

    async def body(self, shape: type[T]) -> T:
        return await read_body(self.request, shape, self.service.settings.max_frame_bytes)

    async def raw_body(self) -> bytes:
        return await read_bytes(self.request, self.service.settings.max_frame_bytes)


async def _admit(request: Request) -> Visit:
    service: Service = request.app.state.hal
    return Visit(service, request, await service.admit(request))


Admitted = Annotated[Visit, Depends(_admit)]


def guarded_router(name: str) -> APIRouter:
    """Routes under `/name` that all need a user, as the OpenAPI document then says."""
    guards = [Depends(HTTPBearer(auto_error=False)), Depends(_admit)]
    return APIRouter(prefix=f"/{name}", tags=[name], dependencies=guards)
