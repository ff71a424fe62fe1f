"""Every argument of `create_hal_engine()`, and so every key of a config file."""

import os
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Annotated, Literal, Self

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
from starlette.requests import HTTPConnection
from starlette.routing import Router

from hal_engine.config.guardrails import GuardrailSettings
from hal_engine.config.knowledge import EmbeddingSettings
from hal_engine.config.mcp import McpSettings
from hal_engine.config.memory import MemorySettings
from hal_engine.config.provider import ProviderSettings
from hal_engine.config.redact import RedactSettings
from hal_engine.config.schedules import ScheduleSettings, SchedulingSettings
from hal_engine.config.section import Section
from hal_engine.config.sources import DocumentsSettings, RulesSettings, SkillsSettings
from hal_engine.config.telemetry import TelemetrySettings
from hal_engine.config.toolkit import ToolkitSettings
from hal_engine.config.user import UserSettings
from hal_engine.core.broker import Broker
from hal_engine.core.hooks import Callback, ConnectionEvent, Hooks
from hal_engine.core.prompt import DEFAULT_TOOL_PREAMBLE, VARIABLE, Overlay, Position, Prompt
from hal_engine.core.provider import Provider
from hal_engine.core.store import SessionStore
from hal_engine.core.user import User
from hal_engine.tools.plugin import Plugin
from hal_engine.tools.registry import ToolRegistry

Authenticator = Callable[[HTTPConnection], User | Awaitable[User | None] | None]
DEFAULT_AGENT = "default"
"""What clients call the agent that the top-level settings describe."""

Port = Annotated[int, Field(ge=0, le=65535)]


class OverlaySettings(Section):
    content: str
    position: Position = "end"
    stable: bool = True


class PromptSettings(Section):
    identity: str = "You are a helpful assistant."
    domain_context: str = ""
    response_guidelines: str = ""
    tool_preamble: str = DEFAULT_TOOL_PREAMBLE
    overlays: list[OverlaySettings] = []
    variables: dict[str, str | int | float] = {}
    language: str = ""
    system: str | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.system is not None and (others := self.model_fields_set - {"system"}):
            raise ValueError(f"system is sent exactly as given, so remove {', '.join(sorted(others))}")
        texts = [self.identity, self.domain_context, self.response_guidelines, self.tool_preamble]
        for text in (*texts, *(overlay.content for overlay in self.overlays)):
            for name in VARIABLE.findall(text):
                if name not in self.variables:
                    raise ValueError(f"{{{{{name}}}}} has no value: add {name} to variables")
        return self

    def as_prompt(self) -> Prompt:
        overlays = [Overlay(**dict(overlay)) for overlay in self.overlays]
        variables = {name: str(value) for name, value in self.variables.items()}
        return replace(Prompt(**dict(self)), overlays=overlays, variables=variables)


class TokenSettings(Section):
    token: str = Field(min_length=1, repr=False)
    user: UserSettings


class JwtSettings(Section):
    secret: str | None = Field(default=None, min_length=1, repr=False)
    jwks_url: str | None = None
    algorithms: list[str] = []
    audience: str | list[str] | None = None
    issuer: str | None = None
    user_claim: str = "sub"
    tenant_claim: str | None = None
    scope_claim: str = "scope"

    @model_validator(mode="after")
    def _has_one_key_source(self) -> Self:
        if (self.secret is None) == (self.jwks_url is None):
            raise ValueError("give either secret or jwks_url")
        return self


class AuthSettings(Section):
    ws: Authenticator | None = None
    http: Authenticator | None = None
    tokens: list[TokenSettings] = []
    jwt: JwtSettings | None = None

    @model_validator(mode="after")
    def _has_one_method(self) -> Self:
        if sum(map(bool, (self.ws or self.http, self.tokens, self.jwt))) != 1:
            raise ValueError("give exactly one of: tokens, jwt, or the callbacks ws and http")
        return self


class RateLimitSettings(Section):
    messages_per_minute: PositiveFloat = 60
    burst: PositiveInt = 20
    max_connections: PositiveInt = 200


class TransportSettings(Section):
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
    recheck_seconds: PositiveFloat | None = 300
    forward_headers: list[str] = []
    trusted_proxies: list[IPv4Network | IPv6Network] = [ip_network("127.0.0.0/8"), ip_network("::1")]
    ui: bool = True
    additional_routes: object = None
    root_routes: object = None
    exception_handlers: dict[int | type[Exception], Callable[..., object]] = {}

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
            # Through str(), because a bare number would otherwise be taken for an address.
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


class ContextSettings(Section):
    max_messages: PositiveInt = 200
    max_tokens: PositiveInt | None = None


class BudgetSettings(Section):
    tokens_per_turn: PositiveInt | None = None
    tokens_per_user_per_day: PositiveInt | None = None


class OrchestratorSettings(Section):
    max_message_chars: PositiveInt = 100_000
    max_attachments: NonNegativeInt = 10
    max_attachment_bytes: PositiveInt = 5_000_000
    max_tool_rounds: NonNegativeInt = 5
    max_tool_calls: PositiveInt = 100
    max_tool_result_chars: PositiveInt = 30_000
    max_tool_file_bytes: PositiveInt = 25_000_000
    tool_timeout_seconds: PositiveFloat = 30
    turn_timeout_seconds: PositiveFloat | None = None
    wait_timeout_seconds: PositiveFloat = 86_400
    max_delegation_depth: PositiveInt = 2
    max_children: PositiveInt = 8
    max_continuations: NonNegativeInt = 0
    if_busy: Literal["queue", "reject", "interject", "replace"] = "queue"
    max_queued: NonNegativeInt = 32
    lease_seconds: PositiveFloat = 15
    recovery: Literal["resume", "fail"] = "resume"
    max_recoveries: NonNegativeInt = 3
    shutdown_grace_seconds: NonNegativeFloat = 20
    retention_days: PositiveFloat | None = None
    delta_window_seconds: NonNegativeFloat = 0.05
    poll_seconds: PositiveFloat = 0.5
    context: ContextSettings = ContextSettings()
    budget: BudgetSettings = BudgetSettings()
    hooks: InstanceOf[Hooks] = Hooks()


class AgentSettings(Section):
    description: str = ""
    prompt: PromptSettings | None = None
    provider: ProviderSettings | InstanceOf[Provider] | None = None
    plugins: list[InstanceOf[Plugin]] = []
    allow: list[str] | None = None


class Settings(Section):
    provider: ProviderSettings | InstanceOf[Provider] = ProviderSettings(type="mock")
    prompt: PromptSettings = PromptSettings()
    tools: ToolRegistry | None = None
    auth: AuthSettings | None = None
    session_store: str | InstanceOf[SessionStore] = Field(default="memory://", repr=False)
    broker: str | InstanceOf[Broker] | None = Field(default=None, repr=False)
    transport: TransportSettings = Field(default_factory=TransportSettings)
    orchestrator: OrchestratorSettings = OrchestratorSettings()
    on_connect: Callback[ConnectionEvent, object] | None = None
    on_disconnect: Callback[ConnectionEvent, object] | None = None
    plugins: list[InstanceOf[Plugin]] = []
    toolkit: ToolkitSettings = ToolkitSettings()
    telemetry: TelemetrySettings = TelemetrySettings()
    mcp: McpSettings = McpSettings()
    guardrails: GuardrailSettings | None = None
    redact: RedactSettings | None = None
    memory: MemorySettings | Literal[False] = False
    embedding: EmbeddingSettings | None = None
    index: str | None = Field(default=None, repr=False)
    documents: DocumentsSettings | None = None
    rules: RulesSettings | None = None
    skills: SkillsSettings | None = None
    agents: dict[str, AgentSettings] = {}
    schedules: list[ScheduleSettings] = []
    scheduling: SchedulingSettings = SchedulingSettings()
    state: object = None

    @model_validator(mode="after")
    def _schedules_can_fire(self) -> Self:
        agents, seen = (DEFAULT_AGENT, *self.agents), set()
        for index, each in enumerate(self.schedules):
            if each.agent not in (None, *agents):
                raise ValueError(f"schedules[{index}].agent must be one of {', '.join(agents)}")
            if len(each.message) > self.orchestrator.max_message_chars:
                raise ValueError(f"schedules[{index}].message is longer than orchestrator.max_message_chars")
            if (each.owner, each.name) in seen:
                raise ValueError(f"schedules[{index}].name is that of another schedule of the same user")
            seen.add((each.owner, each.name))
        return self

    @field_validator("agents")
    @classmethod
    def _have_plain_names(cls, agents: dict[str, AgentSettings]) -> dict[str, AgentSettings]:
        for name in agents:
            if name == DEFAULT_AGENT or not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
                raise ValueError(
                    f"cannot name one {name!r}. Use up to 64 letters, digits, _ and -, and not 'default'"
                )
        return agents

    @property
    def has_knowledge(self) -> bool:
        return any(getattr(self, key, None) for key in ("documents", "rules", "skills", "memory"))

    @field_validator("index", mode="before")
    @classmethod
    def _may_be_a_path(cls, index: object) -> object:
        return os.fspath(index) if isinstance(index, os.PathLike) else index
