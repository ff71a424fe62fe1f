"""Every argument of `create_hal_engine()`, and so every key of a config file.

A built-in feature is added here and nowhere else: to `FEATURES`, to `Settings` and to `Arguments`.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Literal, Self, TypedDict

from pydantic import Field, field_validator, model_validator

from hal_engine.config.auth import Authenticator, AuthSettings
from hal_engine.config.orchestrator import OrchestratorSettings
from hal_engine.config.parse import parse_section
from hal_engine.config.prompt import PromptSettings
from hal_engine.config.provider import ProviderSettings
from hal_engine.config.redact import RedactSettings
from hal_engine.config.settings import AgentSettings, KernelSettings
from hal_engine.config.transport import TransportSettings
from hal_engine.core.broker import Broker
from hal_engine.core.hooks import Callback, ConnectionEvent
from hal_engine.core.provider import Provider
from hal_engine.core.store import SessionStore
from hal_engine.plugin import Plugin
from hal_engine.plugins.attachments.settings import AttachmentSettings
from hal_engine.plugins.guardrails.settings import GuardrailSettings
from hal_engine.plugins.knowledge.settings import (
    DocumentsSettings,
    RulesSettings,
    SkillSource,
    SkillsSettings,
)
from hal_engine.plugins.mcp.settings import McpSettings
from hal_engine.plugins.memory.settings import MemorySettings
from hal_engine.plugins.retrieval.settings import EmbeddingSettings, index_address
from hal_engine.plugins.schedules.settings import ScheduleSettings, SchedulingSettings, check_schedules
from hal_engine.plugins.staff.settings import StaffSettings
from hal_engine.plugins.telemetry.settings import TelemetrySettings
from hal_engine.plugins.titles.settings import TitleSettings
from hal_engine.plugins.toolkit.settings import ToolkitSettings
from hal_engine.plugins.webhooks.settings import Webhooks, WebhookSettings
from hal_engine.tools.registry import ToolRegistry

FEATURES: Mapping[str, str | None] = {
    "telemetry": "telemetry.plugin",
    "plugins": None,  # The user's own plugins take this place in the order.
    "toolkit": "toolkit.plugin",
    "rules": "knowledge.rules",
    "skills": "knowledge.skills.plugin",
    "documents": "knowledge.documents.plugin",
    "memory": "memory.plugin",
    "mcp": "mcp.plugin",
    "staff": "staff.plugin",
    "webhooks": "webhooks.plugin",
    "titles": "titles.plugin",
    "guardrails": "guardrails.plugin",  # After all that bring tools, since it checks its rules against them.
    "scheduling": "schedules.plugin",
    "attachments": "attachments.plugin",
}
"""For each top-level setting, the module in `hal_engine.plugins` whose `setup` gets it. Outermost first.

A module is imported only if its setting differs from the default.
"""
ALWAYS_ON = frozenset({"scheduling", "attachments"})
"""Whatever the settings say, stored schedules must fire, and attachments must be read."""


class Settings(KernelSettings):
    toolkit: ToolkitSettings = ToolkitSettings()
    telemetry: TelemetrySettings = TelemetrySettings()
    mcp: McpSettings = McpSettings()
    guardrails: GuardrailSettings | None = None
    memory: MemorySettings | Literal[False] = False
    embedding: EmbeddingSettings | None = None
    index: str | None = Field(default=None, repr=False)
    attachments: AttachmentSettings = AttachmentSettings()
    documents: DocumentsSettings | None = None
    rules: RulesSettings | None = None
    skills: SkillsSettings | None = None
    schedules: list[ScheduleSettings] = []
    scheduling: SchedulingSettings = SchedulingSettings()
    staff: StaffSettings | Literal[False] = False
    webhooks: Webhooks = []
    titles: TitleSettings | Literal[False] = False

    @property
    def has_knowledge(self) -> bool:
        return bool(self.documents or self.rules or self.skills or self.memory)

    @model_validator(mode="after")
    def _schedules_can_fire(self) -> Self:
        check_schedules(self.schedules, self)
        return self

    @field_validator("index", mode="before")
    @classmethod
    def _may_be_a_path(cls, index: object) -> object:
        return os.fspath(index) if isinstance(index, os.PathLike) else index

    def _skills_with(self, plugins: Sequence[Plugin]) -> SkillsSettings | None:
        """The setting `skills`, with the folders that these plugins bring."""
        brought = [SkillSource(path=Path(each.skills).absolute()) for each in plugins if each.skills]
        if self.skills:
            return self.skills.model_copy(update={"sources": [*self.skills.sources, *brought]})
        return SkillsSettings(sources=brought) if brought else None

    def _beside(self, directory: Path) -> Self:
        if not self.has_knowledge:
            return self
        return self.model_copy(update={"index": index_address(self.index, self.session_store, directory)})


_Dict = Mapping[str, object]
_Sources = _Dict | Sequence[object] | Path


class Arguments(TypedDict, total=False):
    """`Settings` as type checkers see them, with the shorthands."""

    name: str
    description: str
    version: str
    provider: ProviderSettings | Provider | _Dict | str
    prompt: PromptSettings | _Dict
    tools: ToolRegistry
    auth: AuthSettings | Authenticator | _Dict
    session_store: SessionStore | str
    broker: Broker | str
    transport: TransportSettings | _Dict
    orchestrator: OrchestratorSettings | _Dict
    on_connect: Callback[ConnectionEvent, object]
    on_disconnect: Callback[ConnectionEvent, object]
    plugins: Sequence[Plugin | _Dict | Callable[..., object]]
    redact: RedactSettings | _Dict
    mask: _Dict
    agents: Mapping[str, AgentSettings | _Dict]
    state: object
    lifespan: Callable[[], AbstractAsyncContextManager[object]]
    log_error_text: bool
    toolkit: ToolkitSettings | _Dict
    telemetry: TelemetrySettings | _Dict
    mcp: McpSettings | _Dict
    guardrails: GuardrailSettings | _Dict
    memory: MemorySettings | _Dict | bool
    embedding: EmbeddingSettings | _Dict | str
    index: str | Path
    attachments: AttachmentSettings | _Dict
    documents: DocumentsSettings | _Sources | bool
    rules: RulesSettings | _Sources
    skills: SkillsSettings | _Sources
    schedules: Sequence[ScheduleSettings | _Dict]
    scheduling: SchedulingSettings | _Dict
    staff: StaffSettings | _Dict | bool
    webhooks: Sequence[WebhookSettings | _Dict]
    titles: TitleSettings | _Dict | bool


def parse_settings(values: Mapping[str, object]) -> Settings:
    """Raises ConfigError, which names the key and the cause. A key set to None takes its default."""
    return parse_section(Settings, values, "")


def load_config(path: str | os.PathLike[str]) -> Settings:
    """Raises ConfigError, which names the file, key and cause. Runs the code that the file imports."""
    from hal_engine.config.file import load_file  # Only a config file needs the YAML parser.

    return load_file(Settings, path)
