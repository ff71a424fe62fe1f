"""Plays cases on one config's engine. It stands in for the tools, the user's browser and the approvers."""

import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from hal_engine.core import records as r
from hal_engine.core import second_person
from hal_engine.core.errors import ContractError, HalError
from hal_engine.core.hooks import ToolCallEvent
from hal_engine.core.messages import Usage
from hal_engine.core.provider import ToolSpec
from hal_engine.core.text import JsonObject
from hal_engine.core.tool import ToolResult
from hal_engine.core.user import User
from hal_engine.evaluation.calls import Call, calls_in
from hal_engine.evaluation.cases import Case, Message
from hal_engine.evaluation.isolation import isolated
from hal_engine.evaluation.script import NOT_RUN, Script
from hal_engine.factory import build_engine
from hal_engine.host import Host
from hal_engine.orchestrator.credentials import Caller
from hal_engine.orchestrator.session import Session
from hal_engine.orchestrator.turn import ToolCallResult, Turn, TurnResult
from hal_engine.plugin import Plugin, PluginSetup
from hal_engine.settings import Settings

MAX_DECISIONS = 100
"""How often approvers decide for one message. Each decision starts a turn, in which a model may ask again."""
_APPROVER = second_person.Actor(User("eval-approver").owner, "Staff")


@dataclass(frozen=True, slots=True)
class Exchange:
    """One message, and all that followed from it. The calls include those of delegated agents."""

    message: str
    calls: list[Call]
    answer: str


@dataclass(slots=True)
class Conversation:
    """One run of a case."""

    script: Script
    exchanges: list[Exchange] = field(default_factory=list)
    error: str = ""
    """Why the conversation ended early."""
    usage: Usage = field(default_factory=Usage)
    records: list[r.Record] = field(default_factory=list)
    """The records of its session and of that session's children, in the order in which they were stored."""
    referrals: list[tuple[str, r.Referred]] = field(default_factory=list)
    """The calls that no approver has looked at yet, each with its session's id."""


class Stage:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._conversations: dict[str, Conversation] = {}
        """The running conversations, by the id of each of their sessions."""

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with TemporaryDirectory(prefix="hal-eval-") as scratch:
            async with build_engine(isolated(self._settings, PluginSetup(self._set_up), Path(scratch))):
                yield

    @property
    def agents(self) -> set[str]:
        return set(self._host.kernel.agents)

    @property
    def tools(self) -> set[str]:
        return {name for agent in self._host.kernel.agents.values() for name in agent.tools()}

    async def play(self, case: Case) -> Conversation:
        conversation = Conversation(Script(case))
        try:
            # Each run has a user of its own, so that it finds no facts or files of another run.
            user = User(case.user or f"eval-{uuid.uuid4().hex}", case.tenant, case.scopes, case.claims)
            session = await self._host.create_session(user, metadata=case.metadata)
            self._conversations[session.id] = conversation
            await self._converse(case, conversation, user, session)
        except (HalError, ContractError) as error:
            conversation.error = f"The engine refused the case: {error}"
        self._conversations = {id: c for id, c in self._conversations.items() if c is not conversation}
        spent = (each.usage for each in conversation.records if isinstance(each, r.Replied | r.Noted))
        conversation.usage = sum(spent, Usage())
        return conversation

    async def _converse(self, case: Case, conversation: Conversation, user: User, session: Session) -> None:
        for message in case.messages:
            start = len(conversation.records)
            results = [await _settle(session, conversation.script, await _send(session, case, message))]
            for _ in range(MAX_DECISIONS):
                if conversation.referrals and (result := await self._review(user, conversation)):
                    results.append(result)
            answer = "\n\n".join(filter(None, (result.text for result in results)))
            calls = calls_in(conversation.records[start:])
            conversation.exchanges.append(Exchange(message.content, calls, answer))
            # A child's failure counts too, although its parent goes on.
            failures = (each.failure for each in conversation.records[start:] if isinstance(each, r.Finished))
            if failure := next(filter(None, failures), None):
                conversation.error = f"A turn failed with {failure.code}: {failure.message}"
            elif conversation.referrals:
                conversation.error = f"The model asked an approver more than {MAX_DECISIONS} times in a row."
            if conversation.error:
                return

    async def _review(self, user: User, conversation: Conversation) -> TurnResult | None:
        """Decide on the oldest call that waits for an approver, and wait for the turn that this starts."""
        session_id, referral = conversation.referrals.pop(0)
        verdict = conversation.script.approval(referral.tool_name)
        if verdict == "wait":
            return None
        async with self._host.kernel.sessions.open(Caller(user), session_id) as chat:
            await chat.submit(
                lambda state, now: second_person.review(state, now, referral.call_id, verdict, "", _APPROVER)
            )
            if chat.state.turn and chat.state.turn.asked:
                return None  # The turn is queued behind an approval that the case leaves waiting.
            turn = chat.turn_of(referral.notice.id)
            assert turn is not None
            result = await _settle(chat, conversation.script, turn)
            return None if chat.state.parent else result  # What a child says is no answer to the user.

    def _set_up(self, host: Host) -> Plugin:
        self._host = host
        return Plugin("eval", wrap_tool=self._stand_in, observe=self._observe)

    async def _stand_in(self, call: ToolCallEvent, run: Callable[[], Awaitable[ToolResult]]) -> ToolResult:
        """Every call on the server passes through here, before any other plugin's wrapper."""
        if (conversation := self._conversations.get(call.session_id)) is None:
            return NOT_RUN  # A plugin has started a session of its own.
        if conversation.script.runs_for_real(call.name, call.arguments):
            return await run()
        return conversation.script.result(call.name, call.arguments)

    def _observe(self, session_id: str, stored: JsonObject) -> None:
        if conversation := self._conversations.get(session_id):
            record = r.decode(msgspec.json.encode(stored))
            conversation.records.append(record)
            if isinstance(record, r.Parked) and record.child_spec:
                self._conversations[record.child_spec.child.session_id] = conversation
            elif isinstance(record, r.Referred):
                conversation.referrals.append((session_id, record))


async def _send(session: Session, case: Case, message: Message) -> Turn:
    return await session.start_turn(
        message.content,
        agent=case.agent,
        context=message.context if "context" in message.model_fields_set else case.context,
        client_tools=[ToolSpec(each.name, each.description, each.input_schema) for each in case.client_tools],
    )


async def _settle(session: Session, script: Script, turn: Turn) -> TurnResult:
    """Give the turn what it waits for, until it has ended or waits only for what the case leaves open."""
    seen: set[tuple[str, str]] = set()
    result = await turn
    while calls := [call for call in result.waiting if (call.id, call.status) not in seen]:
        seen.add((calls[0].id, calls[0].status))
        await _respond(session, script, calls[0])
        result = await turn
    return result


async def _respond(session: Session, script: Script, call: ToolCallResult) -> None:
    if call.status != "awaiting_approval":
        given = script.result(call.name, call.arguments)
        await session.answer(call.id, given.result, is_error=given.is_error)
    elif (verdict := script.approval(call.name)) != "wait":
        await session.decide(call.id, verdict)
