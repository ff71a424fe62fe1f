"""What documents, rules and skills share: a collection for each audience, and one search for each message."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, zip_longest
from typing import Generic, Protocol, TypeVar

from hal_engine.audience import Audience, AudienceRule, visible_to
from hal_engine.core.hooks import ContextEvent
from hal_engine.core.messages import UserMessage, Value
from hal_engine.core.tool import Note
from hal_engine.core.user import User
from hal_engine.plugins.notes import read_note
from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.relevance import is_pleasantry, names_subject, stands_alone
from hal_engine.plugins.retrieval.retriever import Retriever

_FOLLOW_UP_CHARS = 100
_EARLIER_MESSAGES = 3
_EARLIER_CHARS = 300

Search = Callable[[Sequence[str], str, int], Awaitable[list[Passage]]]
"""A function of collections, a query and a limit, such as `Retriever.search`."""


class _HasAudience(Protocol):
    @property
    def audience(self) -> AudienceRule | None: ...


S = TypeVar("S", bound=_HasAudience)


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def audience_key(audience: Audience) -> str:
    """Return a key that is the same in whatever order the audience lists its tenants and scopes."""
    return digest(sorted({*(audience.tenants or ())}), sorted({*(audience.scopes or ())}))


@dataclass(frozen=True, slots=True)
class Collection(Generic[S]):
    """The sources that have one audience, and their name in the index."""

    name: str
    audience: AudienceRule | None
    sources: Sequence[S]


def by_audience(
    feature: str, sources: Iterable[S], identify: Callable[[list[S]], str]
) -> list[Collection[S]]:
    """Put the sources in one collection for each audience.

    `identify` names a list of sources, which keeps apart the assistants that share an index.
    """
    groups: dict[str | int, list[S]] = {}
    for source in sources:
        audience = source.audience
        key = audience_key(audience) if isinstance(audience, Audience) else id(audience)
        groups.setdefault(key, []).append(source)
    collections = []
    for key, members in groups.items():
        name, audience = f"{feature}:{identify(members)}", members[0].audience
        if audience is not None:
            # A function has no key that lasts beyond this process, so only its sources identify it.
            name += f":{key}" if isinstance(audience, Audience) else ":function"
        collections.append(Collection(name, audience, members))
    return collections


async def visible_names(user: User, collections: Iterable[Collection[S]]) -> list[str]:
    """Return the names of the collections that exist for this user."""
    return [each.name for each in await visible_to(user, collections, lambda each: each.audience)]


async def replace_sources(
    retriever: Retriever, collection: str, sources: Mapping[str, Sequence[Passage]]
) -> None:
    """Make the collection hold exactly these sources. Those that have not changed are not indexed again."""
    indexed = await retriever.fingerprints(collection)
    await retriever.remove(collection, indexed.keys() - sources.keys(), rewrite=False)
    for source, passages in sources.items():
        fingerprint = await asyncio.to_thread(digest, passages)
        if indexed.get(source) != fingerprint:
            await retriever.put(collection, source, fingerprint, passages)


class _Found(Value, frozen=True, rename={"key": "for"}):
    """The note that keeps a search's results for the rest of the turn."""

    key: list[str]
    """The ids of the turn and the message that the passages were found for."""
    passages: list[Passage]
    searched: str = ""
    """A digest of the collections that the user could see then."""


@dataclass(frozen=True, slots=True)
class MessageSearch:
    """Searches once for each message. A note keeps the passages, so that all model calls get the same."""

    search: Search
    note_name: str
    top_k: int
    max_chars: int
    is_strict: bool = False
    """Whether "Thanks" finds nothing, and a message with a subject of its own is searched only by itself."""

    async def find(self, event: ContextEvent, collections: Sequence[str]) -> tuple[list[Passage], list[Note]]:
        """Return the passages for the user's latest message, and the note to store if they were just found.

        The search is repeated if the user's collections change, as when a turn resumes with fewer scopes.
        """
        searched = digest(sorted(collections))
        if (kept := self.kept(event)) and kept.searched == searched:
            return kept.passages, []
        asked = _user_messages(event)
        passages = await self._search(collections, event.content, [each.content for each in asked[:-1]])
        data = {"for": _key(event), "passages": [asdict(each) for each in passages], "searched": searched}
        return passages, [Note(self.note_name, data)]

    def kept(self, event: ContextEvent) -> _Found | None:
        """Return what an earlier model call found for the same message, if there was one."""
        found = read_note(event.notes, self.note_name, _Found)
        return found if found and found.key == _key(event) else None

    async def _search(
        self, collections: Sequence[str], message: str, earlier: Sequence[str]
    ) -> list[Passage]:
        is_short = len(message) <= _FOLLOW_UP_CHARS
        if self.is_strict and is_short and is_pleasantry(message):
            return []
        rankings = [alone := await self.search(collections, message, self.top_k)]
        if earlier and is_short and not (self.is_strict and alone and stands_alone(message, alone[0])):
            # A short message may be a follow-up or a change of subject, so it is searched both ways.
            context = []
            for text in reversed(earlier[-_EARLIER_MESSAGES:]):
                context.append(text[:_EARLIER_CHARS])
                if self.is_strict and names_subject(context[-1]):
                    break
            rankings.append(await self.search(collections, "\n".join([message, *context]), self.top_k))
        interleaved = dict.fromkeys(each for each in chain(*zip_longest(*rankings)) if each)
        passages: list[Passage] = []
        room = self.max_chars
        for passage in list(interleaved)[: self.top_k]:
            room -= len(passage.source) + len(passage.heading) + len(passage.text)
            if passages and room < 0:
                break
            passages.append(passage)
        return passages


def _user_messages(event: ContextEvent) -> list[UserMessage]:
    return [message for message in event.history if isinstance(message, UserMessage)]


def _key(event: ContextEvent) -> list[str]:
    return [event.turn_id, _user_messages(event)[-1].id]
