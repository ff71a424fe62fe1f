"""What one member of staff sees of the index.

The index only proposes rows. Each is checked against the store, so an erased chat is never shown.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import compress
from typing import TypeVar

from cachetools import TTLCache

from hal_engine.core import records as r
from hal_engine.core.entries import iso
from hal_engine.core.errors import ChatLost, HalError
from hal_engine.core.store import Page
from hal_engine.core.text import JsonObject
from hal_engine.core.trace import person
from hal_engine.core.user import User
from hal_engine.diagnostics import log_failure
from hal_engine.host import Host
from hal_engine.orchestrator.storage.kinds import CHILD, SESSION
from hal_engine.plugins.staff.access import Access
from hal_engine.plugins.staff.chat_trace import approval_of
from hal_engine.plugins.staff.index.figures import DAY_SECONDS, day_of, describe_day, describe_models
from hal_engine.plugins.staff.index.follower import Follower, map_in_groups
from hal_engine.plugins.staff.index.tables import ChatFilter, Cursor, ListedApproval, ListedChat, Scope
from hal_engine.plugins.staff.index.words import searchable_text, snippet
from hal_engine.transport.http.request import AuthenticatedRequest

Listed = TypeVar("Listed", ListedChat, ListedApproval)

MAX_CHECKED = 5_000
"""How many rows a page looks through, and about how many users a sum asks `staff.access`."""
REQUEST_SECONDS = 20
EVENT_EVERY_SECONDS = 0.5
REMEMBER_ACCESS_SECONDS = 30
"""How long a stream of events relies on an answer of `staff.access`."""

_CALLS_AT_ONCE = 25
_MAX_ROWS_AT_ONCE = 1_000
_CURSOR_ID_CHARS = 13
"""Enough of a random id to order rows of one millisecond, without naming a chat that is out of reach."""


class Inbox:
    """Serves one request. Its methods raise HalError when the index or the store fails."""

    def __init__(self, follower: Follower, access: Access, host: Host, request: AuthenticatedRequest) -> None:
        self._follower, self._tables, self._access = follower, follower.tables, access
        self._store, self._now = host.kernel.storage.store, host.now
        self._request, self._staff = request, request.user
        self._runtime = host.kernel.sessions.runtime
        self._is_by_tenant = access.settings.access is None
        self._scope = Scope(self._tables.tenant_key(self._staff.tenant) if self._is_by_tenant else None)
        self._reaches: TTLCache[str, bool] = TTLCache(
            2 * MAX_CHECKED, REMEMBER_ACCESS_SECONDS, timer=host.now
        )

    async def chats(
        self, wanted: ChatFilter, before: Cursor | None, limit: int
    ) -> tuple[list[JsonObject], Cursor | None]:
        """A page of chats, and the cursor of the next page if there may be one."""

        async def fetch(cursor: Cursor | None, count: int) -> list[ListedChat]:
            return await self._tables.chats(self._scope, wanted, cursor, count)

        async def show(chat: ListedChat) -> JsonObject | None:
            return await self._show_chat(chat, wanted.terms)

        chats, cursor = await self._page(fetch, show, before, limit)
        return chats, cursor and (cursor[0], cursor[1][:_CURSOR_ID_CHARS])

    async def approvals(self, after: Cursor | None, limit: int) -> tuple[list[JsonObject], Cursor | None]:
        async def fetch(cursor: Cursor | None, count: int) -> list[ListedApproval]:
            return await self._tables.approvals(self._scope, self._now(), cursor, count)

        return await self._page(fetch, self._show_approval, after, limit)

    async def counts(self) -> JsonObject:
        async with self._answering():
            scope, caveat = await self._scope_of_sum(self._tables.owners_to_count)
            return await self._tables.counts(scope, self._now()) | caveat

    async def overview(self, day_count: int) -> JsonObject:
        today = day_of(self._now())
        days = range(today + 1 - day_count, today + 1)
        async with self._answering():
            scope, caveat = await self._scope_of_sum(
                lambda limit: self._tables.owners_active_since(days[0] * DAY_SECONDS, limit)
            )
            sums = await self._tables.figures(scope, days[0])
        return {
            "days": [describe_day(day, sums.get(day, {})) for day in days],
            "models": describe_models(sums[day] for day in days if day in sums),
            **caveat,
        }

    async def changes(self) -> AsyncGenerator[JsonObject, None]:
        """Yield the counts at once, and again after each change to a chat within reach."""
        owners: set[str] = set()
        has_changed = asyncio.Event()

        def note(owner: str) -> None:
            if self._is_by_tenant and User.from_owner(owner).tenant != self._staff.tenant:
                return
            if len(owners) < MAX_CHECKED:
                owners.add(owner)
            has_changed.set()

        await self._follower.flush()  # What was written before the stream began is no news.
        with self._follower.listening(note):
            yield await self.counts()
            while True:
                await asyncio.sleep(EVENT_EVERY_SECONDS)
                while not has_changed.is_set():
                    if not self._runtime.limits.starts_turns:
                        return  # The server is shutting down, and would wait for this stream.
                    with suppress(TimeoutError):
                        await asyncio.wait_for(has_changed.wait(), EVENT_EVERY_SECONDS)
                has_changed.clear()
                changed = [*owners]
                owners.clear()
                if await self._within_reach(changed):
                    yield await self.counts()

    async def _page(
        self,
        fetch: Callable[[Cursor | None, int], Awaitable[list[Listed]]],
        show: Callable[[Listed], Awaitable[JsonObject | None]],
        cursor: Cursor | None,
        limit: int,
    ) -> tuple[list[JsonObject], Cursor | None]:
        """Look through rows until one more than `limit` can be shown, which proves that more follow."""
        shown: list[tuple[Cursor, JsonObject]] = []
        checked, count = 0, limit + 1
        async with self._answering():
            while checked < MAX_CHECKED:
                rows = await fetch(cursor, count)
                reached = await self._within_reach(row.owner for row in rows)
                candidates = [row for row in rows if row.owner in reached]
                while candidates and (missing := limit + 1 - len(shown)):
                    some, candidates = candidates[:missing], candidates[missing:]
                    items = await map_in_groups(show, some, _CALLS_AT_ONCE)
                    shown += [(row.cursor, item) for row, item in zip(some, items, strict=True) if item]
                if len(shown) > limit:
                    return [item for _, item in shown[:limit]], shown[limit - 1][0]
                if len(rows) < count:
                    return [item for _, item in shown], None
                checked, cursor = checked + count, rows[-1].cursor
                count = min(4 * count, _MAX_ROWS_AT_ONCE, MAX_CHECKED - checked)
        return [item for _, item in shown], cursor

    async def _show_chat(self, chat: ListedChat, terms: Sequence[str]) -> JsonObject | None:
        page = await self._read(chat.id, chat.position)
        if page is None:
            return None
        head, summary, found = page.head, chat.summary, None
        if terms:
            text = searchable_text(r.decode(page.records[0])) if page.records else head.title
            found = await self._request.compute(lambda: snippet(text, terms[0]), len(text))
        return {
            "sessionId": chat.id,
            "title": head.title,
            "preview": head.preview,
            "createdAt": iso(head.created_at),
            "updatedAt": iso(head.updated_at),
            "entryCount": head.entry_count,
            "user": person(head.owner),
            "agent": summary.agent,
            "statuses": summary.statuses,
            "heldBy": summary.held_by,
            "handoffReason": summary.handoff_reason,
            "failure": summary.failure or None,
            "comment": next(filter(None, reversed(summary.complaints.values())), None),
            "snippet": found,
        }

    async def _show_approval(self, approval: ListedApproval) -> JsonObject | None:
        chat = await self._read(approval.chat_id)
        if chat is None or (
            approval.session_id != approval.chat_id and not await self._read(approval.session_id)
        ):
            return None
        place = {"chatId": approval.chat_id, "title": chat.head.title}
        return approval_of(approval.session_id, approval.owner, approval.referral) | place

    async def _read(self, id: str, position: int | None = None) -> Page | None:
        """A session's head, with the record at a position if one is given. None means that it is gone."""
        after, count = (0, 0) if position is None or position < 0 else (position, 1)
        with suppress(ChatLost):
            page = await self._store.read(id, after, count)
            if page and page.head.kind in (SESSION, CHILD):
                return page
        self._follower.hint(id)
        return None

    async def _scope_of_sum(
        self, latest_owners: Callable[[int], Awaitable[list[str]]]
    ) -> tuple[Scope, JsonObject]:
        """The chats that a sum covers, and what its answer must add if some users were left out."""
        if self._is_by_tenant:
            return self._scope, {}
        owners = await latest_owners(MAX_CHECKED + 1)
        caveat = {"isPartial": True} if len(owners) > MAX_CHECKED else {}
        return Scope(None, await self._within_reach(owners[:MAX_CHECKED])), caveat

    async def _within_reach(self, owners: Iterable[str]) -> set[str]:
        async def reaches(owner: str) -> bool:
            if (answer := self._reaches.get(owner)) is None:
                answer = self._reaches[owner] = await self._access.reaches(
                    self._staff, User.from_owner(owner)
                )
            return answer

        distinct = [*{*owners}]
        return {*compress(distinct, await map_in_groups(reaches, distinct, _CALLS_AT_ONCE))}

    @asynccontextmanager
    async def _answering(self) -> AsyncGenerator[None, None]:
        """Take in this process's latest writes first, and make any failure safe to show."""
        await self._follower.flush()
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                yield
        except HalError:
            raise
        except Exception as error:
            log_failure("Reading the staff's index", error)
            message = "The lists cannot be read now. Try again shortly."
            raise HalError("SERVICE_UNAVAILABLE", message, retry_after=1) from error
