"""The loop: ask what comes next, do it, append the outcome."""

import asyncio
from collections.abc import Sequence
from typing import get_args

from msgspec.structs import replace

from hal_engine.callbacks import call
from hal_engine.core import records as r
from hal_engine.core.errors import ErrorCode, Filtered, HalError, ProviderError
from hal_engine.core.hooks import (
    ErrorEvent,
    InputEvent,
    RecoveryEvent,
    ResponseEvent,
    TurnEndEvent,
    TurnEvent,
)
from hal_engine.core.messages import AssistantMessage, Text, Thinking
from hal_engine.core.state import WITHHELD, State, TurnState, fold
from hal_engine.core.steps import (
    OUT_OF_TIME,
    CallModel,
    Deliver,
    Rest,
    RunTools,
    Screen,
    Write,
    bookkeeping,
    end_turn,
    fill_slots,
    next_step,
)
from hal_engine.core.text import fix_surrogates
from hal_engine.diagnostics import failure_detail, log_failure, logger, set_subject
from hal_engine.orchestrator.runner.children import Send, deliver
from hal_engine.orchestrator.runner.lease import ClaimLost, Interrupted, Run
from hal_engine.orchestrator.runner.model import ModelCall
from hal_engine.orchestrator.runner.tools import run_tools
from hal_engine.orchestrator.storage.log import Decide


class Runner:
    def __init__(self, run: Run, send: Send) -> None:
        self._run, self._send = run, send

    async def work(self, recovered: bool) -> None:
        """Take steps until the session rests, or another runner takes it over."""
        run = self._run
        try:
            with run.feed.listening(run.log_changed):
                if recovered and (turn := run.state.turn):
                    set_subject(turn_id=turn.id)
                    event = RecoveryEvent(*run.who(turn), turn.recoveries)
                    await run.notify("on_recovery", run.hooks.on_recovery, event)
                while run.state.held_by(run.claim):
                    await self._take_step()
        except* ClaimLost:
            logger.info("The session changed hands.")

    async def _take_step(self) -> None:
        run = self._run
        set_subject(turn_id=run.state.turn.id if run.state.turn else None)
        match next_step(run.state, run.runtime.limits, run.now()):
            case Screen(turn, message):
                await self._screen(turn, message)
            case CallModel() as step:
                await self._call_model(step)
            case RunTools():
                await run_tools(run, self._send)
            case Deliver(item):
                await deliver(run, item, self._send)
            case Write() | Rest():
                await self._append(lambda state, now: [])

    async def _screen(self, turn: TurnState, message: r.Input) -> None:
        hooks, who = self._run.hooks, self._run.who(turn)
        content, error = message.content, None
        is_from_user = message in turn.messages and not message.is_notice  # A retry's own input is not one.
        try:
            async with asyncio.timeout(self._run.settings.hook_seconds):
                if hooks.before_turn and message.id == turn.inputs[0].id:
                    await call(hooks.before_turn, TurnEvent(*who))
                if hooks.before_user_input and is_from_user and not message.is_rewritten:
                    rewritten = await call(hooks.before_user_input, InputEvent(*who, content))
                    if rewritten is not None and rewritten != content:
                        content = fix_surrogates(rewritten) or WITHHELD
        except Exception as raised:
            content, error = WITHHELD, raised
        else:
            if is_from_user:
                await self._run.notify("after_user_input", hooks.after_user_input, InputEvent(*who, content))
        # In a retry, the history has the message as withheld, so even an unchanged text is a change.
        change = None if content == message.content and message not in turn.retried else content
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
        if reply and self._run.hooks.rewrite_response:
            reply, error = await self._rewritten(step.turn, reply, error)
        if reply and not error and (hook := self._run.hooks.after_model_response):
            await self._run.notify("after_model_response", hook, self._response_event(step.turn, reply))

        def outcome(state: State, now: float) -> Sequence[r.Record]:
            if reply is None:
                return []
            if state.reserved <= reply.index:
                return [reply]
            return [reply, *fill_slots(fold(state, [reply]).entry_count, state.reserved, now)]

        await self._append(outcome, step.turn, error)

    async def _rewritten(
        self, turn: TurnState, reply: r.Replied, error: Exception | None
    ) -> tuple[r.Replied, Exception | None]:
        """The reply as `rewrite_response` leaves it. Of one that it has not passed, only usage is kept."""
        run, event = self._run, self._response_event(turn, reply)
        if error or not run.hooks.rewrite_response:
            return replace(reply, parts=()), error
        try:
            async with asyncio.timeout(run.settings.hook_seconds):
                text = await call(run.hooks.rewrite_response, event)
            if text is None or text == event.text:
                return reply, None
            thinking = [part for part in reply.parts if isinstance(part, Thinking)]
            calls = AssistantMessage(reply.parts).tool_calls
            return replace(reply, parts=(*thinking, Text(run.runtime.redacted(text)), *calls)), None
        except Exception as raised:
            return replace(reply, parts=()), raised

    def _response_event(self, turn: TurnState, reply: r.Replied) -> ResponseEvent:
        message, source = AssistantMessage(reply.parts), (reply.provider, reply.model, reply.prompt_version)
        return ResponseEvent(*self._run.who(turn), message.text, reply.usage, *source, not message.tool_calls)

    async def _append(
        self, outcome: Decide, turn: TurnState | None = None, error: Exception | None = None
    ) -> None:
        """Write a step's outcome, the ending that `error` calls for, and the bookkeeping that follows."""
        run = self._run
        failure = await self._report(turn, error) if turn and error else None

        answered_by = ("", "", "")

        def decide(state: State, now: float) -> Sequence[r.Record]:
            nonlocal answered_by
            records = list(outcome(state, now))
            state = fold(state, records)
            if state.turn:
                answered_by = state.turn.answered_by
            if failure and state.turn and not state.turn.stopping:
                ending = end_turn(state, now, "failed", failure)
                records, state = records + ending, fold(state, ending)
            return records + bookkeeping(state, run.runtime.limits, now)

        turn = run.state.turn
        if not (turn and run.hooks.after_turn):
            await run.write(decide)
            return
        who = run.who(turn)  # The turn's credentials are dropped as it ends.
        with run.feed.closing(turn.id):
            for record in await run.write(decide):
                if isinstance(record, r.Finished):
                    provider, model, version = answered_by
                    event = TurnEndEvent(
                        *who,
                        record.status,
                        record.usage,
                        provider=provider,
                        model=model,
                        prompt_version=version,
                    )
                    await run.notify("after_turn", run.hooks.after_turn, event)

    async def _report(self, turn: TurnState, error: Exception) -> r.Failure:
        """Tell the operator what went wrong, and return what clients may know of it."""
        if isinstance(error, Interrupted):
            return OUT_OF_TIME  # Unless the turn was stopped, which then decides its ending.
        if isinstance(error, ProviderError):
            logger.warning(
                "The model call failed: %s %s %s", error.code, error.message, failure_detail(error)
            )
        elif not isinstance(error, HalError):
            log_failure("A turn", error)
        await self._run.notify("on_error", self._run.hooks.on_error, ErrorEvent(*self._run.who(turn), error))
        if isinstance(error, HalError):
            code = error.code if error.code in get_args(ErrorCode) else "SERVER_ERROR"
            return r.Failure(
                code, fix_surrogates(error.message), error.retry_after, isinstance(error, Filtered)
            )
        return r.Failure("SERVER_ERROR", "Something went wrong on the server.")
