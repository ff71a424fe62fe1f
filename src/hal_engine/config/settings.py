"""Every argument of `create_hal_engine()`, and so every key of a config file."""

import os
import re
from typing import Literal, Self

from pydantic import (
    Field,
    InstanceOf,
    field_validator,
    model_validator,
)

from hal_engine.config.auth import Authenticator, AuthSettings, JwtSettings, TokenSettings
from hal_engine.config.orchestrator import BudgetSettings, ContextSettings, OrchestratorSettings
from hal_engine.config.prompt import OverlaySettings, PromptSettings
from hal_engine.config.provider import ProviderSettings
from hal_engine.config.redact import RedactSettings
from hal_engine.config.section import Section
from hal_engine.config.transport import RateLimitSettings, TransportSettings
from hal_engine.core.broker import Broker
from hal_engine.core.hooks import Callback, ConnectionEvent
from hal_engine.core.provider import Provider
from hal_engine.core.store import SessionStore
from hal_engine.plugin import Plugin
from hal_engine.plugins.guardrails.settings import GuardrailSettings
from hal_engine.plugins.knowledge.settings import DocumentsSettings, RulesSettings, SkillsSettings
from hal_engine.plugins.mcp.settings import McpSettings
from hal_engine.plugins.memory.settings import MemorySettings
from hal_engine.plugins.retrieval.settings import EmbeddingSettings
from hal_engine.plugins.schedules.settings import ScheduleSettings, SchedulingSettings
from hal_engine.plugins.telemetry.settings import TelemetrySettings
from hal_engine.plugins.toolkit.settings import ToolkitSettings
from hal_engine.tools.registry import ToolRegistry

__all__ = [
    "DEFAULT_AGENT",
    "AgentSettings",
    "AuthSettings",
    "Authenticator",
    "BudgetSettings",
    "ContextSettings",
    "JwtSettings",
    "OrchestratorSettings",
    "OverlaySettings",
    "PromptSettings",
    "RateLimitSettings",
    "Settings",
    "TokenSettings",
    "TransportSettings",
]

DEFAULT_AGENT = "default"
"""What clients call the agent that the top-level settings describe."""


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
    log_error_text: bool = False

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
        return bool(self.documents or self.rules or self.skills or self.memory)

    @field_validator("index", mode="before")
    @classmethod
    def _may_be_a_path(cls, index: object) -> object:
        return os.fspath(index) if isinstance(index, os.PathLike) else index
