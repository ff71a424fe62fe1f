"""The settings of the server and its connections."""

import os
from collections.abc import Callable, Mapping
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Annotated, Literal

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_camel
from starlette.routing import Router

from hal_engine.config.plans import CountLimit, RateLimit
from hal_engine.config.section import Section
from hal_engine.config.ui import UiSettings

Port = Annotated[int, Field(ge=0, le=65535)]


class RateLimitSettings(Section):
    """The limits on the messages, connections and unfinished requests of each user and each tenant."""

    messages_per_minute: RateLimit = 60
    burst: CountLimit = 20
    max_connections: PositiveInt = 200
    max_pending_bytes: PositiveInt = 64 * 1024 * 1024
    messages_per_tenant_per_minute: RateLimit | None = None
    max_connections_per_tenant: PositiveInt | None = None


class ResumeSettings(Section):
    """What a socket gets that names no session."""

    latest: bool = False


class HistorySettings(Section):
    """The list of a user's chats."""

    previews: bool = True


_HAL_1 = {
    "stop_on_disconnect": True,
    "own_endings_only": True,
    "lenient_messages": True,
    "recheck_seconds": None,
}
"""The defaults with which the server behaves as the TypeScript HAL Engine did."""


class TransportSettings(Section):
    """Where the server listens, whom it trusts, and the limits on each connection."""

    host: str = "127.0.0.1"
    port: Port = Field(default_factory=lambda: os.environ.get("PORT") or 8086, validate_default=True)
    base_path: str = "/hal"
    cors_origin: list[str] = Field(
        default_factory=lambda: os.environ.get("CORS_ORIGIN") or "http://localhost:3000",
        validate_default=True,
    )
    heartbeat_seconds: PositiveFloat = 30
    connect_message: str = "Connected to HAL Engine"
    rate_limit: RateLimitSettings | Literal[False] = RateLimitSettings()
    max_frame_bytes: PositiveInt = 16 * 1024 * 1024
    send_timeout_seconds: PositiveFloat = 30
    receive_timeout_seconds: PositiveFloat = 30
    recheck_seconds: PositiveFloat | None = 300
    forward_headers: list[str] = []
    trusted_proxies: list[IPv4Network | IPv6Network] = [ip_network("127.0.0.0/8"), ip_network("::1")]
    ui: bool | UiSettings = True
    protocols: list[Literal["openai", "ai_sdk", "ag_ui"]] = ["openai", "ai_sdk", "ag_ui"]
    additional_routes: object = None
    root_routes: object = None
    exception_handlers: dict[int | type[Exception], Callable[..., object]] = {}
    history: HistorySettings | Literal[False] = HistorySettings()
    compatibility: Literal["hal-1"] | None = None
    resume: ResumeSettings = ResumeSettings()
    stop_on_disconnect: bool = False
    own_endings_only: bool = False
    lenient_messages: bool = False

    @model_validator(mode="before")
    @classmethod
    def _compatibility_changes_defaults(cls, values: object) -> object:
        if not isinstance(values, Mapping) or values.get("compatibility") != "hal-1":
            return values
        return {**{key: value for key, value in _HAL_1.items() if to_camel(key) not in values}, **values}

    @field_validator("base_path")
    @classmethod
    def _one_leading_slash(cls, path: str) -> str:
        return f"/{path.strip('/')}".rstrip("/")

    @field_validator("additional_routes", "root_routes")
    @classmethod
    def _are_routers(cls, routes: object) -> object:
        routers = routes if isinstance(routes, list | tuple) else [routes]
        if routes is not None and not all(isinstance(router, Router) for router in routers):
            raise ValueError("give an APIRouter, or a list of them")
        return routes

    @field_validator("cors_origin", mode="before")
    @classmethod
    def _one_or_many(cls, origins: object) -> object:
        return origins.split(",") if isinstance(origins, str) else origins

    @field_validator("trusted_proxies", mode="before")
    @classmethod
    def _are_networks(cls, given: object) -> object:
        names = given.split(",") if isinstance(given, str) else given
        try:
            # Each name goes through str(), because a bare number would otherwise be taken for an address.
            return (
                [ip_network(str(name).strip()) for name in names]
                if isinstance(names, list | tuple)
                else names
            )
        except ValueError as error:
            raise ValueError(
                f"{error}: give addresses or networks, such as 10.0.0.5 or 10.0.0.0/24"
            ) from None

    @field_validator("cors_origin")
    @classmethod
    def _as_browsers_send_them(cls, origins: list[str]) -> list[str]:
        return [origin.strip().rstrip("/").lower() for origin in origins]
