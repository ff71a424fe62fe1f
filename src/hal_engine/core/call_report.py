"""Lets the wrappers around a model tell its caller what happened, past any plugin's wrapper in between."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from hal_engine.core.messages import COST_DIGITS, Usage


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """Which model a call went to, and what it charges."""

    provider: str = ""
    """The model's `provider.type`, or the class of a user's own provider."""
    name: str = ""
    cost_of: Callable[[Usage], float | None] = lambda usage: None

    def priced(self, usage: Usage) -> Usage:
        """The usage with its cost, if the price is known. A cost that the provider gave itself is kept."""
        if usage.cost is not None or (cost := self.cost_of(usage)) is None:
            return usage
        return replace(usage, cost=round(cost, COST_DIGITS))


_UNKNOWN = ModelInfo()
_current: ContextVar["CallReport | None"] = ContextVar("hal_call_report", default=None)


class CallReport:
    """Enter it around one model call."""

    def __init__(self, on_retry: Callable[[], None] | None = None) -> None:
        self.model = _UNKNOWN
        """The last model that was called, which after a fallback is the one that answered."""
        self._on_retry = on_retry

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)


def report_model(model: ModelInfo) -> None:
    if report := _current.get():
        report.model = model


def reported_model() -> ModelInfo:
    """For a plugin's wrapper: the model that the call which it wraps has reached so far."""
    return report.model if (report := _current.get()) else _UNKNOWN


def report_retry() -> None:
    """The call has failed, and will be made again or passed to a fallback."""
    if (report := _current.get()) and report._on_retry:
        report._on_retry()
