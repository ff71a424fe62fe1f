"""Settings of the titles plugin."""

from typing import Self

from pydantic import Field, InstanceOf, PositiveFloat, model_validator

from hal_engine.config.provider import ProviderSettings
from hal_engine.config.section import Section
from hal_engine.core.provider import Provider


class TitleSettings(Section):
    route: str | None = None
    provider: ProviderSettings | InstanceOf[Provider] | None = None
    prompt: str | None = Field(default=None, min_length=1, max_length=10_000)
    timeout_seconds: PositiveFloat = 30

    @model_validator(mode="after")
    def _names_one_model(self) -> Self:
        if self.route is not None and self.provider is not None:
            raise ValueError("takes a route or a provider, not both")
        return self
