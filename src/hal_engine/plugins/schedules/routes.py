"""The routes with which users manage their own schedules."""

from collections.abc import Sequence
from dataclasses import asdict

from fastapi import APIRouter, Response

from hal_engine.core.entries import Wire, iso
from hal_engine.core.errors import HalError
from hal_engine.plugins.schedules.schedules import Schedule, Schedules
from hal_engine.plugins.schedules.state import Timing
from hal_engine.transport.http.openapi import documented
from hal_engine.transport.http.request import Admitted
from hal_engine.transport.http.responses import respond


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
    turn_id: str | None = None


class KnownSchedules(Wire, frozen=True):
    schedules: Sequence[KnownSchedule]


def schedule_routes(schedules: Schedules) -> APIRouter:
    router = APIRouter(prefix="/schedules", tags=["schedules"])

    @router.get("", **documented({200: KnownSchedules}))
    async def list_schedules(request: Admitted) -> Response:
        """List the caller's schedules, oldest first."""
        return respond(KnownSchedules([*map(known_schedule, await schedules.of(request.user))]))

    @router.post("", **documented({201: KnownSchedule}, NewSchedule))
    async def add_schedule(request: Admitted) -> Response:
        if not schedules.limits.users_may_add or request.user.is_guest:
            raise HalError("FORBIDDEN", "This server does not let users add schedules.")
        await request.count("messages")
        new = await request.body(NewSchedule)
        timing = Timing(new.cron, new.every_seconds, new.timezone or "UTC")
        added = await schedules.add(request.user, new.name, new.message, timing, new.agent, new.session_id)
        return respond(known_schedule(added), 201)

    @router.post("/{id}/pause", **documented({200: KnownSchedule}))
    async def pause_schedule(id: str, request: Admitted) -> Response:
        return respond(known_schedule(await schedules.pause(request.user, id)))

    @router.post("/{id}/resume", **documented({200: KnownSchedule}))
    async def resume_schedule(id: str, request: Admitted) -> Response:
        return respond(known_schedule(await schedules.resume(request.user, id)))

    @router.post("/{id}/run", **documented({202: KnownSchedule}))
    async def run_schedule(id: str, request: Admitted) -> Response:
        """Fire the schedule once more, as soon as its chat is idle."""
        await request.count("messages")
        return respond(known_schedule(await schedules.run(request.user, id)), 202)

    @router.delete("/{id}", **documented({204: None}))
    async def delete_schedule(id: str, request: Admitted) -> Response:
        """Delete the schedule. Its chat is kept."""
        await schedules.delete(request.user, id)
        return Response(status_code=204)

    return router


def known_schedule(schedule: Schedule) -> KnownSchedule:
    fields = asdict(schedule)
    del fields["checkpoint"]
    for key in "next_at", "last_at":
        fields[key] = fields[key] and iso(fields[key])
    return KnownSchedule(**fields)
