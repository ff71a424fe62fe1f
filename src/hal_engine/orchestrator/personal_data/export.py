"""Collects all that is kept about one person, as JSON."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from typing import cast

import msgspec

from hal_engine.callbacks import call
from hal_engine.core import records as r
from hal_engine.core.attachments import text_or_base64
from hal_engine.core.entries import Entry, iso, transcribe
from hal_engine.core.errors import ChatLost, HalError
from hal_engine.core.store import Head
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User
from hal_engine.diagnostics import log_failure
from hal_engine.orchestrator.storage.budget import daily_use
from hal_engine.orchestrator.storage.kinds import CHILD, FILE, FILE_LINK, OWNED_BY_USERS
from hal_engine.orchestrator.storage.log import Storage
from hal_engine.orchestrator.storage.plugin_logs import log_name, plugin_kinds
from hal_engine.plugin import CALLBACK_SECONDS, Plugin

MAX_EXPORT_BYTES = 250_000_000

_RECORDS_PER_READ = 32


class Export:
    """One user's export. It is built in memory, so it counts its bytes and refuses past `max_bytes`."""

    def __init__(self, storage: Storage, user: User, max_bytes: int) -> None:
        self._store, self._now, self._user = storage.store, storage.now, user
        self._max_bytes, self._bytes = max_bytes, 0

    async def collect(self, plugins: Sequence[Plugin]) -> JsonObject:
        owner = self._user.owner
        chats = [
            await self._chat(head) for kind in OWNED_BY_USERS async for head in self._store.heads(kind, owner)
        ]
        return {
            "user": {"id": self._user.id, "tenant": self._user.tenant},
            "exportedAt": iso(self._now()),
            "chats": chats,
            "budget": await daily_use(self._store, self._user),
            "logs": await self._plugin_logs(),
            "plugins": await self._plugin_parts(plugins),
        }

    async def _chat(self, head: Head) -> JsonObject:
        entries: dict[int, Entry | None] = {}
        records: list[object] = []
        is_complete = True
        with suppress(ChatLost):
            async for data in self._records(head):
                try:
                    # A decoded record has lost the fields and kinds that this release does not know.
                    stored = msgspec.json.decode(data)
                    transcribe(entries, r.decode(data))
                except (ValueError, LookupError):
                    stored, is_complete = text_or_base64(data), False
                records.append(stored)
        return {
            "id": head.id,
            "kind": head.kind,
            "title": head.title,
            "createdAt": iso(head.created_at),
            "updatedAt": iso(head.updated_at),
            "isComplete": is_complete and len(records) == head.length,
            "entries": [await _to_json(entry, index) for index, entry in enumerate(entries.values())],
            "records": records,
            "files": await self._files(head),
            "children": [await self._chat(child) async for child in self._store.heads(CHILD, head.id)],
        }

    async def _files(self, session: Head) -> list[JsonObject]:
        """Return the session's own files, and those that it shares with the session it was forked from."""
        heads = [head async for head in self._store.heads(FILE, session.id)]
        async for link in self._store.heads(FILE_LINK, session.id):
            if original := await self._store.head(link.title):
                heads.append(original)
        files: list[JsonObject] = []
        for head in heads:
            data = b"".join([piece async for piece in self._records(head)])
            description = {"id": head.id.rpartition(".")[2], "name": head.title, "mediaType": head.preview}
            files.append(description | text_or_base64(data))
        return files

    async def _plugin_logs(self) -> JsonObject:
        logs: JsonObject = {}
        for kind in await plugin_kinds(self._store):
            async for head in self._store.heads(kind, self._user.owner):
                log = {
                    "name": log_name(head),
                    "title": head.title,
                    "preview": head.preview,
                    "records": [text_or_base64(data) async for data in self._records(head)],
                }
                logs.setdefault(kind, []).append(log)
        return logs

    async def _plugin_parts(self, plugins: Sequence[Plugin]) -> JsonObject:
        parts: JsonObject = {}
        for plugin in plugins:
            if not plugin.export_user:
                continue
            key, number = plugin.name, 1
            while key in parts:
                number += 1
                key = f"{plugin.name} ({number})"
            try:
                async with asyncio.timeout(CALLBACK_SECONDS):
                    part = await call(plugin.export_user, self._user)
                    parts[key] = await call(self._counted_json, part)
            except HalError:
                raise
            except Exception as error:
                log_failure(f"The export_user of plugin {plugin.name}", error)
                message = f"The plugin {plugin.name} could not export its part. See the server's log."
                raise HalError("SERVER_ERROR", message) from error
        return parts

    def _counted_json(self, part: object) -> object:
        """Convert a plugin's part to JSON values. An iterator is read only until the limit is reached."""
        if isinstance(part, Iterator):
            return [self._counted_json(item) for item in cast(Iterator[object], part)]
        encoded = msgspec.json.encode(part)
        self._count(len(encoded))
        return msgspec.json.decode(encoded)

    async def _records(self, head: Head) -> AsyncIterator[bytes]:
        """Yield the records that the log had when `head` was read. Other tasks run between two pages."""
        position = 0
        while position < head.length:
            await asyncio.sleep(0)
            page = await self._store.read(head.id, position, min(head.length - position, _RECORDS_PER_READ))
            if page is None or not page.records:
                return
            position += len(page.records)
            for data in page.records:
                self._count(len(data))
                yield data

    def _count(self, size: int) -> None:
        self._bytes += size
        if self._bytes > self._max_bytes:
            raise HalError(
                "TOO_LARGE",
                f"This user's data has more than {self._max_bytes} bytes. "
                "Raise max_bytes, or run `hal users export --max-bytes` in a process of its own.",
            )


async def _to_json(entry: Entry | None, index: int) -> object:
    """Convert an entry, and let other tasks run now and then, since a chat may have 50,000."""
    if index % _RECORDS_PER_READ == 0:
        await asyncio.sleep(0)
    return msgspec.json.decode(msgspec.json.encode(entry))
