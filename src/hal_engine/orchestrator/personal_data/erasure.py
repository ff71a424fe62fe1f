"""Erases all that is kept about one person.

First everything that could write for the user is stopped, on every replica. Only then is anything deleted, so
nothing is written back. Each step finds its work in the store, so an erasure can be run again after a crash.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from hal_engine.callbacks import call
from hal_engine.core import commands
from hal_engine.core.errors import HalError, StoreFull
from hal_engine.core.user import User
from hal_engine.diagnostics import log_failure
from hal_engine.orchestrator.orchestrator import Orchestrator
from hal_engine.orchestrator.storage.erasure_notices import ERASURE_NOTICE, NOTICE_SECONDS, post_notice
from hal_engine.orchestrator.storage.files import purge
from hal_engine.orchestrator.storage.kinds import BUDGET, OWNED_BY_USERS, SCRATCH, SESSION
from hal_engine.orchestrator.storage.log import TOMBSTONE_SECONDS
from hal_engine.orchestrator.storage.plugin_logs import plugin_kinds
from hal_engine.plugin import CALLBACK_SECONDS, Plugin
from hal_engine.providers.wrappers.cache import Cached

_MAX_ROUNDS = 3
_TURN_END_SECONDS = 30

Failures = list[tuple[str, Exception]]
"""The parts of an erasure that failed, each with its error."""


class Eraser:
    def __init__(
        self,
        orchestrator: Orchestrator,
        plugins: Sequence[Plugin],
        caches: Sequence[Cached],
        compact_store: Callable[[], Awaitable[None]] | None,
    ) -> None:
        """`compact_store` removes what deleted logs leave in the store's files, if the store can do that."""
        self._orchestrator, self._store = orchestrator, orchestrator.store
        self._plugins, self._caches, self._compact_store = plugins, caches, compact_store
        self._now = orchestrator.storage.now

    async def erase(self, user: User) -> None:
        """Do every part, and then raise HalError if any of them failed."""
        owner = user.owner
        failures: Failures = []
        with _collecting(failures, "ending the user's turns"):
            await self._end_all_work(owner)
        for plugin in self._plugins:
            if plugin.erase_user:
                with _collecting(failures, f"the plugin {plugin.name}"):
                    async with asyncio.timeout(CALLBACK_SECONDS):
                        await call(plugin.erase_user, user)
        for cache in self._caches:
            with _collecting(failures, "the response cache"):
                await cache.erase_user(user)
        with _collecting(failures, "the session store"):
            await self._delete_logs(owner)
            self._forget(owner)
            if self._compact_store:
                await self._compact_store()
        if failures:
            causes = "; ".join(f"{part} ({_cause(error)})" for part, error in failures)
            message = f"The user is not fully erased. Run it again. These parts failed: {causes}."
            errors = ExceptionGroup("The parts that failed", [error for _, error in failures])
            raise HalError("SERVER_ERROR", message) from errors

    async def notice_is_due(self, name: str) -> None:
        """Drop what this process holds of a user whom any process is erasing."""
        notice = await self._store.head(f"{ERASURE_NOTICE}-{name}")
        if notice is None:
            return
        if self._now() >= notice.created_at + NOTICE_SECONDS:
            await self._store.delete(notice.id)
            return
        # A session that reads its tombstone ends its turn and closes its sockets.
        feeds = [feed for feed in self._orchestrator.feeds.open.values() if feed.log.owner == notice.owner]
        for feed in feeds:
            await feed.log.refresh()
        self._forget(notice.owner)
        for cache in self._caches:
            if cache.is_in_memory:
                await cache.erase_user(User.from_owner(notice.owner))

    async def _end_all_work(self, owner: str) -> None:
        """Erase the user's sessions. Repeat if one appears meanwhile, as from a schedule that was firing."""
        await self._post_notice(owner, wake_in=NOTICE_SECONDS)  # From here on, the user's timers do not fire.
        sessions = await self._session_ids(owner)
        for _ in range(_MAX_ROUNDS):
            for kind in SESSION, SCRATCH:
                await self._orchestrator.erase_all(kind, owner, None, commands.erase)
            await self._post_notice(owner, wake_in=0)
            await self._wait_for_turns(owner)
            # A session that could take no tombstone is still listed. It is deleted with the others.
            earlier, sessions = sessions, await self._session_ids(owner)
            if sessions <= earlier:
                return
        raise HalError("BUSY", "the user keeps starting chats, so end their access first")

    async def _post_notice(self, owner: str, *, wake_in: float) -> None:
        with suppress(StoreFull):  # A full store takes nobody else's writes either.
            await post_notice(self._store, owner, self._now(), wake_at=self._now() + wake_in)

    async def _session_ids(self, owner: str) -> set[str]:
        return {head.id for kind in (SESSION, SCRATCH) async for head in self._store.heads(kind, owner)}

    async def _wait_for_turns(self, owner: str) -> None:
        """Other replicas cannot be asked, so they get two polls to notice and a second to end their turns."""
        await asyncio.sleep(min(2 * self._orchestrator.runtime.settings.poll_seconds + 1, TOMBSTONE_SECONDS))
        ending = [
            task
            for run, task in self._orchestrator.runs.items()
            if run.feed.log.owner == owner and run.state.erased
        ]
        if ending:
            _, still_running = await asyncio.wait(ending, timeout=_TURN_END_SECONDS)
            if still_running:
                raise HalError("BUSY", "a tool or a hook ignores cancellation, and is still running")

    async def _delete_logs(self, owner: str) -> None:
        for kind in (*await plugin_kinds(self._store), BUDGET):
            await self._delete_kind(kind, owner)
        for kind in OWNED_BY_USERS:
            async for head in self._store.heads(kind, owner):
                await purge(self._store, head.id)
        await self._delete_kind(ERASURE_NOTICE, owner)

    async def _delete_kind(self, kind: str, owner: str) -> None:
        async for head in self._store.heads(kind, owner):
            await self._store.delete(head.id)

    def _forget(self, owner: str) -> None:
        self._orchestrator.runtime.credentials.forget(owner)
        self._orchestrator.storage.quota.erased(owner)


@contextmanager
def _collecting(failures: Failures, part: str) -> Iterator[None]:
    """Log the block's failure and add it to `failures`, so that the other parts still run."""
    try:
        yield
    except Exception as error:
        log_failure(f"Erasing a user: {part}", error)
        failures.append((part, error))


def _cause(error: Exception) -> str:
    """Only a HalError's text is safe to show. Any other may hold a credential or a message."""
    return error.message.rstrip(".") if isinstance(error, HalError) else type(error).__name__
