"""The limits on the work of one rendering."""

import time
from dataclasses import dataclass
from typing import Self

from hal_engine.core.errors import HalError

MAX_CHARS = 200_000
"""The length of the longest text that is rendered."""


def too_much_work() -> HalError:
    return HalError("TOO_LARGE", "This Markdown is too much work to render.")


@dataclass(frozen=True, slots=True)
class Budget:
    """How much a rendering may do before it raises `too_much_work()`."""

    deadline: float
    max_chars: int
    max_cells: int
    """Table cells have a limit because a few characters can describe thousands of empty ones."""
    may_import: bool
    """Whether there is time to load the lexer of a language."""

    @classmethod
    def in_thread(cls) -> Self:
        return cls(time.monotonic() + 5, MAX_CHARS, max_cells=50_000, may_import=True)

    @classmethod
    def on_event_loop(cls) -> Self:
        """Enough for the open block of an answer, which costs less to render than to hand to a thread."""
        return cls(time.monotonic() + 0.005, max_chars=8_000, max_cells=1_000, may_import=False)

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise too_much_work()
