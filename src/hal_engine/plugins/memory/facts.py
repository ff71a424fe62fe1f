"""Stores facts about each user. Each fact is a log of its own, so that erasing it is one atomic delete.

The store is the source of truth. The index only ranks ids, and is synchronised with the store before each
search.
"""

import asyncio
import hashlib
import secrets
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from hal_engine.core.errors import HalError
from hal_engine.core.text import fix_surrogates
from hal_engine.core.user import User
from hal_engine.diagnostics import log_failure
from hal_engine.host import Host
from hal_engine.plugins.memory.settings import FactSettings
from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.shared import retriever_for

_INDEXED_USERS = "memory-users"
"""The name of a collection without passages. Its sources list the users who have facts in the index."""


@dataclass(frozen=True, slots=True)
class Fact:
    """Something that is remembered about a user, in all their sessions."""

    id: str
    text: str
    created_at: float
    """When the fact was stored, in Unix seconds."""


class Facts:
    """Adds, lists, searches and erases users' facts.

    A log's head holds the fact's id as its title and its text as its preview, so one query reads all of a
    user's facts.
    """

    def __init__(self, host: Host) -> None:
        memory = host.kernel.settings.memory
        assert memory
        assert memory.facts
        self.settings: FactSettings = memory.facts
        self._logs, self._retriever = host.logs("fact"), retriever_for("memory", host)
        # Engines of different names may share an index, and each must leave the others' facts alone.
        engine = host.kernel.settings.name
        self._suffix = f"@{engine}" if engine else ""
        self._indexed_users = _INDEXED_USERS + self._suffix

    async def of(self, user: User) -> list[Fact]:
        """Return the user's facts, newest first."""
        return [Fact(head.title, head.preview, head.created_at) for head in await self._logs.find(user)]

    async def add(self, user: User, text: str) -> str | None:
        """Store one line of text as a fact and return its id, or None if the user has too many facts.

        A fact that is already stored keeps its id.
        """
        text = fix_surrogates(text)
        wording = unicodedata.normalize("NFKC", text).casefold().rstrip(".!。 ")
        log_id = _digest(user.owner + wording)
        heads, limit = await self._logs.find(user), self.settings.max_facts
        if len(heads) < limit and all(head.id != log_id for head in heads):
            # Sessions keep the fact's id, so it is random. With a hash, someone who reads a session could
            # confirm a guess at an erased fact.
            await self._logs.append(log_id, user, [text.encode()], title=secrets.token_hex(6), preview=text)
            heads = await self._logs.find(user)
            if len(heads) > limit:  # Another writer took the last place.
                await self._logs.delete(log_id)
                return None
        return next((head.title for head in heads if head.id == log_id), None)

    async def erase(self, user: User, id: str | None = None) -> int:
        """Erase the fact with this id, or all the user's facts if `id` is None. Return their number."""
        heads = [head for head in await self._logs.find(user) if id in (None, head.title)]
        for head in heads:
            await self._logs.delete(head.id)
        try:
            await self._prune(user)
        except Exception as error:
            log_failure("Erasing facts from the index", error)
            message = "The memory is erased, but the search index still holds a copy. Try again shortly."
            raise HalError("SERVICE_UNAVAILABLE", message, retry_after=1) from error
        return len(heads)

    async def erase_user(self, user: User) -> None:
        """Erase all the user's facts, and remove the user from the index's list of users."""
        await self.erase(user)
        await self._retriever.remove(self._indexed_users, [user.owner])

    async def search(self, user: User, facts: Sequence[Fact], query: str) -> list[str]:
        """Return the ids of the facts that are relevant to the query, best first."""
        retriever, collection = self._retriever, self._collection(user)
        indexed = await retriever.fingerprints(collection)
        if indexed != {fact.id: fact.id for fact in facts}:
            await retriever.put(self._indexed_users, user.owner, "", [])
            for fact in facts:
                if indexed.get(fact.id) != fact.id:
                    await retriever.put(collection, fact.id, fact.id, [Passage(fact.id, fact.text)])
            await self._prune(user)  # A fact may have been erased meanwhile.
        return [found.source for found in await retriever.search(collection, query, self.settings.top_k)]

    async def sweep_every(self, seconds: float) -> None:
        """Keep removing erased facts from the index.

        They are left there by a crash, or by an erasure on a replica that has an index of its own.
        """
        while True:
            try:
                for owner in await self._retriever.fingerprints(self._indexed_users):
                    await self._prune(User.from_owner(owner))
            except Exception as error:
                log_failure("Sweeping erased facts from the index", error)
            await asyncio.sleep(seconds)

    async def _prune(self, user: User) -> None:
        """Remove from the index those of the user's facts that the store no longer has."""
        # The index is read first, so that a fact which is added meanwhile is not taken for an erased one.
        indexed = {*await self._retriever.fingerprints(self._collection(user))}
        if indexed and (gone := indexed - {fact.id for fact in await self.of(user)}):
            await self._retriever.remove(self._collection(user), gone)

    def _collection(self, user: User) -> str:
        return f"memory-{_digest(user.owner)}{self._suffix}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
