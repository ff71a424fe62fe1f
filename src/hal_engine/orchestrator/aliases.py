"""Sessions that callers know by a name of their own. A name means something only together with its user."""

import hashlib
import json
import time
import uuid
from collections.abc import Sequence

from hal_engine.core import records as r
from hal_engine.core.errors import HalError
from hal_engine.core.messages import Message
from hal_engine.core.store import Head
from hal_engine.orchestrator.credentials import Caller
from hal_engine.orchestrator.orchestrator import Orchestrator
from hal_engine.orchestrator.session import Session, create_session
from hal_engine.orchestrator.storage.kinds import ALIAS

SCRATCH_SECONDS = 600
"""How long after its turn a scratch session can still answer a repeated request."""


class Alias:
    """A log whose last record is the id of the session that the name stands for."""

    def __init__(self, orchestrator: Orchestrator, caller: Caller, name: str) -> None:
        self._orchestrator, self._caller, self._store = orchestrator, caller, orchestrator.store
        self._id = f"alias-{_digest(caller, name)}"

    async def find(self) -> Session | None:
        return (await self._read())[1]

    async def find_or_create(self) -> Session:
        """A name whose session was erased gets a new one."""
        while True:
            length, session = await self._read()
            if session:
                return session
            session, _ = await create_session(self._orchestrator, self._caller)
            if await self._append(length, session):
                return session
            await session.erase()

    async def point_to(self, session: Session) -> None:
        """As after a fork that edits or regenerates."""
        while not await self._append((await self._read())[0], session):
            pass

    async def _read(self) -> tuple[int, Session | None]:
        page = await self._store.last(self._id)
        if page is None:
            return 0, None
        try:
            async with self._orchestrator.open(self._caller.user, page.head.owner, refresh=True) as feed:
                return page.head.length, Session(self._orchestrator, self._caller, feed.id)
        except HalError as error:
            if error.code != "NOT_FOUND":
                raise
            return page.head.length, None

    async def _append(self, length: int, session: Session) -> bool:
        head = Head(self._id, ALIAS, session.id, length + 1, now := time.time(), now)
        return await self._store.append(self._id, length, [session.id.encode()], head)


async def scratch_session(
    orchestrator: Orchestrator, caller: Caller, key: str, history: Sequence[Message]
) -> Session:
    """A session that starts from the caller's history. While it lasts, the same key gives the same one."""
    id = str(uuid.UUID(_digest(caller, key)))
    await orchestrator.create(
        caller.user,
        id,
        lambda now: [r.Created(now, r.FORMAT, SCRATCH_SECONDS), r.Seeded(now, tuple(history))],
    )
    return Session(orchestrator, caller, id)


def _digest(caller: Caller, name: str) -> str:
    return hashlib.sha256(json.dumps([caller.user.owner, name]).encode()).hexdigest()[:32]
