"""Gathers the changes of drafts, so that a client gets a few larger deltas in place of one for each token."""

import asyncio
from collections.abc import Callable

from hal_engine.core.ticks import until_tick

Wake = Callable[[], None]


class DeltaWindow:
    """One timer serves every feed. Waking the event loop costs more than sending a frame does."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._has_news: dict[Wake, bool] = {}
        """Those who were woken lately, and whether they have had news since."""
        self._timer: asyncio.TimerHandle | None = None

    def request(self, wake: Wake) -> None:
        """Call `wake` at once after a silence, and otherwise when the window closes."""
        if wake in self._has_news:
            self._has_news[wake] = True
            return
        wake()
        if self._seconds:
            self._has_news[wake] = False
            if not self._timer:
                loop = asyncio.get_running_loop()
                self._timer = loop.call_later(until_tick(loop.time(), self._seconds), self._close)

    def forget(self, wake: Wake) -> None:
        """Its next request is the first again."""
        self._has_news.pop(wake, None)
        if self._timer and not self._has_news:
            self._timer.cancel()
            self._timer = None

    def _close(self) -> None:
        waiting, self._has_news, self._timer = self._has_news, {}, None
        for wake, has_news in waiting.items():
            if has_news:
                self.request(wake)
