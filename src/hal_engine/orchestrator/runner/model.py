"""One step of a turn: call the model, and show its reply as it comes."""

import asyncio

from msgspec.structs import replace

from hal_engine.audience import is_in
from hal_engine.callbacks import call
from hal_engine.core import records as r
from hal_engine.core.attachments import attached
from hal_engine.core.errors import HalError, ProviderError, cut_short
from hal_engine.core.hooks import ContextEvent, PromptEvent, TurnEvent
from hal_engine.core.messages import (
    FOLLOW_UP,
    AssistantMessage,
    FinishReason,
    Message,
    Text,
    ToolCall,
    Usage,
    UserMessage,
)
from hal_engine.core.prompt import with_context
from hal_engine.core.provider import Request
from hal_engine.core.reply import ReplyBuilder
from hal_engine.core.steps import NO_AGENT, CallModel, token_limit
from hal_engine.core.text import fix_surrogates
from hal_engine.core.window import capped, count_in_steps, latest
from hal_engine.orchestrator.runner.lease import Interrupted, Run
from hal_engine.orchestrator.storage.files import newest_files
from hal_engine.tools.results import render_notes

_CONTINUE = "Your answer was cut off. Continue from exactly where it ended, and repeat nothing."
_OUT_OF_CALLS = "I could not finish this within the number of tool calls that I am allowed."
_EMPTY_RETRIES = 2
_WHY_EMPTY: dict[FinishReason, str] = {
    "stop": "The model gave no answer.",
    "length": "The model used up its tokens before it began to answer. Raise provider.max_tokens.",
    "refusal": "The model, or its vendor's filter, refused to answer.",
}


class ModelCall:
    def __init__(self, run: Run, step: CallModel) -> None:
        self._run, self._turn, self._must_answer = run, step.turn, step.must_answer
        self._who = run.who(step.turn)
        self._reply = ReplyBuilder(run.claim, run.state.entry_count, run.now(), run.runtime.redactor)
        self._first_chunk_at: float | None = None
        self._shown = 0
        self._prompt_version = ""

    async def stream(self) -> None:
        """Stream the reply. Whatever this raises, the budgets are charged for what the vendor has done."""
        budget, user = self._run.runtime.budget, self._who[0]
        error: BaseException | None = None
        try:
            async with self._run.interruptible(self._turn):
                if budget:
                    await budget.check(user)
                await self._stream_with_files(await self._request())
        except BaseException as raised:
            error = raised
            raise
        finally:
            if budget and self._was_billed(error):
                await self._run.spend(self._turn, self._reply.usage())

    def outcome(self, error: Exception | None) -> r.Replied | None:
        """The record of the reply, as far as it came. Its calls are kept only if they may run."""
        if not self._was_billed(error):
            return None
        reply = self._reply
        history = self._run.state.history
        taken = (call.id for m in history if isinstance(m, AssistantMessage) for call in m.tool_calls)
        return r.Replied(
            at=self._run.now(),
            turn_id=self._turn.id,
            claim=reply.claim,
            index=reply.index,
            started_at=reply.started_at,
            parts=reply.finish(taken, keep_calls=not error and not self._must_answer),
            usage=reply.usage(),
            reason=reply.reason or "cut",
            hidden=self._turn.suppressed,
            first_chunk_at=self._first_chunk_at,
            provider=reply.report.model.provider,
            model=reply.report.model.name,
            prompt_version=self._prompt_version,
        )

    def _was_billed(self, error: BaseException | None) -> bool:
        """A vendor that fails before its first chunk has refused the call. One that we hang up on has not."""
        refused = isinstance(error, Exception) and not isinstance(error, Interrupted)
        return self._first_chunk_at is not None or (self._reply.has_begun and not refused)

    async def _request(self) -> Request:
        run, first_input = self._run, self._turn.inputs[0]
        asked = next(
            (
                m.content
                for m in reversed(run.state.history)
                if isinstance(m, UserMessage) and m.id != FOLLOW_UP
            ),
            "",
        )
        user = self._who[0]
        if not await is_in(run.agent.audience, user):
            raise HalError(NO_AGENT.code, NO_AGENT.message)
        tools = await run.agent_for(self._turn).offered_to(user, self._turn.client_tools)
        async with asyncio.timeout(run.settings.hook_seconds):
            state = run.state
            earlier = state.message_count - len(state.history)
            event = ContextEvent(
                *self._who, asked, {}, state.history, earlier, state.agent, tuple(tools), first_input.skills
            )
            prompt, notes = await run.agent.system_prompt(event, state, tools, first_input.prompt)
            prompt = with_context(prompt, self._turn.context)
            hook, system, stable_chars = run.hooks.before_model_response, prompt.text, prompt.stable_chars
            if hook and (rewritten := await call(hook, PromptEvent(*self._who, system))) is not None:
                if not rewritten.startswith(system[:stable_chars]):
                    stable_chars = 0
                system = rewritten
        if notes:
            await run.write(
                lambda state, now: [
                    noted for by, note in notes for noted in render_notes([note], by, self._turn.index, now)
                ]
            )
            await run.spend(self._turn, sum((note.usage for _, note in notes), Usage()))
        self._prompt_version = prompt.version
        return Request(
            messages=self._messages(prompt.replaces),
            system=fix_surrogates(system),
            stable_chars=stable_chars,
            tools=tuple(tool.spec for tool in tools.values()),
            must_answer=self._must_answer,
            route=first_input.route,
            window_seconds=run.settings.delta_window_seconds,
            user=user,
            session_id=run.feed.id,
            turn_id=self._turn.id,
            turn_sections=tuple(map(fix_surrogates, prompt.turn_sections)),
            prompt_version=prompt.version,
        )

    def _messages(self, summarised: int) -> tuple[Message, ...]:
        """The history to send, given how many of its first messages a summary stands for."""
        state, count = self._run.state, self._run.settings.context.max_messages
        if self._run.agent.keeps_prefix:
            count = count_in_steps(state.message_count - summarised, count)
        messages, limit = latest(state.history, count), self._run.settings.context.max_content_chars
        return capped(messages, limit) if limit else messages

    async def _stream_with_files(self, request: Request) -> None:
        """The bytes of attachments are read only once the user's other model calls leave room for them."""
        if not any(attached(request.messages)):
            return await self._stream_to_the_end(request)
        feed, reader = self._run.feed, self._run.runtime.attachments
        request = await reader.with_texts(self._who[0], self._run.state.agent, request, feed.files.open)
        size = sum(file.size for file in newest_files(request.messages))
        async with feed.log.storage.shares.of(self._who[0].owner).holding_files(size):
            await self._stream_to_the_end(replace(request, messages=await feed.files.fill(request.messages)))

    async def _stream_to_the_end(self, request: Request) -> None:
        reply = self._reply
        await self._stream_once(request)
        for _ in range(_EMPTY_RETRIES):
            if not (self._shows_nothing() and reply.reason == "stop" and await self._has_tokens_left()):
                break
            reply.forget_echoes()
            self._run.feed.show_retrying()
            await self._stream_once(request)
        for _ in range(self._run.settings.max_continuations):
            so_far = AssistantMessage(tuple(reply.parts()))
            if reply.reason != "length" or so_far.tool_calls or not so_far.text.strip():
                break
            if not await self._has_tokens_left():
                break
            follow_up = UserMessage(_CONTINUE, FOLLOW_UP)
            await self._stream_once(replace(request, messages=(*request.messages, so_far, follow_up)))
        reply.flush()
        if self._must_answer:
            await self._close_without_tools()
        if reply.reason and self._shows_nothing():
            raise ProviderError("UPSTREAM_ERROR", _WHY_EMPTY[reply.reason])

    def _shows_nothing(self) -> bool:
        """Whether the turn would end without a word or a call. A model's reasoning is no answer."""
        return not (self._reply.has_answer or self._turn.call_count or self._turn.text_blanks)

    async def _has_tokens_left(self) -> bool:
        """Whether the budgets allow another call, counting the reply so far, which is not yet charged."""
        runtime, unsettled = self._run.runtime, self._reply.usage()
        limit = token_limit(self._run.state, runtime.limits)
        if limit and self._turn.usage.total_tokens + unsettled.total_tokens >= limit:
            return False
        return not runtime.budget or await runtime.budget.has_room(self._who[0], unsettled)

    async def _stream_once(self, request: Request) -> None:
        if trim := self._run.agent.trim:
            request = trim(request)
        reply, feed = self._reply, self._run.feed
        is_visible = not (self._turn.suppressed or self._run.hooks.rewrite_response)
        with reply.begin(request, on_retry=feed.show_retrying):
            async with self._run.agent.provider.stream(request) as chunks:
                async for chunk in chunks:
                    if self._first_chunk_at is None:
                        self._first_chunk_at = self._run.now()
                    reply.add(chunk)
                    if is_visible and reply.drafts:
                        if len(reply.drafts) > self._shown:
                            await self._show_new_draft()
                        feed.wake_watchers_soon()
        if reply.reason is None:
            raise cut_short()

    async def _show_new_draft(self) -> None:
        """A successor must know how many slots to fill. It assumes the first; the log reserves any other."""
        drafts = list(self._reply.drafts)
        slots = drafts[-1].index + 1
        if len(drafts) > 1 and slots > self._run.state.reserved:
            await self._run.write(lambda state, now: [r.Reserved(now, slots)])
        self._run.feed.show_drafts(self._run.claim, drafts)
        self._shown = len(drafts)

    async def _close_without_tools(self) -> None:
        hook = self._run.hooks.on_tool_budget_exhausted
        given = await self._run.notify("on_tool_budget_exhausted", hook, TurnEvent(*self._who))
        sentence = given.strip() if isinstance(given, str) else ""
        parts = self._reply.parts()
        has_text = any(isinstance(part, Text) and part.text.strip() for part in parts)
        if not has_text or (sentence and any(isinstance(part, ToolCall) for part in parts)):
            self._reply.add(Text(sentence or _OUT_OF_CALLS))
            self._reply.flush()
