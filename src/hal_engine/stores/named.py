"""The part of a store that belongs to an engine with a `name`."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import replace
from typing import Self

from hal_engine.core.store import Head, Page, SessionStore

ENGINE = "engine"
"""The kind of the one log for each name, which tells a copy of the whole store that the name is in use."""
_MAX_NAMES = 10_000


def part_of(store: SessionStore, name: str) -> SessionStore:
    """The store as the engine of this name sees it."""
    return NamedStore(store, name) if name else store


def prefix_of(name: str) -> str:
    return f"@{name}/"


async def names_in(store: SessionStore) -> list[str]:
    """The names of the engines that have written to a store."""
    return [head.title for head in await store.find(ENGINE, None, None, _MAX_NAMES)]


class NamedStore:
    """Puts the name before every id, kind and owner.

    So no other engine lists or opens these logs, and one without a name passes over them when they are due.
    """

    def __init__(self, store: SessionStore, name: str) -> None:
        self._store, self._name, self._prefix = store, name, prefix_of(name)
        self._is_listed = False
        self._opened = AsyncExitStack()

    async def __aenter__(self) -> Self:
        if isinstance(self._store, AbstractAsyncContextManager):
            await self._opened.enter_async_context(self._store)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._opened.aclose()

    async def append(
        self, session_id: str, expected_length: int, records: Sequence[bytes], head: Head
    ) -> bool:
        prefix = self._prefix
        if not self._is_listed:
            marker = Head(prefix, ENGINE, ENGINE, 1, head.updated_at, head.updated_at, self._name)
            await self._store.append(prefix, 0, [b"name"], marker)
            self._is_listed = True
        stored = replace(head, id=prefix + head.id, kind=prefix + head.kind, owner=prefix + head.owner)
        return await self._store.append(prefix + session_id, expected_length, records, stored)

    async def read(self, session_id: str, after: int, limit: int) -> Page | None:
        page = await self._store.read(self._prefix + session_id, after, limit)
        return page and Page(self._without_name(page.head), page.records)

    async def find(
        self, kind: str, owner: str | None, before: tuple[float, str] | None, limit: int
    ) -> Sequence[Head]:
        prefix = self._prefix
        owner, before = None if owner is None else prefix + owner, before and (before[0], prefix + before[1])
        return [*map(self._without_name, await self._store.find(prefix + kind, owner, before, limit))]

    async def due(self, now: float, limit: int) -> Sequence[str]:
        """Other engines' logs may come first, as when one of them is down, so this reads past them."""
        wanted = limit
        while True:
            ids = await self._store.due(now, wanted)
            own = [id.removeprefix(self._prefix) for id in ids if id.startswith(self._prefix)]
            if len(own) >= limit or len(ids) < wanted:
                return own[:limit]
            wanted *= 4

    async def delete(self, session_id: str) -> None:
        await self._store.delete(self._prefix + session_id)

    def _without_name(self, head: Head) -> Head:
        id, kind, owner = (text.removeprefix(self._prefix) for text in (head.id, head.kind, head.owner))
        return replace(head, id=id, kind=kind, owner=owner)
