"""The loop: ask what comes next, do it, append the outcome."""

import asyncio
import time
from collections.abc import Sequence
from typing import get_args

from hal_engine.callbacks import call, log_failure, logger
from hal_engine.core import records as r
from hal_engine.core.errors import ErrorCode, HalError, ProviderError
from hal_engine.core.hooks import (
    ErrorEvent,
    InputEvent,
    RecoveryEvent,
    ResponseEvent,
    TurnEndEvent,
    TurnEvent,
)
from hal_engine.core.messages import AssistantMessage
from hal_engine.core.state import State, Turn, fold
from hal_engine.core.steps import (
    OUT_OF_TIME,
    CallModel,
    Rest,
    RunErrand,
    RunTools,
    Screen,
    Write,
    bookkeeping,
    end_turn,
    fill_slots,
    next_step,
)
from hal_engine.core.text import mend
from hal_engine.orchestrator.errands import run_errand
from hal_engine.orchestrator.log import Decide
from hal_engine.orchestrator.model_call import ModelCall
from hal_engine.orchestrator.run import ClaimLost, Interrupted, Run
from hal_engine.orchestrator.tool_round import run_tools

_WITHHELD = "[This message was withheld.]"


class Runner:
    def __init__(self, run: Run) -> None:
        self._run = run

    async def work(self, recovered: bool) -> None:
        """Until the session rests, or changes hands."""
        run = self._run
        run.feed.listeners.add(run.log_changed)
        try:
            if recovered and (turn := run.state.turn):
                await self._run.notify(
                    "on_recovery", run.hooks.on_recovery, RecoveryEvent(*run.who(turn), turn.recoveries)
                )
            while run.state.held_by(run.claim):
                match next_step(run.state, run.runtime.limits, time.time()):
                    case Screen(turn, message):
                        await self._screen(turn, message)
                    case CallModel() as step:
                        await self._call_model(step)
                    case RunTools():
                        await run_tools(run)
                    case RunErrand(errand):
                        await run_errand(run, errand)
                    case Write() | Rest():
                        await self._append(lambda state, now: [])
        except* ClaimLost:
            logger.info("Session %s changed hands", run.feed.id)
        finally:
            run.feed.listeners.discard(run.log_changed)

    async def _screen(self, turn: Turn, message: r.Input) -> None:
        hooks, who = self._run.hooks, self._run.who(turn)
        content, error = message.content, None
        try:
            async with asyncio.timeout(self._run.settings.tool_timeout_seconds):
                if hooks.before_turn and message.id == turn.inputs[0].id:
                    await call(hooks.before_turn, TurnEvent(*who))
                if hooks.before_user_input:
                    rewritten = await call(hooks.before_user_input, InputEvent(*who, content))
                    content = content if rewritten is None else mend(rewritten) or _WITHHELD
        except Exception as raised:
            content, error = _WITHHELD, raised
        else:
            await self._run.notify("after_user_input", hooks.after_user_input, InputEvent(*who, content))
        change = None if content == message.content else content
        await self._append(lambda state, now: [r.Screened(now, message.id, change)], turn, error)

    async def _call_model(self, step: CallModel) -> None:
        model_call, error = ModelCall(self._run, step), None
        try:
            await model_call.stream()
        except ClaimLost:
            raise
        except Exception as raised:
            error = raised
        reply = model_call.outcome(error)
        if reply and not error and (hook := self._run.hooks.after_model_response):
            event = ResponseEvent(*self._run.who(step.turn), AssistantMessage(reply.parts).text, reply.usage)
            await self._run.notify("after_model_response", hook, event)

        def outcome(state: State, now: float) -> Sequence[r.Record]:
            if reply is None:
                return []
            return [reply, *fill_slots(fold(state, [reply]).entry_count, state.reserved, now)]

        await self._append(outcome, step.turn, error)

    async def _append(
        self, outcome: Decide, turn: Turn | None = None, error: Exception | None = None
    ) -> None:
        """Write a step's outcome, the ending that `error` calls for, and the bookkeeping that follows."""
        run = self._run
        failure = await self._report(turn, error) if turn and error else None

        def decide(state: State, now: float) -> Sequence[r.Record]:
            records = list(outcome(state, now))
            state = fold(state, records)
            if failure and state.turn and not state.turn.stopping:
                ending = end_turn(state, now, "failed", failure)
                records, state = records + ending, fold(state, ending)
            return records + bookkeeping(state, run.runtime.limits, now)

        turn = run.state.turn
        if not (turn and run.hooks.after_turn):
            await run.write(decide)
            return
        closed = run.feed.closing[turn.id] = asyncio.Event()
        try:
            for record in await run.write(decide):
                if isinstance(record, r.Finished):
                    event = TurnEndEvent(*run.who(turn), record.status, record.usage)
                    await self._run.notify("after_turn", run.hooks.after_turn, event)
        finally:
            run.feed.closing.pop(turn.id, None)
            closed.set()

    async def _report(self, turn: Turn, error: Exception) -> r.Failure:
        """Tell the operator what went wrong, and return what clients may know of it."""
        if isinstance(error, Interrupted):
            return OUT_OF_TIME  # Unless the turn was stopped, which then decides its ending.
        if isinstance(error, ProviderError):
            logger.warning("The model call failed: %s %s %s", error.code, error.message, error.detail)
        elif not isinstance(error, HalError):
            log_failure("A turn", error)
        await self._run.notify("on_error", self._run.hooks.on_error, ErrorEvent(*self._run.who(turn), error))
        if isinstance(error, HalError):
            code = error.code if error.code in get_args(ErrorCode) else "SERVER_ERROR"
            return r.Failure(code, self._run.runtime.redacted(error.message), error.retry_after)
        return r.Failure("SERVER_ERROR", "Something went wrong on the server.")
