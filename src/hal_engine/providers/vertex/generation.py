"""The settings for sampling and thinking, as each generation of Gemini takes them."""

import re

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.text import JsonObject

_MAX_STOPS = 5
_BUDGETS = {"off": 0, "low": 1024, "medium": 8192, "high": 24576}
_LEAST_PRO_BUDGET = 128


def version(model: str) -> float:
    """A name without a version, such as an alias or a tuned model's endpoint, counts as the newest."""
    found = re.search(r"gemini-(\d(?:\.\d)?)", model)
    return float(found[1]) if found else float("inf")


def generation_config(settings: ProviderSettings) -> JsonObject:
    """Raises ConfigError for a setting that Vertex would refuse on every call."""
    if len(settings.stop) > _MAX_STOPS:
        settings.refuse("stop", because=f"Gemini takes at most {_MAX_STOPS} stop sequences")
    if not -(2**31) <= (settings.seed or 0) < 2**31:
        settings.refuse("seed", because="Gemini takes only a signed 32-bit seed")
    if version(settings.model) < 2.5 and settings.thinking != "off":
        settings.refuse("thinking", because=f"{settings.model} does not think")
    return {
        "maxOutputTokens": settings.max_tokens,
        "temperature": settings.temperature,
        "topP": settings.top_p,
        "topK": settings.top_k,
        "stopSequences": settings.stop or None,
        "seed": settings.seed,
        "thinkingConfig": _thinking(settings.model, settings.thinking),
    }


def _thinking(model: str, level: str | None) -> JsonObject | None:
    """A model that cannot stop thinking does the least that it can, unseen."""
    number = version(model)
    if level is None or number < 2.5:
        return None
    shown = level != "off"
    if number < 3:
        least = _LEAST_PRO_BUDGET if "-pro" in model else 0
        return {"thinkingBudget": max(_BUDGETS[level], least), "includeThoughts": shown}
    if level == "off":
        level = "minimal" if "-flash" in model and number < 3.7 else "low"
    elif level == "medium" and "gemini-3-pro" in model:
        level = "high"
    return {"thinkingLevel": level.upper(), "includeThoughts": shown}
