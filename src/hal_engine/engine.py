"""The engine: a life cycle around the orchestrator, with an app to serve it and methods to embed it."""

import asyncio
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from pydantic import BaseModel
from starlette.requests import HTTPConnection

from hal_engine.core.errors import ConfigError
from hal_engine.core.hooks import Callback
from hal_engine.core.messages import UserMessage
from hal_engine.core.provider import Request
from hal_engine.core.records import DEFAULT_AGENT
from hal_engine.core.text import JsonObject, fix_surrogates
from hal_engine.core.user import User
from hal_engine.diagnostics import set_subject, working_on
from hal_engine.host import Host, Kernel, shared
from hal_engine.orchestrator.credentials import Caller
from hal_engine.orchestrator.orchestrator import Orchestrator
from hal_engine.orchestrator.personal_data.erasure import Eraser
from hal_engine.orchestrator.personal_data.export import MAX_EXPORT_BYTES, Export
from hal_engine.orchestrator.session import Session
from hal_engine.orchestrator.sessions import DEFAULT_PAGE, Metadata, SessionInfo, Sessions
from hal_engine.orchestrator.storage.erasure_notices import ERASURE_NOTICE
from hal_engine.orchestrator.storage.permissions import Permissions
from hal_engine.orchestrator.structured import generate_structured
from hal_engine.orchestrator.sweeper import Sweeper
from hal_engine.orchestrator.turn import Turn
from hal_engine.plugins.schedules.schedules import Schedule, Schedules
from hal_engine.plugins.schedules.state import Timing
from hal_engine.tasks import BackgroundContext
from hal_engine.transport.app import FastAPI, create_app, current_user
from hal_engine.transport.server import ExitDeadline, Server, listen, new_runner, tune_garbage_collector

if TYPE_CHECKING:
    from hal_engine.plugins.knowledge.documents.library import Documents
    from hal_engine.plugins.memory.facts import Fact, Facts

M = TypeVar("M", bound=BaseModel)
Resource = Callable[[], AbstractAsyncContextManager[object]]


class Engine:
    """Made by `create_hal_engine()`. It opens on first use, and closes on `stop()` or after `async with`."""

    def __init__(self, host: Host, orchestrator: Orchestrator, resources: Sequence[Resource]) -> None:
        self.settings = host.kernel.settings
        self._host, self._orchestrator, self._resources = host, orchestrator, resources
        self._service = host.kernel.service
        self._service.start_with(self._open)
        kernel = host.kernel
        self._eraser = Eraser(orchestrator, kernel.plugins, kernel.response_caches, kernel.compact_store)
        self._on_due = _due_functions(kernel) | {ERASURE_NOTICE: self._eraser.notice_is_due}
        self._app = create_app(self._service, self.lifespan, host.kernel.plugins)
        self._server: Server | None = None
        self._context: BackgroundContext | None = None

    @property
    def app(self) -> FastAPI:
        """Run it under any ASGI server, or mount it in your own app."""
        if self.settings.auth is None:
            raise ConfigError("Serving needs auth: an authenticator, {tokens: [...]} or {jwt: {...}}.")
        return self._app

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """For the `lifespan` of an app that mounts this one."""
        await self._open()
        try:
            yield
        finally:
            await self._close()

    async def current_user(self, connection: HTTPConnection) -> User:
        """For `Depends()` in your own routes. Answers 401 when there is no user."""
        return await current_user(self._service, connection)

    def run(
        self,
        *,
        host: str | None = None,
        port: int | None = None,
        on_listening: Callable[[str], None] | None = None,
    ) -> None:
        """Serve until SIGINT or SIGTERM, then stop gracefully. A second signal ends the process."""

        async def serve() -> None:
            signalled = _first_signal(deadline.start)
            async with self:
                await self.start(port, host=host)
                tune_garbage_collector()
                (on_listening or self._announce)(self.url)
                await signalled.wait()

        if _has_running_loop():
            raise ConfigError("run() needs its own event loop. Inside one, use `await engine.start()`.")
        _ = self.app  # Without auth, fail before anything is opened.
        with (
            ExitDeadline(self.settings.orchestrator.shutdown_grace_seconds) as deadline,
            new_runner() as runner,
        ):
            runner.run(serve())

    async def start(
        self, port: int | None = None, *, host: str | None = None, listener: socket.socket | None = None
    ) -> int:
        """Serve in the background, on `listener` if you have bound a socket yourself. Returns the port."""
        if self._server:
            raise ConfigError(f"The engine is already serving at {self.url}.")
        app, transport = self.app, self.settings.transport
        host = host or (listener.getsockname()[0] if listener else transport.host)
        listener = listener or listen(host, transport.port if port is None else port)
        self._server = Server(app, transport, host, listener)
        try:
            await self._open()
            await self._server.start()
        except BaseException:
            await self.stop()
            raise
        return self._server.port

    @property
    def url(self) -> str:
        """Where `start()` is serving, with the base path."""
        if self._server is None:
            raise ConfigError("The engine is not serving. Call start() first.")
        return self._server.url

    async def stop(self) -> None:
        """Let running turns finish within the grace period, hand back the rest, and close everything."""
        server, self._server = self._server, None
        if server:
            await self._orchestrator.drain()  # While the sockets are still there to see the answers end.
            await server.stop()
        await self._close()

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.stop()

    @property
    def state(self) -> Any:
        """The `state` setting or, while the engine is open, what the `lifespan` setting yielded."""
        return self._orchestrator.runtime.host_state

    @property
    def documents(self) -> "Documents":
        """Adds, lists, removes and searches documents. Raises ConfigError unless `documents` is set."""
        from hal_engine.plugins.knowledge.documents.library import Documents

        return shared(self._host, Documents)

    async def create_session(self, user: User, *, metadata: Metadata | None = None) -> Session:
        await self._open()
        return await self._host.create_session(user, metadata=metadata)

    async def session_for(self, user: User, key: str, *, metadata: Metadata | None = None) -> Session:
        """The user's chat for a key of your own, such as a Slack thread. It is made on first use."""
        await self._open()
        return await self._host.session_for(user, key, metadata=metadata)

    async def list_sessions(
        self, user: User, *, limit: int = DEFAULT_PAGE, before: SessionInfo | None = None
    ) -> list[SessionInfo]:
        """The user's chats, last active first. For the next page, `before` is the last of this one."""
        await self._open()
        return await self._host.kernel.sessions.describe(user, before, limit)

    async def get_session(self, user: User, session_id: str) -> Session:
        """Raises HalError if there is no such session, or if it is someone else's."""
        await self._open()
        return await self._host.get_session(user, session_id)

    async def get_turn(self, user: User, turn_id: str) -> Turn:
        """One of the user's turns, to await, stream or stop. Raises HalError if they have no such turn."""
        await self._open()
        return await self._host.kernel.sessions.turn(user, turn_id)

    @property
    def permissions(self) -> Permissions:
        """The tools that users have allowed for good. Use it while the engine runs."""
        return self._host.kernel.sessions.runtime.permissions

    async def export_user(self, user: User, *, max_bytes: int = MAX_EXPORT_BYTES) -> JsonObject:
        """Return all that is kept about one person, as JSON values.

        Raises HalError if that is more than `max_bytes`, or if a plugin cannot give its part.
        """
        await self._open()
        kernel = self._host.kernel
        with working_on(**self._orchestrator.runtime.subject(Caller(user).user.owner)):
            return await Export(kernel.storage, user, max_bytes).collect(kernel.plugins)

    async def erase_user(self, user: User) -> None:
        """Erase all that is kept about one person. It takes a few seconds, in which other replicas notice.

        If a part fails, the others are still erased, and then this raises HalError. It is safe to repeat.
        """
        await self._open()
        with working_on(**self._orchestrator.runtime.subject(Caller(user).user.owner)):
            await self._eraser.erase(user)

    async def list_facts(self, user: User) -> list["Fact"]:
        """What `memory` holds of this user, newest first."""
        return await (await self._open_memory()).of(user)

    async def erase_facts(self, user: User, id: str | None = None) -> int:
        """Erase the user's fact with this id, or without one all their facts. Returns how many there were."""
        return await (await self._open_memory()).erase(user, id)

    async def add_schedule(
        self,
        user: User,
        name: str,
        message: str,
        *,
        cron: str | None = None,
        every_seconds: float | None = None,
        timezone: str = "UTC",
        agent: str | None = None,
        session_id: str | None = None,
    ) -> Schedule:
        """Send `message` as this user, with the scopes that they have now. Raises HalError."""
        await self._open()
        timing = Timing(cron, every_seconds, timezone)
        return await self._schedules.add(user, name, message, timing, agent, session_id)

    async def list_schedules(self, user: User) -> list[Schedule]:
        """Oldest first, with those of the config."""
        await self._open()
        return await self._schedules.of(user)

    async def pause_schedule(self, user: User, id: str) -> Schedule:
        await self._open()
        return await self._schedules.pause(user, id)

    async def resume_schedule(self, user: User, id: str) -> Schedule:
        """Firings that fell in the pause are not made up."""
        await self._open()
        return await self._schedules.resume(user, id)

    async def run_schedule(self, user: User, id: str, *, in_seconds: float = 0) -> Schedule:
        """Fire once more, even if paused, unless a firing comes by then anyway."""
        await self._open()
        return await self._schedules.run(user, id, in_seconds)

    async def delete_schedule(self, user: User, id: str) -> None:
        """Delete a schedule. The chat in which it fired stays."""
        await self._open()
        await self._schedules.delete(user, id)

    @overload
    async def generate_structured(
        self, prompt: str, schema: type[M], *, system: str = "", user: User | None = None, retries: int = 2
    ) -> M: ...
    @overload
    async def generate_structured(
        self, prompt: str, schema: JsonObject, *, system: str = "", user: User | None = None, retries: int = 2
    ) -> object: ...
    async def generate_structured(
        self,
        prompt: str,
        schema: JsonObject | type[BaseModel],
        *,
        system: str = "",
        user: User | None = None,
        retries: int = 2,
    ) -> object:
        """Ask the model for a value that fits a JSON Schema or a pydantic model. Raises ProviderError."""
        await self._open()
        request = Request((UserMessage(fix_surrogates(prompt)),), system, len(system), user=user)
        runtime = self._orchestrator.runtime
        with working_on(**runtime.subject(user.owner if user else None)):
            return await generate_structured(
                runtime.agents[DEFAULT_AGENT].provider, request, schema, retries, runtime.redactor
            )

    def _announce(self, url: str) -> None:
        print(f"HAL Engine is serving at {url}", flush=True)
        # That address shows nothing in a browser, so a person at a terminal also gets those that do.
        if sys.stdout and sys.stdout.isatty() and self.settings.transport.ui:
            print(f"Chat:  {url}/ui/")
            if self.settings.staff:
                print(f"Staff: {url}/ui/staff/")

    async def _open(self) -> None:
        if self._context is None or self._context.has_ended:
            self._context = BackgroundContext(self._running)
        await self._context.begun()

    async def _open_memory(self) -> "Facts":
        if not (self.settings.memory and self.settings.memory.facts):
            raise ConfigError("This engine keeps no facts. Set memory, with its facts on.")
        from hal_engine.plugins.memory.facts import Facts

        await self._open()
        return shared(self._host, Facts)

    @property
    def _schedules(self) -> Schedules:
        return shared(self._host, Schedules)

    async def _close(self) -> None:
        if self._context:
            await self._context.end()

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        set_subject(**self._orchestrator.runtime.subject())
        self._orchestrator.is_draining = False
        async with AsyncExitStack() as stack:
            for resource in self._resources:
                await stack.enter_async_context(resource())
            stack.push_async_callback(self._service.aclose)
            for agent in self._orchestrator.runtime.agents.values():
                agent.tools()  # Names that clash fail here, not in a user's turn.
            if relay := self._orchestrator.relay:
                await stack.enter_async_context(relay.running())
            await stack.enter_async_context(Sweeper(self._orchestrator, self._on_due).running())
            stack.push_async_callback(self._orchestrator.drain)
            yield

    @asynccontextmanager
    async def _maintaining(self) -> AsyncIterator[None]:
        self._orchestrator.is_draining = True
        plugins = self._host.kernel.plugins
        unneeded = [plugin.lifespan for plugin in plugins if not (plugin.export_user or plugin.erase_user)]
        async with AsyncExitStack() as stack:
            for resource in self._resources:
                if resource not in unneeded:
                    await stack.enter_async_context(resource())
            yield


@asynccontextmanager
async def for_maintenance(engine: Engine) -> AsyncIterator[Sessions]:
    """Open an engine only to export or erase users. It runs no turn, timer or retention.

    A plugin's lifespan is entered only if that plugin has `export_user` or `erase_user`.
    """
    engine._context = BackgroundContext(engine._maintaining)
    async with engine:
        yield engine._host.kernel.sessions


def kernel_of(engine: Engine) -> Kernel:
    """The engine's private parts, for the command line."""
    return engine._host.kernel


def _due_functions(kernel: Kernel) -> dict[str, Callback[str, object] | None]:
    """For each kind of log that the plugins keep, the function to call when one falls due, or None."""
    functions: dict[str, Callback[str, object] | None] = dict.fromkeys(kernel.logs)
    for plugin in kernel.plugins:
        for kind, function in plugin.on_due.items():
            if kind not in functions:
                raise ConfigError(
                    f"Plugin {plugin.name} has on_due for {kind}, but never calls host.logs({kind!r})."
                )
            if functions[kind]:
                raise ConfigError(f"Two plugins have on_due for logs of the kind {kind}. Rename one's kind.")
            functions[kind] = function
    return functions


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _first_signal(on_signal: Callable[[], None]) -> asyncio.Event:
    loop, signalled = asyncio.get_running_loop(), asyncio.Event()
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def handle(*_: object) -> None:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
        on_signal()
        loop.call_soon_threadsafe(signalled.set)

    for number in signals:
        signal.signal(number, handle)
    return signalled
