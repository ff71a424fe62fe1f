"""A chat server whose conversations survive reloads, deploys and crashes."""

from importlib import import_module
from typing import TYPE_CHECKING

from hal_engine.core.broker import Broker
from hal_engine.core.errors import ConfigError, HalError, ProviderError
from hal_engine.core.hooks import (
    ConnectionEvent,
    ContextEvent,
    ErrorEvent,
    FallbackEvent,
    Hooks,
    InputEvent,
    PromptEvent,
    RecoveryEvent,
    ResponseEvent,
    ToolCallEvent,
    ToolResultEvent,
    TurnEndEvent,
    TurnEvent,
)
from hal_engine.core.messages import (
    AssistantMessage,
    Attachment,
    Echo,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
    ToolOutput,
    Usage,
    UserMessage,
)
from hal_engine.core.prompt import Overlay
from hal_engine.core.provider import Chunk, Finish, Provider, Request, ToolSpec
from hal_engine.core.store import Head, Page, SessionStore
from hal_engine.core.tool import Note, Question, Ruling, ToolContext, ToolResult
from hal_engine.core.user import User

if TYPE_CHECKING:
    from hal_engine.audience import Audience
    from hal_engine.config.auth import AuthSettings
    from hal_engine.config.orchestrator import OrchestratorSettings
    from hal_engine.config.prompt import PromptSettings
    from hal_engine.config.provider import ProviderSettings
    from hal_engine.config.redact import RedactSettings
    from hal_engine.config.settings import AgentSettings
    from hal_engine.config.transport import TransportSettings
    from hal_engine.engine import Engine
    from hal_engine.factory import create_hal_engine
    from hal_engine.host import Host
    from hal_engine.orchestrator.session import Session
    from hal_engine.orchestrator.sessions import SessionInfo
    from hal_engine.orchestrator.storage.plugin_logs import Logs
    from hal_engine.orchestrator.turn import ToolCallResult, Turn, TurnResult
    from hal_engine.plugin import Plugin
    from hal_engine.plugins.guardrails.settings import GuardrailSettings
    from hal_engine.plugins.knowledge.documents.library import Document, Documents
    from hal_engine.plugins.knowledge.settings import DocumentsSettings, RulesSettings, SkillsSettings
    from hal_engine.plugins.mcp.settings import McpSettings
    from hal_engine.plugins.memory.facts import Fact
    from hal_engine.plugins.memory.settings import MemorySettings
    from hal_engine.plugins.quoting import Passage
    from hal_engine.plugins.retrieval.retriever import Retriever
    from hal_engine.plugins.retrieval.settings import EmbeddingSettings
    from hal_engine.plugins.schedules.schedules import Schedule
    from hal_engine.plugins.schedules.settings import ScheduleSettings, SchedulingSettings
    from hal_engine.plugins.schedules.state import ScheduleEvent
    from hal_engine.plugins.telemetry.settings import TelemetrySettings
    from hal_engine.plugins.toolkit.sandbox.settings import Sandbox, SandboxCommand
    from hal_engine.plugins.toolkit.settings import ToolkitSettings
    from hal_engine.providers import MockProvider
    from hal_engine.settings import load_config
    from hal_engine.tools.registry import ToolRegistry
    from hal_engine.transport.auth.tokens import bearer_token
else:
    _LOADED_ON_FIRST_USE = {
        "AgentSettings": "config.settings",
        "Audience": "audience",
        "AuthSettings": "config.auth",
        "Document": "plugins.knowledge.documents.library",
        "Documents": "plugins.knowledge.documents.library",
        "DocumentsSettings": "plugins.knowledge.settings",
        "EmbeddingSettings": "plugins.retrieval.settings",
        "Engine": "engine",
        "Fact": "plugins.memory.facts",
        "GuardrailSettings": "plugins.guardrails.settings",
        "Host": "host",
        "Logs": "orchestrator.storage.plugin_logs",
        "McpSettings": "plugins.mcp.settings",
        "MemorySettings": "plugins.memory.settings",
        "MockProvider": "providers",
        "OrchestratorSettings": "config.orchestrator",
        "Passage": "plugins.quoting",
        "Plugin": "plugin",
        "PromptSettings": "config.prompt",
        "ProviderSettings": "config.provider",
        "RedactSettings": "config.redact",
        "Retriever": "plugins.retrieval.retriever",
        "RulesSettings": "plugins.knowledge.settings",
        "Sandbox": "plugins.toolkit.sandbox.settings",
        "SandboxCommand": "plugins.toolkit.sandbox.settings",
        "Schedule": "plugins.schedules.schedules",
        "ScheduleEvent": "plugins.schedules.state",
        "ScheduleSettings": "plugins.schedules.settings",
        "SchedulingSettings": "plugins.schedules.settings",
        "Session": "orchestrator.session",
        "SessionInfo": "orchestrator.sessions",
        "SkillsSettings": "plugins.knowledge.settings",
        "TelemetrySettings": "plugins.telemetry.settings",
        "ToolCallResult": "orchestrator.turn",
        "ToolRegistry": "tools.registry",
        "ToolkitSettings": "plugins.toolkit.settings",
        "TransportSettings": "config.transport",
        "Turn": "orchestrator.turn",
        "TurnResult": "orchestrator.turn",
        "bearer_token": "transport.auth.tokens",
        "create_hal_engine": "factory",
        "load_config": "settings",
    }
    """All but `core` is slow to import, and a program such as the document converter needs none of it."""

    def __getattr__(name: str) -> object:
        if name not in _LOADED_ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LOADED_ON_FIRST_USE[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "AgentSettings",
    "AssistantMessage",
    "Attachment",
    "Audience",
    "AuthSettings",
    "Broker",
    "Chunk",
    "ConfigError",
    "ConnectionEvent",
    "ContextEvent",
    "Document",
    "Documents",
    "DocumentsSettings",
    "Echo",
    "EmbeddingSettings",
    "Engine",
    "ErrorEvent",
    "Fact",
    "FallbackEvent",
    "Finish",
    "GuardrailSettings",
    "HalError",
    "Head",
    "Hooks",
    "Host",
    "InputEvent",
    "Logs",
    "McpSettings",
    "MemorySettings",
    "MockProvider",
    "Note",
    "OrchestratorSettings",
    "Overlay",
    "Page",
    "Passage",
    "Plugin",
    "PromptEvent",
    "PromptSettings",
    "Provider",
    "ProviderError",
    "ProviderSettings",
    "Question",
    "RecoveryEvent",
    "RedactSettings",
    "Request",
    "ResponseEvent",
    "Retriever",
    "RulesSettings",
    "Ruling",
    "Sandbox",
    "SandboxCommand",
    "Schedule",
    "ScheduleEvent",
    "ScheduleSettings",
    "SchedulingSettings",
    "Session",
    "SessionInfo",
    "SessionStore",
    "SkillsSettings",
    "TelemetrySettings",
    "Text",
    "Thinking",
    "ToolCall",
    "ToolCallEvent",
    "ToolCallResult",
    "ToolContext",
    "ToolMessage",
    "ToolOutput",
    "ToolRegistry",
    "ToolResult",
    "ToolResultEvent",
    "ToolSpec",
    "ToolkitSettings",
    "TransportSettings",
    "Turn",
    "TurnEndEvent",
    "TurnEvent",
    "TurnResult",
    "Usage",
    "User",
    "UserMessage",
    "bearer_token",
    "create_hal_engine",
    "load_config",
]
