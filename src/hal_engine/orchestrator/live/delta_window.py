"""Gathers the changes of drafts, so that a client gets a few larger deltas in place of one for each token."""

import asyncio
from collections.abc import Callable

from hal_engine.core.ticks import until_tick

Wake = Callable[[], None]


class DeltaWindow:
    """Batches wake-ups. One timer serves every feed, since waking the event loop costs more than a frame."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._has_changed: dict[Wake, bool] = {}
        """The callbacks that were called in this window, and whether each has been requested again since."""
        self._timer: asyncio.TimerHandle | None = None

    def request(self, wake: Wake) -> None:
        """Call `wake` at once after a silence, and otherwise when the window closes."""
        if wake in self._has_changed:
            self._has_changed[wake] = True
            return
        wake()
        if self._seconds:
            self._has_changed[wake] = False
            if not self._timer:
                loop = asyncio.get_running_loop()
                self._timer = loop.call_later(until_tick(loop.time(), self._seconds), self._close)

    def forget(self, wake: Wake) -> None:
        """Forget a callback, so that its next request is served at once."""
        self._has_changed.pop(wake, None)
        if self._timer and not self._has_changed:
            self._timer.cancel()
            self._timer = None

    def _close(self) -> None:
        waiting, self._has_changed, self._timer = self._has_changed, {}, None
        for wake, has_changed in waiting.items():
            if has_changed:
                self.request(wake)
