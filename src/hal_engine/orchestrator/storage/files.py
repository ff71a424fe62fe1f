"""A session's files. Each is a log of its own, whose owner is the session, so any store can hold them.

A fork does not copy a file. It gets a link to the original, which is deleted with the last session to use it.
"""

from collections.abc import AsyncIterator, Sequence

from msgspec.structs import replace

from hal_engine.core.attachments import PDF, attached, copy_id, is_document, with_files
from hal_engine.core.errors import HalError
from hal_engine.core.messages import Attachment, Message
from hal_engine.core.store import Head
from hal_engine.orchestrator.storage.guarded_store import GuardedStore
from hal_engine.orchestrator.storage.kinds import DEPENDANTS, ERASED, FILE, FILE_LINK, FILE_USE
from hal_engine.orchestrator.storage.log import SessionLog

MAX_REQUEST_BYTES = 15_000_000
"""The most bytes of files in one model call. In base64, this is the most that every vendor accepts."""

_RECORD_BYTES = 256 * 1024


def no_such_file() -> HalError:
    return HalError("NOT_FOUND", "This chat has no such file.")


class Files:
    def __init__(self, log: SessionLog) -> None:
        self._log, self._store = log, log.storage.store

    async def put(self, file: Attachment) -> Attachment:
        """Store a file, and return the reference for the session's log. The same file is stored only once."""
        id, now = self._log_id(file.id), self._log.storage.now()
        records = [file.data[at : at + _RECORD_BYTES] for at in range(0, file.size or 1, _RECORD_BYTES)]
        head = Head(id, FILE, self._log.id, len(records), now, now, file.name, file.media_type)
        if await self._store.append(id, 0, records, head):
            self._log.charge(file.size)
        return replace(file, data=b"")

    async def link(self, file_id: str, source: "Files") -> None:
        """Let this session use another session's file, if that session still has it."""
        if original := await source._head(file_id):
            id, now = self._log_id(file_id), self._log.storage.now()
            # The link is written first, because deleting this session finds both logs through it.
            await self._store.append(
                id, 0, [b"link"], Head(id, FILE_LINK, self._log.id, 1, now, now, original.id)
            )
            await self._store.append(
                _use_id(id), 0, [b"use"], Head(_use_id(id), FILE_USE, original.id, 1, now, now)
            )

    async def open(self, file_id: str) -> tuple[Attachment, AsyncIterator[bytes]] | None:
        """A file's description, and its bytes in pieces that are read only as they are taken."""
        head = await self._head(file_id)
        last = head and await self._store.last(head.id)
        if not last:
            return None
        size = (last.head.length - 1) * _RECORD_BYTES + len(last.records[0])
        return Attachment(file_id, last.head.title, last.head.preview, size), self._pieces(last.head)

    async def get(self, file_id: str) -> Attachment | None:
        head = await self._head(file_id)
        page = head and await self._store.read(head.id, 0, head.length)
        if not page:
            return None
        data = b"".join(page.records)
        return Attachment(file_id, page.head.title, page.head.preview, len(data), data)

    async def fill(self, messages: Sequence[Message]) -> tuple[Message, ...]:
        """Load the bytes of the messages' `newest_files`.

        The model is told that any other file is missing.
        """
        loaded = {id(file): await self._for_model(file) for file in newest_files(messages)}
        return with_files(messages, lambda file: loaded.get(id(file)))

    async def _for_model(self, file: Attachment) -> Attachment | None:
        """The file with its bytes, or with those of its shrunk copy."""
        if is_document(file):
            return None
        copy = await self.get(copy_id(file.id)) if file.media_type != PDF else None
        if copy:
            return replace(copy, id=file.id)
        stored = await self.get(file.id)
        return stored and replace(file, data=stored.data)

    async def _head(self, file_id: str) -> Head | None:
        is_valid_id = file_id.isascii() and file_id.isalnum()
        head = await self._store.head(self._log_id(file_id)) if is_valid_id else None
        if head and head.kind == FILE_LINK:
            head = await self._store.head(head.title)
        return head if head and head.kind == FILE else None

    async def _pieces(self, head: Head) -> AsyncIterator[bytes]:
        for position in range(head.length):
            if not (page := await self._store.read(head.id, position, 1)):
                raise no_such_file()
            yield page.records[0]

    def _log_id(self, file_id: str) -> str:
        return f"{self._log.id}.{file_id}"


def newest_files(messages: Sequence[Message]) -> list[Attachment]:
    """The newest attachments that fit in one model call."""
    room = MAX_REQUEST_BYTES
    newest = []
    for file in reversed([*attached(messages)]):
        room -= file.size
        if room >= 0:
            newest.append(file)
    return newest


async def purge(store: GuardedStore, id: str) -> None:
    """Delete a log with those that depend on it. They go first, so that a crash leaves none behind.

    It only reads and deletes, so it works on a store that is full.
    """
    for kind in DEPENDANTS:
        async for dependant in store.heads(kind, id):
            await purge(store, dependant.id)
    async for link in store.heads(FILE_LINK, id):
        await store.delete(_use_id(link.id))
        if original := await store.head(link.title):
            session = await store.head(original.owner)
            if session is None or session.kind == ERASED:
                await _delete_unless_used(store, original.id)
        await store.delete(link.id)
    async for file in store.heads(FILE, id):
        await _delete_unless_used(store, file.id)
    await store.delete(id)


async def _delete_unless_used(store: GuardedStore, file_log_id: str) -> None:
    if not await store.find(FILE_USE, file_log_id, None, 1):
        await store.delete(file_log_id)


def _use_id(link_id: str) -> str:
    return f"{link_id}.use"
