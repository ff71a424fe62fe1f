"""The overview's figures. Each is a sum under a name, so a new one needs no change to the tables.

The name of a figure that belongs to one model and prompt version ends in their `model_suffix`.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from hal_engine.core import records as r
from hal_engine.core.messages import COST_DIGITS
from hal_engine.core.text import JsonObject

DAY_SECONDS = 86_400
MAX_MODELS = 50
"""The overview lists this many pairs of a model and a prompt version, the most used first."""
_MAX_NAME_CHARS = 64
"""Three names of this length fit into a row of a PostgreSQL index, whatever their characters."""

_RATINGS_AND_TOKENS = ("up", "down", "inputTokens", "outputTokens", "unpricedTokens")
_MODEL_MARK = "@"
_FIRST_TOKEN = "firstTokenMs:"


def day_of(seconds: float) -> int:
    """The number of the UTC day, counted from 1970."""
    return int(seconds // DAY_SECONDS)


def first_token_figure(seconds: float) -> str:
    """The name of the histogram's bucket for a wait: its milliseconds, to two significant digits."""
    milliseconds = float(f"{max(seconds, 0) * 1000:.2g}")
    return f"{_FIRST_TOKEN}{round(milliseconds)}"


def model_suffix(reply: r.Replied) -> str:
    """What ends the names of the figures of the model and prompt version that gave a reply."""
    names = [name[:_MAX_NAME_CHARS] for name in (reply.provider, reply.model, reply.prompt_version)]
    return _MODEL_MARK + json.dumps(names, separators=(",", ":"))


def describe_day(day: int, figures: Mapping[str, float]) -> JsonObject:
    """One day of the overview, with all models added together."""
    sums = defaultdict[str, float](float)
    for name, amount in figures.items():
        sums[name.partition(_MODEL_MARK)[0]] += amount
    histogram = sorted(
        (int(name.removeprefix(_FIRST_TOKEN)), count)
        for name, count in sums.items()
        if name.startswith(_FIRST_TOKEN)
    )
    waits = {"p50": _percentile(histogram, 50), "p95": _percentile(histogram, 95)} if histogram else None
    return {
        "day": datetime.fromtimestamp(day * DAY_SECONDS, UTC).date().isoformat(),
        **_totals(sums, "turns", "failures"),
        "firstTokenMs": waits,
    }


def describe_models(days: Iterable[Mapping[str, float]]) -> list[JsonObject]:
    """The figures of each model and prompt version, with all days added together."""
    models = defaultdict[str, defaultdict[str, float]](lambda: defaultdict(float))
    for figures in days:
        for name, amount in figures.items():
            figure, _, model = name.partition(_MODEL_MARK)
            if model and amount:
                models[model][figure] += amount
    most_used = sorted(models, key=lambda model: (-models[model]["calls"], model))[:MAX_MODELS]
    fields = "provider", "model", "promptVersion"
    return [
        dict(zip(fields, json.loads(model), strict=True)) | _totals(models[model], "calls")
        for model in most_used
    ]


def _totals(sums: defaultdict[str, float], *counts: str) -> JsonObject:
    """These counts, and the ratings, tokens and cost."""
    whole = {name: round(sums[name]) for name in (*counts, *_RATINGS_AND_TOKENS)}
    return {**whole, "cost": round(sums["cost"], COST_DIGITS)}


def _percentile(histogram: list[tuple[int, float]], percent: int) -> int:
    """The lowest value that at least this share of the waits do not exceed."""
    rank: float = math.ceil(sum(count for _, count in histogram) * percent / 100)
    for value, count in histogram:
        rank -= count
        if rank <= 0:
            return value
    return histogram[-1][0]
