"""Turns a document into Markdown or plain text."""

import asyncio
import json
from asyncio.subprocess import Process
from contextlib import AsyncExitStack

from bs4.dammit import EncodingDetector

from hal_engine.core.text import fix_surrogates
from hal_engine.extras import needs
from hal_engine.plugins.knowledge.files import MARKDOWN, Unreadable, decode
from hal_engine.plugins.knowledge.settings import DocumentsSettings
from hal_engine.plugins.parser_process import parser_process

with needs("documents", "documents"):
    from hal_engine.plugins.knowledge.documents import conversion_program

PLAIN = (".txt", ".pdf")
"""Formats whose text has no headings, whatever it looks like."""
_HTML = (".html", ".htm")
SUFFIXES = (*MARKDOWN, *PLAIN, *_HTML, ".docx", ".epub")

_MEANS_WINDOWS_1252 = ("iso-8859-1", "latin1")  # As browsers read these labels.


class Converter:
    """Takes one file at a time. A process serves them all, and another follows one that hangs or crashes."""

    def __init__(self, settings: DocumentsSettings) -> None:
        self._settings, self._running = settings, AsyncExitStack()
        self._process: Process | None = None

    async def convert(self, data: bytes, suffix: str) -> str:
        """Raises Unreadable."""
        if not data or suffix in (*MARKDOWN, ".txt"):
            return await asyncio.to_thread(decode, data)
        if suffix in _HTML:
            data = await asyncio.to_thread(_html_as_utf8, data)
        try:
            async with asyncio.timeout(seconds := self._settings.timeout_seconds):
                answer = await self._ask(data, suffix)
        except TimeoutError:
            await self.aclose()
            raise Unreadable(f"it took over {seconds:g} seconds. Raise documents.timeout_seconds") from None
        except (ConnectionError, EOFError):
            await self.aclose()
            raise Unreadable("it crashed the converter") from None
        if "problem" in answer:
            raise Unreadable(answer["problem"])
        return fix_surrogates(answer["text"]).replace("\0", "")

    async def aclose(self) -> None:
        self._process = None
        await self._running.aclose()

    async def _ask(self, data: bytes, suffix: str) -> dict[str, str]:
        if self._process is None:
            self._process = await self._running.enter_async_context(
                parser_process(conversion_program.__file__)
            )
        requests, answers = self._process.stdin, self._process.stdout
        assert requests is not None
        assert answers is not None
        job = {
            "suffix": suffix,
            "size": len(data),
            "max_bytes": self._settings.max_file_bytes,
            "seconds": int(self._settings.timeout_seconds) + 2,
        }
        requests.write(f"{json.dumps(job)}\n".encode() + data)
        await requests.drain()
        return dict(json.loads(await answers.readexactly(int(await answers.readuntil()))))


def _html_as_utf8(data: bytes) -> bytes:
    declared = EncodingDetector.find_declared_encoding(data, is_html=True)
    return fix_surrogates(decode(data, None if declared in _MEANS_WINDOWS_1252 else declared)).encode()
