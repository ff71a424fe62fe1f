"""The overview's figures. Each is a sum under a name, so a new one needs no change to the tables."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime

from hal_engine.core.messages import COST_DIGITS
from hal_engine.core.text import JsonObject

COUNTS = ("turns", "failures", "up", "down", "inputTokens", "outputTokens", "unpricedTokens")

DAY_SECONDS = 86_400
_FIRST_TOKEN = "firstTokenMs:"


def day_of(seconds: float) -> int:
    """The number of the UTC day, counted from 1970."""
    return int(seconds // DAY_SECONDS)


def first_token_figure(seconds: float) -> str:
    """The name of the histogram's bucket for a wait: its milliseconds, to two significant digits."""
    milliseconds = float(f"{max(seconds, 0) * 1000:.2g}")
    return f"{_FIRST_TOKEN}{round(milliseconds)}"


def describe_day(day: int, sums: Mapping[str, float]) -> JsonObject:
    """One day of the overview, from the sums of its figures."""
    histogram = sorted(
        (int(name.removeprefix(_FIRST_TOKEN)), count)
        for name, count in sums.items()
        if name.startswith(_FIRST_TOKEN)
    )
    waits = {"p50": _percentile(histogram, 50), "p95": _percentile(histogram, 95)} if histogram else None
    return {
        "day": datetime.fromtimestamp(day * DAY_SECONDS, UTC).date().isoformat(),
        **{name: round(sums.get(name, 0)) for name in COUNTS},
        "cost": round(sums.get("cost", 0), COST_DIGITS),
        "firstTokenMs": waits,
    }


def _percentile(histogram: list[tuple[int, float]], percent: int) -> int:
    """The lowest value that at least this share of the waits do not exceed."""
    rank: float = math.ceil(sum(count for _, count in histogram) * percent / 100)
    for value, count in histogram:
        rank -= count
        if rank <= 0:
            return value
    return histogram[-1][0]
