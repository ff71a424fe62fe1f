"""The routes with which users manage their own schedules."""

from collections.abc import Sequence
from dataclasses import asdict

from fastapi import APIRouter, Depends, Request, Response
from fastapi.security import HTTPBearer

from hal_engine.core.entries import Wire, iso
from hal_engine.core.errors import HalError
from hal_engine.core.schedule import Timing
from hal_engine.orchestrator.schedules import Schedule, Schedules
from hal_engine.transport.chats import Admitted
from hal_engine.transport.http import read_body, respond
from hal_engine.transport.openapi import documented
from hal_engine.transport.service import Service


class NewSchedule(Wire, frozen=True, forbid_unknown_fields=True):
    name: str
    message: str
    cron: str | None = None
    every_seconds: float | None = None
    timezone: str | None = None
    agent: str | None = None
    session_id: str | None = None


class KnownSchedule(NewSchedule, frozen=True, kw_only=True):
    id: str
    from_config: bool
    paused: bool
    next_at: str | None
    last_at: str | None
    error: str | None


class KnownSchedules(Wire, frozen=True):
    schedules: Sequence[KnownSchedule]


def schedule_routes(service: Service, schedules: Schedules) -> APIRouter:
    router = APIRouter(
        prefix="/schedules", tags=["schedules"], dependencies=[Depends(HTTPBearer(auto_error=False))]
    )

    @router.get("", **documented({200: KnownSchedules}))
    async def list_schedules(caller: Admitted) -> Response:
        """Oldest first."""
        return respond(KnownSchedules([*map(_known, await schedules.of(caller.user))]))

    @router.post("", **documented({201: KnownSchedule}, NewSchedule))
    async def add_schedule(request: Request, caller: Admitted) -> Response:
        if not schedules.limits.users_may_add:
            raise HalError("FORBIDDEN", "This server does not let users add schedules.")
        await service.gate.count(caller.user, "messages")
        new = await read_body(request, NewSchedule, service.settings.max_frame_bytes)
        timing = Timing(new.cron, new.every_seconds, new.timezone or "UTC")
        added = await schedules.add(caller.user, new.name, new.message, timing, new.agent, new.session_id)
        return respond(_known(added), 201)

    @router.post("/{id}/pause", **documented({200: KnownSchedule}))
    async def pause_schedule(id: str, caller: Admitted) -> Response:
        return respond(_known(await schedules.pause(caller.user, id)))

    @router.post("/{id}/resume", **documented({200: KnownSchedule}))
    async def resume_schedule(id: str, caller: Admitted) -> Response:
        return respond(_known(await schedules.resume(caller.user, id)))

    @router.post("/{id}/run", **documented({202: KnownSchedule}))
    async def run_schedule(id: str, caller: Admitted) -> Response:
        """Fire once more, as soon as its chat is idle."""
        await service.gate.count(caller.user, "messages")
        return respond(_known(await schedules.run(caller.user, id)), 202)

    @router.delete("/{id}", **documented({204: None}))
    async def delete_schedule(id: str, caller: Admitted) -> Response:
        """Its chat stays."""
        await schedules.delete(caller.user, id)
        return Response(status_code=204)

    return router


def _known(schedule: Schedule) -> KnownSchedule:
    fields = asdict(schedule)
    for key in "next_at", "last_at":
        fields[key] = fields[key] and iso(fields[key])
    return KnownSchedule(**fields)
