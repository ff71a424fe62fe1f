"""Tells a client when its chat has changed elsewhere, so that it loads the messages again."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress

import msgspec

from hal_engine.core import frames as f
from hal_engine.orchestrator.live.watcher import Update
from hal_engine.orchestrator.session import Session
from hal_engine.orchestrator.sessions import OpenSession


class ChatStatus(msgspec.Struct, frozen=True, rename="camel"):
    """Where a chat stands. The defaults describe one that has not begun."""

    version: str = "empty"
    """It changes when the chat's messages do, except for the parts of an answer that is being streamed."""
    session_id: str | None = None
    held_by: str | None = None


async def statuses(
    find: Callable[[], Awaitable[Session | None]],
    open_session: Callable[[str], AbstractAsyncContextManager[OpenSession]],
    lookup_seconds: float,
) -> AsyncGenerator[ChatStatus, None]:
    """Yield the status of the session that `find` gives, whenever it may have changed.

    `find` is asked again every `lookup_seconds`, since another tab may begin the chat, or fork it.
    """
    while True:
        if not (found := await find()):
            yield ChatStatus()
            await asyncio.sleep(lookup_seconds)
            continue
        async with open_session(found.id) as session:
            is_current = True
            while is_current:
                deadline = asyncio.get_running_loop().time() + lookup_seconds
                # Each round has a new watcher, because the timeout may interrupt one within an update.
                with session.watcher(session.state.length) as watcher, suppress(TimeoutError):
                    while True:
                        yield await _status_of(session)
                        async with asyncio.timeout_at(deadline):
                            while not (_may_matter(await watcher.next()) and watcher.is_caught_up):
                                pass
                is_current = (again := await find()) is not None and again.id == found.id


def _may_matter(update: Update) -> bool:
    """Whether an update is more than the text of a draft. A child's call may begin or cease to wait."""
    return update.record is not None or any(map(_is_status, update.frames))


def _is_status(frame: f.TurnFrame) -> bool:
    return _is_status(frame.frame) if isinstance(frame, f.ChildFrame) else isinstance(frame, f.ToolStatus)


async def _status_of(session: OpenSession) -> ChatStatus:
    waiting = [parked.call_id for parked in await session.waiting_calls()]
    state = session.state
    held_by = state.hold.author if state.hold else None
    if not state.entry_count:
        return ChatStatus(session_id=session.id, held_by=held_by)
    progress = state.turn.inputs[-1].id if state.turn else state.entry_count
    last_turn = state.endings[-1].turn_id if state.endings else ""
    referred = [referral.call_id for referral in state.referrals]
    facts = msgspec.json.encode((session.id, progress, last_turn, waiting, referred))
    return ChatStatus(hashlib.sha256(facts).hexdigest()[:16], session.id, held_by)
