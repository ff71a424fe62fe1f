"""A chat under an id that its client chose. It takes new messages and responses, and never history."""

from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from contextlib import aclosing
from typing import NamedTuple

from starlette.responses import Response

from hal_engine.core import commands
from hal_engine.core.entries import UserEntry
from hal_engine.core.errors import HalError
from hal_engine.core.records import Decision
from hal_engine.core.state import State
from hal_engine.core.view import waiting_frame
from hal_engine.orchestrator.aliases import Alias
from hal_engine.orchestrator.live.watcher import entry_pages
from hal_engine.orchestrator.runner.children import descendants
from hal_engine.orchestrator.session import Session
from hal_engine.transport.http.event_stream import EventStream
from hal_engine.transport.http.request import AuthenticatedRequest
from hal_engine.transport.http.responses import respond
from hal_engine.transport.protocols.parts import Change, Ticket, changes

MAX_NAME_CHARS = 256


class NewMessage(NamedTuple):
    id: str
    content: str
    files: Sequence[tuple[str, bytes]] = ()
    agent: str | None = None


class Reaction(NamedTuple):
    """A person's response to a wait."""

    ticket: Ticket
    verdict: Decision
    text: str | Sequence[str] = ""
    """The reason for a decision, or the answer to a question."""


class Bookmark(NamedTuple):
    """An answer to stream, and how many of the log's records the client has been shown."""

    session_id: str
    receipt: commands.Receipt
    seen: int = 0
    held: Collection[str] = ()
    """The ids of the calls that the client shows as open."""


class Thread:
    """Each protocol has its own names, and so has each user."""

    def __init__(self, visit: AuthenticatedRequest, protocol: str, name: str) -> None:
        if not 0 < len(name) <= MAX_NAME_CHARS:
            raise HalError("INVALID_MESSAGE", f"A chat's id must have 1 to {MAX_NAME_CHARS} characters.")
        self._visit, self._service, self._user = visit, visit.service, visit.user
        self._alias = Alias(visit.service.orchestrator, visit.caller, f"{protocol}:{name}")

    async def send(self, message: NewMessage, *, again: bool = False) -> Bookmark:
        """With `again`, it replaces the message of its id and all that followed. The old session is kept."""
        self._service.gate.check_connections(self._user)
        await self._visit.count("messages")
        session = await self._alias.find_or_create()
        index = await self._index_of(session, message.id) if again else None
        if index is None:
            return await _start(session, message)
        agent = message.agent or (await self._state(session)).agent or None
        fork = await session.fork(index)  # One that keeps no message has no agent yet.
        try:
            bookmark = await _start(fork, message._replace(agent=agent))
        except HalError:
            await fork.erase()
            raise
        await self._alias.point_to(fork)
        await session.stop()
        return bookmark

    async def settle(self, reactions: Sequence[Reaction]) -> Bookmark:
        """A wait that is already over stays as it is, and then the client gets the whole answer again."""
        self._service.gate.check_connections(self._user)
        session = await self._alias.find()
        state = await self._state(session) if session else State()
        last = reactions[-1].ticket
        receipt = _receipt_of(state, last.under or last.call_id)
        if session is None or receipt is None:
            raise HalError("INVALID_MESSAGE", "This chat has no such approval or question.")
        below = await descendants(self._service.orchestrator, self._user, state)
        waiting = {
            (frame.tool_call_id, frame.status)
            for each in (state, *(child for _, child in below))
            for frame in map(waiting_frame, each.turn.asked if each.turn else ())
        }
        live = {each.ticket.call_id: each for each in reactions if each.ticket[:2] in waiting}
        for reaction in live.values():
            if reaction.ticket.status == "awaiting_approval":
                reason = reaction.text if isinstance(reaction.text, str) else ""
                await session.decide(reaction.ticket.call_id, reaction.verdict, reason)
            elif reaction.verdict != "deny":
                await session.answer(reaction.ticket.call_id, reaction.text)
        if any(
            each.ticket.status != "awaiting_approval" and each.verdict == "deny" for each in live.values()
        ):
            await session.stop()
        seen = max(each.ticket.seen for each in reactions) if len(live) == len(reactions) else 0
        return Bookmark(session.id, receipt, seen)

    async def running(self) -> Bookmark | None:
        """The answer that is being written, is about to be, or waits for a person."""
        if session := await self._alias.find():
            state = await self._state(session)
            for message in state.turn.inputs[-1:] if state.turn else state.queue:
                if receipt := commands.receipt(state, message.id):
                    return Bookmark(session.id, receipt)
        return None

    async def stop(self) -> Response:
        if session := await self._alias.find():
            await session.stop()
        return respond({}, 202)

    def stream(
        self,
        bookmark: Bookmark,
        opening: bytes,
        encode: Callable[[Change], bytes],
        ending: Callable[[HalError], bytes],
    ) -> EventStream:
        async def events() -> AsyncGenerator[bytes, None]:
            yield opening
            async with (
                self._service.orchestrator.open(self._user, bookmark.session_id) as feed,
                aclosing(changes(feed, bookmark.receipt, bookmark.seen, bookmark.held)) as batches,
            ):
                async for batch in batches:
                    yield b"".join(map(encode, batch))

        return EventStream(self._visit, events(), ending)

    async def _index_of(self, session: Session, message_id: str) -> int | None:
        """The index of the last user entry with this id."""
        found = None
        async with self._service.orchestrator.open(self._user, session.id, refresh=True) as feed:
            async for page in entry_pages(feed.log):
                for index, entry in page.items():
                    if isinstance(entry, UserEntry) and entry.message_id == message_id:
                        found = index
        return found

    async def _state(self, session: Session) -> State:
        async with self._service.orchestrator.open(self._user, session.id, refresh=True) as feed:
            return feed.log.state


async def _start(session: Session, message: NewMessage) -> Bookmark:
    turn = await session.start_turn(
        message.content, id=message.id, attachments=message.files, agent=message.agent
    )
    return Bookmark(session.id, turn.receipt)


def _receipt_of(state: State, call_id: str) -> commands.Receipt | None:
    """That of the last message in the call's turn."""
    turn_id = call_id.rpartition("-")[0]
    ids = [ending.message_id for ending in state.endings if ending.turn_id == turn_id]
    if state.turn and state.turn.id == turn_id:
        ids.append(state.turn.inputs[-1].id)
    return commands.receipt(state, ids[-1]) if ids else None
