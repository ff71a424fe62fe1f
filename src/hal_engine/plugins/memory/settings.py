"""The settings of what the model remembers beyond its context window."""

from typing import Literal

from pydantic import Field, PositiveFloat

from hal_engine.config.section import Section


class SummarySettings(Section):
    max_tokens: int = Field(default=1_000, ge=50, le=20_000)
    route: str | None = None
    timeout_seconds: PositiveFloat = 20


class FactSettings(Section):
    max_facts: int = Field(default=500, ge=1, le=1_000)
    max_chars: int = Field(default=500, ge=1, le=2_000)
    top_k: int = Field(default=20, ge=1, le=200)


class MemorySettings(Section):
    summary: SummarySettings | Literal[False] = SummarySettings()
    facts: FactSettings | Literal[False] = FactSettings()
