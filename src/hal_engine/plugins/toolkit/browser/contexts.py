"""Keeps one browser context for each session, limits their number, and closes those that are idle."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from playwright.async_api import Error

from hal_engine.core.user import User
from hal_engine.plugins.toolkit.browser.chromium import Chromium
from hal_engine.plugins.toolkit.browser.proxy import CheckingProxy
from hal_engine.plugins.toolkit.browser.window import Window
from hal_engine.plugins.toolkit.settings import ToolkitSettings
from hal_engine.plugins.toolkit.web.http import WebError
from hal_engine.tasks import BackgroundTasks

_LONGEST_SWEEP_SECONDS = 10
_CLOSE_SECONDS = 30
_NO_PAGE = "No page is open. A page is closed when it is idle or the server restarts. Use browser_open."


class _Context:
    """One session's place in the browser."""

    def __init__(self, session_id: str, owner: str) -> None:
        self.session_id, self.owner, self.used_at = session_id, owner, time.monotonic()
        self.lock = asyncio.Lock()
        """The session's calls take turns, and a context that a call holds is never closed as idle."""
        self.window: Window | None = None
        self.resources = AsyncExitStack()


class Contexts:
    def __init__(self, toolkit: ToolkitSettings) -> None:
        self._settings, self._allow_private = toolkit.browser, toolkit.web.allow_private
        self._chromium, self._tasks = Chromium(toolkit.browser), BackgroundTasks()
        self._by_session: dict[str, _Context] = {}

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with self._chromium.running(), self._tasks.running(self._keep_closing_idle()):
            try:
                yield
            finally:
                await asyncio.gather(*map(self._close, [*self._by_session.values()]))

    @asynccontextmanager
    async def window(self, user: User, session_id: str, *, create: bool) -> AsyncIterator[Window]:
        """Hold the session's window for one call. Raises WebError, also when the call's time is up."""
        context = self._by_session.get(session_id)
        if context and context.window and context.window.is_closed:
            self._close(context)
            context = None
        if context is None:
            if not create:
                raise WebError(_NO_PAGE)
            self._make_room(user)
            context = self._by_session[session_id] = _Context(session_id, user.owner)
        async with context.lock:
            if not self._is_kept(context):
                raise WebError(_NO_PAGE)
            try:
                async with asyncio.timeout(self._settings.timeout_seconds):
                    context.window = context.window or await self._open(context.resources)
                    context.window.begin_call()
                    yield context.window
            except TimeoutError:
                # A script that never ends would hold up every later call too.
                self._close(context)
                seconds = self._settings.timeout_seconds
                raise WebError(f"Stopped after {seconds:g} seconds, and the page was closed.") from None
            except Error:
                self._close(context)
                raise WebError("The page crashed or was closed. Use browser_open.") from None
            finally:
                context.used_at = time.monotonic()
                # The context may have failed to open, or its user may have been erased while it opened.
                if context.window is None or not self._is_kept(context):
                    self._close(context)

    async def erase_user(self, user: User) -> None:
        await asyncio.gather(*map(self._close, self._of(user)))

    def _of(self, user: User) -> list[_Context]:
        return [context for context in self._by_session.values() if context.owner == user.owner]

    def _is_kept(self, context: _Context) -> bool:
        return self._by_session.get(context.session_id) is context

    async def _open(self, resources: AsyncExitStack) -> Window:
        proxy = CheckingProxy(self._allow_private, self._settings.max_transfer_bytes)
        context = await self._chromium.new_context(await resources.enter_async_context(proxy.listening()))
        resources.push_async_callback(context.close)
        return Window(context, proxy)

    def _make_room(self, user: User) -> None:
        """At a limit, close the context that this user has left for longest. No user closes another's."""
        settings, own = self._settings, self._of(user)
        if len(own) < settings.max_contexts_per_user and len(self._by_session) < settings.max_contexts:
            return
        if not (unused := [each for each in own if not each.lock.locked()]):
            raise WebError("Not run: too many chats are using the browser. Try again later.")
        self._close(min(unused, key=lambda each: each.used_at))

    async def _keep_closing_idle(self) -> None:
        idle_seconds = self._settings.idle_seconds
        while True:
            await asyncio.sleep(min(idle_seconds / 2, _LONGEST_SWEEP_SECONDS))
            for context in [*self._by_session.values()]:
                if not context.lock.locked() and time.monotonic() - context.used_at > idle_seconds:
                    self._close(context)

    def _close(self, context: _Context) -> asyncio.Task[object]:
        """Free the session's place at once, and return the task that closes its context."""
        if self._is_kept(context):
            del self._by_session[context.session_id]
        resources = context.resources.pop_all()

        async def close() -> None:
            with suppress(Error, TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await resources.aclose()

        return self._tasks.start(close())
