"""Gives the kernel its reader of attachments. It is always on, and loads no parser until a file comes."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack
from typing import Self
from weakref import WeakValueDictionary

from hal_engine.core.attachments import Link, OpenFile
from hal_engine.core.errors import HalError
from hal_engine.core.messages import Attachment
from hal_engine.core.provider import Request
from hal_engine.core.user import User
from hal_engine.host import Host, shared
from hal_engine.plugin import Plugin
from hal_engine.plugins.attachments.links import fetch
from hal_engine.plugins.attachments.settings import AttachmentSettings
from hal_engine.plugins.attachments.texts import Texts
from hal_engine.plugins.attachments.uploads import Uploads
from hal_engine.plugins.conversion.converter import Converter

_MAX_DOCUMENT_BYTES = 15_000_000
"""The converter's own limit. An Office file may unpack to four times this."""


def setup(settings: AttachmentSettings, host: Host) -> list[Plugin]:
    host.kernel.sessions.runtime.attachments = shared(host, _Reader)
    return []


class _Reader(AsyncExitStack):
    """The engine enters it at start-up, and leaving it ends the converter's processes."""

    def __init__(self, host: Host) -> None:
        super().__init__()
        self._settings, own = host.kernel.settings, host.kernel.settings.attachments
        self._converter = converter = Converter(
            "attachments", _MAX_DOCUMENT_BYTES, own.timeout_seconds, own.processes, own.max_memory_bytes
        )
        self._uploads, self._texts = Uploads(host, converter), Texts(self._settings, converter)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def __aenter__(self) -> Self:
        await self.enter_async_context(self._converter.running())
        return self

    def check_links(self, files: Iterable[tuple[str, bytes | Link]]) -> None:
        if not self._settings.attachments.fetch_links and any(isinstance(given, dict) for _, given in files):
            raise HalError(
                "INVALID_MESSAGE",
                "An attachment must hold its bytes in base64, or be a data URL. "
                "Links are not fetched unless the server sets attachments.fetch_links.",
            )

    async def prepare(self, user: User, name: str, content: bytes | Link) -> Sequence[Attachment]:
        self.check_links([(name, content)])
        async with self._one_at_a_time(user):
            data = await fetch(name, content["url"], self._settings) if isinstance(content, dict) else content
            return await self._uploads.prepare(name, data)

    async def with_texts(self, user: User, agent: str, request: Request, open_file: OpenFile) -> Request:
        return await self._texts.put_in(request, agent, open_file, self._one_at_a_time(user))

    def _one_at_a_time(self, user: User) -> asyncio.Lock:
        """A user holds at most one of the converter's processes, which leaves the rest to others."""
        return self._locks.setdefault(user.owner, asyncio.Lock())
