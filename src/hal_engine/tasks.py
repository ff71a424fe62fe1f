"""Background tasks, and how they are ended."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable, Collection, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from hal_engine.diagnostics import log_failure, logger

_CANCEL_AGAIN_SECONDS = 0.1
_CANCEL_ATTEMPTS = 5


async def cancel_all(tasks: Collection[asyncio.Task[object]], *, cleanup_seconds: float = 0) -> None:
    """Cancel the tasks and wait until they have ended. They first get `cleanup_seconds` to tidy up.

    Some libraries swallow a cancellation, so it is repeated. A task that ignores every one is left behind.
    """
    running = {task for task in tasks if not task.done()}
    for seconds in (cleanup_seconds or _CANCEL_AGAIN_SECONDS, *[_CANCEL_AGAIN_SECONDS] * _CANCEL_ATTEMPTS):
        if not running:
            return
        for task in running:
            task.cancel()
        _, running = await asyncio.wait(running, timeout=seconds)
    for task in running:
        logger.error("The task %s ignores cancellation, and is left running.", task.get_name())


class BackgroundTasks:
    """Owns tasks that nobody waits for. A task that fails is logged, and affects no other."""

    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[object]] = set()

    def start(self, job: Coroutine[object, object, object]) -> asyncio.Task[object]:
        task = asyncio.create_task(job, name=getattr(job, "__qualname__", None))
        self.tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    @asynccontextmanager
    async def running(self, *jobs: Coroutine[object, object, object]) -> AsyncIterator[None]:
        """Start the jobs. Leaving the block cancels them, and any that were started since."""
        for job in jobs:
            self.start(job)
        try:
            yield
        finally:
            await cancel_all(self.tasks)

    def _ended(self, task: asyncio.Task[object]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log_failure(f"The background task {task.get_name()}", error)


class BackgroundContext:
    """Holds an async context manager open in a task of its own, so that any task may start or end it.

    A context with a task group in it must be entered and left by the same task.
    """

    def __init__(self, context: Callable[[], AbstractAsyncContextManager[object]]) -> None:
        self._has_begun, self._must_end = asyncio.Event(), asyncio.Event()
        self._is_open = False
        self._task = asyncio.create_task(self._hold_open(context), context=contextvars.Context())

    @property
    def has_ended(self) -> bool:
        return self._task.done()

    async def begun(self) -> None:
        """Wait until the context has been entered. Raises whatever entering it raised."""
        await self._has_begun.wait()
        if not self._is_open:
            await self._task

    async def end(self) -> None:
        self._must_end.set()
        if not self.has_ended:
            await asyncio.shield(self._task)

    async def _hold_open(self, context: Callable[[], AbstractAsyncContextManager[object]]) -> None:
        try:
            async with context():
                self._is_open = True
                self._has_begun.set()
                await self._must_end.wait()
        finally:
            self._has_begun.set()
