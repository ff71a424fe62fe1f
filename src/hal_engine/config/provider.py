"""Settings of the model provider."""

from collections.abc import Callable
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from hal_engine.config.section import Section
from hal_engine.core.text import JsonObject


class ProviderSettings(Section):
    type: Literal["mock", "openai"]
    model: str = ""
    base_url: str | None = None
    api_key: str | Callable[..., object] | None = Field(default=None, repr=False)
    headers: dict[str, str] = Field(default={}, repr=False)
    max_tokens: PositiveInt | None = None
    context_window: PositiveInt = 128_000
    tool_choice: str | None = None
    parallel_tool_calls: bool | None = None
    extra: JsonObject = {}
    starts_in_thinking: bool = False
    delay_seconds: NonNegativeFloat = 0.02
    routes: list["RouteSettings"] = []


class RouteSettings(Section):
    name: str
    provider: ProviderSettings
