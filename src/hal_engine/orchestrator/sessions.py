"""Makes, finds and opens sessions. Transports and plugins reach the orchestrator only through this module."""

import hashlib
import json
import uuid
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from hal_engine.core import commands
from hal_engine.core import records as r
from hal_engine.core.entries import Entry
from hal_engine.core.errors import HalError
from hal_engine.core.fork import family_of
from hal_engine.core.messages import Attachment, Message
from hal_engine.core.state import State
from hal_engine.core.store import Head
from hal_engine.core.text import JsonObject
from hal_engine.core.turn_ids import may_belong_to
from hal_engine.core.user import User
from hal_engine.orchestrator.agent import Agent
from hal_engine.orchestrator.checks import changed_metadata
from hal_engine.orchestrator.credentials import Caller
from hal_engine.orchestrator.live.feed import Feed
from hal_engine.orchestrator.live.watcher import Watcher, entry_pages
from hal_engine.orchestrator.orchestrator import MayOpen, Orchestrator, is_session_id
from hal_engine.orchestrator.session import Session
from hal_engine.orchestrator.storage.files import no_such_file
from hal_engine.orchestrator.storage.kinds import ALIAS, ERASED, SESSION
from hal_engine.orchestrator.storage.log import Decide
from hal_engine.orchestrator.turn import Turn

SCRATCH_SECONDS = 600
"""How long after its turn a scratch session can still answer a repeated request."""
ATTEMPT_KEY_SECONDS = 3600
"""Longer than a client keeps repeating a request. OpenAI's SDKs try three times, for ten minutes each."""
DEFAULT_PAGE, MAX_PAGE = 50, 200
MAX_KEY_CHARS = 1_000

Metadata = Mapping[str, object]


@dataclass(frozen=True, slots=True)
class SessionInfo:
    """A chat in a list. Its times are Unix seconds."""

    id: str
    title: str
    preview: str
    created_at: float
    updated_at: float
    entry_count: int
    metadata: JsonObject

    @classmethod
    def of(cls, head: Head, metadata: JsonObject) -> "SessionInfo":
        times = head.created_at, head.updated_at
        return cls(head.id, head.title, head.preview, *times, head.entry_count, metadata)


class OpenSession(Session):
    """A session that stays loaded, and so can be read and watched without asking the store each time."""

    def __init__(self, orchestrator: Orchestrator, caller: Caller, feed: Feed) -> None:
        super().__init__(orchestrator, caller, feed.id)
        self._feed = feed

    @property
    def user(self) -> User:
        return self._caller.user

    @property
    def owner(self) -> User:
        """The user whose session this is. That is `user`, unless it was opened with `may_open`."""
        assert self._feed.log.owner is not None
        return User.from_owner(self._feed.log.owner)

    @property
    def state(self) -> State:
        return self._feed.log.state

    @property
    def agent(self) -> Agent:
        return self._orchestrator.runtime.agent_of(self.state)

    @property
    def shown_entry_count(self) -> int:
        """The stored entries, plus those that the model is still writing."""
        return self.state.entry_count + len(self._feed.drafts)

    async def submit(self, command: Decide) -> Sequence[r.Record]:
        """Append the records of a built-in plugin's command, and run any turn that they call for."""
        return await self._orchestrator.submit(self._feed, command)

    def watcher(self, position: int = 0) -> Watcher:
        """A watcher that, once entered, gives the frames for all that follows this position of the log."""
        return Watcher(self._feed, position)

    def entry_pages(self, length: int | None = None) -> AsyncIterator[dict[int, Entry | None]]:
        return entry_pages(self._feed.log, length)

    def record_pages(self, start: int = 0, end: int | None = None) -> AsyncIterator[Sequence[r.Record]]:
        return self._feed.log.pages(start, end)

    async def open_file(self, id: str) -> tuple[Attachment, AsyncIterator[bytes]]:
        """A file's description, and its bytes in pieces that are read only as they are taken."""
        if opened := await self._feed.files.open(id):
            return opened
        raise no_such_file()

    def turn_of(self, message_id: str) -> Turn | None:
        """The turn of a message that is waiting, running or among the last to have ended."""
        return self._turn(self.state, message_id) if commands.receipt(self.state, message_id) else None

    async def waiting_calls(self) -> list[r.Parked]:
        """The calls that wait for a person, here or in a child."""
        descendants = await self._orchestrator.descendants(self._caller.user, self.state)
        states = (self.state, *(child for _, child in descendants))
        return [parked for state in states if state.turn for parked in state.turn.asked]


class Sessions:
    """All the sessions of one engine. Its methods raise `HalError` when they refuse."""

    def __init__(self, orchestrator: Orchestrator) -> None:
        self._orchestrator, self._store = orchestrator, orchestrator.store
        self.runtime, self.broker, self.now = (
            orchestrator.runtime,
            orchestrator.broker,
            orchestrator.storage.now,
        )
        self.check_ready, self.logs = orchestrator.check_ready, orchestrator.logs

    def handle(self, caller: Caller, id: str, *, schedule: str = "", granted: Sequence[str] = ()) -> Session:
        """A handle, made without any read. Each of its methods checks that the session is the caller's."""
        return Session(self._orchestrator, caller, id, schedule=schedule, granted=granted)

    @contextmanager
    def new(self, caller: Caller) -> Iterator[OpenSession]:
        """A session that is stored only once something is written to it."""
        with self._orchestrator.fresh(caller.user) as feed:
            yield OpenSession(self._orchestrator, caller, feed)

    @asynccontextmanager
    async def open(
        self, caller: Caller, id: str, *, refresh: bool = True, may_open: MayOpen | None = None
    ) -> AsyncIterator[OpenSession]:
        """With `may_open`, the caller need not be the owner. The methods of `Session` still refuse them."""
        async with self._orchestrator.open(caller.user, id, refresh=refresh, may_open=may_open) as feed:
            yield OpenSession(self._orchestrator, caller, feed)

    async def state_of(self, user: User, id: str) -> State:
        async with self._orchestrator.open(user, id, refresh=True) as feed:
            return feed.log.state

    async def get(self, caller: Caller, id: str) -> Session:
        await self.state_of(caller.user, id)
        return self.handle(caller, id)

    async def create(self, caller: Caller, metadata: Metadata | None = None) -> tuple[Session, float]:
        """A stored, empty session, and its time of creation."""
        checked = changed_metadata(self.runtime, {}, {} if metadata is None else metadata)

        def first_records(state: State, now: float) -> list[r.Record]:
            return [r.Created(now, r.FORMAT), *([r.MetadataSet(now, checked)] if checked else [])]

        with self._orchestrator.fresh(caller.user) as feed:
            await self._orchestrator.storage.quota.check(caller.user.owner)
            await feed.log.write(first_records)
            return self.handle(caller, feed.id), feed.log.state.created_at

    async def find(self, user: User, before: tuple[float, str] | None, limit: int) -> Sequence[Head]:
        return await self._store.find(SESSION, user.owner, before, limit)

    async def turn(self, user: User, id: str) -> Turn:
        """The user's turn with this id. If it has ended, it must be among its chat's last 100."""
        async for head in self._store.heads(SESSION, Caller(user).user.owner):
            if may_belong_to(id, head.id) and (
                receipt := commands.receipt_of_turn(await self.state_of(user, head.id), id)
            ):
                return Turn(self._orchestrator, user, head.id, receipt)
        raise HalError("NOT_FOUND", "You have no such turn.")

    async def was_owned(self, user: User, id: str) -> bool:
        """Whether the store still has a trace of this chat of the user's, though it cannot be opened."""
        head = await self._store.head(id) if is_session_id(id) else None
        return head is not None and head.owner == user.owner and head.kind in (SESSION, ERASED)

    async def versions(self, user: User, id: str) -> list[Head]:
        """The user's chats that were forked from the same one as this, oldest first."""
        heads = self._store.heads(SESSION, user.owner)
        related = [head async for head in heads if family_of(head.id) == family_of(id)]
        return sorted(related, key=lambda head: head.created_at)

    async def describe(self, user: User, before: SessionInfo | None, limit: int) -> list[SessionInfo]:
        """One page of the user's chats, each with its metadata, for which its log is loaded."""
        if not 1 <= limit <= MAX_PAGE:
            raise HalError("INVALID_MESSAGE", f"limit must be from 1 to {MAX_PAGE}.")
        heads = await self.find(Caller(user).user, (before.updated_at, before.id) if before else None, limit)
        return [SessionInfo.of(head, await self._metadata_of(user, head.id)) for head in heads]

    async def _metadata_of(self, user: User, id: str) -> JsonObject:
        """A chat that is damaged, or has just been erased, has none, and must not fail the whole list."""
        try:
            return await self.handle(Caller(user), id).metadata()
        except HalError as error:
            if error.code != "NOT_FOUND":
                raise
            return {}

    async def for_key(self, caller: Caller, key: str, metadata: Metadata | None) -> Session:
        """The user's chat for a key of the host's own. `metadata` is for a chat that is made now."""
        if not isinstance(key, str) or not 0 < len(key) <= MAX_KEY_CHARS:
            raise HalError("INVALID_MESSAGE", f"key must be text of 1 to {MAX_KEY_CHARS} characters.")
        return await self.alias(caller, f"key:{key}").find_or_create(metadata)

    async def scratch(self, caller: Caller, key: str, history: Sequence[Message]) -> Session:
        """A session that starts from the caller's history. While it lasts, its key gives it again."""
        id = str(uuid.UUID(_digest(caller, key)))
        await self._orchestrator.create(
            caller.user,
            id,
            lambda now: [r.Created(now, r.FORMAT, SCRATCH_SECONDS), r.Seeded(now, tuple(history))],
        )
        return self.handle(caller, id)

    async def attempt_key(self, digest: str, *, is_repeat: bool) -> str:
        """A new key for a request with this digest. A repeat gets the latest one instead, on any replica."""
        id, key = f"attempts-{digest}", uuid.uuid4().hex
        while True:
            page = await self._store.last(id)
            if page and is_repeat:
                return page.head.owner
            length, now = page.head.length if page else 0, self.now()
            head = Head(id, ALIAS, key, length + 1, now, now, wake_at=now + ATTEMPT_KEY_SECONDS)
            if await self._store.append(id, length, [key.encode()], head):
                return key

    def alias(self, caller: Caller, name: str) -> "Alias":
        return Alias(self, caller, name)


class Alias:
    """A name that a caller gave to a session. It is a log whose last record is that session's id."""

    def __init__(self, sessions: Sessions, caller: Caller, name: str) -> None:
        self._sessions, self._caller, self._store = sessions, caller, sessions._store
        self._id = f"alias-{_digest(caller, name)}"

    async def find(self) -> Session | None:
        return (await self._read())[1]

    async def find_or_create(self, metadata: Metadata | None = None) -> Session:
        """The name's session. If there is none, or it was erased, a new one gets the name."""
        while True:
            length, session = await self._read()
            if session:
                return session
            session, _ = await self._sessions.create(self._caller, metadata)
            if await self._append(length, session):
                return session
            await session.erase()

    async def point_to(self, session: Session) -> None:
        """Give the name to another session, as after a fork that edits or regenerates."""
        while not await self._append((await self._read())[0], session):
            pass

    async def _read(self) -> tuple[int, Session | None]:
        page = await self._store.last(self._id)
        if page is None:
            return 0, None
        try:
            return page.head.length, await self._sessions.get(self._caller, page.head.owner)
        except HalError as error:
            if error.code != "NOT_FOUND":
                raise
            return page.head.length, None

    async def _append(self, length: int, session: Session) -> bool:
        now = self._sessions.now()
        head = Head(self._id, ALIAS, session.id, length + 1, now, now)
        return await self._store.append(self._id, length, [session.id.encode()], head)


def _digest(caller: Caller, name: str) -> str:
    """A hash of a name together with its user, since two users may choose the same name."""
    return hashlib.sha256(json.dumps([caller.user.owner, name]).encode()).hexdigest()[:32]
