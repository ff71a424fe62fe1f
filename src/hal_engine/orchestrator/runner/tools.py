"""One step of a turn: take each call of the model's last reply through its checks to its result."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from hal_engine.callbacks import call
from hal_engine.core import records as r
from hal_engine.core.errors import ContractError, HalError, OutcomeUnknown
from hal_engine.core.hooks import ToolCallEvent, ToolResultEvent
from hal_engine.core.messages import Usage
from hal_engine.core.redaction import MAX_HELD_CHARS, CannotRestore
from hal_engine.core.state import Call, State, TurnState
from hal_engine.core.steps import UNKNOWN_OUTCOME, Deliver, RunTools, abandon, next_step
from hal_engine.core.text import JsonObject, clean_json, fix_surrogates, one_line
from hal_engine.core.tool import DELEGATE, Delegation, Question, ToolContext, ToolResult, is_among
from hal_engine.diagnostics import log_failure, logger, set_subject
from hal_engine.orchestrator.live.feed import MAX_PROGRESS_CHARS
from hal_engine.orchestrator.runner.children import Send, delegate, deliver
from hal_engine.orchestrator.runner.lease import Interrupted, Run
from hal_engine.orchestrator.runner.policy import judge
from hal_engine.orchestrator.runner.referral import refer
from hal_engine.orchestrator.runner.tool_results import result_records
from hal_engine.orchestrator.side_effects import fingerprints
from hal_engine.orchestrator.storage.log import Decide
from hal_engine.tools.registry import Tool
from hal_engine.tools.results import render_json

_REASON_CHARS = 1_000
_ALREADY_RAN = "This call already ran once. Allowing it repeats its effect."
_ALREADY_REFERRED = (
    "The same call was requested before, in this chat or an earlier version, and may have run."
)
_MAY_HAVE_RUN = "This call was interrupted earlier, and may already have run."


async def run_tools(run: Run, send: Send) -> None:
    """Run the calls until each has finished or waits. A call that is approved meanwhile starts at once."""
    running: set[str] = set()
    changed = asyncio.Event()

    async def run_one(turn: TurnState, call: Call) -> None:
        set_subject(tool=call.request.name)
        try:
            with suppress(Interrupted):  # The turn's ending gives the call its result.
                await ToolCallRun(run, turn, call).advance()
        finally:
            running.discard(call.id)
            changed.set()

    with run.feed.listening(changed.set):
        async with asyncio.TaskGroup() as group:
            while True:
                step = next_step(run.state, run.runtime.limits, run.now())
                if isinstance(step, Deliver):  # A child does not wait for the calls beside it.
                    await deliver(run, step.item, send)
                    continue
                if isinstance(step, RunTools) and not run.must_stop:
                    for ready in step.calls:
                        if ready.id not in running:
                            running.add(ready.id)
                            group.create_task(run_one(step.turn, ready))
                if not running:
                    return
                await changed.wait()
                changed.clear()


class _Settled(Exception):
    """The call has its result without running."""

    def __init__(self, result: ToolResult, status: r.Outcome | None = None) -> None:
        self.result, self.status = result, status


class _TimedOut(TimeoutError):
    """The limit that we set has passed, as opposed to one inside the tool."""


def _error(text: str) -> ToolResult:
    return ToolResult(text, is_error=True)


def _as_result(value: object) -> ToolResult:
    return value if isinstance(value, ToolResult) else ToolResult(value)


async def _wrapped(wrap_tool: Callable[..., object], *arguments: object) -> ToolResult:
    if (value := await call(wrap_tool, *arguments)) is None:
        raise ContractError("A plugin's wrap_tool must return a result, such as `await proceed()`, not None.")
    return _as_result(value)


class ToolCallRun:
    def __init__(self, run: Run, turn: TurnState, call: Call) -> None:
        self._run, self._turn, self._call = run, turn, call
        self._caller, self._who = run.caller(turn), run.who(turn)
        self._arguments = call.arguments
        self._judged: list[r.Record] = []
        self._repeats: tuple[str, ...] = ()
        self._approval_reason = ""
        self._approvers: tuple[str, ...] = ()

    @property
    def _event(self) -> ToolCallEvent:
        # A copy of the arguments, so that no callback can change the history by changing its own.
        return ToolCallEvent(
            *self._who,
            self._call.id,
            self._call.request.name,
            clean_json(self._arguments),
            agent=self._run.state.agent,
        )

    async def advance(self) -> None:
        """Take the call to its result or to a wait. Raises Interrupted if the turn must end first."""
        run, call = self._run, self._call
        tools = await run.agent_for(self._turn).tools_for(self._caller.user, self._turn.client_tools)
        known = tools.get(call.request.name)
        if call.status == "started" and not (known and known.idempotent):
            await run.write(lambda state, now: [abandon(call, now)])
            return None
        try:
            async with run.interruptible(self._turn), asyncio.timeout(run.settings.hook_seconds):
                tool = await self._validate(known)
                if must_ask := await self._must_ask(tool):
                    self._add_defaults(tool)
        except _Settled as settled:
            return await self._finish(settled.result, settled.status)
        except Interrupted:
            raise
        except Exception as error:
            log_failure(f"A check before tool {call.request.name}", error)
            return await self._finish(_error("The call could not be checked, and was not made."), error=error)
        if must_ask and self._approvers:
            await self._write(
                partial(refer, run, call, self._arguments, self._approvers, self._approval_reason)
            )
            return None
        if must_ask:
            return await self._park(None)
        if tool.runs_on == "client":
            return await self._leave_to_client(tool)
        if await self._write(self._start):
            await self._execute(tool)

    async def _validate(self, tool: Tool | None) -> Tool:
        request, run = self._call.request, self._run
        if self._call.number > run.settings.max_tool_calls:
            raise _Settled(_error("This turn may make no more tool calls. Answer with what you have."))
        if tool is None:
            offered = await run.agent_for(self._turn).offered_to(self._caller.user, self._turn.client_tools)
            raise _Settled(_error(f"There is no tool {request.name!r}. The tools are: {[*offered]}."))
        is_new = request.problem is None and self._call.status == "new"
        if is_new:  # Hooks, policies and approvers must see the arguments that the tool will get.
            self._arguments = tool.read(self._arguments)
        if is_new and run.hooks.before_tool_call:
            change = await call(run.hooks.before_tool_call, self._event)
            if isinstance(change, ToolResult):
                raise _Settled(change, "denied" if change.is_error else "done")
            if change is not None:
                self._arguments = render_json(dict(change))
        if problem := request.problem or tool.check(self._arguments):
            raise _Settled(
                _error(f"Invalid arguments: {problem}. Correct them and call {request.name} again.")
            )
        try:
            self._restored(tool)
        except CannotRestore as error:
            logger.error(
                "A placeholder of %s cannot be restored. Is a key missing from redact.old_keys?", error
            )
            raise _Settled(
                _error(f"The value of [[{error}]] cannot be restored, so the call was not made.")
            ) from None
        return tool

    def _restored(self, tool: Tool) -> JsonObject:
        """The arguments as the tool gets them, with the secrets that it may have."""
        redactor, arguments = self._run.runtime.redactor, self._event.arguments
        return redactor.restore(tool.spec.name, arguments) if redactor else arguments

    def _add_defaults(self, tool: Tool) -> None:
        """The user approves the whole call, so a deploy that changes a default must not change what runs."""
        completed = render_json(tool.with_defaults(self._arguments))
        if redactor := self._run.runtime.redactor:
            # A default that holds a secret is left out, or the tool would get a placeholder in its place.
            completed = {
                name: value for name, value in completed.items() if redactor.hide_json(value) == value
            }
        self._arguments = self._arguments | completed

    async def _must_ask(self, tool: Tool) -> bool:
        state = self._run.state
        ruling, by, self._approvers = await judge(tool, self._run.agent.plugins, self._event)
        verdict, reason = ruling.verdict, one_line(self._run.runtime.redacted(ruling.reason), _REASON_CHARS)
        call = self._call.id, self._call.index
        self._judged = [r.Judged(self._run.now(), *call, verdict, by, reason, ruling.fails_turn)]
        if verdict == "deny":
            raise _Settled(_error(f"This call is not permitted. {reason}".strip()), "denied")
        allowed = self._turn.inputs[0].call if self._turn.is_approved(self._call) else None
        if allowed and verdict == "ask" and not set(self._approvers) <= set(allowed.approvers):
            raise _Settled(_error("This call now needs another approver, and was not made."), "denied")
        if self._call.status == "approved" and not allowed:
            return verdict == "ask" and bool(self._approvers)  # The tool may have gained its approver since.
        if self._call.status != "new":
            return False  # An approver allowed it, or it was permitted once before a crash.
        # Recovery finds a delegation's child again, but a new call starts one that would redo its work.
        is_harmless = tool.idempotent and tool.spec.name != DELEGATE
        if tool.has_side_effects and (performed := {*state.performed, *self._turn.performed}):
            self._repeats = tuple(sorted(fingerprints(self._call.request, tool) & performed))
        if not is_harmless and self._call.fingerprint in state.interrupted:
            self._approval_reason = _MAY_HAVE_RUN
        elif self._repeats:
            self._approval_reason = _ALREADY_REFERRED if self._approvers else _ALREADY_RAN
        if self._approvers and verdict == "ask":  # The approver reads why the policy asks.
            self._approval_reason = f"{reason} {self._approval_reason}".strip()
        return bool(self._approval_reason) or (verdict == "ask" and not await self._is_remembered(tool))

    async def _is_remembered(self, tool: Tool) -> bool:
        """Whether the user has allowed the tool for this session or for good. That binds no approver."""
        name, run = tool.spec.name, self._run
        if self._approvers:
            return False
        try:
            return name in run.state.allowed or await run.runtime.permissions.allows(self._caller.user, name)
        except HalError:
            return False  # The store is down. The user is asked once it is back, and the call is not lost.

    def _start(self, state: State, now: float) -> list[r.Record]:
        return (
            []
            if self._run.must_stop
            else [r.ToolStarted(now, self._call.id, self._call.index, self._arguments)]
        )

    async def _execute(self, tool: Tool) -> None:
        timeout = tool.timeout_seconds or self._run.settings.tool_timeout_seconds
        proceed = partial(self._attempts, tool, timeout)
        for plugin in reversed(self._run.agent.plugins):
            if plugin.wrap_tool:
                proceed = partial(_wrapped, plugin.wrap_tool, self._event, proceed)
        try:
            async with self._run.interruptible(self._turn):
                result = await proceed()
        except Interrupted:
            raise
        except OutcomeUnknown:
            return await self._finish(_error(UNKNOWN_OUTCOME), "interrupted")
        except _TimedOut:
            warning = "" if tool.idempotent else " It may still take effect."
            return await self._finish(_error(f"The tool did not answer within {timeout:g} seconds.{warning}"))
        except Exception as error:
            log_failure(f"Tool {tool.spec.name}", error)
            return await self._finish(_error("The tool failed. Try again, or tell the user."), error=error)
        match result.result:
            case Question() as question:
                await self._park(question)
            case Delegation() as task:
                await self._write(partial(delegate, self._run, self._call, self._arguments, task))
            case _:
                await self._finish(await self._rewritten(result))

    async def _rewritten(self, result: ToolResult) -> ToolResult:
        """The result as the hook leaves it. If the hook fails, nobody gets what it might have removed."""
        if not (hook := self._run.hooks.rewrite_tool_result):
            return result
        event = ToolResultEvent(
            *self._who,
            self._call.id,
            self._call.request.name,
            self._event.arguments,
            result,
            agent=self._run.state.agent,
        )
        try:
            async with asyncio.timeout(self._run.settings.hook_seconds):
                return result.changed_to(await call(hook, event))
        except Exception as error:
            log_failure("rewrite_tool_result", error)
            return _error("The tool ran, but its result was withheld.")

    async def _attempts(self, tool: Tool, seconds: float) -> ToolResult:
        async def attempt() -> ToolResult:
            scope, arguments = asyncio.timeout(seconds or None), self._restored(tool)
            try:
                async with scope:
                    return _as_result(await call(tool.bind(arguments, self._context())))
            except TimeoutError:
                if scope.expired():
                    raise _TimedOut from None
                raise

        def is_safe(error: BaseException) -> bool:
            return (
                tool.idempotent
                if isinstance(error, _TimedOut | OutcomeUnknown)
                else isinstance(error, Exception)
            )

        by_pattern = self._run.settings.tool_retries.items()
        retries = next(
            (count for glob, count in by_pattern if is_among(tool.spec.name, [glob])), tool.retries
        )
        if not retries:
            return await attempt()
        import tenacity  # Only an engine whose tools have retries pays for loading it.

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(is_safe),
            stop=tenacity.stop_after_attempt(retries + 1),
            wait=tenacity.wait_exponential(multiplier=0.2, max=10) + tenacity.wait_random(0, 0.1),
            reraise=True,
        )
        return await retrying(attempt)

    def _context(self) -> ToolContext:
        run, redactor = self._run, self._run.runtime.redactor
        asked: JsonObject = clean_json({"state": self._call.question_state, "answer": [*self._call.answer]})
        asked = redactor.restore(self._call.request.name, asked) if redactor else asked
        return ToolContext(
            user=self._who[0],
            session_id=run.feed.id,
            call_id=self._call.id,
            headers=self._caller.headers,
            state=run.runtime.host_state,
            progress=self._progress(),
            notes=clean_json(run.state.notes_for(run.agent.plugin_with(self._call.request.name))),
            redact=redactor.hide_long if redactor else str,
            message_context=clean_json(self._turn.context),
            metadata=clean_json(run.state.metadata),
            skills=self._turn.inputs[0].skills,
            question_state=asked["state"],
            answer=asked["answer"],
            agent=run.state.agent,
        )

    def _progress(self) -> Callable[[str], None]:
        feed, loop = self._run.feed, asyncio.get_running_loop()
        latest, scheduled = "", threading.Lock()

        def show() -> None:
            scheduled.release()  # Before the text is read, so that a later one schedules its own showing.
            feed.show_progress(self._call.id, fix_surrogates(latest))

        def report(text: str) -> None:
            nonlocal latest
            latest = str(text)[: MAX_PROGRESS_CHARS + MAX_HELD_CHARS]
            if scheduled.acquire(blocking=False):
                with suppress(RuntimeError):  # A thread may outlive the loop.
                    loop.call_soon_threadsafe(show)

        return report

    async def _park(self, question: Question | None) -> None:
        if self._turn.inputs[-1].unattended:
            needed = "an answer" if question else "approval"
            return await self._finish(
                _error(f"This call needs {needed}, and nobody is there to give it."), "denied"
            )
        call, wait = self._call, self._run.settings.wait_timeout_seconds
        if question:
            options = [fix_surrogates(str(option)) for option in question.options or ()]
            kept = None if question.state is None else render_json(dict(question.state))
            question = Question(fix_surrogates(str(question.text)), options, bool(question.multiple), kept)

        def parked(state: State, now: float) -> list[r.Record]:
            waiting = r.Parked(now, call.id, call.index, self._arguments, now + wait, question)
            return [replace(waiting, reason=self._approval_reason, repeats=self._repeats)]

        await self._write(parked)

    async def _leave_to_client(self, tool: Tool) -> None:
        if self._turn.inputs[-1].unattended:
            return await self._finish(_error("This tool runs in the user's browser, and none is open."))
        self._add_defaults(tool)
        call, settings = self._call, self._run.settings
        wait = tool.timeout_seconds or settings.tool_timeout_seconds or settings.wait_timeout_seconds
        await self._write(
            lambda state, now: [
                r.Parked(now, call.id, call.index, self._arguments, now + wait, for_client=True)
            ]
        )

    async def _finish(
        self, result: ToolResult, status: r.Outcome | None = None, error: Exception | None = None
    ) -> None:
        run, call = self._run, self._call
        await self._write(await result_records(run, call, result, status))
        await run.spend(self._turn, sum((note.usage for note in result.notes), Usage()))
        if hook := run.hooks.after_tool_call:
            event = ToolResultEvent(
                *self._who,
                call.id,
                call.request.name,
                self._event.arguments,
                result,
                error,
                agent=run.state.agent,
            )
            await run.notify("after_tool_call", hook, event)

    async def _write(self, decide: Decide) -> Sequence[r.Record]:
        """Append records, and before them the policies' verdict if it has not been stored yet."""
        verdict, self._judged = self._judged, []
        return await self._run.write(
            lambda state, now: (records := decide(state, now)) and [*verdict, *records]
        )
