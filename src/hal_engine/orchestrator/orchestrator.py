"""Guards sessions, takes commands for them, and gives a runner to each that has work."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

import msgspec
from msgspec.structs import replace

from hal_engine.callbacks import log_failure
from hal_engine.core import commands
from hal_engine.core import records as r
from hal_engine.core.broker import Broker
from hal_engine.core.errors import HalError
from hal_engine.core.state import State, fold
from hal_engine.core.steps import wake_at
from hal_engine.core.store import Head, SessionStore
from hal_engine.core.user import User
from hal_engine.orchestrator.feed import Feed, Feeds
from hal_engine.orchestrator.kinds import CHILD, SESSION
from hal_engine.orchestrator.log import TOMBSTONE_SECONDS, Decide, from_store, not_found
from hal_engine.orchestrator.relay import Relay
from hal_engine.orchestrator.run import Run, Runtime
from hal_engine.orchestrator.runner import Runner

MAX_ID_CHARS = 128
_PAGE = 100


class Orchestrator:
    def __init__(self, store: SessionStore, runtime: Runtime, broker: Broker | None) -> None:
        self.store, self.runtime, self.broker = store, runtime, broker
        self.feeds = Feeds(store, runtime.settings.delta_window_seconds, runtime.redactor, self._log_changed)
        self.runs: dict[Run, asyncio.Task[None]] = {}
        self._id = uuid.uuid4().hex[:12]
        self.relay = Relay(broker, self._id, self.feeds) if broker else None

    @property
    def is_draining(self) -> bool:
        return not self.runtime.limits.starts_turns

    @is_draining.setter
    def is_draining(self, value: bool) -> None:
        self.runtime.limits = replace(self.runtime.limits, starts_turns=not value)

    @contextmanager
    def fresh(self, user: User) -> Iterator[Feed]:
        """A new session, which is stored only once something is written to it."""
        with self.feeds.hold(str(uuid.uuid4())) as feed:
            feed.log.owner = user.owner
            yield feed

    async def create(self, user: User, session_id: str, first: Callable[[float], Sequence[r.Record]]) -> None:
        """Store a session under an id that the server derived, with these first records, unless it exists."""
        with self.feeds.hold(session_id) as feed:
            await feed.log.refresh()
            if feed.log.state.erased:
                raise HalError(
                    "BUSY", "That chat is being erased. Try again shortly.", retry_after=TOMBSTONE_SECONDS
                )
            feed.log.owner = feed.log.owner or user.owner
            await feed.log.write(lambda state, now: [] if state.length else first(now))

    @asynccontextmanager
    async def open(self, user: User, session_id: str, *, refresh: bool = False) -> AsyncIterator[Feed]:
        """The only way to an existing session, and so the one place that checks whose it is."""
        if len(session_id) > MAX_ID_CHARS or not (session_id.isascii() and session_id.isprintable()):
            raise not_found()
        with self.feeds.hold(session_id) as feed:
            if refresh or feed.log.owner is None:
                await feed.log.refresh()
            if feed.log.owner is None or feed.log.state.erased:
                raise feed.log.gone()
            if feed.log.owner != user.owner:
                raise HalError("FORBIDDEN", "That chat belongs to someone else.")
            yield feed

    async def find(self, user: User, before: tuple[float, str] | None, limit: int) -> Sequence[Head]:
        return await from_store(self.store.find(SESSION, user.owner, before, limit))

    async def submit(self, feed: Feed, command: Decide) -> Sequence[r.Record]:
        """Append a command's records. If they leave work without a runner, claim it in the same append."""
        claim: r.Claimed | None = None
        recovered = False

        def decide(state: State, now: float) -> Sequence[r.Record]:
            nonlocal claim, recovered
            records, claim, recovered = command(state, now), None, state.claim is not None
            if self.is_draining or self._is_running_here(feed):
                return records
            due = wake_at(fold(state, records))
            if due is None or due > now:
                return records
            claim = r.Claimed(now, state.claim_count + 1, self._id, now + self.runtime.settings.lease_seconds)
            return [claim, *records]

        length = feed.log.state.length
        try:
            records = await feed.log.write(decide)
        except HalError as refusal:
            # A refusal is only as good as the state behind it, and another process may have moved that on.
            # One with a cause comes from the store itself.
            if refusal.__cause__ or feed.log.is_lost or not await feed.log.refresh():
                raise
            return await self.submit(feed, command)
        if not records and feed.log.state.length == length and await feed.log.refresh():
            return await self.submit(feed, command)
        if claim and self.is_draining:  # That began during the append, and would not wait for this runner.
            await Run(self, feed, claim.number).hand_back()
        elif claim:
            self._start(Run(self, feed, claim.number), recovered)
        return records

    async def erase(self, feed: Feed, command: Decide = commands.erase) -> None:
        """Erase a session, unless `command` gives nothing, and then its children, which may be at work."""
        if not await feed.log.write(command):
            return
        with suppress(HalError):  # Any that are missed are deleted with it, a few seconds later.
            await self.erase_all(CHILD, feed.id, None, commands.erase)

    async def erase_all(
        self, kind: str, owner: str | None, before: tuple[float, str] | None, command: Decide
    ) -> None:
        while heads := await from_store(self.store.find(kind, owner, before, _PAGE)):
            for head in heads:
                with self.feeds.hold(head.id) as feed, suppress(HalError):
                    await feed.log.refresh()
                    if feed.log.owner:
                        await self.erase(feed, command)
            before = heads[-1].updated_at, heads[-1].id

    async def check_ready(self) -> None:
        if self.is_draining:
            raise HalError("SERVICE_UNAVAILABLE", "The server is shutting down.")
        self.check_broker()
        await from_store(self.store.read("ready", 0, 0))

    def check_broker(self) -> None:
        if self.relay and not self.relay.link.is_up:
            raise HalError(
                "SERVICE_UNAVAILABLE", "The broker cannot be reached. Try again shortly.", retry_after=1
            )

    async def drain(self) -> None:
        """Start nothing new, give running turns the grace period, and hand the rest to the next process."""
        self.is_draining = True
        if self.runs:
            await asyncio.wait(self.runs.values(), timeout=self.runtime.settings.shutdown_grace_seconds)
        tasks = list(self.runs.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for feed in self.feeds.open.values():
            feed.close()

    def _is_running_here(self, feed: Feed) -> bool:
        """Then a lease that lapsed, as during an outage of the store, is renewed and not taken over."""
        claim = feed.log.state.claim
        return claim is not None and claim.number in feed.claims

    def _start(self, run: Run, recovered: bool) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            del self.runs[run]
            run.feed.claims.discard(run.claim)
            self.feeds.release(run.feed)

        self.feeds.retain(run.feed)
        run.feed.claims.add(run.claim)
        self.runs[run] = asyncio.create_task(self._work(run, recovered), name=f"hal turn {run.feed.id}")
        self.runs[run].add_done_callback(finished)

    async def _work(self, run: Run, recovered: bool) -> None:
        try:
            await Runner(run).work(recovered)
        except asyncio.CancelledError:
            if self.is_draining:
                await run.hand_back()
            raise
        except Exception as error:
            log_failure("A runner", error)  # Its lease runs out, and the turn is recovered as after a crash.

    def _log_changed(self, feed: Feed, records: Sequence[r.Record], written_here: bool) -> None:
        if self.relay:
            self.relay.log_changed(feed, written_here)
        for plugin in self.runtime.agent_of(feed.log.state).plugins if written_here else ():
            if plugin.observe:
                for record in records:
                    try:
                        plugin.observe(feed.id, msgspec.to_builtins(record))
                    except Exception as error:
                        log_failure(f"The observer of plugin {plugin.name}", error)
