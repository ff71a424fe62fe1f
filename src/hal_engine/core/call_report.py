"""Lets the wrappers around a model tell its caller what happened, past any plugin's wrapper in between."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Self

_current: ContextVar["CallReport | None"] = ContextVar("hal_call_report", default=None)


class CallReport:
    """Enter it around one model call."""

    def __init__(self, on_retry: Callable[[], None] | None = None) -> None:
        self._on_retry = on_retry

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)


def report_retry() -> None:
    """The call has failed, and will be made again or passed to a fallback."""
    if (report := _current.get()) and report._on_retry:
        report._on_retry()
