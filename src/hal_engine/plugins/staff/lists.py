"""The routes with which staff find chats: the inbox, search, counts and the overview."""

import base64
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, Query, Response

from hal_engine.core import frames as f
from hal_engine.core.errors import HalError
from hal_engine.host import Host
from hal_engine.orchestrator.sessions import DEFAULT_PAGE, MAX_PAGE
from hal_engine.plugins.retrieval.terms import terms
from hal_engine.plugins.staff.access import Access, actor_of
from hal_engine.plugins.staff.documents import has_documents
from hal_engine.plugins.staff.index.figures import DAY_SECONDS
from hal_engine.plugins.staff.index.follower import Follower
from hal_engine.plugins.staff.index.inbox import Inbox
from hal_engine.plugins.staff.index.summary import STATUSES
from hal_engine.plugins.staff.index.tables import ChatFilter, Cursor
from hal_engine.transport.http.event_stream import EventStream, event
from hal_engine.transport.http.openapi import documented
from hal_engine.transport.http.request import Admitted
from hal_engine.transport.http.responses import respond

MAX_QUERY_CHARS = 200
DEFAULT_DAYS, MAX_DAYS = 14, 90

_CursorShape = tuple[float, Annotated[str, msgspec.Meta(pattern=r"^[ -~]{1,100}\Z")]]


def list_routes(follower: Follower, access: Access, host: Host) -> APIRouter:
    """Parameters are read as text, so that an empty one, as from a form, counts as absent."""
    router = APIRouter()

    async def open_inbox(request: Admitted) -> Inbox:
        return Inbox(follower, access, host, request)

    OpenInbox = Annotated[Inbox, Depends(open_inbox)]

    @router.get("/chats", **documented({200: None}))
    async def list_chats_as_staff(
        inbox: OpenInbox,
        q: str = "",
        status: str = "",
        user: str = "",
        agent: str = "",
        since: Annotated[str, Query(alias="from")] = "",
        until: Annotated[str, Query(alias="to")] = "",
        limit: str = "",
        before: str = "",
    ) -> Response:
        """List or search chats, last active first. For the next page, pass `next` as `before`."""
        if status and status not in STATUSES:
            raise _bad("status", f"one of {', '.join(STATUSES)}")
        if "\0" in agent:
            raise _bad("agent", "the name of an agent")
        wanted = ChatFilter(
            terms=_query_terms(q),
            status=next((each for each in STATUSES if each == status), None),
            user_id=user or None,
            agent=agent or None,
            since=_time("from", since),
            until=_time("to", until, is_end=True),
        )
        page = _decode_cursor(before), _number("limit", limit, DEFAULT_PAGE, MAX_PAGE)
        has_no_word = q.strip() and not wanted.terms
        chats, cursor = ([], None) if has_no_word else await inbox.chats(wanted, *page)
        return respond({"conversations": chats, "next": _encode_cursor(cursor)})

    @router.get("/approvals", **documented({200: None}))
    async def list_approvals(inbox: OpenInbox, limit: str = "", before: str = "") -> Response:
        """List calls that await an approver, oldest first. For the next page, pass `next` as `before`."""
        page = _decode_cursor(before), _number("limit", limit, DEFAULT_PAGE, MAX_PAGE)
        approvals, cursor = await inbox.approvals(*page)
        return respond({"approvals": approvals, "next": _encode_cursor(cursor)})

    @router.get("/counts", **documented({200: None}))
    async def count_inbox(inbox: OpenInbox) -> Response:
        """How many calls wait for an approver, and how many chats have each status."""
        return respond(await inbox.counts())

    @router.get("/events", **documented({200: None}))
    async def watch_inbox(inbox: OpenInbox, request: Admitted) -> Response:
        """Stream the counts as server-sent events: at once, and whenever a chat within reach has changed."""

        async def events() -> AsyncGenerator[bytes, None]:
            async with aclosing(inbox.changes()) as changes:
                async for counts in changes:
                    yield event({"type": "inbox", "counts": counts})

        return EventStream(request, events(), lambda error: event(f.Error.of(error)), access.is_staff)

    @router.get("/overview", **documented({200: None}))
    async def read_overview(inbox: OpenInbox, days: str = "") -> Response:
        """Turns, failures, time to first token, ratings, tokens and cost by UTC day, and by model."""
        return respond(await inbox.overview(_number("days", days, DEFAULT_DAYS, MAX_DAYS)))

    @router.get("/me", **documented({200: None}))
    async def describe_staff(request: Admitted) -> Response:
        """Who the caller is, and what a console can offer them."""
        staff = request.user
        return respond(
            {
                "id": staff.id,
                "tenant": staff.tenant,
                "name": actor_of(staff).name,
                "scopes": sorted(staff.scopes),
                "agents": [*await host.kernel.sessions.runtime.agents_for(staff)],
                "hasDocuments": has_documents(host, staff),
                "holdSeconds": access.settings.hold_seconds,
            }
        )

    return router


def _query_terms(query: str) -> list[str]:
    """The longest term comes first, since it says the most, and the snippet is cut around the first."""
    if len(query) > MAX_QUERY_CHARS:
        raise _bad("q", f"at most {MAX_QUERY_CHARS} characters")
    return sorted(dict.fromkeys(terms(query)), key=len, reverse=True)[: 2 * MAX_QUERY_CHARS]


def _number(name: str, text: str, default: int, most: int) -> int:
    if not text:
        return default
    if not re.fullmatch("[0-9]{1,9}", text) or not 1 <= int(text) <= most:
        raise _bad(name, f"a whole number from 1 to {most}")
    return int(text)


def _time(name: str, text: str, *, is_end: bool = False) -> float | None:
    """Read a time as Unix seconds. A date stands for the start of that UTC day, or else for its end."""
    if not text:
        return None
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise _bad(name, "a date or a time in ISO 8601, such as 2030-01-31 or 2030-01-31T09:00:00Z") from None
    seconds = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    is_date = len(text) <= len("2030-01-31")
    return seconds + DAY_SECONDS if is_end and is_date else seconds


def _encode_cursor(cursor: Cursor | None) -> str | None:
    return base64.urlsafe_b64encode(msgspec.json.encode(cursor)).decode().rstrip("=") if cursor else None


def _decode_cursor(text: str) -> Cursor | None:
    if not text:
        return None
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(text + "=="), type=_CursorShape)
    except ValueError:
        raise _bad("before", "the next of an earlier page") from None


def _bad(name: str, expected: str) -> HalError:
    return HalError("INVALID_MESSAGE", f"{name} must be {expected}.")
