"""A runner's hold on a session, and all that its steps work with."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from hal_engine.callbacks import notify
from hal_engine.core import records as r
from hal_engine.core.errors import HalError
from hal_engine.core.hooks import Callback, E, R
from hal_engine.core.messages import Usage
from hal_engine.core.state import State, TurnState
from hal_engine.core.steps import deadline
from hal_engine.core.user import User
from hal_engine.orchestrator.agent import Agent
from hal_engine.orchestrator.credentials import Caller
from hal_engine.orchestrator.live.feed import Feed
from hal_engine.orchestrator.runtime import Runtime
from hal_engine.orchestrator.storage.log import Decide


class ClaimLost(Exception):
    """Another runner has the session now, or it was erased."""


class Interrupted(Exception):
    """The turn was stopped, ran out of time or changed hands while a step was waiting."""


class Run:
    """One claim on a session.

    Every step writes through it, so a runner that lost the claim writes nothing.
    """

    def __init__(self, runtime: Runtime, feed: Feed, claim: int) -> None:
        self.runtime, self.feed, self.claim = runtime, feed, claim
        self.settings, self.now = runtime.settings, feed.log.storage.now
        self.agent = runtime.agent_of(feed.log.state)
        self.hooks = self.agent.hooks
        self._timeouts: set[asyncio.Timeout] = set()

    @property
    def state(self) -> State:
        return self.feed.log.state

    def caller(self, turn: TurnState) -> Caller:
        assert self.feed.log.owner is not None
        return self.runtime.credentials.of(turn, self.feed.log.owner)

    def agent_for(self, turn: TurnState) -> Agent:
        """The session's agent, with only the tools to which the turn's messages have narrowed it."""
        narrowed, skills = turn.allow_lists, turn.inputs[0].skills
        if not narrowed and skills is None:
            return self.agent
        return replace(self.agent, allow_lists=self.agent.allow_lists + narrowed, skills=skills)

    def who(self, turn: TurnState) -> tuple[User, str, str]:
        """The user, the session's id and the turn's id, with which every hook's event begins."""
        return self.caller(turn).user, self.feed.id, turn.id

    async def notify(self, name: str, hook: Callback[E, R] | None, event: E) -> R | None:
        """Call a hook that can neither fail the turn nor hold it for long."""
        return await notify(name, hook, event, self.settings.hook_seconds)

    async def spend(self, turn: TurnState, usage: Usage) -> None:
        """Charge the user's budgets. A failure is logged, and is no reason to lose what was paid for."""
        if budget := self.runtime.budget:
            with suppress(HalError):
                await budget.spend(self.who(turn)[0], usage)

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
        return turn is None or turn.stopping or bool(turn.refusal) or not self.state.held_by(self.claim)

    @asynccontextmanager
    async def interruptible(self, turn: TurnState) -> AsyncIterator[None]:
        """Cancel the block, and raise Interrupted, as soon as the turn must not go on."""
        if self.must_stop:
            raise Interrupted
        limit = deadline(turn, self.runtime.limits)
        scope = asyncio.timeout(limit and limit - self.now())
        try:
            async with scope:
                self._timeouts.add(scope)
                yield
        except TimeoutError:
            if scope.expired():
                raise Interrupted from None
            raise
        finally:
            self._timeouts.discard(scope)

    def log_changed(self) -> None:
        if self._timeouts and self.must_stop:
            for scope in self._timeouts:
                if not scope.expired():
                    scope.reschedule(0)
