"""`create_hal_engine()`: the one place that picks implementations."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from functools import partial
from typing import Any, TypedDict, Unpack, cast

from hal_engine.brokers import is_redis, open_broker
from hal_engine.config import settings as s
from hal_engine.config.mcp import McpSettings
from hal_engine.config.parse import parse_settings
from hal_engine.config.provider import ProviderSettings
from hal_engine.core.broker import Broker
from hal_engine.core.hooks import Callback, ConnectionEvent
from hal_engine.core.provider import Provider
from hal_engine.core.steps import Limits
from hal_engine.core.store import SessionStore
from hal_engine.engine import Engine, Resource
from hal_engine.extras import needs
from hal_engine.orchestrator.agent import Agent
from hal_engine.orchestrator.budget import DailyBudget
from hal_engine.orchestrator.orchestrator import Orchestrator
from hal_engine.orchestrator.run import Runtime
from hal_engine.plugins.ask_user import ask_user_plugin
from hal_engine.providers import build_provider
from hal_engine.stores import open_store
from hal_engine.tools.plugin import Plugin
from hal_engine.tools.registry import ToolRegistry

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
    toolkit: s.ToolkitSettings | _Dict
    mcp: McpSettings | _Dict
    state: object


def create_hal_engine(**arguments: Unpack[Arguments]) -> Engine:
    """Compose an engine. Does no I/O. Raises ConfigError for a bad setting."""
    return build_engine(parse_settings(arguments))


def build_engine(settings: s.Settings) -> Engine:
    store = open_store(url) if isinstance(url := settings.session_store, str) else url
    broker = _broker(settings)
    plugins = [*settings.plugins, *([ask_user_plugin()] if "ask_user" in settings.toolkit.allow else [])]
    model = provider = build_provider(settings.provider)
    for plugin in reversed(plugins):
        provider = plugin.wrap_model(provider) if plugin.wrap_model else provider
    routes = settings.provider.routes if isinstance(settings.provider, ProviderSettings) else []
    registry = settings.tools or ToolRegistry()
    if settings.mcp.servers:
        plugins.append(_mcp(settings.mcp, [registry, *(plugin.tools for plugin in plugins if plugin.tools)]))
    agent = Agent(
        settings.prompt, provider, registry, plugins, frozenset(route.name for route in routes if route.name)
    )
    agent.tools()

    daily = settings.orchestrator.budget.tokens_per_user_per_day
    budget = DailyBudget(store, daily) if daily else None
    runtime = Runtime(agent, settings.orchestrator, _limits(settings.orchestrator), budget, settings.state)

    resources: list[Resource] = [lambda: aclosing(cast(Any, model))]
    resources += [partial(_opened, each) for each in (store, broker)]
    resources += [plugin.lifespan for plugin in plugins if plugin.lifespan]
    return Engine(settings, Orchestrator(store, runtime, broker), resources)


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


def _limits(settings: s.OrchestratorSettings) -> Limits:
    hooks = settings.hooks
    return Limits(
        max_tool_rounds=settings.max_tool_rounds,
        max_tool_calls=settings.max_tool_calls,
        max_recoveries=settings.max_recoveries if settings.recovery == "resume" else 0,
        max_messages=settings.context.max_messages,
        turn_seconds=settings.turn_timeout_seconds,
        turn_tokens=settings.budget.tokens_per_turn,
        screens_input=bool(hooks.before_turn or hooks.before_user_input or hooks.after_user_input),
    )
