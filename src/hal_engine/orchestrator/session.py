"""One user's access to one session. Every transport, and code that embeds the engine, goes through it."""

import uuid
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypedDict, Unpack, get_args

from msgspec.structs import replace

from hal_engine.core import commands
from hal_engine.core import records as r
from hal_engine.core.attachments import GivenFiles
from hal_engine.core.commands import IfBusy
from hal_engine.core.entries import Entry
from hal_engine.core.errors import HalError
from hal_engine.core.fork import id_of_fork
from hal_engine.core.messages import Attachment
from hal_engine.core.prompt import Overlay
from hal_engine.core.provider import ToolSpec
from hal_engine.core.records import DEFAULT_AGENT
from hal_engine.core.state import LABEL_CHARS, ONLY_FILES, State
from hal_engine.core.text import JsonObject, clean_json, fix_surrogates, one_line
from hal_engine.core.turn_ids import new_turn_id, turn_id_of
from hal_engine.diagnostics import current_subject
from hal_engine.orchestrator.agent import Agent
from hal_engine.orchestrator.checks import (
    PromptOverride,
    changed_metadata,
    check_id,
    checked_agent,
    checked_client_result,
    checked_client_tools,
    checked_files,
    checked_json,
    checked_patterns,
    checked_post,
    checked_prompt,
    checked_text,
    file_references,
    invalid,
    max_tokens_for,
    redacted,
    rewritten_by_hook,
)
from hal_engine.orchestrator.credentials import Caller
from hal_engine.orchestrator.forking import copy_session
from hal_engine.orchestrator.live.feed import Feed
from hal_engine.orchestrator.live.watcher import Watcher, entry_pages
from hal_engine.orchestrator.orchestrator import Orchestrator
from hal_engine.orchestrator.side_effects import side_effects
from hal_engine.orchestrator.storage.files import no_such_file
from hal_engine.orchestrator.storage.log import Decide
from hal_engine.orchestrator.turn import Turn, TurnResult

MAX_CHOICES = 100


class TurnOptions(TypedDict, total=False):
    id: str | None
    if_busy: IfBusy | None
    prompt: PromptOverride | None
    provider: str | None
    attachments: GivenFiles
    agent: str | None
    unattended: bool
    context: object
    client_tools: Sequence[ToolSpec]
    tools: Sequence[str] | None
    skills: Sequence[str] | None
    overlays: Sequence[Overlay | str]


class Session:
    """One user's handle on one chat. Its methods raise `HalError` when they refuse."""

    def __init__(
        self,
        orchestrator: Orchestrator,
        caller: Caller,
        id: str,
        *,
        schedule: str = "",
        granted: Sequence[str] = (),
    ) -> None:
        self.id, self._granted = id, tuple(granted)
        self._schedule = schedule
        """The name of the schedule that writes in place of the user."""
        self._orchestrator, self._caller = orchestrator, caller
        self._runtime, self._settings = orchestrator.runtime, orchestrator.runtime.settings

    async def run_turn(self, content: str, **options: Unpack[TurnOptions]) -> TurnResult:
        """As `start_turn`, and then wait until the turn has ended or needs a person."""
        return await (await self.start_turn(content, **options))

    async def start_turn(
        self,
        content: str,
        *,
        id: str | None = None,
        if_busy: IfBusy | None = None,
        prompt: PromptOverride | None = None,
        provider: str | None = None,
        attachments: GivenFiles = (),
        agent: str | None = None,
        unattended: bool = False,
        context: object = None,
        client_tools: Sequence[ToolSpec] = (),
        tools: Sequence[str] | None = None,
        skills: Sequence[str] | None = None,
        overlays: Sequence[Overlay | str] = (),
    ) -> Turn:
        """Send a message, and return once it is stored. Sending an `id` again gives the same turn.

        `prompt` changes the given prompt settings for this turn, and `provider` names one of the routes.
        Each attachment is a name with the file's bytes, or with `{"url": ...}`.
        In an `unattended` turn, calls that would wait for a person are declined.
        A session's first message may choose its `agent`.
        `context` is JSON for the model and the tools, such as the page that the user has open.
        The turn waits for `answer` when the model calls one of `client_tools`.
        `tools` and `skills` narrow the turn to those that match, and `overlays` are added to the prompt's.
        """
        check_id(id)
        if if_busy is not None and if_busy not in get_args(IfBusy):
            raise invalid(f"if_busy must be one of {', '.join(get_args(IfBusy))}.")
        allowed = checked_patterns("tools", tools)
        orchestrator, user = self._orchestrator, self._caller.user
        turn_id = turn_id_of(self.id, id) if self._schedule and id else new_turn_id(self.id)
        async with orchestrator.open(user, self.id) as feed:
            name = _agent_name(feed.log.state, agent)
            chosen_agent = await checked_agent(
                self._runtime, user, name, is_chosen=agent is not None, route=provider
            )
            files = await checked_files(self._runtime, self._caller.user, attachments) if attachments else ()
            message = r.Input(
                id=fix_surrogates(id or turn_id),
                turn_id=turn_id,
                content=""
                if files and not content.strip()
                else checked_text(self._runtime, "content", content),
                scopes=tuple(user.scopes),
                prompt=checked_prompt(self._runtime, chosen_agent, prompt, overlays),
                route=provider,
                agent=name,
                schedule=self._schedule,
                is_verbatim=bool(self._schedule) and chosen_agent.prompt.system is not None,
                granted=self._granted,
                unattended=unattended,
                attachments=file_references(files),
                context=checked_json(self._runtime, "context", context),
                max_tokens=await max_tokens_for(self._runtime, user),
                client_tools=checked_client_tools(self._runtime, client_tools),
                allow_lists=() if allowed is None else (allowed,),
                skills=checked_patterns("skills", skills),
            )
            if self._runtime.stores_rewritten_input and not commands.receipt(feed.log.state, message.id):
                message = await rewritten_by_hook(self._runtime, user, self.id, chosen_agent, message)
            as_answer = await self._as_answer(feed, chosen_agent, message)
            children = await self._orchestrator.descendants(user, feed.log.state)
            child_asks = any(state.turn and state.turn.asked for _, state in children)

            def send(state: State, now: float) -> list[r.Record]:
                _agent_name(state, agent)  # Another process may have taken the first message.
                if self._schedule and (state.turn or state.queue) and not commands.receipt(state, message.id):
                    # Unlike a person's message, it must not answer a question or withdraw an approval.
                    raise HalError("BUSY", "The last turn has not ended.")
                policy, max_queued = if_busy or self._settings.if_busy, self._settings.max_queued
                return commands.send(state, now, message, policy, max_queued, child_asks, as_answer)

            if not files:
                return await self._begin(feed, message, send)
            async with orchestrator.storage.shares.of(user.owner).copying():
                await self._store_files(feed, files, send)
                return await self._begin(feed, message, send)

    async def retry(self, *, id: str | None = None) -> Turn:
        """Go on with the last turn, which failed, from its last stored result. No tool runs again.

        Like a message, a retry has an `id` and gets one ending. Sending an `id` again gives the same turn.
        """
        check_id(id)
        user, turn_id = self._caller.user, new_turn_id(self.id)
        request = r.Input(
            fix_surrogates(id or turn_id),
            turn_id,
            "",
            tuple(user.scopes),
            max_tokens=await max_tokens_for(self._runtime, user),
        )
        async with self._orchestrator.open(user, self.id, refresh=True) as feed:
            failed = feed.log.state.failed
            performed: tuple[str, ...] = ()
            if failed:
                performed = await side_effects(self._runtime, feed, position=failed.turn.position)

            def retry(state: State, now: float) -> list[r.Record]:
                records = commands.retry(state, now, request, performed)
                if records and state.failed is not failed:
                    raise HalError("BUSY", "Another turn ran meanwhile. Look at it before you retry.")
                return records

            return await self._begin(feed, request, retry)

    async def post(self, text: str, *, author: str, id: str | None = None) -> None:
        """Add an assistant entry that `author` wrote. No model is called, but the model reads it later.

        During a turn, the post is stored at once and appears when the turn ends. An `id` is posted only once.
        """
        post = checked_post(self._runtime, text, author, id)
        await self._orchestrator.storage.quota.check(self._caller.user.owner)
        await self._submit(lambda state, now: commands.post(state, now, post, self._settings.max_queued))

    async def stop(self) -> None:
        """Stop the running turn, if there is one. Queued messages still get theirs."""
        await self._submit(commands.stop)

    async def decide(self, tool_call_id: str, verdict: commands.UserVerdict, reason: str = "") -> Turn:
        """Allow or deny a call that waits for approval. Returns its turn, which goes on.

        `allow_and_remember` holds for that tool in this chat, and `allow_always` in all the user's chats.
        """
        if verdict not in get_args(commands.UserVerdict):
            raise invalid(f"verdict must be one of {', '.join(get_args(commands.UserVerdict))}.")
        reason = reason.strip() and checked_text(self._runtime, "reason", reason)
        decision: r.Decision = "allow" if verdict == "allow_always" else verdict
        return await self._resume(
            tool_call_id,
            lambda state, now: commands.decide(state, now, tool_call_id, decision, reason),
            grants_tool=verdict == "allow_always",
        )

    async def answer(
        self, tool_call_id: str, content: object, *, is_error: bool = False, attachments: GivenFiles = ()
    ) -> Turn:
        """Answer a question, or give the result of a tool that runs on the client. Its turn goes on.

        A question takes text, or a list if it allows several choices. A tool's result may be any JSON.
        A question's `attachments` join the turn as a message of their own.
        """
        files = await checked_files(self._runtime, self._caller.user, attachments) if attachments else ()
        message_id, scopes = uuid.uuid4().hex, tuple(self._caller.user.scopes)
        with_files = r.Input(
            message_id, message_id, "", scopes, attachments=file_references(files), interjects=True
        )

        def settle(state: State, now: float) -> list[r.Record]:
            if commands.waits_for_client(state, tool_call_id):
                if files:
                    raise invalid("Only the answer to a question may have attachments.")
                return commands.client_result(
                    state, now, tool_call_id, *checked_client_result(self._runtime, content), is_error
                )
            choices = [content] if isinstance(content, str) else content
            if not isinstance(choices, Sequence) or not all(isinstance(each, str) for each in choices):
                raise invalid("content must be text, or a list of texts.")
            if len(choices) > MAX_CHOICES:
                raise invalid(f"content may have {MAX_CHOICES} choices.")
            if files and not "".join(choices).strip():
                choices = [ONLY_FILES]
            checked_text(self._runtime, "content", "".join(choices))
            records = commands.answer(state, now, tool_call_id, clean_json(choices))
            return [*records, r.Queued(now, replace(with_files, agent=state.agent))] if files else records

        return await self._resume(tool_call_id, settle, files)

    async def entries(self) -> list[Entry | None]:
        """The stored entries, by index. None stands for a reply that a tool suppressed."""
        async with self._orchestrator.open(self._caller.user, self.id, refresh=True) as feed:
            return [entry async for page in entry_pages(feed.log) for entry in page.values()]

    async def file(self, id: str) -> Attachment:
        """A file that an entry refers to, with its bytes."""
        async with self._orchestrator.open(self._caller.user, self.id) as feed:
            if file := await feed.files.get(id):
                return file
        raise no_such_file()

    async def fork(self, index: int) -> "Session":
        """A new session with the entries before `index`. To edit or regenerate, fork and send.

        In the new session, a side effect from `index` on needs approval before it happens again.
        """
        orchestrator, user = self._orchestrator, self._caller.user
        if self._runtime.limits.screens_input:
            await self._wait_for_input_hooks(index)
        async with (
            orchestrator.storage.shares.of(user.owner).copying(),
            orchestrator.open(user, self.id, refresh=True) as source,
        ):
            count = source.log.state.entry_count
            if not 0 <= index <= count:
                raise invalid(f"index must be from 0 to {count}.")
            await orchestrator.storage.quota.check(user.owner)
            with orchestrator.fresh(user, id_of_fork(self.id)) as copy:
                await copy_session(self._runtime, source, copy, index)
                return Session(orchestrator, self._caller, copy.id)

    async def rename(self, title: str) -> None:
        label = len(title) <= LABEL_CHARS and one_line(redacted(self._runtime, title), LABEL_CHARS)
        if not label:
            raise invalid(f"title must have 1 to {LABEL_CHARS} characters.")
        await self._submit(lambda state, now: [r.Renamed(now, label)])

    async def metadata(self) -> JsonObject:
        """Your own data about the session. Tools get it too, but clients and the model never do."""
        async with self._orchestrator.open(self._caller.user, self.id, refresh=True) as feed:
            return clean_json(feed.log.state.metadata)

    async def update_metadata(self, changes: Mapping[str, object]) -> None:
        """Set these keys of the metadata, and keep the others. A value of None removes its key."""
        runtime = self._runtime
        await self._submit(
            lambda state, now: [r.MetadataSet(now, changed_metadata(runtime, state.metadata, changes))]
        )

    async def erase(self) -> None:
        """End its turns and make it unreachable. The records are deleted some seconds later."""
        await self._orchestrator.erase_own(self._caller.user, self.id)

    async def _as_answer(self, feed: Feed, agent: Agent, message: r.Input) -> str | None:
        """The message's text for a question that waits. A result is never rewritten, so the hook runs now.

        None means that the hook has not seen it, since no question is waiting.
        """
        if message.is_rewritten or not agent.hooks.before_user_input:
            return message.content
        await feed.log.refresh()  # Another process may have asked it a moment ago.
        state = feed.log.state
        is_asked = state.turn and any(parked.question for parked in state.turn.asked)
        if not is_asked or message.schedule or commands.receipt(state, message.id):
            return None
        return (await rewritten_by_hook(self._runtime, self._caller.user, self.id, agent, message)).content

    async def _wait_for_input_hooks(self, index: int) -> None:
        """Wait until the hooks have seen the messages before `index`, which a fork would copy unscreened."""
        own_turn_id = current_subject().get("turn_id")  # A hook that forks must not wait for itself.
        async with self._orchestrator.open(self._caller.user, self.id, refresh=True) as feed:
            with Watcher(feed, feed.log.state.length) as watcher:
                while (turn := feed.log.state.turn) and turn.id != own_turn_id:
                    if not turn.unscreened or index <= turn.index:
                        return
                    await watcher.next()

    async def _store_files(self, feed: Feed, files: Sequence[Attachment], send: Decide) -> None:
        """Files go before the message that refers to them, but only if it would be accepted now."""
        await feed.log.refresh()
        if not send(feed.log.state, self._orchestrator.storage.now()):
            return
        self._orchestrator.check_broker()
        await self._orchestrator.storage.quota.check(self._caller.user.owner)
        # The session is stored first, because its files are deleted only with it.
        await feed.log.write(lambda state, now: [] if state.length else [r.Created(now, r.FORMAT)])
        for file in files:
            await feed.files.put(file)

    async def _begin(self, feed: Feed, message: r.Input, command: Decide) -> Turn:
        """Append a message or a retry, whose turn then acts with this caller's credentials."""
        orchestrator = self._orchestrator

        def unless_unavailable(state: State, now: float) -> Sequence[r.Record]:
            if records := command(state, now):  # A message that was accepted earlier is never refused.
                orchestrator.check_broker()
            return records

        if not message.attachments and not commands.receipt(feed.log.state, message.id):
            await orchestrator.storage.quota.check(self._caller.user.owner)
        with self._runtime.credentials.offering(message.turn_id, self._caller, feed.log):
            await orchestrator.submit(feed, unless_unavailable)
        return self._turn(feed.log.state, message.id)

    async def _submit(self, command: Decide) -> None:
        async with self._orchestrator.open(self._caller.user, self.id) as feed:
            await self._orchestrator.submit(feed, command)

    async def _resume(
        self, call_id: str, command: Decide, files: Sequence[Attachment] = (), *, grants_tool: bool = False
    ) -> Turn:
        """Settle a call that waits for a person, in this session or in a child that it waits for."""
        async with self._orchestrator.open(self._caller.user, self.id, refresh=True) as feed:
            state = feed.log.state
            sessions = {
                self.id: state,
                **dict(await self._orchestrator.descendants(self._caller.user, state)),
            }
            holder = next((id for id, each in sessions.items() if _awaits_person(each, call_id)), self.id)
            # A trial run, because a refusal must come before any turn's credentials change.
            command(sessions[holder], self._orchestrator.storage.now())
            if grants_tool and (turn := sessions[holder].turn):
                tool_name = next(each.request.name for each in turn.calls if each.id == call_id)
                await self._runtime.permissions.grant(self._caller.user, tool_name)
            if files:
                async with self._orchestrator.open(self._caller.user, holder) as asking:
                    await self._store_files(asking, files, command)
            # Every turn that waits for the call goes on for this caller, so none keeps a scope that was lost.
            parent = sessions[holder].parent
            while parent:
                parent_state = await self._authorize(
                    parent.session_id, partial(_if_waiting_for, parent.call_id)
                )
                parent = parent_state.parent
            await self._authorize(holder, command)
            assert state.turn is not None
            return self._turn(state, state.turn.inputs[0].id)

    async def _authorize(self, session_id: str, command: Decide) -> State:
        """Append the command, and with it a record that the turn now acts with this caller's credentials."""
        credentials_id, user = uuid.uuid4().hex, self._caller.user

        def authorized(state: State, now: float) -> list[r.Record]:
            return [r.Authorized(now, credentials_id, tuple(user.scopes)), *command(state, now)]

        async with self._orchestrator.open(user, session_id) as feed:
            with self._runtime.credentials.offering(credentials_id, self._caller, feed.log):
                await self._orchestrator.submit(feed, authorized)
            return feed.log.state

    def _turn(self, state: State, message_id: str) -> Turn:
        receipt = commands.receipt(state, message_id)
        assert receipt is not None
        return Turn(self._orchestrator, self._caller.user, self.id, receipt)


def _agent_name(state: State, wanted: str | None) -> str:
    if wanted is None:
        return state.agent
    if state.entry_count and (wanted or DEFAULT_AGENT) != state.agent:
        raise invalid(f"This chat is with the agent {state.agent}. Start a new one for another.")
    return wanted or DEFAULT_AGENT


def _awaits_person(state: State, call_id: str) -> bool:
    return state.turn is not None and any(parked.call_id == call_id for parked in state.turn.asked)


def _if_waiting_for(call_id: str, state: State, now: float) -> list[r.Record]:
    """A command that appends nothing, and refuses unless the session still waits for this delegation."""
    if not (state.turn and any(parked.call_id == call_id for parked in state.turn.parked)):
        raise invalid("The turn that made this call has ended.")
    return []
