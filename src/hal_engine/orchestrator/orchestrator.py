"""Guards sessions, takes commands for them, and gives a runner to each that has work."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache, partial

import msgspec
from msgspec.structs import replace

from hal_engine.core import commands
from hal_engine.core import records as r
from hal_engine.core.broker import Broker
from hal_engine.core.commands import MAX_ID_CHARS
from hal_engine.core.errors import ChatLost, HalError, StoreFull
from hal_engine.core.outbox import OutboxItem, Report, StartChild, StopChild, delivered
from hal_engine.core.state import State, fold
from hal_engine.core.steps import wake_at
from hal_engine.core.text import cap
from hal_engine.core.user import User
from hal_engine.diagnostics import log_failure, set_subject, working_on
from hal_engine.orchestrator.agent import Agent
from hal_engine.orchestrator.live.feed import Feed, Feeds
from hal_engine.orchestrator.live.relay import Relay
from hal_engine.orchestrator.runner.lease import Run
from hal_engine.orchestrator.runner.loop import Runner
from hal_engine.orchestrator.runtime import Runtime
from hal_engine.orchestrator.storage.files import purge
from hal_engine.orchestrator.storage.guarded_store import unavailable
from hal_engine.orchestrator.storage.kinds import CHILD
from hal_engine.orchestrator.storage.log import TOMBSTONE_SECONDS, Decide, Storage, not_found
from hal_engine.orchestrator.storage.plugin_logs import Logs
from hal_engine.tasks import cancel_all

MayOpen = Callable[[User], Awaitable[bool]]
"""Gets a session's owner, and says whether another user may open that session."""

_HAND_BACK_SECONDS = 1


class Orchestrator:
    def __init__(self, storage: Storage, runtime: Runtime, broker: Broker | None) -> None:
        self.storage, self.store, self.runtime, self.broker = storage, storage.store, runtime, broker
        self.feeds = Feeds(storage, runtime.settings.delta_window_seconds, self._log_changed)
        self.runs: dict[Run, asyncio.Task[None]] = {}
        self.logs = cache(partial(Logs, storage))
        self._id = uuid.uuid4().hex[:12]
        self.relay = Relay(broker, self._id, self.feeds) if broker else None

    @property
    def is_draining(self) -> bool:
        return not self.runtime.limits.starts_turns

    @is_draining.setter
    def is_draining(self, value: bool) -> None:
        self.runtime.limits = replace(self.runtime.limits, starts_turns=not value)

    @contextmanager
    def fresh(self, user: User, session_id: str | None = None) -> Iterator[Feed]:
        """A new session, which is stored only once something is written to it."""
        with (
            self.feeds.hold(session_id or str(uuid.uuid4())) as feed,
            working_on(**self.runtime.subject(user.owner, feed.id)),
        ):
            feed.log.assign_to(user.owner)
            yield feed

    async def create(self, user: User, session_id: str, first: Callable[[float], Sequence[r.Record]]) -> None:
        """Store a session under an id that the server derived, with these first records, unless it exists."""
        with self.feeds.hold(session_id) as feed:
            await feed.log.refresh()
            if feed.log.state.erased:
                raise HalError(
                    "BUSY", "That chat is being erased. Try again shortly.", retry_after=TOMBSTONE_SECONDS
                )
            feed.log.assign_to(user.owner)
            await feed.log.write(lambda state, now: [] if state.length else first(now))

    @asynccontextmanager
    async def open(
        self,
        user: User,
        session_id: str,
        *,
        refresh: bool = False,
        limited: bool = True,
        may_open: MayOpen | None = None,
    ) -> AsyncIterator[Feed]:
        """The only way to an existing session, and so the one place that checks whose it is.

        With `limited`, the session counts against what the user may have open. The engine's own work
        must not count. With `may_open`, that function decides, and a session that it refuses does not exist.
        """
        if not is_session_id(session_id):
            raise not_found()
        with self.feeds.hold(session_id) as feed, working_on(**self.runtime.subject(user.owner, feed.id)):
            if feed.log.owner is None and limited:
                await self.feeds.load(feed, user.owner, self.runtime.settings.max_open_bytes_per_user)
            elif refresh or feed.log.owner is None:
                await feed.log.refresh()
            if feed.log.owner is None or feed.log.state.erased:
                raise feed.log.gone()
            if may_open and not await may_open(User.from_owner(feed.log.owner)):
                raise not_found()
            if not may_open and feed.log.owner != user.owner:
                raise _forbidden()
            yield feed

    async def submit(self, feed: Feed, command: Decide) -> Sequence[r.Record]:
        """Append a command's records. If they leave work without a runner, claim it in the same append."""
        claim: r.Claimed | None = None
        recovered = False

        def decide(state: State, now: float) -> Sequence[r.Record]:
            nonlocal claim, recovered
            records, claim, recovered = command(state, now), None, state.claim is not None
            if self.is_draining or feed.is_running_here:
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
            if (
                refusal.__cause__
                or feed.log.is_stale
                or isinstance(refusal, StoreFull)
                or not await feed.log.refresh()
            ):
                raise
            return await self.submit(feed, command)
        if not records and feed.log.state.length == length and await feed.log.refresh():
            return await self.submit(feed, command)
        if claim and self.is_draining:  # The drain began during the append, and will not wait for a runner.
            await Run(self.runtime, feed, claim.number).hand_back()
        elif claim:
            self._start(Run(self.runtime, feed, claim.number), recovered)
        return records

    async def descendants(self, user: User, state: State) -> Sequence[tuple[str, State]]:
        """The id and state of each session that this one waits for, however deep."""
        found: list[tuple[str, State]] = []
        for child in state.turn.children if state.turn and not state.turn.stopping else ():
            try:
                async with self.open(user, child.session_id, refresh=True) as feed:
                    found += [(feed.id, feed.log.state), *await self.descendants(user, feed.log.state)]
            except HalError as error:
                if error.code != "NOT_FOUND":  # A child that is not found has not been started yet.
                    raise
        return found

    async def erase_own(self, user: User, session_id: str) -> None:
        """Erase a session at its owner's request, even one that is too damaged to open."""
        try:
            async with self.open(user, session_id, limited=False) as feed:
                if feed.log.state.parent:
                    message = "The work of a delegated agent is erased with the chat above it."
                    raise HalError("INVALID_MESSAGE", message)
                await self.erase(feed)
        except ChatLost:
            head = await self.store.head(session_id)
            if head and head.owner != user.owner:
                raise _forbidden() from None
            await purge(self.store, session_id)
        self.storage.quota.erased(user.owner)

    async def erase(self, feed: Feed, command: Decide = commands.erase) -> None:
        """Erase a session, unless `command` gives nothing, and then its children, which may be at work."""
        try:
            if feed.log.is_stalled:
                raise unavailable()
            if not await feed.log.write(command):
                return
        except HalError as error:
            if error.code != "SERVICE_UNAVAILABLE" or not command(feed.log.state, self.storage.now()):
                raise
            # A store that is full takes no tombstone, and only deleting makes room in it.
            await purge(self.store, feed.id)
            return feed.log.forget()
        with suppress(HalError):  # Any that are missed are deleted with it, a few seconds later.
            await self.erase_all(CHILD, feed.id, None, commands.erase)

    async def erase_all(
        self, kind: str, owner: str | None, before: tuple[float, str] | None, command: Decide
    ) -> None:
        async for head in self.store.heads(kind, owner, before):
            with self.feeds.hold(head.id) as feed, working_on(session_id=head.id), suppress(HalError):
                await feed.log.refresh()
                if feed.log.is_damaged:
                    await purge(self.store, head.id)
                elif feed.log.owner:
                    await self.erase(feed, command)

    async def check_ready(self) -> None:
        if self.is_draining:
            raise HalError("SERVICE_UNAVAILABLE", "The server is shutting down.")
        self.check_broker()
        await self.store.check_writable()

    def check_broker(self) -> None:
        if self.relay and not self.relay.link.is_up:
            raise HalError(
                "SERVICE_UNAVAILABLE", "The broker cannot be reached. Try again shortly.", retry_after=1
            )

    async def drain(self) -> None:
        """Start nothing new, give running turns the grace period, and hand the rest to the next process."""
        had_grace, self.is_draining = self.is_draining, True
        if self.runs and not had_grace:
            await asyncio.wait(self.runs.values(), timeout=self.runtime.settings.shutdown_grace_seconds)
        # A turn that cannot be handed back in time, because the store is silent, is left to its lease.
        await cancel_all(list(self.runs.values()), cleanup_seconds=_HAND_BACK_SECONDS)
        for feed in self.feeds.open.values():
            feed.close()

    async def _deliver(self, feed: Feed, item: OutboxItem) -> None:
        assert feed.log.owner is not None
        user = User.from_owner(feed.log.owner)
        command: Decide
        match item:
            case r.Emitted(at, kind, name, data):
                await self.logs(kind).append(name, user, [msgspec.json.encode(data)], wake_at=at)
                return
            case StartChild(_, spec):
                id, command = spec.child.session_id, lambda state, now: []
                if turn := feed.log.state.turn:
                    self.runtime.credentials.pass_on(turn, spec.task.turn_id)
                await self.create(
                    user,
                    id,
                    lambda now: [
                        r.Created(now, r.FORMAT, parent=spec.parent),
                        r.Started(now, 0, spec.task),
                    ],
                )
            case StopChild(_, spec):
                id, command = spec.child.session_id, commands.stop
            case Report(parent, content):
                capped = replace(item, content=cap(content, self.runtime.settings.max_tool_result_chars))
                id, command = parent.session_id, partial(commands.report, report=capped)
        async with self.open(user, id, refresh=True, limited=False) as other:
            await self.submit(other, command)

    async def _deliver_emitted(self, feed: Feed) -> None:
        """Empty the outbox of what was emitted with a runner's last append. If this fails, the sweeper does.

        It takes no claim, or a message that another replica accepted meanwhile would be run here, without its
        credentials. That is safe because an item can be delivered twice, and no runner is at the outbox.
        """
        items = feed.log.state.outbox
        if feed.log.state.claim or not items or not all(isinstance(item, r.Emitted) for item in items):
            return

        def confirm(state: State, now: float) -> list[r.Record]:
            is_unchanged = not state.claim and state.outbox[: len(items)] == items
            return [delivered(item, now) for item in items] if is_unchanged else []

        with suppress(HalError):
            for item in items:
                await self._deliver(feed, item)
            await feed.log.write(confirm)

    def _start(self, run: Run, recovered: bool) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            del self.runs[run]
            run.feed.runner_ended(run.claim)

        run.feed.runner_started(run.claim)
        self.runs[run] = asyncio.create_task(self._run_turns(run, recovered), name=f"hal turn {run.feed.id}")
        self.runs[run].add_done_callback(finished)

    async def _run_turns(self, run: Run, recovered: bool) -> None:
        set_subject(**self.runtime.subject(run.feed.log.owner, run.feed.id))
        try:
            await Runner(run, self._deliver).work(recovered)
            await self._deliver_emitted(run.feed)
        except asyncio.CancelledError:
            if self.is_draining:
                await run.hand_back()
            raise
        except Exception as error:
            log_failure("A runner", error)  # Its lease runs out, and the turn is recovered as after a crash.

    def _log_changed(
        self, feed: Feed, before: State, records: Sequence[r.Record], written_here: bool
    ) -> None:
        after = feed.log.state
        self.runtime.credentials.drop_unused(before, after)
        if self.relay:
            self.relay.log_changed(feed, written_here)
        if written_here:
            # An erased state no longer says which agent the session had.
            self._notify_observers(feed.id, self.runtime.agent_of(before if after.erased else after), records)

    def _notify_observers(self, session_id: str, agent: Agent, records: Sequence[r.Record]) -> None:
        for plugin in agent.plugins:
            if not plugin.observe:
                continue
            for record in records:
                try:
                    plugin.observe(session_id, msgspec.to_builtins(record))
                except Exception as error:
                    log_failure(f"The observer of plugin {plugin.name}", error)


def is_session_id(text: str) -> bool:
    """Whether a store can be asked for this id."""
    return len(text) <= MAX_ID_CHARS and text.isascii() and text.isprintable()


def _forbidden() -> HalError:
    return HalError("FORBIDDEN", "That chat belongs to someone else.")
