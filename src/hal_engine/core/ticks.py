"""Moments that all streams share, so that one wake-up of the event loop serves them all."""

_EARLY = 0.002
"""How much sooner than asked a timer may fire."""


def until_tick(now: float, period: float) -> float:
    """The seconds until the next multiple of `period`."""
    return period - (now + _EARLY) % period + _EARLY
