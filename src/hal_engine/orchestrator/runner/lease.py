"""A runner's hold on a session, and all that its steps work with."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING

from hal_engine.callbacks import notify
from hal_engine.config.settings import OrchestratorSettings
from hal_engine.core import records as r
from hal_engine.core.errors import HalError
from hal_engine.core.hooks import Callback, E, R
from hal_engine.core.redaction import Redactor
from hal_engine.core.state import State, TurnState
from hal_engine.core.steps import Limits, deadline
from hal_engine.core.text import fix_surrogates
from hal_engine.core.tool import DELEGATE
from hal_engine.core.user import User
from hal_engine.diagnostics import Subject
from hal_engine.orchestrator.agent import Agent
from hal_engine.orchestrator.credentials import Caller, Credentials
from hal_engine.orchestrator.live.feed import Feed
from hal_engine.orchestrator.storage.budget import DailyBudget
from hal_engine.orchestrator.storage.log import Decide

if TYPE_CHECKING:
    from hal_engine.orchestrator.orchestrator import Orchestrator


@dataclass(slots=True)
class Runtime:
    """What all the runners of one engine share."""

    agents: Mapping[str, Agent]
    """By name. That of the default one is empty."""
    settings: OrchestratorSettings
    limits: Limits
    budget: DailyBudget | None
    host_state: object
    redactor: Redactor | None
    credentials: Credentials
    log_error_text: bool = False

    def subject(self, owner: str | None = None, session_id: str | None = None) -> Subject:
        """What the log and the threads need to know about a piece of this engine's work."""
        return Subject(
            owner=owner,
            session_id=session_id,
            turn_id=None,
            tool=None,
            error_text=self.redacted if self.log_error_text else None,
            max_threads=self.settings.max_threads_per_user,
        )

    def redacted(self, text: str) -> str:
        """For a text that becomes a label: once it is cut or on one line, its secrets are not recognised."""
        return self.redactor.hide_or_withhold(fix_surrogates(text)) if self.redactor else fix_surrogates(text)

    def agent_of(self, state: State) -> Agent:
        """An agent that has been removed from the settings may do nothing, and nor may its children."""

        def named(name: str) -> Agent:
            return self.agents.get(name) or replace(self.agents[""], allow_lists=((),))

        agent = named(state.agent)
        if state.parent:
            agent = reduce(Agent.under, map(named, state.parent.agents), agent)
            if len(state.parent.agents) >= self.settings.max_delegation_depth:
                agent = replace(
                    agent, plugins=[plugin for plugin in agent.plugins if plugin.name != DELEGATE]
                )
        return agent


class ClaimLost(Exception):
    """Another runner has the session now, or it was erased."""


class Interrupted(Exception):
    """The turn was stopped, ran out of time or changed hands while a step was waiting."""


class Run:
    def __init__(self, orchestrator: "Orchestrator", feed: Feed, claim: int) -> None:
        self.orchestrator, self.runtime, self.feed, self.claim = (
            orchestrator,
            orchestrator.runtime,
            feed,
            claim,
        )
        self.settings, self.hooks = self.runtime.settings, self.runtime.settings.hooks
        self._scopes: set[asyncio.Timeout] = set()

    @property
    def state(self) -> State:
        return self.feed.log.state

    @property
    def agent(self) -> Agent:
        return self.runtime.agent_of(self.state)

    def caller(self, turn: TurnState) -> Caller:
        assert self.feed.log.owner is not None
        return self.runtime.credentials.of(turn, self.feed.log.owner)

    def who(self, turn: TurnState) -> tuple[User, str, str]:
        """The first three fields of every hook's event."""
        return self.caller(turn).user, self.feed.id, turn.id

    async def notify(self, name: str, hook: Callback[E, R] | None, event: E) -> R | None:
        """Call a hook that can neither fail the turn nor hold it for long."""
        return await notify(name, hook, event, self.settings.tool_timeout_seconds)

    async def spend(self, turn: TurnState, tokens: int) -> None:
        """Charge the user's daily budget. A failure is logged, and is no reason to lose what was paid for."""
        if budget := self.runtime.budget:
            with suppress(HalError):
                await budget.spend(self.who(turn)[0], tokens)

    async def write(self, decide: Decide, *, patient: bool = True) -> Sequence[r.Record]:
        """Append, unless the claim has been lost: this is the fence that keeps a stale runner out."""

        def fenced(state: State, now: float) -> Sequence[r.Record]:
            if not state.held_by(self.claim):
                raise ClaimLost
            return decide(state, now)

        try:
            return await self.feed.log.write(fenced, patient=patient)
        except HalError:
            if self.state.erased:
                raise ClaimLost from None
            raise

    async def hand_back(self) -> None:
        """Leave the turn to the next process. If the store is down, the lease runs out instead."""
        with suppress(ClaimLost, HalError):
            await self.write(lambda state, now: [r.Released(now)], patient=False)

    @property
    def must_stop(self) -> bool:
        turn = self.state.turn
        return turn is None or turn.stopping or not self.state.held_by(self.claim)

    @asynccontextmanager
    async def interruptible(self, turn: TurnState) -> AsyncIterator[None]:
        """Cancel the block, and raise Interrupted, as soon as the turn must not go on."""
        if self.must_stop:
            raise Interrupted
        limit = deadline(turn, self.runtime.limits)
        scope = asyncio.timeout(limit and limit - time.time())
        try:
            async with scope:
                self._scopes.add(scope)
                yield
        except TimeoutError:
            if scope.expired():
                raise Interrupted from None
            raise
        finally:
            self._scopes.discard(scope)

    def log_changed(self) -> None:
        if self._scopes and self.must_stop:
            for scope in self._scopes:
                if not scope.expired():
                    scope.reschedule(0)
