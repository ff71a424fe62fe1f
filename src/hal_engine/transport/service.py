"""What the WebSocket and the HTTP routes share."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from starlette.requests import HTTPConnection

from hal_engine.callbacks import notify
from hal_engine.config.provider import ProviderSettings
from hal_engine.config.settings import Settings
from hal_engine.core import frames as f
from hal_engine.core.hooks import ConnectionEvent
from hal_engine.core.records import Ending
from hal_engine.core.user import User
from hal_engine.diagnostics import logger, set_subject
from hal_engine.orchestrator.credentials import Caller
from hal_engine.orchestrator.live.feed import Feed
from hal_engine.orchestrator.live.watcher import Watcher
from hal_engine.orchestrator.orchestrator import Orchestrator
from hal_engine.tasks import BackgroundTasks, cancel_all
from hal_engine.transport.auth.gate import Gate, Rate
from hal_engine.transport.requests import DEFAULT_PAGE, ListConversations

_MAX_CALLBACKS = 10_000
_CALLBACK_GRACE_SECONDS = 2


class Service:
    def __init__(
        self, settings: Settings, orchestrator: Orchestrator, started: Callable[[], Awaitable[None]]
    ) -> None:
        self.settings, self.orchestrator = settings.transport, orchestrator
        self.gate = Gate(settings.auth, settings.transport, orchestrator.broker)
        self.is_mock = isinstance(settings.provider, ProviderSettings) and settings.provider.type == "mock"
        self.started = started
        """Starts the engine if need be, since a mounted app gets no lifespan of its own."""
        self._callbacks = {"on_connect": settings.on_connect, "on_disconnect": settings.on_disconnect}
        self._background = BackgroundTasks()

    async def admit(self, connection: HTTPConnection, rate: Rate = "requests") -> Caller:
        """The way in for every socket and request that needs a user. Refuses with HalError."""
        await self.started()
        set_subject(**self.orchestrator.runtime.subject())
        caller = await self.gate.admit(connection)
        set_subject(owner=caller.user.owner)
        await self.gate.count(caller.user, rate)
        return caller

    async def greet(self, feed: Feed, watcher: Watcher, *, resumed: bool) -> AsyncIterator[Sequence[f.Frame]]:
        """`connected`, and then the session as it stands, a page at a time."""
        pages = watcher.rejoin()
        state, runtime = feed.log.state, self.orchestrator.runtime
        connected = f.Connected(
            session_id=feed.id,
            message=self.settings.connect_message,
            example_prompts=runtime.agent_of(state).example_prompts(),
            agent=state.agent,
            agents={name: agent.description for name, agent in runtime.agents.items() if name},
            resumed=resumed,
            busy=bool(state.turn or state.queue),
            queued=[waiting.id for waiting in state.queue],
            entry_count=state.entry_count + len(feed.drafts) if resumed else None,
            last_turn=_last_turn(state.endings[-1]) if state.endings else None,
        )
        yield [connected]
        async for page in pages:
            yield page

    async def conversations(self, user: User, page: ListConversations) -> list[f.Conversation]:
        before = page.before.key() if page.before else None
        return [
            *map(f.Conversation.of, await self.orchestrator.find(user, before, page.limit or DEFAULT_PAGE))
        ]

    def announce(self, name: str, event: ConnectionEvent) -> None:
        """Run `on_connect` or `on_disconnect` in the background."""
        if not (callback := self._callbacks[name]):
            return None
        if len(self._background.tasks) >= _MAX_CALLBACKS:
            return logger.warning("%s was skipped: %d callbacks have not returned", name, _MAX_CALLBACKS)
        self._background.start(notify(name, callback, event))

    async def aclose(self) -> None:
        if callbacks := self._background.tasks:
            await asyncio.wait(callbacks, timeout=_CALLBACK_GRACE_SECONDS)
            await cancel_all(callbacks)


def _last_turn(end: Ending) -> f.LastTurn:
    return f.LastTurn(
        end.status, end.turn_id, end.message_id, f.Error.of(end.failure) if end.failure else None
    )
