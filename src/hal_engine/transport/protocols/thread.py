"""A chat under an id that its client chose. It takes new messages and responses, but never a history."""

from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from contextlib import aclosing
from functools import partial
from typing import NamedTuple

from starlette.responses import Response

from hal_engine.core import commands
from hal_engine.core.entries import UserEntry
from hal_engine.core.errors import HalError
from hal_engine.core.records import Decision
from hal_engine.core.state import State
from hal_engine.core.view import waiting_frame
from hal_engine.orchestrator.session import Session
from hal_engine.transport.http.event_stream import EventStream
from hal_engine.transport.http.request import AuthenticatedRequest
from hal_engine.transport.http.responses import respond
from hal_engine.transport.protocols.parts import Change, WaitId, changes

MAX_NAME_CHARS = 256


class NewMessage(NamedTuple):
    """A user's message, as read from any protocol. Each file is a name with its bytes."""

    id: str
    content: str
    files: Sequence[tuple[str, bytes]] = ()
    agent: str | None = None
    context: object = None


class WaitResponse(NamedTuple):
    """A person's response to a call that waits for an approval or an answer."""

    wait_id: WaitId
    verdict: Decision
    text: str | Sequence[str] = ""
    """The reason for a decision, or the answer to a question."""


class StreamPosition(NamedTuple):
    """Says which answer to stream, and how many of the log's records the client has already been shown."""

    session_id: str
    receipt: commands.Receipt
    seen: int = 0
    open_calls: Collection[str] = ()
    """The ids of the calls that the client shows as open."""


class Thread:
    """The session that a client's own chat id stands for. Each protocol and each user has separate ids."""

    def __init__(self, request: AuthenticatedRequest, protocol: str, name: str) -> None:
        if not 0 < len(name) <= MAX_NAME_CHARS:
            raise HalError("INVALID_MESSAGE", f"A chat's id must have 1 to {MAX_NAME_CHARS} characters.")
        self._request, self._service, self._user = request, request.service, request.user
        self._open = partial(request.service.sessions.open, request.caller)
        self._alias = request.service.sessions.alias(request.caller, f"{protocol}:{name}")

    async def send(self, message: NewMessage, *, regenerate: bool = False) -> StreamPosition:
        """Start a turn for a message, creating the session if need be.

        With `regenerate`, the message replaces the earlier one with its id and all that followed. The thread
        then moves to a fork, and the old session is kept.
        """
        self._service.gate.check_connections(self._user)
        await self._request.count("messages")
        session = await self._alias.find_or_create()
        index = await self._index_of(session, message.id) if regenerate else None
        if index is None:
            return await self._follow_retries(await _start(session, message), session)
        agent = message.agent or (await self._state(session)).agent
        fork = await session.fork(index)  # A fork that keeps no message has no agent yet.
        try:
            position = await _start(fork, message._replace(agent=agent))
        except HalError:
            await fork.erase()
            raise
        await self._alias.point_to(fork)
        await session.stop()
        return position

    async def respond_to_waits(self, responses: Sequence[WaitResponse]) -> StreamPosition:
        """Apply a person's decisions and answers.

        Declining to answer a question stops the turn. A wait that is already over stays as it is, and the
        client then gets the whole answer again.
        """
        self._service.gate.check_connections(self._user)
        session = await self._alias.find()
        state = await self._state(session) if session else State()
        last = responses[-1].wait_id
        receipt = _receipt_of(state, last.parent_call_id or last.call_id)
        if session is None or receipt is None:
            raise HalError("INVALID_MESSAGE", "This chat has no such approval or question.")
        async with self._open(session.id) as opened:
            waiting = {(f.tool_call_id, f.status) for f in map(waiting_frame, await opened.waiting_calls())}
        live = {
            each.wait_id.call_id: each
            for each in responses
            if (each.wait_id.call_id, each.wait_id.status) in waiting
        }
        for response in live.values():
            if response.wait_id.status == "awaiting_approval":
                reason = response.text if isinstance(response.text, str) else ""
                await session.decide(response.wait_id.call_id, response.verdict, reason)
            elif response.verdict != "deny":
                await session.answer(response.wait_id.call_id, response.text)
        if any(
            each.wait_id.status != "awaiting_approval" and each.verdict == "deny" for each in live.values()
        ):
            await session.stop()
        seen = max(each.wait_id.seen for each in responses) if len(live) == len(responses) else 0
        return StreamPosition(session.id, receipt, seen)

    async def running(self) -> StreamPosition | None:
        """Find the answer that is being written, is about to be, or waits for a person."""
        if session := await self._alias.find():
            state = await self._state(session)
            for message in state.turn.inputs[-1:] if state.turn else state.queued_messages:
                if receipt := commands.receipt(state, message.id):
                    return StreamPosition(session.id, receipt)
        return None

    async def stop(self) -> Response:
        if session := await self._alias.find():
            await session.stop()
        return respond({}, 202)

    def stream(
        self,
        position: StreamPosition,
        opening: bytes,
        encode: Callable[[Change], bytes],
        ending: Callable[[HalError], bytes],
    ) -> EventStream:
        """Stream `opening`, and then each change of the answer. `ending` encodes an error that stops it."""

        async def events() -> AsyncGenerator[bytes, None]:
            yield opening
            async with (
                self._open(position.session_id, refresh=False) as session,
                aclosing(changes(session, position.receipt, position.seen, position.open_calls)) as batches,
            ):
                async for batch in batches:
                    yield b"".join(map(encode, batch))

        return EventStream(self._request, events(), ending)

    async def _index_of(self, session: Session, message_id: str) -> int | None:
        """Return the index of the last user entry with this id, or None if there is none."""
        found = None
        async with self._open(session.id) as opened:
            async for page in opened.entry_pages():
                for index, entry in page.items():
                    if isinstance(entry, UserEntry) and entry.message_id == message_id:
                        found = index
        return found

    async def _state(self, session: Session) -> State:
        return await self._service.sessions.state_of(self._user, session.id)

    async def _follow_retries(self, position: StreamPosition, session: Session) -> StreamPosition:
        """If a message is sent again after its turn failed, point to the answer of the turn's last retry."""
        if (ending := position.receipt.ending) and ending.status == "failed":
            retry = commands.last_retry(await self._state(session), ending.message_id)
            return position._replace(receipt=retry or position.receipt)
        return position


async def _start(session: Session, message: NewMessage) -> StreamPosition:
    turn = await session.start_turn(
        message.content,
        id=message.id,
        attachments=message.files,
        agent=message.agent,
        context=message.context,
    )
    return StreamPosition(session.id, turn.receipt)


def _receipt_of(state: State, call_id: str) -> commands.Receipt | None:
    """Return the receipt of the last message in the turn that made the call."""
    turn_id = call_id.rpartition("-")[0]
    ids = [ending.message_id for ending in state.endings if ending.turn_id == turn_id]
    if state.turn and state.turn.id == turn_id:
        ids.append(state.turn.inputs[-1].id)
    return commands.receipt(state, ids[-1]) if ids else None
