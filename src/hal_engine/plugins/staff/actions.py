"""The routes with which staff read one chat and act in it."""

from collections.abc import AsyncIterator
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Header, Query, Response
from msgspec.structs import replace

from hal_engine.core import commands, second_person
from hal_engine.core import records as r
from hal_engine.core.entries import Wire, iso
from hal_engine.core.errors import HalError
from hal_engine.core.state import State
from hal_engine.core.trace import person
from hal_engine.orchestrator.checks import checked_post, checked_text
from hal_engine.orchestrator.sessions import OpenSession
from hal_engine.plugins.notes import STAFF
from hal_engine.plugins.staff.access import Access, actor_of
from hal_engine.plugins.staff.chat_case import chat_case
from hal_engine.plugins.staff.chat_trace import chat_trace
from hal_engine.plugins.staff.index.summary import RESOLVED
from hal_engine.transport.http.chats import file_response
from hal_engine.transport.http.event_stream import event_stream
from hal_engine.transport.http.openapi import documented
from hal_engine.transport.http.request import Admitted
from hal_engine.transport.http.responses import respond


class StaffDecision(Wire, frozen=True):
    """An approver's verdict on a call. The chat's owner is shown the reason."""

    tool_call_id: str
    verdict: Literal["allow", "deny"]
    reason: str | None = None


class StaffMessage(Wire, frozen=True):
    """A message to the chat's owner. An `id` is posted only once, however often it is sent."""

    content: str
    id: str | None = None


class Taken(Wire, frozen=True):
    """The hold ends at this time, unless its holder writes or takes the chat again."""

    expires_at: str


def action_routes(access: Access) -> APIRouter:
    router = APIRouter(prefix="/chats/{id}")
    hold_seconds = access.settings.hold_seconds

    async def open_chat(id: str, request: Admitted) -> AsyncIterator[OpenSession]:
        async with access.open(request, id) as chat:
            yield chat

    Chat = Annotated[OpenSession, Depends(open_chat)]

    @router.get("", **documented({200: None}))
    async def read_chat_as_staff(
        chat: Chat, request: Admitted, position: Annotated[int, Query(ge=0)] = 0
    ) -> Response:
        """The chat's entries and full trace. A very long chat comes in parts: pass `nextPosition` on."""
        await access.record_read(chat)
        return await chat_trace(request, chat, position)

    @router.get("/events", **documented({200: None}))
    async def watch_chat_as_staff(
        chat: Chat, request: Admitted, last_event_id: Annotated[int | None, Header(ge=0)] = None
    ) -> Response:
        """Stream the chat's frames as server-sent events."""
        await access.record_read(chat)
        return event_stream(request, chat, last_event_id, access.is_staff)

    @router.get("/case", **documented({200: None}))
    async def download_case(chat: Chat, request: Admitted) -> Response:
        """The chat as a YAML file of cases for `hal eval`, with the results that its tools gave."""
        await access.record_read(chat)
        return await chat_case(request, chat)

    @router.get("/files/{file_id}", **documented({200: None}))
    async def download_as_staff(chat: Chat, request: Admitted, file_id: str) -> Response:
        await access.record_read(chat)
        return await file_response(request, chat, file_id)

    @router.post("/decisions", **documented({202: None}, StaffDecision))
    async def decide_as_staff(chat: Chat, request: Admitted) -> Response:
        """Allow or deny a call that waits for an approver. A new turn tells the user the outcome."""
        decision, staff = await request.body(StaffDecision), request.user
        reason = (decision.reason or "").strip()
        reason = reason and checked_text(request.service.sessions.runtime, "reason", reason)

        def review(state: State, now: float) -> list[r.Record]:
            needed = second_person.referral_of(state, now, decision.tool_call_id).approvers
            if chat.owner.owner == staff.owner:
                raise HalError("FORBIDDEN", "Nobody can decide on a call in their own chat.")
            if missing := [scope for scope in needed if scope not in staff.scopes]:
                raise HalError("FORBIDDEN", f"Deciding on this call needs the scope {missing[0]}.")
            return second_person.review(
                state, now, decision.tool_call_id, decision.verdict, reason, actor_of(staff)
            )

        await chat.submit(review)
        return respond({}, 202)

    @router.post("/take", **documented({200: Taken}))
    async def take_chat(chat: Chat, request: Admitted) -> Response:
        """Answer in place of the model. 409 means that someone else holds the chat."""
        actor = actor_of(request.user)
        records = await chat.submit(lambda state, now: second_person.take(state, now, actor, hold_seconds))
        return respond(Taken(iso(next(each.until for each in records if isinstance(each, r.Held)))))

    @router.post("/messages", **documented({201: None}, StaffMessage))
    async def write_as_staff(chat: Chat, request: Admitted) -> Response:
        """Write to the user, which also renews the hold. 409 means that you do not hold the chat."""
        message, actor = await request.body(StaffMessage), actor_of(request.user)
        runtime = request.service.sessions.runtime
        post = replace(checked_post(runtime, message.content, actor.name, message.id), by=actor.owner)

        def write(state: State, now: float) -> list[r.Record]:
            posted = commands.post(state, now, post, runtime.settings.max_queued)
            return posted and [*second_person.renew(state, now, actor, hold_seconds), *posted]

        await chat.submit(write)
        return respond({}, 201)

    @router.post("/release", **documented({200: None}))
    async def release_chat(chat: Chat, request: Admitted) -> Response:
        """Hand the chat back to the model."""
        actor = actor_of(request.user)
        await chat.submit(lambda state, now: second_person.hand_back(state, now, actor))
        return respond({})

    @router.post("/resolve", **documented({200: None}))
    async def resolve_chat(chat: Chat, request: Admitted) -> Response:
        """Take the chat out of the lists `failed` and `rated_down`, until either happens again."""
        data = {"by": person(request.user.owner)}
        await chat.submit(lambda state, now: [r.Noted(now, 0, RESOLVED, data, by=STAFF)])
        return respond({})

    return router
