"""A chat under an id that its client chose. It takes new messages and responses.

A client's own history only says which messages it has. None of its text reaches the session.
"""

from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from contextlib import aclosing
from functools import partial
from typing import NamedTuple

from starlette.responses import Response

from hal_engine.core import commands
from hal_engine.core.attachments import Link
from hal_engine.core.entries import UserEntry
from hal_engine.core.errors import HalError
from hal_engine.core.provider import ToolSpec
from hal_engine.core.records import Decision, Input
from hal_engine.core.state import State
from hal_engine.core.view import waiting_frame
from hal_engine.orchestrator.checks import checked_text, redacted, rewritten_by_hook
from hal_engine.orchestrator.session import Session
from hal_engine.orchestrator.sessions import OpenSession
from hal_engine.transport.http.event_stream import EventStream, event
from hal_engine.transport.http.request import AuthenticatedRequest
from hal_engine.transport.http.responses import respond
from hal_engine.transport.protocols import history as h
from hal_engine.transport.protocols.browser_calls import FOLLOWER_DELAY_SECONDS, BrowserCalls
from hal_engine.transport.protocols.following import statuses
from hal_engine.transport.protocols.parts import Begun, Change, WaitId, changes

MAX_NAME_CHARS = 256
MAX_COMPARED = 1_000
"""How many of the last messages in a request are compared with the chat."""
_POLLS_PER_LOOKUP = 4
"""A followed id is looked up again after this many `poll_seconds`, since an edit moves it to a fork."""


class NewMessage(NamedTuple):
    """A user's message, as read from any protocol. Each file is a name with its bytes or its address."""

    id: str
    content: str
    files: Sequence[tuple[str, bytes | Link]] = ()
    agent: str | None = None
    context: object = None
    tools: Sequence[ToolSpec] = ()


class WaitResponse(NamedTuple):
    """A person's response to a call that waits for an approval or an answer."""

    wait_id: WaitId
    verdict: Decision
    text: str | Sequence[str] = ""
    """The reason for a decision, or the answer to a question."""


class BrowserResult(NamedTuple):
    """The result of a call that the client was given to run."""

    wait_id: WaitId
    content: object
    is_error: bool = False


class StreamPosition(NamedTuple):
    """Says which answer to stream, and how many of the log's records the client has already been shown."""

    session_id: str
    receipt: commands.Receipt
    seen: int = 0
    open_calls: Collection[str] = ()
    """The ids of the calls that the client shows as open."""
    view: h.ClientView | None = None
    """If set, the stream begins with what this client has missed."""
    claim_delay: float | None = 0
    """The seconds after which the stream claims a browser tool's call. With None, it never does."""


class Thread:
    """The session that a client's own chat id stands for. Each protocol and each user has separate ids.

    An id that stands for no session yet may be that of one of the user's sessions, as `GET /chats` lists it.
    """

    def __init__(self, request: AuthenticatedRequest, protocol: str, name: str) -> None:
        if not 0 < len(name) <= MAX_NAME_CHARS:
            raise HalError("INVALID_MESSAGE", f"A chat's id must have 1 to {MAX_NAME_CHARS} characters.")
        self._request, self._service, self._user = request, request.service, request.user
        self._open = partial(request.service.sessions.open, request.caller)
        self._alias = request.service.sessions.alias(request.caller, f"{protocol}:{name}")
        self._name = name

    async def send(
        self, message: NewMessage, view: h.ClientView, *, regenerate: bool = False
    ) -> StreamPosition:
        """Start a turn for a message, creating the session if need be.

        With `regenerate`, the message replaces the earlier one with its id and all that followed. It also
        replaces any of the user's messages that the client has cut off the end of its list. The thread then
        moves to a fork, and the old session is kept.
        """
        self._service.sessions.runtime.attachments.check_links(message.files)
        self._service.gate.check_connections(self._user)
        await self._request.count("messages")
        session = await self._find() or await self._alias.find_or_create()
        async with self._open(session.id, refresh=False) as opened:
            index = await _replaced_index(opened, message.id, view, regenerate=regenerate)
            agent = message.agent or opened.state.agent  # A fork that keeps no message has no agent yet.
        if index is None:
            position = await self._follow_retries(await _start(session, message), session)
            return position._replace(view=view)
        fork = await session.fork(index)
        try:
            position = await _start(fork, message._replace(agent=agent))
        except HalError:
            await fork.erase()
            raise
        await self._alias.point_to(fork)
        await session.stop()
        return position._replace(view=view)

    async def is_replacement(self, message: NewMessage, *, if_ended: bool) -> bool:
        """Whether the chat has a message with this id, and that has another text.

        With `if_ended`, the same text counts too, once its turn has ended.
        """
        if not (session := await self._find()):
            return False
        async with self._open(session.id, refresh=False) as opened:
            receipt = commands.receipt(opened.state, message.id)
            if not receipt or not (found := await _find_entry(opened, message.id)):
                return False
            runtime = self._service.sessions.runtime
            agent = runtime.agent_of(opened.state)
        if if_ended and receipt.ending is not None:
            return True
        text = checked_text(runtime, "content", message.content)
        if text != found[1].content and runtime.stores_rewritten_input:
            sent = Input(message.id, receipt.turn_id, text)
            rewritten = await rewritten_by_hook(runtime, self._user, session.id, agent, sent)
            text = redacted(runtime, rewritten.content)
        return text != found[1].content

    async def respond_to_waits(
        self, responses: Sequence[WaitResponse | BrowserResult], *, can_replace: bool = True
    ) -> StreamPosition:
        """Apply a person's decisions and answers, and the results of browser tools.

        Declining to answer a question stops the turn. A wait that is already over stays as it is, and the
        client then gets the whole answer again, if it `can_replace` what it shows.
        """
        self._service.gate.check_connections(self._user)
        session = await self._find()
        state = await self._state(session) if session else State()
        last = responses[-1].wait_id
        receipt = _receipt_of(state, last.parent_call_id or last.call_id)
        if session is None or receipt is None:
            raise HalError("INVALID_MESSAGE", "This chat has no such approval, question or call.")
        async with self._open(session.id) as opened:
            waiting = {(f.tool_call_id, f.status) for f in map(waiting_frame, await opened.waiting_calls())}
        live = {
            each.wait_id.call_id: each
            for each in responses
            if (each.wait_id.call_id, each.wait_id.status) in waiting
        }
        for response in live.values():
            if isinstance(response, BrowserResult):
                await session.answer(response.wait_id.call_id, response.content, is_error=response.is_error)
            elif response.wait_id.status == "awaiting_approval":
                reason = response.text if isinstance(response.text, str) else ""
                await session.decide(response.wait_id.call_id, response.verdict, reason)
            elif response.verdict != "deny":
                await session.answer(response.wait_id.call_id, response.text)
        if any(
            isinstance(each, WaitResponse)
            and each.wait_id.status != "awaiting_approval"
            and each.verdict == "deny"
            for each in live.values()
        ):
            await session.stop()
        starts_over = can_replace and len(live) < len(responses)
        seen = 0 if starts_over else max(each.wait_id.seen for each in responses)
        return StreamPosition(session.id, receipt, seen)

    async def running(self) -> StreamPosition | None:
        """Find the answer that is being written, is about to be, or waits for a person."""
        if session := await self._find():
            state = await self._state(session)
            for message in state.turn.inputs[-1:] if state.turn else state.queued_messages:
                if receipt := commands.receipt(state, message.id):
                    return StreamPosition(session.id, receipt, claim_delay=FOLLOWER_DELAY_SECONDS)
        return None

    async def history(self) -> tuple[str, list[h.Item]]:
        """Return the session's id and its latest messages. Both are empty before the first message.

        A client sends all its messages back with each new one, so they take at most half of a request's size.
        """
        if not (session := await self._find()):
            return "", []
        async with self._open(session.id, refresh=False) as opened:
            return session.id, await h.load(opened, self._service.settings.max_frame_bytes // 2)

    async def answer_to(self, session_id: str, message_id: str) -> StreamPosition | None:
        """Find the answer to a message, even if it has ended by now, for a client that only watches it."""
        receipt = commands.receipt(await self._service.sessions.state_of(self._user, session_id), message_id)
        return StreamPosition(session_id, receipt, claim_delay=None) if receipt else None

    def follow(self) -> EventStream:
        """Stream the chat's status now, and again whenever a client should load its messages again."""
        seconds = _POLLS_PER_LOOKUP * self._service.sessions.runtime.settings.poll_seconds

        async def events() -> AsyncGenerator[bytes, None]:
            sent = None
            async with aclosing(statuses(self._find, self._open, seconds)) as all_statuses:
                async for status in all_statuses:
                    if status != sent:
                        sent = status
                        yield event(status)

        # After an error the client connects again, and is refused if the cause remains.
        return EventStream(self._request, events(), lambda error: b"")

    async def stop(self) -> Response:
        if session := await self._find():
            await session.stop()
        return respond({}, 202)

    def stream(
        self,
        position: StreamPosition,
        opening: bytes,
        encode: Callable[[Change | h.Missed], bytes],
        ending: Callable[[HalError], bytes],
    ) -> EventStream:
        """Stream `opening`, and then each change of the answer. `ending` encodes an error that stops it."""

        async def events() -> AsyncGenerator[bytes, None]:
            yield opening
            async with self._open(position.session_id, refresh=False) as session:
                browser = BrowserCalls(session, position.claim_delay)
                batches = changes(session, position.receipt, position.seen, position.open_calls, browser)
                async with aclosing(batches):
                    async for batch in batches:
                        if not isinstance(first := batch[0], Begun):
                            yield b"".join(map(encode, batch))
                        elif position.view:
                            yield encode(await h.missed(session, position.view, first.position))

        return EventStream(self._request, events(), ending)

    async def _find(self) -> Session | None:
        if session := await self._alias.find():
            return session
        try:
            state = await self._service.sessions.state_of(self._user, self._name)
        except HalError as error:
            if error.code not in ("NOT_FOUND", "FORBIDDEN"):  # Another user's id is free, like any other.
                raise
            return None
        if state.parent or state.is_scratch:
            return None
        return self._service.sessions.handle(self._request.caller, self._name)

    async def _state(self, session: Session) -> State:
        return await self._service.sessions.state_of(self._user, session.id)

    async def _follow_retries(self, position: StreamPosition, session: Session) -> StreamPosition:
        """If a message is sent again after its turn failed, point to the answer of the turn's last retry."""
        if (ending := position.receipt.ending) and ending.status == "failed":
            retry = commands.last_retry(await self._state(session), ending.message_id)
            return position._replace(receipt=retry or position.receipt)
        return position


async def _replaced_index(
    session: OpenSession, message_id: str, view: h.ClientView, *, regenerate: bool
) -> int | None:
    """Return the index from which a message replaces the chat's entries, or None if it is added to them.

    A chat that a person holds is never forked, or the user would no longer see what that person writes.
    """
    hold = session.state.hold
    if regenerate and (found := await _find_entry(session, message_id)):
        if hold:
            raise HalError("BUSY", f"{hold.author} has this chat, so its messages cannot be changed now.")
        return found[0]
    if hold or commands.receipt(session.state, message_id):
        return None
    return await h.first_removed(session, view)


async def _find_entry(session: OpenSession, message_id: str) -> tuple[int, UserEntry] | None:
    """Return the last user entry with this id, and its index."""
    found = None
    async for page in session.entry_pages():
        for index, entry in page.items():
            if isinstance(entry, UserEntry) and entry.message_id == message_id:
                found = index, entry
    return found


async def _start(session: Session, message: NewMessage) -> StreamPosition:
    turn = await session.start_turn(
        message.content,
        id=message.id,
        attachments=message.files,
        agent=message.agent,
        context=message.context,
        client_tools=message.tools,
    )
    return StreamPosition(session.id, turn.receipt)


def _receipt_of(state: State, call_id: str) -> commands.Receipt | None:
    """Return the receipt of the last message in the turn that made the call."""
    turn_id = h.turn_of(call_id)
    ids = [ending.message_id for ending in state.endings if ending.turn_id == turn_id]
    # A call that an approver allowed is made by a later turn than the one that its id names.
    if state.turn and (state.turn.id == turn_id or any(call.id == call_id for call in state.turn.calls)):
        ids.append(state.turn.inputs[-1].id)
    return commands.receipt(state, ids[-1]) if ids else None
