"""The documents that were added at run time, as the session store keeps them.

Each version of a document is a log of its own, which never changes. One more log lists the changes: which
version a name has from then on, if any. Appending there is what adds or removes a document, so a replica
learns of every change with one read. That log holds a hash of each name, and neither the name nor the text.
"""

import asyncio
import json
import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

from hal_engine.audience import Audience
from hal_engine.core.errors import HalError
from hal_engine.core.store import Head
from hal_engine.host import Host
from hal_engine.plugins.knowledge.collection import audience_key, digest
from hal_engine.plugins.knowledge.settings import DocumentsSettings

ABANDONED_AFTER_SECONDS = 3_600
_CHANGES = "all"
_RECORD_BYTES = 256 * 1024


class Version(NamedTuple):
    id: str
    """The name of the log that holds the text. That log's title is the document's name."""
    size: int
    content_hash: str


@dataclass(slots=True)
class Group:
    """The documents that have one audience."""

    audience: Audience | None
    collection: str
    versions: dict[str, Version] = field(default_factory=dict)
    """Each document's present version, by the hash of its name."""
    revision: int = 0
    """How many changes the group has had."""

    def version_of(self, name: str) -> Version | None:
        return self.versions.get(digest(name))


class Catalog:
    """This process's copy of the list of documents. The methods raise HalError when the store fails."""

    def __init__(self, settings: DocumentsSettings, host: Host) -> None:
        self._settings, self._now = settings, host.now
        self._texts, self._changes = host.logs("document"), host.logs("document_changes")
        self._appending = asyncio.Lock()
        self._reset()

    def __contains__(self, version_id: str) -> bool:
        """Whether this is the present version of a document."""
        return version_id in self._present_ids

    def new_id(self) -> str:
        """Return an id for a new version. It starts with the time, which `is_obsolete` reads."""
        return f"{int(self._now())}-{secrets.token_hex(8)}"

    def is_obsolete(self, version_id: str) -> bool:
        """Whether a version can be deleted. An unknown one is kept a while, as a replica may be adding it."""
        if version_id in self:
            return False
        made_at = int(version_id.partition("-")[0])
        return version_id in self._former_ids or made_at < self._now() - ABANDONED_AFTER_SECONDS

    def abandon(self, version_id: str) -> None:
        """Note that this process failed to add a version. It still counts if the change was stored."""
        self._former_ids.add(version_id)

    @property
    def groups(self) -> list[Group]:
        """A group for each audience that has ever had a document."""
        return [*self._groups.values()]

    def find(self, audience: Audience | None) -> Group | None:
        return self._groups.get(_key(audience))

    async def refresh(self) -> None:
        """Apply every change that was stored before this call, by any replica."""
        while True:
            after = self._position
            page = await self._changes.read(_CHANGES, after)
            length = page.head.length if page else 0
            if length < after:  # The store was emptied, or restored from a backup.
                self._reset()
            elif after <= self._position:
                # Another task may have applied some of these records while this one waited.
                for record in page.records[self._position - after :] if page else ():
                    self._apply(record)
                if self._position >= length:
                    return

    async def open_group(self, audience: Audience | None) -> Group:
        """Return the audience's group as it is now, which may be new and empty."""
        await self.refresh()
        while not self._position:
            # The random id keeps apart the collections of assistants that share an index but not a store.
            await self._changes.append(_CHANGES, None, [json.dumps({"id": secrets.token_hex(8)}).encode()])
            await self.refresh()
        return self._group(audience)

    def check_room(self, group: Group, name: str, size: int) -> None:
        """Raise HalError if a document of this name and size would take the group past a limit."""
        old = group.version_of(name)
        most_documents, most_bytes = self._settings.max_added_documents, self._settings.max_added_bytes
        if old is None and len(group.versions) >= most_documents:
            limit = f"{most_documents:,} added documents. Remove one, or raise documents.max_added_documents"
            raise HalError("TOO_LARGE", f"One audience may have {limit}.")
        growth = size - (old.size if old else 0)
        if growth > 0 and sum(version.size for version in group.versions.values()) + growth > most_bytes:
            limit = f"{most_bytes:,} bytes of added text. Remove some, or raise documents.max_added_bytes"
            raise HalError("TOO_LARGE", f"One audience may have {limit}.")

    async def put(
        self, audience: Audience | None, name: str, version: Version, text: bytes, now: float
    ) -> None:
        """Store a version, and make it the document's present one."""
        records = [text[at : at + _RECORD_BYTES] for at in range(0, len(text), _RECORD_BYTES)]
        await self._texts.append(version.id, None, records, title=name, updated_at=now)
        try:
            await self._change(audience, name, version)
        except HalError as error:
            if error.code == "TOO_LARGE":  # After any other error, the change may have been stored.
                await self._texts.delete(version.id)
            raise

    async def remove(self, audience: Audience | None, name: str) -> bool:
        """Return False if there is no such document."""
        return await self._change(audience, name, None) is not None

    async def head(self, version: Version) -> Head | None:
        """Return the head of a version's log, or None if it has just been replaced or removed."""
        page = await self._texts.read(version.id, 0, 0)
        return page.head if page else None

    async def read(self, version: Version) -> tuple[str, str] | None:
        """Return a version's name and text, or None if it has just been replaced or removed."""
        page = await self._texts.read(version.id, 0, version.size // _RECORD_BYTES + 1)
        return (page.head.title, b"".join(page.records).decode()) if page else None

    async def delete_abandoned(self) -> None:
        """Delete the texts that a crash or an outage left behind in the middle of a change."""
        heads = await self._texts.find(None)
        await self.refresh()
        for head in heads:
            if self.is_obsolete(head.id):
                await self._texts.delete(head.id)

    async def _change(self, audience: Audience | None, name: str, new: Version | None) -> Version | None:
        """Give a name another version, or none. Return the version that it had, whose text is deleted."""
        change = {"audience": audience and audience.model_dump(), "name": digest(name), "version": new}
        record, is_stored = json.dumps(change).encode(), False
        async with self._appending:
            while not is_stored:
                group = await self.open_group(audience)
                old = group.version_of(name)
                if new:
                    self.check_room(group, name, new.size)
                elif old is None:
                    return None
                is_stored = await self._changes.append(
                    _CHANGES, None, [record], expected_length=self._position
                )
        await self.refresh()
        if old:
            await self._texts.delete(old.id)
        return old

    def _reset(self) -> None:
        self._position, self._id = 0, ""
        self._groups: dict[str, Group] = {}
        self._present_ids: set[str] = set()
        self._former_ids: set[str] = set()

    def _group(self, audience: Audience | None) -> Group:
        key = _key(audience)
        return self._groups.setdefault(key, Group(audience, f"added:{self._id}:{key}"))

    def _apply(self, record: bytes) -> None:
        change = json.loads(record)
        if not self._position:
            self._id = change["id"]
        else:
            group = self._group(change["audience"] and Audience(**change["audience"]))
            if old := group.versions.pop(change["name"], None):
                self._present_ids.remove(old.id)
                self._former_ids.add(old.id)
            if change["version"]:
                group.versions[change["name"]] = new = Version(*change["version"])
                self._present_ids.add(new.id)
            group.revision += 1
        self._position += 1


def _key(audience: Audience | None) -> str:
    return audience_key(audience) if audience else "everyone"
