"""The settings of `web_fetch` and `web_search`."""

import re
from contextlib import suppress
from ipaddress import ip_network
from typing import Literal, Self

from pydantic import (
    Field,
    HttpUrl,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from hal_engine.config.section import Section

_HOST_NAME = re.compile(r"([a-z0-9_-]+\.)*[a-z_][a-z0-9_-]*")


class SearchSettings(Section):
    type: Literal["duckduckgo", "searxng", "tavily", "serper"] = "duckduckgo"
    base_url: HttpUrl | None = Field(default=None, repr=False)
    api_key: str | None = Field(default=None, repr=False)
    max_results: int = Field(default=8, ge=1, le=20)

    @field_validator("api_key")
    @classmethod
    def _can_be_sent(cls, key: str | None) -> str | None:
        if key is not None and not re.fullmatch(r"[!-~]*", key := key.strip()):
            raise ValueError("a key is one word of ASCII")
        return key

    @model_validator(mode="after")
    def _has_what_its_service_needs(self) -> Self:
        takes_key = self.type in ("tavily", "serper")
        if takes_key and not self.api_key:
            raise ValueError(f"{self.type} needs an api_key")
        if self.api_key and not takes_key:
            raise ValueError(f"{self.type} takes no api_key: set type to tavily or serper")
        if self.type == "searxng" and not self.base_url:
            raise ValueError("searxng needs a base_url, the address of your instance")
        if self.type == "duckduckgo" and self.base_url:
            raise ValueError("duckduckgo takes no base_url: set type to searxng, tavily or serper")
        return self


class WebSettings(Section):
    allow_private: list[str] = []
    max_download_bytes: PositiveInt = 5_000_000
    max_output_chars: PositiveInt = 25_000
    max_redirects: NonNegativeInt = 5
    timeout_seconds: PositiveFloat = 20
    search: SearchSettings = SearchSettings()

    @field_validator("allow_private")
    @classmethod
    def _are_names_or_networks(cls, given: list[str]) -> list[str]:
        return [_name_or_network(each.strip()) for each in given]


def _name_or_network(text: str) -> str:
    """Normalise a host name, or turn an address or a network into CIDR notation, which has a slash."""
    with suppress(ValueError):
        return str(ip_network(text))
    if _HOST_NAME.fullmatch(name := text.lower().removesuffix(".")):
        return name
    raise ValueError(
        "give host names, addresses or networks, with no scheme, port or *: wiki.internal, 10.0.0.0/24"
    )
