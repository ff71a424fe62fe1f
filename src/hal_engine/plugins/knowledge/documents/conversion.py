"""Turns a document into Markdown or plain text."""

import asyncio
import json
import time
from asyncio.subprocess import Process
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from bs4.dammit import EncodingDetector

from hal_engine.core.text import fix_surrogates
from hal_engine.extras import needs
from hal_engine.plugins.knowledge.files import MARKDOWN, Unreadable, decode
from hal_engine.plugins.knowledge.settings import DocumentsSettings
from hal_engine.plugins.parser_process import parser_process
from hal_engine.tasks import BackgroundTasks

PLAIN = (".txt", ".pdf")
"""Formats whose text has no headings, whatever it looks like."""
HTML = (".html", ".htm")
SUFFIXES = (*MARKDOWN, *PLAIN, *HTML, ".docx", ".epub")

_IDLE_SECONDS = 5
_MEANS_WINDOWS_1252 = ("iso-8859-1", "latin1")  # As browsers read these labels.


class Converter:
    """Converts one file at a time, in a child process. A process that hangs or crashes is replaced."""

    def __init__(self, settings: DocumentsSettings) -> None:
        with needs("documents", "documents"):
            from hal_engine.plugins.knowledge.documents import conversion_program

        self._settings, self._program = settings, conversion_program.__file__
        self._process: Process | None = None
        self._process_context, self._one_file = AsyncExitStack(), asyncio.Lock()
        self._used_at = 0.0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """End the process whenever it is idle, since the parsers take much memory, and after the block."""
        try:
            async with BackgroundTasks().running(self._end_idle_processes()):
                yield
        finally:
            await self._end_process()

    async def convert(self, data: bytes, suffix: str) -> str:
        """Return the text of a file whose name ends in `suffix`. Raises Unreadable."""
        if not data or suffix in (*MARKDOWN, ".txt"):
            return await asyncio.to_thread(decode, data)
        if suffix in HTML:
            data = await asyncio.to_thread(_html_as_utf8, data)
        seconds = self._settings.timeout_seconds
        try:
            async with self._one_file, AsyncExitStack() as on_failure:
                # After a cancellation too, or the next caller would get this file's text.
                on_failure.push_async_callback(self._end_process)
                answer = await asyncio.wait_for(self._ask(data, suffix), seconds)
                on_failure.pop_all()
                self._used_at = time.monotonic()
        except TimeoutError:
            raise Unreadable(f"it took over {seconds:g} seconds. Raise documents.timeout_seconds") from None
        except (ConnectionError, EOFError):
            raise Unreadable("it crashed the converter") from None
        if "problem" in answer:
            raise Unreadable(answer["problem"])
        return fix_surrogates(answer["text"]).replace("\0", "")

    async def _end_idle_processes(self) -> None:
        while True:
            await asyncio.sleep(_IDLE_SECONDS)
            async with self._one_file:
                if time.monotonic() - self._used_at >= _IDLE_SECONDS:
                    await self._end_process()

    async def _end_process(self) -> None:
        self._process = None
        await self._process_context.aclose()

    async def _ask(self, data: bytes, suffix: str) -> dict[str, str]:
        if self._process is None:
            self._process = await self._process_context.enter_async_context(parser_process(self._program))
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
