"""Aligns the timers of all streams, so that one wake-up of the event loop serves them all."""

_EARLY_SECONDS = 0.002
"""How much sooner than asked a timer may fire."""


def until_tick(now: float, period: float) -> float:
    """The seconds until the next multiple of `period`."""
    return period - (now + _EARLY_SECONDS) % period + _EARLY_SECONDS
