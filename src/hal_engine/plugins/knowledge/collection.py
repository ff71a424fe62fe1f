"""One collection of the retriever, kept in step with the host's files and consulted once for each message."""

import asyncio
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, zip_longest

from hal_engine.core.hooks import ContextEvent
from hal_engine.core.messages import UserMessage, Value
from hal_engine.core.tool import Note
from hal_engine.plugins.notes import read_note
from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.retriever import Retriever

_FOLLOW_UP_CHARS = 100
_EARLIER_MESSAGES = 3
_EARLIER_CHARS = 300


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


class _Found(Value, frozen=True, rename={"key": "for"}):
    key: list[str]
    """The ids of the turn and the message that the passages were found for."""
    passages: list[Passage]


@dataclass(frozen=True, slots=True)
class Collection:
    retriever: Retriever
    name: str
    """The name of the note that keeps what was found."""
    identity: str
    """Keeps apart the assistants that share an index."""
    top_k: int
    max_chars: int

    @property
    def collection(self) -> str:
        return f"{self.name}:{self.identity}"

    async def stock(self, sources: Mapping[str, Sequence[Passage]]) -> None:
        """Hold exactly these sources. Those that have not changed are not indexed again."""
        indexed = await self.retriever.fingerprints(self.collection)
        await self.retriever.remove(self.collection, indexed.keys() - sources.keys())
        for source, passages in sources.items():
            if indexed.get(source) != (fingerprint := await asyncio.to_thread(digest, passages)):
                await self.retriever.put(self.collection, source, fingerprint, passages)

    async def consult(self, event: ContextEvent) -> tuple[list[Passage], list[Note]]:
        """The passages for the user's latest message, and the first time, the note that keeps them."""
        asked = [message for message in event.history if isinstance(message, UserMessage)]
        key = [event.turn_id, asked[-1].id]
        if (kept := read_note(event.notes, self.name, _Found)) and kept.key == key:
            return kept.passages, []
        passages = await self._search(event.content, [each.content for each in asked[:-1]])
        return passages, [Note(self.name, {"for": key, "passages": [asdict(each) for each in passages]})]

    async def _search(self, message: str, earlier: Sequence[str]) -> list[Passage]:
        queries = [message]
        if earlier and len(message) <= _FOLLOW_UP_CHARS:
            # A short message may lean on those before it or may change the subject, so both get places.
            context = (text[:_EARLIER_CHARS] for text in reversed(earlier[-_EARLIER_MESSAGES:]))
            queries.append("\n".join([message, *context]))
        rankings = [await self.retriever.search(self.collection, query, self.top_k) for query in queries]
        in_turns = dict.fromkeys(each for each in chain(*zip_longest(*rankings)) if each)
        passages: list[Passage] = []
        room = self.max_chars
        for passage in list(in_turns)[: self.top_k]:
            room -= len(passage.source) + len(passage.heading) + len(passage.text)
            if passages and room < 0:
                break
            passages.append(passage)
        return passages
