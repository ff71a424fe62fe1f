"""Runs blocking functions in threads, of which each user may occupy only so many.

Python cannot cancel a thread, and the standard executors wait for theirs when the process exits. These are
daemon threads, so a function that hangs costs its user one thread and never delays a shutdown.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import anyio.from_thread
import anyio.lowlevel

from hal_engine.diagnostics import current_subject

R = TypeVar("R")

MAX_OWNERLESS_THREADS = 256
"""The most threads for work that has no known user, which is mostly authentication."""

_IDLE_SECONDS = 10


class _Pool:
    """Starts a thread whenever none is idle, so that one user's blocked calls never delay another's."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._slots: WeakValueDictionary[str | None, asyncio.Semaphore] = WeakValueDictionary()

    def slots_of_current_user(self) -> asyncio.Semaphore:
        subject = current_subject()
        owner = subject.get("owner")
        limit = subject.get("max_threads", MAX_OWNERLESS_THREADS) if owner else MAX_OWNERLESS_THREADS
        return self._slots.setdefault(owner, asyncio.Semaphore(limit))

    def submit(self, job: Callable[[], None]) -> None:
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="hal-worker", daemon=True).start()
        self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_SECONDS)()
            except Empty:
                if self._idle.acquire(blocking=False):
                    return
            else:
                self._idle.release()


_pools: WeakKeyDictionary[asyncio.AbstractEventLoop, _Pool] = WeakKeyDictionary()


async def run_in_thread(function: Callable[..., R], *arguments: object) -> R:
    """Call a function in a thread, after waiting for one if the user has none free.

    If the caller is cancelled, the function still runs to its end.
    """
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    pool = _pools.get(loop) or _pools.setdefault(loop, _Pool())
    slots = pool.slots_of_current_user()
    finished = asyncio.Event()
    results: list[R] = []
    errors: list[BaseException] = []
    token = anyio.lowlevel.current_token()

    def job() -> None:
        # A function may call `anyio.from_thread.run`, as in FastAPI's threads. AnyIO has no public way to
        # allow that in a thread which it did not start, so a test watches over this attribute.
        vars(anyio.from_thread)["threadlocals"].current_token = token
        try:
            results.append(context.run(function, *arguments))
        except BaseException as error:
            errors.append(error)
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(finish)

    def finish() -> None:
        slots.release()
        finished.set()

    await slots.acquire()
    try:
        pool.submit(job)
    except RuntimeError:  # The system has no more threads.
        slots.release()
        raise
    await finished.wait()
    if errors:
        raise errors.pop()
    return results.pop()
