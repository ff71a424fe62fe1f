"""Charges every frame and body to its sender before it is read or parsed.

A user's input may take only so much memory at once, and only a share of the process's CPU time.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from sys import getsizeof
from typing import Self, TypeVar

from cachetools import TTLCache

from hal_engine.config.transport import RateLimitSettings
from hal_engine.core.errors import HalError
from hal_engine.diagnostics import working_on
from hal_engine.threads import run_in_thread
from hal_engine.transport.limits.parsing import is_quick_to_parse, parse
from hal_engine.transport.limits.rates import Buckets, fixed_pace

R = TypeVar("R")

FRAMES_PER_MESSAGE = 200
"""Frames of any kind, valid or not, may come this many times as often as messages."""
MAX_INLINE_BYTES = 8 * 1024
"""Work on a larger input is done in a thread, and its time is charged to its sender."""
SILENCES_PER_INPUT = 10
"""A whole body or frame may take this many times `receive_timeout_seconds` to arrive."""

_PAUSE_ABOVE_BYTES = 1_000_000
_CPU_SHARE = 0.25
_CPU_BURST_SECONDS = 2
_MAX_WAIT_SECONDS = 5
_MAX_WORKERS = 100_000
_WORKER_TTL_SECONDS = 600


class Admission:
    """Tracks the memory, the frames and the CPU time that each user's input takes in this process."""

    def __init__(self, limits: RateLimitSettings | None) -> None:
        self._limits = limits
        self._pending: dict[str, int] = {}
        """The bytes that each user's unfinished requests hold, by owner."""
        self._frames = Buckets()
        self._frame_pace = limits and fixed_pace(limits).times(FRAMES_PER_MESSAGE)
        self._workers: TTLCache[str, _Worker] = TTLCache(_MAX_WORKERS, _WORKER_TTL_SECONDS)
        self._callbacks: dict[str, deque[Callable[[], None]]] = {}
        """The callbacks that wait in `call_in_turn`, by owner."""

    def hold(self, owner: str) -> "Hold":
        """Return an empty `Hold` on the user's memory allowance, for one input."""
        return Hold(self, owner)

    def count_frames(self, owner: str, count: int) -> bool:
        """Count frames against the user's rate, and return False if they have sent too many.

        Each process keeps its own count, so that a frame costs no round trip to the broker.
        """
        return not (self._frame_pace and self._frames.take(owner, self._frame_pace, count))

    def call_in_turn(self, owner: str, callback: Callable[[], None]) -> None:
        """Run `callback` in a later pass of the event loop. Each pass runs one of a user's callbacks."""
        loop, waiting = asyncio.get_running_loop(), self._callbacks.setdefault(owner, deque())

        def call_next() -> None:
            if len(waiting) > 1:
                loop.call_soon(call_next)
            else:
                del self._callbacks[owner]
            waiting.popleft()()

        waiting.append(callback)
        if len(waiting) == 1:
            loop.call_soon(call_next)

    async def compute(self, owner: str, function: Callable[[], R], *, wait_forever: bool = False) -> R:
        """Run work whose cost depends on the user's input, within their share of CPU time.

        The work runs in a thread, one piece at a time for each user. Unless `wait_forever` is set, this
        raises HalError rather than wait long for its turn.
        """
        if not self._limits:
            return await run_in_thread(function)
        return await self._worker_of(owner).run(function, None if wait_forever else _MAX_WAIT_SECONDS)

    def compute_at_once(self, owner: str, function: Callable[[], R]) -> R:
        """Run work that is too short to be worth a thread. Raises HalError if the user's share is used up."""
        if not self._limits:
            return function()
        worker = self._worker_of(owner)
        if worker.is_resting:
            raise _share_used_up()
        return worker.charge(function)

    def _worker_of(self, owner: str) -> "_Worker":
        worker = self._workers[owner] = self._workers.get(owner) or _Worker()
        return worker

    def change_pending(self, owner: str, held: int, wanted: int) -> None:
        """Change one input's size from `held` to `wanted` bytes.

        Raises HalError if the user has no room. A user's only input is never refused here, whatever its size,
        because `max_frame_bytes` limits that.
        """
        others = self._pending.get(owner, 0) - held
        if self._limits and others and wanted > held and others + wanted > self._limits.max_pending_bytes:
            message = f"A user may have {self._limits.max_pending_bytes} bytes of requests under way at once."
            raise HalError("TOO_MANY_REQUESTS", message, retry_after=1)
        self._pending[owner] = others + wanted
        if not self._pending[owner]:
            del self._pending[owner]


class Hold:
    """The memory that one input takes from its sender's allowance, until the `with` block ends."""

    def __init__(self, admission: Admission, owner: str) -> None:
        self._admission, self._owner, self._size = admission, owner, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.resize(0)

    def resize(self, size: int) -> None:
        """Hold exactly `size` bytes. Raises HalError if the sender has no room for them."""
        if size != self._size:
            self._admission.change_pending(self._owner, self._size, size)
            self._size = size

    def at_least(self, size: int) -> None:
        """Grow the hold to `size` bytes if it is smaller."""
        self.resize(max(size, self._size))

    async def parse(
        self, source: str | bytes | bytearray, read: Callable[[object], R], *, wait_forever: bool = False
    ) -> R:
        """Parse JSON, and return the result of calling `read` on the value. Both may run in a thread."""
        if is_quick_to_parse(source):
            return read(parse(source).value)
        loop = asyncio.get_running_loop()

        def let_loop_run() -> None:
            """Give the event loop a turn between the steps of parsing a large input.

            Otherwise the loop would wait for one long step after another, each time that it wants the GIL.
            """
            if len(source) > _PAUSE_ABOVE_BYTES:
                asyncio.run_coroutine_threadsafe(asyncio.sleep(0.001), loop).result()

        def work() -> tuple[R, int]:
            value, size = parse(source, let_loop_run)
            let_loop_run()
            return read(value), size

        self.at_least(getsizeof(source))
        result, size = await self._admission.compute(self._owner, work, wait_forever=wait_forever)
        self.at_least(size)
        return result


class _Worker:
    """Runs one user's heavy work, and rests between pieces so that it keeps to its share of CPU time."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._rests_until = 0.0

    @property
    def is_resting(self) -> bool:
        return self._rests_until > time.monotonic()

    def charge(self, function: Callable[[], R]) -> R:
        """Call the function in this thread, and add the rest that its CPU time calls for."""
        started = time.thread_time()
        try:
            return function()
        finally:
            rest = (time.thread_time() - started) / _CPU_SHARE
            earliest = time.monotonic() - _CPU_BURST_SECONDS / _CPU_SHARE
            self._rests_until = max(self._rests_until, earliest) + rest

    async def run(self, function: Callable[[], R], max_wait: float | None) -> R:
        try:
            async with asyncio.timeout(max_wait) as waiting, self._lock:
                await asyncio.sleep(self._rests_until - time.monotonic())
                waiting.reschedule(None)
                # The work does not count against the user's threads, which may all be taken by tools that
                # hang.
                with working_on(owner=None):
                    return await run_in_thread(self.charge, function)
        except TimeoutError:
            raise _share_used_up() from None


def _share_used_up() -> HalError:
    message = "Your requests take too much work. Wait a moment."
    return HalError("TOO_MANY_REQUESTS", message, retry_after=_MAX_WAIT_SECONDS)
