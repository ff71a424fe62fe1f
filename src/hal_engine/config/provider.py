"""Settings of the model provider."""

import json
import re
from collections.abc import Callable
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, InstanceOf, NonNegativeFloat, PositiveInt, field_validator, model_validator

from hal_engine.config.section import Section
from hal_engine.core.provider import Provider
from hal_engine.core.text import JsonObject, mend_json

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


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
    extra: JsonObject = Field(default={}, repr=False)
    starts_in_thinking: bool = False
    delay_seconds: NonNegativeFloat = 0.02
    routes: list["RouteSettings"] = Field(default=[])

    @field_validator("base_url")
    @classmethod
    def _check_base_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url := url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must be an http or https address, such as http://localhost:11434/v1")
        if parts.path.rstrip("/").endswith("/chat/completions"):
            raise ValueError("must end before /chat/completions, which is added to it")
        return url

    @field_validator("api_key")
    @classmethod
    def _check_api_key(cls, key: object) -> object:
        return _header_value(key) if isinstance(key, str) else key

    @field_validator("headers")
    @classmethod
    def _check_headers(cls, headers: dict[str, str]) -> dict[str, str]:
        if not all(map(_HEADER_NAME.fullmatch, headers)):
            raise ValueError("has a name that is not valid for an HTTP header")
        return {name: _header_value(value) for name, value in headers.items()}

    @field_validator("extra")
    @classmethod
    def _check_extra(cls, extra: JsonObject) -> JsonObject:
        if taken := sorted(extra.keys() & {"messages", "stream"}):
            raise ValueError(f"cannot set {taken[0]}, which the engine needs for itself")
        try:
            json.dumps(extra)
        except TypeError:
            raise ValueError("must hold only JSON values") from None
        return mend_json(extra)

    @field_validator("routes")
    @classmethod
    def _check_routes(cls, routes: list["RouteSettings"]) -> list["RouteSettings"]:
        names = [route.name for route in routes]
        for route in routes:
            if names.count(route.name) > 1:
                raise ValueError(f"has two routes named {route.name}")
            if isinstance(route.provider, ProviderSettings) and route.provider.routes:
                raise ValueError(f"has routes inside the route {route.name}. List them all at the top")
        return routes

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.type != "mock" and not self.model.strip():
            raise ValueError(f"needs a model, as in {self.type}:MODEL")
        if self.max_tokens and self.max_tokens >= self.context_window:
            raise ValueError(
                "needs a max_tokens below its context_window, to leave room for the conversation"
            )
        return self


class RouteSettings(Section):
    name: str = Field(min_length=1)
    provider: ProviderSettings | InstanceOf[Provider]


def _header_value(value: str) -> str:
    """Without the line break that ends a secret read from a file."""
    value = value.strip()
    if not (value.isascii() and value.isprintable()):
        raise ValueError("has a character that an HTTP header cannot hold")
    return value
