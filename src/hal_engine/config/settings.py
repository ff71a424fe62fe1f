"""The settings of the kernel. `hal_engine.settings` adds those of the built-in features."""

import inspect
import re
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from pydantic import Field, InstanceOf, field_validator

from hal_engine.audience import AudienceRule
from hal_engine.config.auth import AuthSettings
from hal_engine.config.orchestrator import OrchestratorSettings
from hal_engine.config.prompt import PromptSettings
from hal_engine.config.provider import ProviderSettings
from hal_engine.config.redact import MaskSettings, RedactSettings
from hal_engine.config.section import Section
from hal_engine.config.transport import TransportSettings
from hal_engine.core.broker import Broker
from hal_engine.core.hooks import Callback, ConnectionEvent
from hal_engine.core.provider import Provider
from hal_engine.core.records import DEFAULT_AGENT
from hal_engine.core.store import SessionStore
from hal_engine.plugin import Plugin, PluginSetup
from hal_engine.tools.registry import ToolRegistry


class AgentSettings(Section):
    """A named agent, and what it has in place of the top-level prompt, provider and tools."""

    description: str = ""
    prompt: PromptSettings | None = None
    provider: ProviderSettings | InstanceOf[Provider] | None = None
    plugins: list[InstanceOf[Plugin] | InstanceOf[PluginSetup]] = []
    allow: list[str] | None = None
    audience: AudienceRule | None = None


class KernelSettings(Section):
    """The top-level settings that the engine has without any built-in feature."""

    name: str = ""
    description: str = ""
    version: str = ""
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
    plugins: list[InstanceOf[Plugin] | InstanceOf[PluginSetup]] = []
    redact: RedactSettings | None = None
    mask: MaskSettings | None = None
    agents: dict[str, AgentSettings] = {}
    state: object = None
    lifespan: Callable[[], AbstractAsyncContextManager[object]] | None = None
    log_error_text: bool = False

    @field_validator("name")
    @classmethod
    def _is_a_plain_name(cls, name: str) -> str:
        if not re.fullmatch(r"[\w-]{0,64}", name, re.ASCII):
            raise ValueError("use up to 64 letters, digits, _ and -")
        return name

    @field_validator("lifespan")
    @classmethod
    def _makes_a_context(cls, lifespan: Callable[..., object] | None) -> object:
        if inspect.isasyncgenfunction(lifespan) or inspect.iscoroutinefunction(lifespan):
            raise ValueError("it must yield the state, and needs @contextlib.asynccontextmanager")
        try:
            if lifespan:
                inspect.signature(lifespan).bind()
        except TypeError:
            raise ValueError("it must take no arguments") from None
        return lifespan

    @field_validator("agents")
    @classmethod
    def _have_plain_names(cls, agents: dict[str, AgentSettings]) -> dict[str, AgentSettings]:
        for name in agents:
            if name == DEFAULT_AGENT or not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
                raise ValueError(
                    f"cannot name one {name!r}. Use up to 64 letters, digits, _ and -, and not 'default'"
                )
        return agents
