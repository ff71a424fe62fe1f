"""The settings of the model provider."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    InstanceOf,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from hal_engine.audience import AudienceRule
from hal_engine.config.section import Section, split_type_and_model
from hal_engine.core.errors import ConfigError
from hal_engine.core.hooks import Callback, FallbackEvent
from hal_engine.core.provider import Provider
from hal_engine.core.text import JsonObject, clean_json

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


_ONLY_FOR = {
    "api": ("openai",),
    "region": ("bedrock",),
    "project": ("vertex",),
    "location": ("vertex",),
    "access_token": ("vertex",),
    "credentials": ("bedrock", "vertex"),
    "client": ("openai", "anthropic"),
}
"""The settings that only some types of provider take, with those types."""
_REPLACES = {"client": ("api_key", "base_url"), "credentials": ("api_key", "access_token")}
_FOR_VENDORS = frozenset(
    {"base_url", "api_key", "headers", "thinking", "temperature", "top_p", "top_k", "stop", "seed", "extra"}
    | {"frequency_penalty", "presence_penalty"}
)
"""The settings that only the built-in adapters read, and that a custom provider would never get."""


class CacheSettings(Section):
    """Where the model's replies are cached, and for how long."""

    url: str = Field(default="memory://", repr=False)
    ttl_seconds: PositiveFloat = 3600
    max_bytes: PositiveInt = 64 * 1024 * 1024
    shared: bool = False


class PriceSettings(Section):
    """What a model charges, in US dollars for a million tokens. Cached tokens default to `input`'s price."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    cached_input: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None


class ProviderSettings(Section):
    """Which model to call, and how. The text `TYPE:MODEL` may be given instead."""

    type: Literal["mock", "openai", "anthropic", "bedrock", "vertex", "gemini", "custom"]
    use: InstanceOf[Provider] | None = None
    model: str = ""
    base_url: str | None = None
    api_key: str | Callable[..., object] | None = Field(default=None, repr=False)
    headers: dict[str, str] = Field(default={}, repr=False)
    api: Literal["responses", "chat"] | None = None
    region: str | None = None
    project: str | None = None
    location: str | None = None
    access_token: str | Callable[..., object] | None = Field(default=None, repr=False)
    credentials: object = Field(default=None, repr=False)
    client: object = Field(default=None, repr=False)
    max_tokens: PositiveInt | None = None
    context_window: PositiveInt = 128_000
    accepts: list[Literal["image", "pdf"]] = ["image", "pdf"]
    thinking: Literal["off", "low", "medium", "high"] | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: PositiveInt | None = None
    stop: list[Annotated[str, Field(min_length=1)]] = []
    seed: int | None = None
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    prompt_caching: bool = True
    emulate_tools: bool = False
    tool_choice: str | None = None
    parallel_tool_calls: bool | None = None
    extra: JsonObject = Field(default={}, repr=False)
    thinking_tags: list[str] | Literal[False] = []
    starts_in_thinking: bool = False
    delay_seconds: NonNegativeFloat = 0.02
    first_chunk_timeout_seconds: PositiveFloat = 180
    idle_timeout_seconds: PositiveFloat = 120
    retries: NonNegativeInt = 2
    fallbacks: list["ProviderSettings | InstanceOf[Provider]"] = Field(default=[])
    on_fallback: Callback[FallbackEvent, object] | None = None
    routes: list["RouteSettings"] = Field(default=[])
    cache: CacheSettings | Literal[False] = False
    prices: PriceSettings | None = None

    @property
    def keeps_prefix(self) -> bool:
        """Whether requests are arranged so that their start seldom changes, for a vendor's prompt cache."""
        is_vendor = self.type not in ("mock", "custom")
        return self.prompt_caching and (is_vendor or "prompt_caching" in self.model_fields_set)

    @property
    def is_claude_on_vertex(self) -> bool:
        return self.type == "vertex" and "claude" in self.model.rpartition("/")[2]

    @classmethod
    def _expand(cls, value: object) -> object:
        return split_type_and_model(value) if isinstance(value, str) else value

    @model_validator(mode="before")
    @classmethod
    def _use_implies_its_type(cls, values: object) -> object:
        if isinstance(values, Mapping) and values.get("use") is not None:
            window = getattr(values["use"], "context_window", None)
            return {"type": "custom", **({"context_window": window} if window else {}), **values}
        return values

    def refuse(self, *keys: str, because: str) -> None:
        """Raise ConfigError if one of `keys` is set. An adapter calls this for what its vendor lacks."""
        for key in keys:
            if getattr(self, key) not in (None, []):
                raise ConfigError(f"provider.{key} cannot be used: {because}. Remove it.")

    @field_validator("thinking", mode="before")
    @classmethod
    def _switch_is_a_level(cls, level: object) -> object:
        if isinstance(level, bool):
            return "medium" if level else "off"
        return level

    @field_validator("thinking_tags")
    @classmethod
    def _check_thinking_tags(cls, tags: list[str] | Literal[False]) -> list[str] | Literal[False]:
        return tags and [_tag_pair(each.strip()) for each in tags]

    @field_validator("base_url")
    @classmethod
    def _check_base_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        url = url.strip()
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must be an http or https address, such as http://localhost:11434/v1")
        if "api-version=" in parts.query:  # Azure's portal shows the whole address, which is taken as it is.
            return url
        for path in "/chat/completions", "/responses", "/v1/messages":
            if parts.path.rstrip("/").endswith(path):
                raise ValueError(f"must end before {path}, which is added to it")
        return url

    @field_validator("api_key", "access_token")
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
        if taken := sorted(extra.keys() & {"messages", "input", "contents", "stream"}):
            raise ValueError(f"cannot set {taken[0]}, which the engine needs for itself")
        try:
            json.dumps(extra)
        except TypeError:
            raise ValueError("must hold only JSON values") from None
        return clean_json(extra)

    @field_validator("routes")
    @classmethod
    def _check_routes(cls, routes: list["RouteSettings"]) -> list["RouteSettings"]:
        names = [route.name for route in routes if route.name]
        for route in routes:
            if route.name and names.count(route.name) > 1:
                raise ValueError(f"has two routes named {route.name}")
            if isinstance(route.provider, ProviderSettings) and route.provider.routes:
                raise ValueError("has routes inside a route. List them all at the top")
        return routes

    @field_validator("fallbacks")
    @classmethod
    def _check_fallbacks(cls, fallbacks: list[object]) -> list[object]:
        if any(isinstance(each, ProviderSettings) and (each.routes or each.fallbacks) for each in fallbacks):
            raise ValueError("has routes or fallbacks inside a fallback. List them in order instead")
        return fallbacks

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if (self.type == "custom") != (self.use is not None):
            raise ValueError("takes your own provider as use, and then no type")
        if self.use and (unusable := sorted(self.model_fields_set & _FOR_VENDORS)):
            raise ValueError(f"has {unusable[0]}, which a provider of your own would not get. Remove it")
        if self.type not in ("mock", "custom") and not self.model.strip():
            raise ValueError(f"needs a model, as in {self.type}:MODEL")
        for key, types in _ONLY_FOR.items():
            if getattr(self, key) is not None and self.type not in types:
                raise ValueError(f"has {key}, which is only for the type {' or '.join(types)}")
        for own, replaced in _REPLACES.items():
            for key in replaced:
                if getattr(self, own) and getattr(self, key):
                    raise ValueError(f"has both {own} and {key}. Remove one of them")
        if self.max_tokens and self.max_tokens >= self.context_window:
            raise ValueError(
                "needs a max_tokens below its context_window, to leave room for the conversation"
            )
        return self


class RouteSettings(Section):
    """Another provider, which gets the requests that ask for it by name or that meet its conditions."""

    provider: ProviderSettings | InstanceOf[Provider]
    name: str | None = Field(default=None, min_length=1)
    min_tokens: PositiveInt | None = None
    needs: Literal["image", "pdf", "tools", "structured_output"] | None = None
    audience: AudienceRule | None = None

    @model_validator(mode="after")
    def _can_be_taken(self) -> Self:
        if not (self.name or self.min_tokens or self.needs or self.audience):
            raise ValueError("needs a name, or a condition: min_tokens, needs or audience")
        return self


def _tag_pair(text: str) -> str:
    """Write a tag's name, or its opening tag, in the form `OPENING...CLOSING`."""
    if name := re.fullmatch(r"<?([\w:-]+)>?", text):
        return f"<{name[1]}>...</{name[1]}>"
    opening, _, closing = (each.strip() for each in text.partition("..."))
    if not (opening and closing):
        raise ValueError("must hold names, such as scratchpad, or pairs, such as [PLAN]...[/PLAN]")
    return f"{opening}...{closing}"


def _header_value(value: str) -> str:
    """Check text for an HTTP header, and strip the line break that ends a secret read from a file."""
    value = value.strip()
    if not (value.isascii() and value.isprintable()):
        raise ValueError("has a character that an HTTP header cannot hold")
    return value
