"""Turns the optional settings into plugins. What is not asked for is not even imported."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from hal_engine.config import settings as s
from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.provider import Provider
from hal_engine.core.store import SessionStore
from hal_engine.engine import Engine
from hal_engine.extras import needs
from hal_engine.orchestrator.agent import Agent
from hal_engine.orchestrator.delegate_tool import delegate_plugin
from hal_engine.orchestrator.storage.guarded_store import from_store
from hal_engine.orchestrator.storage.kinds import FACT, SCRATCH
from hal_engine.plugin import Plugin
from hal_engine.plugins.guardrails.plugin import guardrails_plugin
from hal_engine.plugins.toolkit.plugin import toolkit_plugins
from hal_engine.providers import build_provider, smallest_room
from hal_engine.providers.wrappers.routes import Routed
from hal_engine.tools.registry import Tool, ToolRegistry

if TYPE_CHECKING:
    from hal_engine.plugins.memory.facts import Facts
    from hal_engine.plugins.telemetry.metrics import Metrics
    from hal_engine.plugins.telemetry.traces import Traces


class Features:
    def __init__(self, settings: s.Settings, store: SessionStore) -> None:
        self._settings, self._store = settings, store
        self.agents: Mapping[str, Agent] = {}
        """Set once they are built from these plugins, some of which need them when the engine runs."""
        self._traces, self._metrics = _traces(settings), _metrics(settings)
        self.registry = settings.tools or ToolRegistry()
        self.facts: Facts | None = None
        self.plugins = [each.plugin for each in (self._traces, self._metrics) if each]
        """Those of every agent, outermost first."""
        self.plugins += [*settings.plugins, *toolkit_plugins(settings.toolkit)]
        if settings.has_knowledge:
            self.plugins += self._knowledge()
        if settings.mcp.servers:
            self.plugins.append(self._mcp())
        if settings.agents:
            self.plugins.append(delegate_plugin({name: a.description for name, a in settings.agents.items()}))
        if settings.guardrails:  # Last, since it checks its rules against the tools that the others bring.
            self.plugins.append(guardrails_plugin(settings.guardrails, self._all_tools, settings.mcp))

    def provider(self, source: ProviderSettings | Provider) -> Provider:
        """Spans go below the routes, where the model that answers is known."""
        if not self._traces:
            return build_provider(source)
        if not isinstance(source, ProviderSettings) or not source.routes:
            return self._traces.model(source, build_provider)
        default = self.provider(source.model_copy(update={"routes": []}))
        return Routed(default, [(route, self.provider(route.provider)) for route in source.routes])

    def with_hooks(self, settings: s.OrchestratorSettings) -> s.OrchestratorSettings:
        if not self._metrics:
            return settings
        return settings.model_copy(update={"hooks": self._metrics.counting_recoveries(settings.hooks)})

    def add_routes(self, engine: Engine) -> None:
        settings = self._settings
        if self._metrics and settings.telemetry.metrics and settings.auth:
            from hal_engine.plugins.telemetry.routes import serve_metrics

            serve_metrics(
                engine.app, settings.transport.base_path, self._metrics, settings.telemetry.metrics.token
            )

    def _knowledge(self) -> list[Plugin]:
        from hal_engine.plugins.knowledge.plugin import knowledge_plugins, new_retriever

        settings, retriever = self._settings, new_retriever(self._settings)
        plugins = knowledge_plugins(settings, retriever)
        if settings.memory:
            from hal_engine.plugins.memory.facts import FactLogs, Facts
            from hal_engine.plugins.memory.plugin import memory_plugins

            if wanted := settings.memory.facts:
                self.facts = Facts(wanted, FactLogs(self._store, FACT, from_store), retriever)
            plugins += memory_plugins(
                settings,
                self.facts,
                lambda name: self.agents.get(name, self.agents[""]).provider,
                smallest_room,
                self._is_lasting,
            )
        return plugins

    async def _is_lasting(self, session_id: str) -> bool:
        page = await from_store(self._store.read(session_id, 0, 0))
        return page is not None and page.head.kind != SCRATCH

    def _mcp(self) -> Plugin:
        with needs("mcp", "mcp.servers"):
            from hal_engine.plugins.mcp.plugin import mcp_plugin
        plugins = [*self.plugins, *(p for agent in self._settings.agents.values() for p in agent.plugins)]
        return mcp_plugin(self._settings.mcp, [self.registry, *(p.tools for p in plugins if p.tools)])

    def _all_tools(self) -> dict[str, Tool]:
        return {name: tool for agent in self.agents.values() for name, tool in agent.tools().items()}


def _traces(settings: s.Settings) -> "Traces | None":
    if not settings.telemetry.traces:
        return None
    if settings.telemetry.traces.content and settings.redact:
        raise ConfigError(
            "telemetry.traces.content cannot be used with redact, because spans see replies and "
            "results before they are redacted. Remove one of them."
        )
    from hal_engine.plugins.telemetry.traces import Traces

    return Traces(settings.telemetry.traces)


def _metrics(settings: s.Settings) -> "Metrics | None":
    if not (wanted := settings.telemetry.metrics):
        return None
    if settings.auth and any(each.token == wanted.token for each in settings.auth.tokens):
        raise ConfigError("telemetry.metrics.token is also a user's, in auth.tokens. Give it one of its own.")
    with needs("metrics", "telemetry.metrics"):
        from hal_engine.plugins.telemetry.metrics import Metrics

    return Metrics()
