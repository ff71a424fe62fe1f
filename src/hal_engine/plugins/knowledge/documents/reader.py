"""Turns a document's bytes into text, and its text into passages."""

import asyncio
from dataclasses import replace

from hal_engine.core.errors import HalError
from hal_engine.host import Host
from hal_engine.plugins.conversion.converter import Converter
from hal_engine.plugins.conversion.formats import PLAIN, Unreadable
from hal_engine.plugins.knowledge.collection import digest
from hal_engine.plugins.knowledge.settings import DocumentsSettings
from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.chunking import chunk

_READER_VERSION = 2  # Raise it when the same file and settings would give other passages.
_PAGE_END = "\f"
"""The converter ends each page of a PDF with this, unless it finds a table in the file."""


class Reader:
    """Reads documents as the settings say. A `suffix`, such as ".pdf", names a document's format."""

    def __init__(self, settings: DocumentsSettings, host: Host) -> None:
        redact = host.kernel.settings.redact
        self.settings = settings
        self.converter = Converter("documents", settings.max_file_bytes, settings.timeout_seconds)
        self._hide = host.redact
        self._redaction = (redact.secrets, redact.patterns, redact.key) if redact else None

    def fingerprint(self, content_id: object, suffix: str) -> str:
        """Return a text that changes with the content, and with any setting that affects its passages."""
        size, overlap = self.settings.chunk_chars, self.settings.chunk_overlap
        return digest(content_id, self._has_headings(suffix), size, overlap, self._redaction, _READER_VERSION)

    async def redacted(self, text: str) -> str:
        """Redact a whole text, before a cut can divide a secret. Raises Unreadable."""
        try:
            return await asyncio.to_thread(self._hide, text)
        except HalError:
            raise Unreadable("it could not be searched for secrets in time") from None

    async def passages(self, name: str, text: str, suffix: str) -> list[Passage]:
        """Cut a redacted text into passages. Raises Unreadable if there are none."""
        passages = await asyncio.to_thread(self._cut, name, text, suffix)
        if not passages:
            hint = ". A scan needs OCR first" if suffix == ".pdf" else ""
            raise Unreadable(f"it holds no text{hint}")
        return passages

    def _cut(self, name: str, text: str, suffix: str) -> list[Passage]:
        size, overlap = self.settings.chunk_chars, self.settings.chunk_overlap
        if suffix != ".pdf" or _PAGE_END not in text:
            return chunk(name, text, by_heading=self._has_headings(suffix), size=size, overlap=overlap)
        return [
            replace(passage, heading=f"Page {number}")
            for number, page in enumerate(text.split(_PAGE_END), 1)
            for passage in chunk(name, page, by_heading=False, size=size, overlap=overlap)
        ]

    def _has_headings(self, suffix: str) -> bool:
        return self.settings.chunk_by == "heading" and suffix not in PLAIN
