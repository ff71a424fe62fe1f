"""Logs that plugins keep in the session store, where they reach every replica and survive a crash."""

import re
from collections.abc import Sequence
from dataclasses import replace

from hal_engine.core.errors import ConfigError, ContractError
from hal_engine.core.store import Head, Page
from hal_engine.core.text import fix_surrogates
from hal_engine.core.user import User
from hal_engine.orchestrator.storage.guarded_store import GuardedStore
from hal_engine.orchestrator.storage.kinds import KINDS, PLUGIN_KIND, UNLISTED_PLUGIN_KINDS
from hal_engine.orchestrator.storage.log import Storage

NOBODY = "-"
"""The owner of a log that belongs to no user."""

_KIND = re.compile(r"[a-z][a-z0-9_]{0,31}")
_NAME = re.compile(r"[!-~]{1,200}")
_RESERVED = (*KINDS, "attempts", "copying", "plugin")


class Logs:
    """The logs of one kind, each under a name of up to 200 visible ASCII characters.

    A head's `id` is that name. When the store fails, the methods raise `HalError`.
    """

    def __init__(self, storage: Storage, kind: str) -> None:
        if not _KIND.fullmatch(kind) or kind in _RESERVED:
            raise ConfigError(
                f"{kind!r} cannot be a kind of log. Use up to 32 small letters, digits and _, "
                f"and none of: {', '.join(_RESERVED)}."
            )
        self._storage, self._store, self._kind = storage, storage.store, kind
        self._is_listed = kind in UNLISTED_PLUGIN_KINDS

    async def append(
        self,
        name: str,
        user: User | None,
        records: Sequence[bytes],
        *,
        expected_length: int = 0,
        wake_at: float | None = None,
        title: str = "",
        preview: str = "",
        entry_count: int = 0,
        updated_at: float | None = None,
    ) -> bool:
        """Add the records and replace the head, unless the log's length is not `expected_length`.

        False means that another writer came first. Of several who append at one length, exactly one succeeds.
        """
        if not _NAME.fullmatch(name):
            raise ContractError("A log's name must have 1 to 200 visible ASCII characters.")
        if not isinstance(records, list | tuple) or not records or any(type(r) is not bytes for r in records):
            raise ContractError("A log takes a list of one or more records, each of them bytes.")
        await self._list_kind()
        at = self._storage.now() if updated_at is None else updated_at
        owner, length = user.owner if user else NOBODY, expected_length + len(records)
        head = Head(
            self._id(name), self._kind, owner, length, at, at, _label(title), _label(preview), entry_count
        )
        return await self._store.append(head.id, expected_length, records, replace(head, wake_at=wake_at))

    async def read(self, name: str, after: int = 0, limit: int = 1_000) -> Page | None:
        """The head, and up to `limit` records after the first `after`. None if there is no such log."""
        return (
            self._own(await self._store.read(self._id(name), after, limit)) if _NAME.fullmatch(name) else None
        )

    async def last(self, name: str) -> Page | None:
        """The head and the last record, for a log in which each record replaces the one before."""
        return self._own(await self._store.last(self._id(name))) if _NAME.fullmatch(name) else None

    async def find(self, user: User | None) -> list[Head]:
        """The heads of a user's logs, or with None of those that belong to no user. The latest come first."""
        return [
            self._named(head) async for head in self._store.heads(self._kind, user.owner if user else NOBODY)
        ]

    async def delete(self, name: str) -> None:
        if _NAME.fullmatch(name):
            await self._store.delete(self._id(name))

    def _id(self, name: str) -> str:
        return f"{self._kind}-{name}"

    def _named(self, head: Head) -> Head:
        return replace(head, id=log_name(head))

    def _own(self, page: Page | None) -> Page | None:
        return Page(self._named(page.head), page.records) if page and page.head.kind == self._kind else None

    async def _list_kind(self) -> None:
        if not self._is_listed:
            id, now = f"{PLUGIN_KIND}-{self._kind}", self._storage.now()
            await self._store.append(id, 0, [b"kind"], Head(id, PLUGIN_KIND, NOBODY, 1, now, now, self._kind))
            self._is_listed = True


def log_name(head: Head) -> str:
    return head.id.removeprefix(f"{head.kind}-")


async def plugin_kinds(store: GuardedStore) -> list[str]:
    """Every kind that a plugin has stored, whether or not this process has that plugin."""
    return [*UNLISTED_PLUGIN_KINDS, *[head.title async for head in store.heads(PLUGIN_KIND, None)]]


def _label(text: str) -> str:
    return fix_surrogates(text).replace("\0", " ")
