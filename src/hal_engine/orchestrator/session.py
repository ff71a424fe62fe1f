"""One user's access to one session. Every transport, and code that embeds the engine, goes through it."""

import asyncio
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import TypedDict, TypeVar, Unpack, get_args

from pydantic.alias_generators import to_snake

from hal_engine.config.settings import DEFAULT_AGENT, PromptSettings
from hal_engine.core import commands
from hal_engine.core import records as r
from hal_engine.core.attachments import attachment_of
from hal_engine.core.commands import IfBusy
from hal_engine.core.entries import Entry
from hal_engine.core.errors import HalError
from hal_engine.core.fork import files_of, fork
from hal_engine.core.messages import Attachment
from hal_engine.core.state import LABEL_CHARS, State
from hal_engine.core.text import JsonObject, mend, mend_json, one_line
from hal_engine.orchestrator.agent import Agent
from hal_engine.orchestrator.errands import descendants
from hal_engine.orchestrator.feed import Caller, Feed
from hal_engine.orchestrator.files import MAX_REQUEST_BYTES
from hal_engine.orchestrator.log import Decide
from hal_engine.orchestrator.orchestrator import MAX_ID_CHARS, Orchestrator
from hal_engine.orchestrator.turn import Turn, TurnResult
from hal_engine.orchestrator.watcher import read_entries

T = TypeVar("T")
PromptOverride = PromptSettings | Mapping[str, object]


class TurnOptions(TypedDict, total=False):
    id: str | None
    if_busy: IfBusy | None
    prompt: PromptOverride | None
    provider: str | None
    attachments: Sequence[tuple[str, bytes]]
    agent: str | None
    unattended: bool


class Session:
    """Its methods refuse with `HalError`."""

    def __init__(self, orchestrator: Orchestrator, caller: Caller, id: str, *, schedule: str = "") -> None:
        self.id = id
        self._schedule = schedule
        """The name of the schedule that writes in place of the user."""
        self._orchestrator, self._caller = orchestrator, caller
        self._settings = orchestrator.runtime.settings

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
        attachments: Sequence[tuple[str, bytes]] = (),
        agent: str | None = None,
        unattended: bool = False,
    ) -> Turn:
        """Send a message, and return once it is stored. Sending an `id` again gives the same turn.

        `prompt` changes the given prompt settings for this turn, and `provider` names one of the routes.
        Each attachment is a name and the bytes of an image or a PDF. In an `unattended` turn, calls that
        would wait for a person are declined. A session's first message may choose its `agent`.
        """
        if id is not None and not 0 < len(id) <= MAX_ID_CHARS:
            raise _invalid(f"id must have 1 to {MAX_ID_CHARS} characters.")
        if if_busy is not None and if_busy not in get_args(IfBusy):
            raise _invalid(f"if_busy must be one of {', '.join(get_args(IfBusy))}.")
        orchestrator, user, turn_id = self._orchestrator, self._caller.user, uuid.uuid4().hex
        async with orchestrator.open(user, self.id) as feed:
            name = self._agent_name(feed.log.state, agent)
            answering = orchestrator.runtime.agents.get(name) or orchestrator.runtime.agents[""]
            if provider is not None and provider not in answering.routes:
                raise _invalid(
                    f"provider must be the name of one of provider.routes: {sorted(answering.routes)}."
                )
            message = r.Input(
                id=mend(id or turn_id),
                turn_id=turn_id,
                content=self._text("content", content),
                scopes=tuple(user.scopes),
                prompt=None if prompt is None else self._redacted(_prompt_changes(answering, prompt)),
                route=provider,
                agent=name,
                schedule=self._schedule,
                unattended=unattended,
                attachments=await self._attach(feed, attachments) if attachments else (),
            )
            children = await descendants(orchestrator, user, feed.log.state)
            child_asks = any(state.turn and state.turn.asked for _, state in children)

            def send(state: State, now: float) -> list[r.Record]:
                self._agent_name(state, agent)  # Another process may have taken the first message.
                if self._schedule and (state.turn or state.queue) and not commands.receipt(state, message.id):
                    # Unlike a person's message, it must not answer a question or withdraw an approval.
                    raise HalError("BUSY", "The last turn has not ended.")
                policy, max_queued = if_busy or self._settings.if_busy, self._settings.max_queued
                records = commands.send(state, now, message, policy, max_queued, child_asks)
                if records:  # A message that was accepted earlier is never refused.
                    orchestrator.check_broker()
                return records

            feed.caller = self._caller
            await orchestrator.submit(feed, send)
            return self._turn(feed.log.state, message.id)

    async def stop(self) -> None:
        """Stop the running turn, if there is one. Queued messages still get theirs."""
        await self._submit(commands.stop)

    async def decide(self, tool_call_id: str, verdict: r.Decision, reason: str = "") -> Turn:
        """Allow or deny a call that waits for approval. Returns its turn, which goes on."""
        if verdict not in get_args(r.Decision):
            raise _invalid(f"verdict must be one of {', '.join(get_args(r.Decision))}.")
        reason = reason.strip() and self._text("reason", reason)
        return await self._resume(
            tool_call_id, lambda state, now: commands.decide(state, now, tool_call_id, verdict, reason)
        )

    async def answer(self, tool_call_id: str, content: str | Sequence[str]) -> Turn:
        """Answer a question, with a list if it allows several choices. Returns its turn, which goes on."""
        choices = mend_json([content] if isinstance(content, str) else content)
        self._text("content", "".join(choices))
        return await self._resume(
            tool_call_id, lambda state, now: commands.answer(state, now, tool_call_id, choices)
        )

    async def entries(self) -> list[Entry | None]:
        """The stored entries, by index. None stands for a reply that a tool suppressed."""
        async with self._orchestrator.open(self._caller.user, self.id, refresh=True) as feed:
            return list((await read_entries(feed.log)).values())

    async def file(self, id: str) -> Attachment:
        """A file that an entry refers to, with its bytes."""
        async with self._orchestrator.open(self._caller.user, self.id) as feed:
            if file := await feed.files.get(id):
                return file
        raise HalError("NOT_FOUND", "This chat has no such file.")

    async def fork(self, index: int) -> "Session":
        """A new session with the entries before `index`. To edit or regenerate, fork and send."""
        async with self._orchestrator.open(self._caller.user, self.id, refresh=True) as feed:
            count = feed.log.state.entry_count
            if not 0 <= index <= count:
                raise _invalid(f"index must be from 0 to {count}.")
            records = [record async for record in feed.log.replay()]
        with self._orchestrator.fresh(self._caller.user) as copy:
            window = self._settings.context.max_messages
            kept = await asyncio.to_thread(fork, records, index, time.time(), window)
            await copy.log.write(lambda state, now: kept)
            for id in {file.id for file in files_of(kept)}:
                if file := await feed.files.get(id):
                    await copy.files.put(file)
            return Session(self._orchestrator, self._caller, copy.id)

    async def rename(self, title: str) -> None:
        label = len(title) <= LABEL_CHARS and one_line(self._redacted(title), LABEL_CHARS)
        if not label:
            raise _invalid(f"title must have 1 to {LABEL_CHARS} characters.")
        await self._submit(lambda state, now: [r.Renamed(now, label)])

    async def erase(self) -> None:
        """End its turns and make it unreachable. The records are deleted some seconds later."""
        async with self._orchestrator.open(self._caller.user, self.id) as feed:
            if feed.log.state.parent:
                raise _invalid("The work of a delegated agent is erased with the chat above it.")
            await self._orchestrator.erase(feed)

    async def _attach(self, feed: Feed, attachments: Sequence[tuple[str, bytes]]) -> tuple[Attachment, ...]:
        if len(attachments) > (limit := self._settings.max_attachments):
            raise _invalid(f"A message may have {limit} attachments.")
        max_bytes = self._settings.max_attachment_bytes
        files = [attachment_of(self._redacted(name), data, max_bytes) for name, data in attachments]
        if sum(file.size for file in files) > MAX_REQUEST_BYTES:
            raise HalError("TOO_LARGE", f"A message's attachments may have {MAX_REQUEST_BYTES} bytes in all.")
        # The session is stored first, because its files are deleted only with it.
        await feed.log.write(lambda state, now: [] if state.length else [r.Created(now, r.FORMAT)])
        return tuple([await feed.files.put(file) for file in files])

    async def _submit(self, command: Decide) -> None:
        async with self._orchestrator.open(self._caller.user, self.id) as feed:
            feed.caller = self._caller
            await self._orchestrator.submit(feed, command)

    async def _resume(self, call_id: str, command: Decide) -> Turn:
        """The call may be this session's, or that of a child which it waits for."""
        async with self._orchestrator.open(self._caller.user, self.id, refresh=True) as feed:
            state, holder = feed.log.state, self
            for id, child in await descendants(self._orchestrator, self._caller.user, state):
                if child.turn and any(parked.call_id == call_id for parked in child.turn.asked):
                    holder = Session(self._orchestrator, self._caller, id)
            await holder._submit(command)
            state = state if state.turn else feed.log.state
            assert state.turn is not None
            return self._turn(state, state.turn.inputs[0].id)

    def _agent_name(self, state: State, wanted: str | None) -> str:
        if wanted is None:
            return state.agent
        agents, name = self._orchestrator.runtime.agents, "" if wanted == DEFAULT_AGENT else wanted
        if name not in agents:
            raise _invalid(f"agent must be one of {', '.join(each or DEFAULT_AGENT for each in agents)}.")
        if state.entry_count and name != state.agent:
            raise _invalid(
                f"This chat is with the agent {state.agent or DEFAULT_AGENT}. Start a new one for another."
            )
        return name

    def _turn(self, state: State, message_id: str) -> Turn:
        receipt = commands.receipt(state, message_id)
        assert receipt is not None
        return Turn(self._orchestrator, self._caller.user, self.id, receipt)

    def _text(self, name: str, text: str) -> str:
        if len(text) > (limit := self._settings.max_message_chars):
            raise _invalid(f"{name} has {len(text)} characters, and the limit is {limit}.")
        if not text.strip():
            raise _invalid(f"{name} must not be blank.")
        return self._redacted(text)

    def _redacted(self, value: T) -> T:
        """Refuses what cannot be searched, of which the log would keep only a notice."""
        redactor = self._orchestrator.runtime.redactor
        return redactor.hide_json(mend_json(value)) if redactor else mend_json(value)


async def create_session(orchestrator: Orchestrator, caller: Caller) -> tuple[Session, float]:
    """A stored, empty session, and its time of creation."""
    with orchestrator.fresh(caller.user) as feed:
        await feed.log.write(lambda state, now: [r.Created(now, r.FORMAT)])
        return Session(orchestrator, caller, feed.id), feed.log.state.created_at


def _prompt_changes(agent: Agent, prompt: PromptOverride) -> JsonObject:
    given = prompt.model_dump(exclude_unset=True) if isinstance(prompt, PromptSettings) else prompt
    changes = {to_snake(key): value for key, value in given.items()}
    try:
        return mend_json(agent.prompt_with(mend_json(changes)).model_dump(include=set(changes)))
    except ValueError as error:
        raise _invalid(str(error)) from None


def _invalid(message: str) -> HalError:
    return HalError("INVALID_MESSAGE", message)
