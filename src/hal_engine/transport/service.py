"""The state and the operations that the WebSocket and the HTTP routes share."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from starlette.requests import HTTPConnection

from hal_engine.callbacks import notify
from hal_engine.config.provider import ProviderSettings
from hal_engine.config.settings import KernelSettings
from hal_engine.core import frames as f
from hal_engine.core.errors import HalError
from hal_engine.core.hooks import ConnectionEvent
from hal_engine.core.records import DEFAULT_AGENT, Ending
from hal_engine.core.store import Head
from hal_engine.core.user import User
from hal_engine.diagnostics import logger, set_subject
from hal_engine.orchestrator.credentials import Caller
from hal_engine.orchestrator.live.watcher import Watcher
from hal_engine.orchestrator.sessions import DEFAULT_PAGE, OpenSession, Sessions
from hal_engine.tasks import BackgroundTasks, cancel_all
from hal_engine.transport.auth.gate import Gate
from hal_engine.transport.limits.rates import Rate
from hal_engine.transport.requests import ListConversations

if TYPE_CHECKING:
    from hal_engine.transport.ui.markdown.live import LiveMarkdown

_MAX_CALLBACKS = 10_000
_CALLBACK_GRACE_SECONDS = 2


class Service:
    """Gives routes and sockets their settings, the sessions and the gate."""

    def __init__(self, settings: KernelSettings, sessions: Sessions) -> None:
        self.settings, self.sessions = settings.transport, sessions
        self.gate = Gate(settings, sessions.broker, sessions.logs)
        self.is_mock = isinstance(settings.provider, ProviderSettings) and settings.provider.type == "mock"
        self.has_staff = False
        """The staff plugin sets it, and the chat page then offers ratings."""
        self._start: Callable[[], Awaitable[None]] | None = None
        self._callbacks = {"on_connect": settings.on_connect, "on_disconnect": settings.on_disconnect}
        self._background = BackgroundTasks()

    @cached_property
    def markdown(self) -> "LiveMarkdown":
        from hal_engine.transport.ui.markdown.live import (
            LiveMarkdown,
        )  # Only the chat page needs its parsers.

        return LiveMarkdown(self.gate.admission)

    def start_with(self, start: Callable[[], Awaitable[None]]) -> None:
        """Set the function that `started` calls to start the engine."""
        self._start = start

    async def started(self) -> None:
        """Start the engine if need be, since a mounted app gets no lifespan of its own."""
        if self._start:
            await self._start()

    async def admit(self, connection: HTTPConnection, rate: Rate = "requests") -> Caller:
        """Authenticate a connection and count it against `rate`, or raise HalError.

        Every socket and request that needs a user comes in through this method.
        """
        await self.started()
        set_subject(**self.sessions.runtime.subject())
        caller = await self.gate.admit(connection)
        set_subject(owner=caller.user.owner)
        await self.gate.count(caller.user, rate)
        return caller

    async def greet(
        self,
        session: OpenSession,
        watcher: Watcher,
        *,
        resumed: bool,
        failure: f.ResumeFailure | None = None,
        tail: int | None = None,
    ) -> AsyncIterator[Sequence[f.Frame]]:
        """Yield the `connected` frame, and then the session as it stands, a page at a time."""
        example_prompts = await session.agent.example_prompts(session.user)
        agents = await self.sessions.runtime.agents_for(session.user)
        if tail:
            await watcher.skip_to_last(tail)
        # Nothing is awaited from here to the frame, so that it and the pages show the same moment.
        pages, state = watcher.rejoin(), session.state
        turn = state.turn
        connected = f.Connected(
            session_id=session.id,
            user_key=hashlib.sha256(session.user.owner.encode()).hexdigest()[:32],
            message=self.settings.connect_message,
            example_prompts=example_prompts,
            agent=state.agent,
            agents={name: agent.description for name, agent in agents.items() if name != DEFAULT_AGENT},
            resumed=resumed,
            resume_failure=failure,
            first_index=watcher.first_index,
            started_id=turn.inputs[0].id if turn and (turn.retried or turn.inputs[0].is_notice) else None,
            held_by=state.hold.author if state.hold else None,
            busy=bool(turn or state.queued_messages),
            queued=[waiting.id for waiting in state.queued_messages],
            entry_count=session.shown_entry_count if resumed else None,
            last_turn=_last_turn(state.endings[-1]) if state.endings else None,
        )
        yield [connected]
        async for page in pages:
            yield page

    async def conversations(self, user: User, page: ListConversations) -> list[f.Conversation]:
        """Return one page of the user's chats, newest first."""
        if not self.settings.history:
            raise HalError("FORBIDDEN", "This server does not list chats.")
        before = page.before.key() if page.before else None
        return self.listed(await self.sessions.find(user, before, page.limit or DEFAULT_PAGE))

    def listed(self, heads: Sequence[Head]) -> list[f.Conversation]:
        if not (self.settings.history and self.settings.history.previews):
            # A chat that nobody has named has its preview as its title.
            heads = [replace(h, preview="", title="" if h.title == h.preview else h.title) for h in heads]
        return [f.Conversation.of(head, self.sessions.runtime.settings.lease_seconds) for head in heads]

    def announce(self, name: str, event: ConnectionEvent) -> None:
        """Run `on_connect` or `on_disconnect` in the background."""
        if not (callback := self._callbacks[name]):
            return
        if len(self._background.tasks) >= _MAX_CALLBACKS:
            logger.warning("%s was skipped: %d callbacks have not returned", name, _MAX_CALLBACKS)
            return
        self._background.start(notify(name, callback, event))

    async def aclose(self) -> None:
        """Give running callbacks a moment to finish, and then cancel them."""
        if callbacks := self._background.tasks:
            await asyncio.wait(callbacks, timeout=_CALLBACK_GRACE_SECONDS)
            await cancel_all(callbacks)


def _last_turn(end: Ending) -> f.LastTurn:
    return f.LastTurn(
        end.status, end.turn_id, end.message_id, f.Error.of(end.failure) if end.failure else None
    )
