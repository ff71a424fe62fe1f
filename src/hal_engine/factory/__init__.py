"""`create_hal_engine()`: the one place that picks implementations."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack, cast

from hal_engine.brokers import is_redis, open_broker
from hal_engine.config import settings as s
from hal_engine.config.parse import parse_settings
from hal_engine.config.provider import ProviderSettings
from hal_engine.config.redact import RedactSettings
from hal_engine.core.broker import Broker
from hal_engine.core.hooks import Callback, ConnectionEvent
from hal_engine.core.provider import Provider
from hal_engine.core.redaction import Redactor
from hal_engine.core.steps import Limits
from hal_engine.core.store import SessionStore
from hal_engine.engine import Engine, Resource
from hal_engine.factory.agents import build_agents
from hal_engine.factory.features import Features
from hal_engine.orchestrator.credentials import Credentials
from hal_engine.orchestrator.orchestrator import Orchestrator
from hal_engine.orchestrator.runner.lease import Runtime
from hal_engine.orchestrator.storage.budget import DailyBudget
from hal_engine.orchestrator.storage.log import Storage
from hal_engine.plugin import Plugin
from hal_engine.plugins.guardrails.settings import GuardrailSettings
from hal_engine.plugins.knowledge.settings import DocumentsSettings, RulesSettings, SkillsSettings
from hal_engine.plugins.mcp.settings import McpSettings
from hal_engine.plugins.memory.settings import MemorySettings
from hal_engine.plugins.retrieval.settings import EmbeddingSettings
from hal_engine.plugins.schedules.settings import ScheduleSettings, SchedulingSettings
from hal_engine.plugins.telemetry.settings import TelemetrySettings
from hal_engine.plugins.toolkit.settings import ToolkitSettings
from hal_engine.stores import open_store
from hal_engine.tools.registry import ToolRegistry

_Dict = Mapping[str, object]
_DAY = 86_400


class Arguments(TypedDict, total=False):
    provider: ProviderSettings | Provider | _Dict | str
    prompt: s.PromptSettings | _Dict
    tools: ToolRegistry
    auth: s.AuthSettings | s.Authenticator | _Dict
    session_store: SessionStore | str
    broker: Broker | str
    transport: s.TransportSettings | _Dict
    orchestrator: s.OrchestratorSettings | _Dict
    on_connect: Callback[ConnectionEvent, object]
    on_disconnect: Callback[ConnectionEvent, object]
    plugins: Sequence[Plugin]
    toolkit: ToolkitSettings | _Dict
    mcp: McpSettings | _Dict
    telemetry: TelemetrySettings | _Dict
    guardrails: GuardrailSettings | _Dict
    redact: RedactSettings | _Dict
    memory: MemorySettings | _Dict | bool
    embedding: EmbeddingSettings | _Dict | str
    index: str | Path
    documents: DocumentsSettings | _Dict | Sequence[object] | Path
    rules: RulesSettings | _Dict | Sequence[object] | Path
    skills: SkillsSettings | _Dict | Sequence[object] | Path
    agents: Mapping[str, s.AgentSettings | _Dict]
    schedules: Sequence[ScheduleSettings | _Dict]
    scheduling: SchedulingSettings | _Dict
    state: object
    log_error_text: bool


def create_hal_engine(**arguments: Unpack[Arguments]) -> Engine:
    """Compose an engine. Does no I/O. Raises ConfigError for a bad setting."""
    return build_engine(parse_settings(arguments))


def build_engine(settings: s.Settings) -> Engine:
    store = open_store(url) if isinstance(url := settings.session_store, str) else url
    broker = _broker(settings)
    redactor = Redactor(**dict(settings.redact)) if settings.redact else None
    features = Features(settings, store)
    agents, models = build_agents(settings, features, redactor)
    features.agents = agents

    orchestration = features.with_hooks(settings.orchestrator)
    daily = orchestration.budget.tokens_per_user_per_day
    storage = Storage(store, redactor, orchestration.max_stored_bytes_per_user)
    runtime = Runtime(
        agents=agents,
        settings=orchestration,
        limits=_limits(orchestration, agents),
        budget=DailyBudget(storage.store, daily) if daily else None,
        host_state=settings.state,
        redactor=redactor,
        credentials=Credentials(orchestration.wait_timeout_seconds + _DAY),
        log_error_text=settings.log_error_text,
    )

    plugins = {id(plugin): plugin for agent in agents.values() for plugin in agent.plugins}.values()
    resources: list[Resource] = [
        *(partial(aclosing, cast(Any, model)) for model in models),
        *(partial(_opened, part) for part in (store, broker)),
        *(plugin.lifespan for plugin in plugins if plugin.lifespan),
    ]
    engine = Engine(settings, Orchestrator(storage, runtime, broker), resources, features.facts)
    features.add_routes(engine)
    return engine


def _broker(settings: s.Settings) -> Broker | None:
    named, store = settings.broker, settings.session_store
    if named is None and isinstance(store, str) and is_redis(store):
        named = store
    return open_broker(named) if isinstance(named, str) else named


def _opened(part: object) -> AbstractAsyncContextManager[object]:
    return part if isinstance(part, AbstractAsyncContextManager) else nullcontext()


def _limits(settings: s.OrchestratorSettings, agents: Iterable[str]) -> Limits:
    hooks = settings.hooks
    return Limits(
        max_tool_rounds=settings.max_tool_rounds,
        max_tool_calls=settings.max_tool_calls,
        max_recoveries=settings.max_recoveries if settings.recovery == "resume" else 0,
        max_messages=settings.context.max_messages,
        turn_seconds=settings.turn_timeout_seconds,
        turn_tokens=settings.budget.tokens_per_turn,
        agents=frozenset(agents),
        screens_input=bool(hooks.before_turn or hooks.before_user_input or hooks.after_user_input),
    )
