"""The work that time brings: leases, crashed turns, plugins' timers, retention, and other processes' news."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial

from msgspec.structs import replace

from hal_engine.callbacks import call
from hal_engine.core import commands
from hal_engine.core import records as r
from hal_engine.core.errors import HalError
from hal_engine.core.hooks import Callback
from hal_engine.core.state import State
from hal_engine.diagnostics import log_failure, set_subject
from hal_engine.orchestrator.orchestrator import Orchestrator
from hal_engine.orchestrator.runner.lease import ClaimLost, Run
from hal_engine.orchestrator.storage.erasure_notices import ERASURE_NOTICE, is_being_erased
from hal_engine.orchestrator.storage.files import purge
from hal_engine.orchestrator.storage.kinds import (
    CHILD,
    CONVERSATIONS,
    ERASED,
    KINDS,
    SCRATCH,
    SESSION,
)
from hal_engine.orchestrator.storage.plugin_logs import NOBODY, log_name
from hal_engine.tasks import BackgroundTasks

_BATCH = 100
_MAX_WAKING = 1_000
_BATCH_SECONDS = 1
_CLOCK_SKEW_SECONDS = 2
_BACKOFF_SECONDS = 30
_WAKE_SECONDS = 30
_RETENTION_EVERY_SECONDS = 60


class Sweeper:
    def __init__(
        self, orchestrator: Orchestrator, on_due: Mapping[str, Callback[str, object] | None]
    ) -> None:
        """`on_due` has each kind of log that the plugins keep. A due log without a function is deleted."""
        self._on_due, self._now = on_due, orchestrator.storage.now
        self._background = BackgroundTasks()
        self._orchestrator, self._store = orchestrator, orchestrator.store
        self._settings = orchestrator.runtime.settings
        self._polled_at = self._now()
        self._retry_at: dict[str, float] = {}
        """Due logs that could not be woken here, and when to try again."""
        self._waking: set[str] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        settings = self._settings
        loops = [
            _every(settings.lease_seconds / 6, self._renew_leases),
            self._keep_waking(),
            _every(settings.poll_seconds, self._poll),
        ]
        if days := settings.retention_days:
            age = days * 86_400
            loops.append(_every(min(_RETENTION_EVERY_SECONDS, age), partial(self._erase_older_than, age)))
        async with self._background.running(*loops):
            yield

    async def _keep_waking(self) -> None:
        seconds = self._settings.poll_seconds
        while True:
            await _run_all([self._wake_due()])
            await asyncio.sleep(seconds - self._now() % seconds)  # In step with the clock, as cron is.

    async def _renew_leases(self) -> None:
        lease = self._settings.lease_seconds

        def renewal(state: State, now: float) -> list[r.Record]:
            return [replace(state.claim, at=now, until=now + lease)] if state.claim else []

        async def renew(run: Run) -> None:
            set_subject(owner=run.feed.log.owner, session_id=run.feed.id)
            with suppress(ClaimLost):
                await run.write(renewal, patient=False)

        soon = self._now() + lease * 2 / 3
        await _run_all(
            renew(run) for run in self._orchestrator.runs if (c := run.state.claim) and c.until < soon
        )

    async def _wake_due(self) -> None:
        now = self._now()
        self._retry_at = {id: retry_at for id, retry_at in self._retry_at.items() if retry_at > now}
        tried: set[str] = set()
        while not self._orchestrator.is_draining and len(self._waking) < _MAX_WAKING:
            skipped = self._retry_at.keys() | self._waking
            due = await self._store.due(now, limit := _BATCH + len(skipped))
            if not (batch := [id for id in due if id not in skipped and id not in tried]):
                break
            tried.update(batch)
            self._waking.update(batch)
            # A log that takes longer goes on in the background, so that it delays no other.
            await asyncio.wait(
                [self._background.start(self._wake(id)) for id in batch], timeout=_BATCH_SECONDS
            )
            if len(due) < limit:
                break

    async def _wake(self, id: str) -> None:
        """Whatever is wrong with one log, it is set aside for a while and the others get their turn."""
        try:
            async with asyncio.timeout(_WAKE_SECONDS):
                is_done = await self._handle_due(id)
        except Exception as error:
            is_done = isinstance(error, HalError) and error.code == "SERVICE_UNAVAILABLE"
            if not is_done:
                log_failure(f"Waking the log {id}", error)
        finally:
            self._waking.discard(id)
        if not is_done:
            self._retry_at[id] = self._now() + _BACKOFF_SECONDS

    async def _handle_due(self, id: str) -> bool:
        """Do what a due log needs. False means that it is still due, and this process cannot help it now."""
        head = await self._store.head(id)
        if head is None or head.wake_at is None or head.wake_at > self._now():
            return True
        if on_due := self._on_due.get(head.kind):
            if head.kind != ERASURE_NOTICE and await is_being_erased(self._store, head.owner):
                return True  # The timer could bring back what is being erased.
            set_subject(owner=None if head.owner == NOBODY else head.owner)
            await call(on_due, log_name(head))
            return await self._store.head(id) != head
        if head.kind not in (*KINDS, *self._on_due):  # Only a later release or another plugin knows it.
            return False
        if head.kind not in CONVERSATIONS:
            await purge(self._store, id)  # For any other log, being due means being over.
            return True
        with self._orchestrator.feeds.hold(id) as feed:
            set_subject(session_id=id, owner=None if head.kind == CHILD else head.owner)
            await feed.log.refresh()
            if feed.log.is_damaged:
                if head.kind == SCRATCH:
                    await purge(self._store, id)
                return False
            if commands.expire(feed.log.state, self._now()):
                await self._orchestrator.erase(feed, commands.expire)
            else:
                await self._orchestrator.submit(feed, lambda state, now: [])
        return True

    async def _poll(self) -> None:
        """Refresh the open sessions that other processes changed. One query finds them all."""
        self._orchestrator.storage.recent_states.drop_expired()
        feeds, started_at = self._orchestrator.feeds.open, self._now()
        since, before = self._polled_at - _CLOCK_SKEW_SECONDS, None
        # A turn that runs elsewhere is read directly, so that its ending does not depend on any clock.
        stale = {feed for feed in self._orchestrator.feeds.busy() if not feed.is_running_here}
        while feeds:
            heads = await self._store.find(SESSION, None, before, _BATCH)
            stale.update(
                f for head in heads if (f := feeds.get(head.id)) and head.length != f.log.state.length
            )
            if len(heads) < _BATCH or heads[-1].updated_at < since:
                break
            before = heads[-1].updated_at, heads[-1].id
        if feeds:
            erased = await self._store.find(ERASED, None, None, _BATCH)
            stale.update(feeds[head.id] for head in erased if head.id in feeds)
        await _run_all(feed.log.refresh() for feed in stale)
        self._polled_at = started_at

    async def _erase_older_than(self, seconds: float) -> None:
        cutoff = self._now() - seconds

        def erase_if_still_old(state: State, now: float) -> list[r.Record]:
            return commands.erase(state, now) if state.updated_at < cutoff else []

        await self._orchestrator.erase_all(SESSION, None, (cutoff, ""), erase_if_still_old)


async def _every(seconds: float, job: Callable[[], Awaitable[None]]) -> None:
    while True:
        await _run_all([job()])
        await asyncio.sleep(seconds)


async def _run_all(jobs: Iterable[Awaitable[object]]) -> None:
    """Run side by side. A failure is logged and stops no other job, and the next round tries again."""
    for outcome in await asyncio.gather(*jobs, return_exceptions=True):
        if isinstance(outcome, Exception) and not isinstance(outcome, HalError):
            log_failure("The sweeper", outcome)
