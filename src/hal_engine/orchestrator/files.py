"""A session's files. Each is a log of its own, whose owner is the session, so any store can hold them."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from hal_engine.core.attachments import attached, with_files
from hal_engine.core.messages import Attachment, Message
from hal_engine.core.store import Head, SessionStore
from hal_engine.orchestrator.kinds import DEPENDANTS, FILE
from hal_engine.orchestrator.log import from_store

MAX_REQUEST_BYTES = 15_000_000
"""Of files in one model call. As base64 that is the most that every vendor takes."""

_RECORD_BYTES = 256 * 1024
_ALL = 10_000


class Files:
    def __init__(self, store: SessionStore, session_id: str) -> None:
        self._store, self._session_id = store, session_id

    async def put(self, file: Attachment) -> Attachment:
        """Returns the reference for the log. The same file is stored once."""
        id, now = self._log_id(file.id), time.time()
        records = [file.data[at : at + _RECORD_BYTES] for at in range(0, file.size or 1, _RECORD_BYTES)]
        head = Head(id, FILE, self._session_id, len(records), now, now, file.name, file.media_type)
        await from_store(self._store.append(id, 0, records, head))
        return replace(file, data=b"")

    async def get(self, id: str) -> Attachment | None:
        is_possible = id.isascii() and id.isalnum()
        page = await from_store(self._store.read(self._log_id(id), 0, _ALL)) if is_possible else None
        if page is None or page.head.kind != FILE:
            return None
        data = b"".join(page.records)
        return Attachment(id, page.head.title, page.head.preview, len(data), data)

    async def fill(self, messages: Sequence[Message]) -> tuple[Message, ...]:
        """The messages with the bytes of their files, of which the newest that fit are kept."""
        data: dict[int, bytes] = {}
        room = MAX_REQUEST_BYTES
        for file in reversed([*attached(messages)]):
            if (room := room - file.size) >= 0 and (stored := await self.get(file.id)):
                data[id(file)] = stored.data
        return with_files(
            messages, lambda file: replace(file, data=data[id(file)]) if id(file) in data else None
        )

    def _log_id(self, id: str) -> str:
        return f"{self._session_id}.{id}"


async def purge(store: SessionStore, id: str) -> None:
    """Delete a log with those that depend on it. They go first, so that a crash leaves none behind."""
    for kind in DEPENDANTS:
        while heads := await from_store(store.find(kind, id, None, 100)):
            for head in heads:
                await purge(store, head.id)
    await from_store(store.delete(id))
