"""What a model's tokens cost: by `provider.prices`, or else by the table in the `genai-prices` package."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from msgspec.structs import replace

from hal_engine.config.provider import PriceSettings, ProviderSettings
from hal_engine.core.call_report import ModelInfo
from hal_engine.core.messages import Usage
from hal_engine.core.provider import Provider

CostOf = Callable[[Usage], float | None]

_SELLERS = {
    "openai": "openai",
    "anthropic": "anthropic",
    "bedrock": "aws",
    "vertex": "google",
    "gemini": "google",
}
"""For each type of provider, the id under which `genai-prices` lists its models."""


def model_info(source: ProviderSettings | Provider) -> ModelInfo:
    if not isinstance(source, ProviderSettings):
        return ModelInfo(type(source).__name__)
    provider = type(source.use).__name__ if source.use else source.type
    if source.prices:
        return ModelInfo(provider, source.model, partial(_by_settings, source.prices))
    if source.type not in _SELLERS:
        return ModelInfo(provider, source.model)
    look_up = cache(partial(_look_up, source))  # The table is slow to load, so it waits for the first call.
    return ModelInfo(provider, source.model, lambda usage: look_up()(usage))


def _by_settings(prices: PriceSettings, usage: Usage) -> float:
    usage = _consistent(usage)
    cached, written = (
        prices.input if each is None else each for each in (prices.cached_input, prices.cache_write)
    )
    uncached = usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens
    return (
        uncached * prices.input
        + usage.cached_tokens * cached
        + usage.cache_write_tokens * written
        + usage.output_tokens * prices.output
    ) / 1_000_000


def _look_up(settings: ProviderSettings) -> CostOf:
    """The prices of the seller at the model's address. At an unknown one, as of a proxy, the vendor's own."""
    import genai_prices

    address = settings.base_url or (settings.type == "openai" and os.environ.get("OPENAI_BASE_URL"))
    address = str(getattr(settings.client, "base_url", "")) or address
    for seller in (
        *([{"provider_api_url": address}] if address else []),
        {"provider_id": _SELLERS[settings.type]},
    ):
        with suppress(LookupError):
            found = genai_prices.calc_price(genai_prices.Usage(), settings.model, **seller)  # type: ignore[call-overload]
            break
    else:
        return lambda usage: None

    def cost_of(usage: Usage) -> float:
        usage = _consistent(usage)
        tokens = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cached_tokens,
            cache_write_tokens=usage.cache_write_tokens,
        )
        return float(found.model.calc_price(tokens, found.provider).total_price)

    return cost_of


def _consistent(usage: Usage) -> Usage:
    """Counts that can be priced, even from a server whose cached tokens are not part of its input."""
    cached, written = max(usage.cached_tokens, 0), max(usage.cache_write_tokens, 0)
    return replace(
        usage,
        input_tokens=max(usage.input_tokens, cached + written),
        output_tokens=max(usage.output_tokens, 0),
        cached_tokens=cached,
        cache_write_tokens=written,
    )
