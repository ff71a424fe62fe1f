"""`create_hal_engine()`: the one place that picks implementations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, cast

from hal_engine.brokers import is_redis, open_broker
from hal_engine.config import settings as s
from hal_engine.config.guardrails import GuardrailSettings
from hal_engine.config.knowledge import EmbeddingSettings
from hal_engine.config.mcp import McpSettings
from hal_engine.config.memory import MemorySettings
from hal_engine.config.parse import parse_settings
from hal_engine.config.provider import ProviderSettings
from hal_engine.config.redact import RedactSettings
from hal_engine.config.schedules import ScheduleSettings, SchedulingSettings
from hal_engine.config.sources import DocumentsSettings, RulesSettings, SkillsSettings
from hal_engine.config.telemetry import TelemetrySettings
from hal_engine.config.toolkit import ToolkitSettings
from hal_engine.core.broker import Broker
from hal_engine.core.errors import ConfigError
from hal_engine.core.hooks import Callback, ConnectionEvent
from hal_engine.core.provider import Provider
from hal_engine.core.redaction import Redactor
from hal_engine.core.steps import Limits
from hal_engine.core.store import SessionStore
from hal_engine.engine import Engine, Resource
from hal_engine.extras import needs
from hal_engine.orchestrator.agent import Agent
from hal_engine.orchestrator.budget import DailyBudget
from hal_engine.orchestrator.kinds import FACT, SCRATCH
from hal_engine.orchestrator.log import from_store
from hal_engine.orchestrator.orchestrator import Orchestrator
from hal_engine.orchestrator.run import Runtime
from hal_engine.plugins.delegate import delegate_plugin
from hal_engine.plugins.guardrails import guardrails_plugin
from hal_engine.plugins.toolkit import toolkit_plugins
from hal_engine.providers import build_provider, smallest_room
from hal_engine.providers.redacted import Redacted
from hal_engine.providers.routes import Routed
from hal_engine.stores import open_store
from hal_engine.tools.plugin import Plugin
from hal_engine.tools.registry import ToolRegistry

if TYPE_CHECKING:
    from hal_engine.plugins.knowledge.facts import Facts
    from hal_engine.plugins.knowledge.retriever import Retriever
    from hal_engine.plugins.telemetry.metrics import Metrics
    from hal_engine.plugins.telemetry.traces import Traces

_Dict = Mapping[str, object]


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


def create_hal_engine(**arguments: Unpack[Arguments]) -> Engine:
    """Compose an engine. Does no I/O. Raises ConfigError for a bad setting."""
    return build_engine(parse_settings(arguments))


def build_engine(settings: s.Settings) -> Engine:
    store = open_store(url) if isinstance(url := settings.session_store, str) else url
    broker = _broker(settings)
    plugins = [*settings.plugins, *toolkit_plugins(settings.toolkit)]
    facts = None
    if settings.has_knowledge:
        from hal_engine.plugins.knowledge import knowledge_plugins, new_retriever

        retriever = new_retriever(settings)
        facts, remembering = _memory(settings, store, retriever, lambda: agents[""].provider)
        plugins += [*knowledge_plugins(settings, retriever), *remembering]
    traces, metrics = _traces(settings), _metrics(settings)
    plugins = [*(each.plugin for each in (traces, metrics) if each), *plugins]
    redactor = Redactor(**dict(settings.redact)) if settings.redact else None
    registry = settings.tools or ToolRegistry()
    if settings.mcp.servers:
        plugins.append(_mcp(settings.mcp, [registry, *(plugin.tools for plugin in plugins if plugin.tools)]))
    if settings.guardrails:
        plugins.append(
            guardrails_plugin(
                settings.guardrails,
                lambda: {n: t for each in agents.values() for n, t in each.tools().items()},
                settings.mcp,
            )
        )
    if settings.agents:
        plugins.append(delegate_plugin({name: each.description for name, each in settings.agents.items()}))

    def model_of(source: ProviderSettings | Provider) -> Provider:
        model = _traced(source, traces) if traces else build_provider(source)
        return Redacted(model, redactor) if redactor else model

    models = {"": model_of(settings.provider)}
    models |= {name: model_of(each.provider) for name, each in settings.agents.items() if each.provider}
    agents = {
        name: _agent(settings, own, models.get(name, models[""]), registry, plugins)
        for name, own in {"": s.AgentSettings(), **settings.agents}.items()
    }

    daily = settings.orchestrator.budget.tokens_per_user_per_day
    budget = DailyBudget(store, daily) if daily else None
    runtime = Runtime(
        agents,
        settings.orchestrator,
        _limits(settings.orchestrator, agents),
        budget,
        settings.state,
        redactor,
    )
    if metrics:
        hooks = metrics.counting_recoveries(runtime.settings.hooks)
        runtime.settings = runtime.settings.model_copy(update={"hooks": hooks})

    resources: list[Resource] = [partial(aclosing, cast(Any, model)) for model in models.values()]
    resources += [partial(_opened, each) for each in (store, broker)]
    distinct = {id(plugin): plugin for each in agents.values() for plugin in each.plugins}
    resources += [plugin.lifespan for plugin in distinct.values() if plugin.lifespan]
    engine = Engine(settings, Orchestrator(store, runtime, broker), resources, facts)
    if metrics and settings.telemetry.metrics and settings.auth:
        from hal_engine.transport.metrics import serve_metrics

        serve_metrics(engine.app, settings.transport.base_path, metrics, settings.telemetry.metrics.token)
    return engine


def _agent(
    settings: s.Settings,
    own: s.AgentSettings,
    model: Provider,
    registry: ToolRegistry,
    shared: Sequence[Plugin],
) -> Agent:
    plugins = [*shared, *own.plugins]
    for plugin in reversed(plugins):
        model = plugin.wrap_model(model) if plugin.wrap_model else model
    source = own.provider or settings.provider
    routes = frozenset(
        r.name for r in (source.routes if isinstance(source, ProviderSettings) else ()) if r.name
    )
    allow_lists = () if own.allow is None else (own.allow,)
    agent = Agent(
        own.prompt or settings.prompt, model, registry, plugins, routes, own.description, allow_lists
    )
    agent.tools()  # Names that clash fail here.
    return agent


def _memory(
    settings: s.Settings, store: SessionStore, retriever: "Retriever", model: Callable[[], Provider]
) -> "tuple[Facts | None, list[Plugin]]":
    if not settings.memory:
        return None, []
    from hal_engine.plugins.knowledge.facts import FactLogs, Facts
    from hal_engine.plugins.knowledge.memory import memory_plugins

    async def is_lasting(session_id: str) -> bool:
        page = await from_store(store.read(session_id, 0, 0))
        return page is not None and page.head.kind != SCRATCH

    wanted = settings.memory.facts
    facts = Facts(wanted, FactLogs(store, FACT, from_store), retriever) if wanted else None
    return facts, memory_plugins(settings, facts, model, smallest_room(settings.provider), is_lasting)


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


def _traced(source: ProviderSettings | Provider, traces: "Traces") -> Provider:
    if not isinstance(source, ProviderSettings) or not source.routes:
        return traces.model(source, build_provider)
    default = _traced(source.model_copy(update={"routes": []}), traces)
    return Routed(default, [(route, _traced(route.provider, traces)) for route in source.routes])


def _metrics(settings: s.Settings) -> "Metrics | None":
    if not (wanted := settings.telemetry.metrics):
        return None
    if settings.auth and any(each.token == wanted.token for each in settings.auth.tokens):
        raise ConfigError("telemetry.metrics.token is also a user's, in auth.tokens. Give it one of its own.")
    with needs("metrics", "telemetry.metrics"):
        from hal_engine.plugins.telemetry.metrics import Metrics

    return Metrics()


def _mcp(settings: McpSettings, others: Sequence[ToolRegistry]) -> Plugin:
    with needs("mcp", "mcp.servers"):
        from hal_engine.plugins.mcp import mcp_plugin
    return mcp_plugin(settings, others)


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
