"""Converts files in child processes, because a bad file can make a parser hang, crash or fill the memory."""

import asyncio
import json
import time
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from hal_engine.plugins.conversion.formats import MARKDOWN, Unreadable
from hal_engine.plugins.conversion.text import decode
from hal_engine.plugins.parser_process import parser_process
from hal_engine.tasks import BackgroundTasks

if TYPE_CHECKING:
    from hal_engine.plugins.quoting import Passage

PROGRAM = str(Path(__file__).with_name("program.py"))

_IDLE_SECONDS = 5


class _Worker:
    """A process that starts with its first job."""

    def __init__(self) -> None:
        self._process: Process | None = None
        self._context = AsyncExitStack()
        self.used_at = 0.0

    async def ask(self, job: dict[str, object], data: bytes) -> tuple[bool, bytes]:
        """Return whether the job was done, and its result or the cause."""
        if self._process is None:
            self._process = await self._context.enter_async_context(parser_process(PROGRAM))
        requests, answers = self._process.stdin, self._process.stdout
        assert requests is not None
        assert answers is not None
        requests.write(f"{json.dumps(job | {'size': len(data)})}\n".encode() + data)
        await requests.drain()
        status, size = (await answers.readuntil()).split()
        answer = await answers.readexactly(int(size))
        self.used_at = time.monotonic()
        return status == b"done", answer

    async def end(self) -> None:
        self._process = None
        await self._context.aclose()


class Converter:
    """Each process takes one file at a time, and is replaced if it hangs or crashes.

    Every method raises Unreadable. `section` names the settings that the limits come from.
    """

    def __init__(
        self,
        section: str,
        max_bytes: int,
        seconds: float,
        processes: int = 1,
        memory_bytes: int | None = None,
    ) -> None:
        self._section, self._max_bytes, self._seconds = section, max_bytes, seconds
        self._memory_bytes = memory_bytes
        self._workers = [_Worker() for _ in range(processes)]
        self._free, self._slots = [*self._workers], asyncio.Semaphore(processes)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """End a process whenever it is idle, since the parsers take much memory, and all after the block."""
        try:
            async with BackgroundTasks().running(self._end_idle_processes()):
                yield
        finally:
            for worker in self._workers:
                await worker.end()

    async def convert(self, data: bytes, suffix: str) -> str:
        """Return the text of a file whose name ends in `suffix`, as Markdown if it has a structure."""
        if not data or suffix in (*MARKDOWN, ".txt"):
            return await asyncio.to_thread(decode, data)
        return (await self._run("convert", data, suffix=suffix, max_bytes=self._max_bytes)).decode()

    async def pdf_text(self, data: bytes) -> str:
        return (await self._run("pdf_text", data, suffix=".pdf")).decode()

    async def shrink(self, image: bytes, max_bytes: int) -> bytes:
        """Return an image as a JPEG of at most `max_bytes`."""
        return await self._run("shrink", image, max_bytes=max_bytes)

    async def search(
        self, name: str, text: bytes, messages: Sequence[str], max_tokens: int
    ) -> list["Passage"]:
        """Return the passages of a UTF-8 text that best match the messages, of which the newest is first."""
        from hal_engine.plugins.quoting import Passage

        found = await self._run("search", text, name=name, messages=messages, max_tokens=max_tokens)
        return [Passage(*fields) for fields in json.loads(found)]

    async def _run(self, task: str, data: bytes, **options: object) -> bytes:
        job = {"task": task, "seconds": int(self._seconds) + 2, "memory_bytes": self._memory_bytes, **options}
        try:
            async with self._taking_worker() as worker, AsyncExitStack() as on_failure:
                # After a cancellation too, or the next caller would get this file's text.
                on_failure.push_async_callback(worker.end)
                is_done, answer = await asyncio.wait_for(worker.ask(job, data), self._seconds)
                on_failure.pop_all()
        except TimeoutError:
            remedy = f"Split it, or raise {self._section}.timeout_seconds"
            raise Unreadable(f"it took over {self._seconds:g} seconds. {remedy}") from None
        except (ConnectionError, EOFError):
            raise Unreadable("it crashed the converter") from None
        if not is_done:
            raise Unreadable(answer.decode())
        return answer

    @asynccontextmanager
    async def _taking_worker(self, wanted: _Worker | None = None) -> AsyncIterator[_Worker]:
        """Take `wanted` if it is free, or else the last worker used, whose process may still run."""
        async with self._slots:
            worker = wanted if wanted in self._free else max(self._free, key=lambda each: each.used_at)
            self._free.remove(worker)
            try:
                yield worker
            finally:
                self._free.append(worker)

    async def _end_idle_processes(self) -> None:
        while True:
            await asyncio.sleep(_IDLE_SECONDS)
            for each in [*self._free]:
                async with self._taking_worker(each) as worker:
                    if time.monotonic() - worker.used_at >= _IDLE_SECONDS:
                        await worker.end()
