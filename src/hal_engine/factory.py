"""`create_hal_engine()`: the one place that picks implementations and sets the plugins up."""

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Unpack

from hal_engine.brokers import is_redis, open_broker
from hal_engine.config.provider import ProviderSettings
from hal_engine.config.settings import AgentSettings
from hal_engine.core.broker import Broker
from hal_engine.core.errors import ConfigError
from hal_engine.core.provider import Provider
from hal_engine.core.records import DEFAULT_AGENT
from hal_engine.core.redaction import Redactor
from hal_engine.core.steps import Limits
from hal_engine.core.window import trimmer
from hal_engine.engine import Engine, Resource
from hal_engine.host import Host, Kernel, ModelSource
from hal_engine.orchestrator.agent import Agent
from hal_engine.orchestrator.credentials import Credentials
from hal_engine.orchestrator.delegate_tool import delegate_plugin
from hal_engine.orchestrator.hooks import join_hooks
from hal_engine.orchestrator.orchestrator import Orchestrator
from hal_engine.orchestrator.runtime import Runtime
from hal_engine.orchestrator.sessions import Sessions
from hal_engine.orchestrator.storage.budget import Budget
from hal_engine.orchestrator.storage.log import Storage, system_clock
from hal_engine.orchestrator.storage.permissions import Permissions
from hal_engine.plugin import Plugin, PluginSetup
from hal_engine.providers.wrappers.closing import Borrowed, close
from hal_engine.settings import ALWAYS_ON, FEATURES, Arguments, Settings, parse_settings
from hal_engine.stores import SqliteStore, open_store
from hal_engine.stores.named import part_of
from hal_engine.stores.sqlite.compaction import compact
from hal_engine.tools.registry import ToolRegistry
from hal_engine.transport.service import Service

_DAY = 86_400


def create_hal_engine(**arguments: Unpack[Arguments]) -> Engine:
    """Compose an engine. Does no I/O. Raises ConfigError for a bad setting."""
    return build_engine(parse_settings(arguments))


def build_engine(settings: Settings, clock: Callable[[], float] = system_clock) -> Engine:
    given = settings.session_store
    database = open_store(given) if isinstance(given, str) else given
    store = part_of(database, settings.name)
    broker = broker_for(settings)
    redactor = Redactor(**dict(settings.redact)) if settings.redact else None
    storage = Storage(store, redactor, settings.orchestrator.max_stored_bytes_per_user, clock)
    orchestrator = Orchestrator(storage, _runtime(settings, storage), broker)
    sessions = Sessions(orchestrator)
    host = Host(Kernel(settings, storage, sessions, Service(settings, sessions)))
    if isinstance(database, SqliteStore):
        host.kernel.compact_store = partial(compact, database.path)

    models = _Models(host.kernel)
    for name, plugins in _set_up_plugins(settings, host).items():
        own = settings.agents.get(name, AgentSettings())
        orchestrator.runtime.add_agent(name, _agent(host.kernel, own, plugins, models))

    resources: list[Resource] = [
        models.closing,
        *(partial(opened, part) for part in (store, broker, *host.kernel.resources())),
        partial(_host_lifespan, settings, orchestrator.runtime),
        *(plugin.lifespan for plugin in host.kernel.plugins if plugin.lifespan),
    ]
    return Engine(host, orchestrator, resources)


def _set_up_plugins(settings: Settings, host: Host) -> dict[str, list[Plugin]]:
    """Each agent's plugins, outermost first: those that all agents have, and then its own."""
    common: list[Plugin] = []
    own: dict[str, list[Plugin]] = {DEFAULT_AGENT: []}
    for key, module in FEATURES.items():
        value = settings._skills_with(common) if key == "skills" else getattr(settings, key)
        if module is None:
            common += _set_up(settings.plugins, host)
            own |= {name: _set_up(agent.plugins, host) for name, agent in settings.agents.items()}
            if any(plugin.skills for plugins in own.values() for plugin in plugins):
                raise ConfigError(
                    "A plugin's skills are for every agent, so list it in the top-level plugins."
                )
        elif key in ALWAYS_ON or value != Settings.model_fields[key].default:
            common += _set_up([PluginSetup(import_module(f"hal_engine.plugins.{module}").setup, value)], host)
    if settings.agents:
        common += _set_up([delegate_plugin(settings.agents)], host)
    return {name: [*common, *plugins] for name, plugins in own.items()}


def _set_up(entries: Iterable[Plugin | PluginSetup], host: Host) -> list[Plugin]:
    plugins: list[Plugin] = []
    for entry in entries:
        if isinstance(entry, Plugin):
            plugins.append(entry)
            continue
        made = entry.function(host) if entry.settings is None else entry.function(entry.settings, host)
        made = [made] if isinstance(made, Plugin) else made
        if not isinstance(made, list | tuple) or not all(isinstance(each, Plugin) for each in made):
            name = getattr(entry.function, "__module__", "a plugin")
            raise ConfigError(f"The set-up function of {name} must return a Plugin, or a list of them.")
        plugins += made
    # Several agents may have been given the same plugin object.
    host.kernel.plugins += [p for p in plugins if not any(p is known for known in host.kernel.plugins)]
    return plugins


def _agent(kernel: Kernel, own: AgentSettings, plugins: Sequence[Plugin], models: "_Models") -> Agent:
    settings = kernel.settings
    source = own.provider or settings.provider
    routes = source.routes if isinstance(source, ProviderSettings) else []
    keeps_prefix = isinstance(source, ProviderSettings) and source.keeps_prefix
    max_tokens = settings.orchestrator.context.max_tokens
    agent = Agent(
        prompt=own.prompt or settings.prompt,
        provider=models.wrapped(source, plugins),
        registry=settings.tools or ToolRegistry(),
        plugins=plugins,
        hooks=join_hooks(
            [settings.orchestrator.hooks, *(plugin.hooks for plugin in plugins if plugin.hooks)]
        ),
        routes={route.name: route.audience for route in routes if route.name},
        description=own.description,
        allow_lists=() if own.allow is None else (own.allow,),
        audience=own.audience,
        required_scopes=kernel.required_scopes,
        keeps_prefix=keeps_prefix,
        trim=trimmer(max_tokens, in_steps=keeps_prefix) if max_tokens else None,
    )
    for tool in agent.tools().values():  # Names that clash fail here too.
        if tool.approver and not kernel.has_approvers:
            raise ConfigError(
                f"Tool {tool.spec.name} has an approver, which needs the setting staff: {{scope: staff}}."
            )
    return agent


class _Models:
    """Builds each model and each wrapper once, however many agents share it, and closes each once."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._built: dict[tuple[int, ...], Provider] = {}
        """By the identities of a model's source and of the plugins that wrap it, from the inside out."""

    def wrapped(self, source: ModelSource, plugins: Sequence[Plugin]) -> Provider:
        key: tuple[int, ...] = (id(source),)
        if key not in self._built:
            self._built[key] = self._kernel.build_model(source)
        for plugin in reversed(plugins):
            if plugin.wrap_model:
                inner, key = self._built[key], (*key, id(plugin))
                if key not in self._built:
                    self._built[key] = plugin.wrap_model(Borrowed(inner))
        return self._built[key]

    @asynccontextmanager
    async def closing(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await close(*{id(model): model for model in self._built.values()}.values())


def _runtime(settings: Settings, storage: Storage) -> Runtime:
    turns = settings.orchestrator
    guests = settings.auth and settings.auth.guests
    is_hal_1 = settings.transport.compatibility == "hal-1"
    turn_tokens = turns.budget.tokens_per_turn
    return Runtime(
        agents={},
        settings=turns,
        limits=Limits(
            max_tool_rounds=turns.max_tool_rounds,
            max_tool_calls=turns.max_tool_calls,
            max_recoveries=turns.max_recoveries if turns.recovery == "resume" else 0,
            max_messages=turns.context.max_messages,
            turn_seconds=turns.turn_timeout_seconds,
            turn_tokens=None if callable(turn_tokens) else turn_tokens,
            screens_input=False,
        ),
        budget=Budget.of(
            storage, dict(turns.budget) | {"guests.tokens_per_day": guests and guests.tokens_per_day}
        ),
        guests_may_attach=bool(guests and guests.attachments),
        stores_rewritten_input=is_hal_1
        if turns.store_rewritten_input is None
        else turns.store_rewritten_input,
        host_state=settings.state,
        redactor=storage.redactor,
        credentials=Credentials(turns.wait_timeout_seconds + _DAY),
        permissions=Permissions(storage),
        log_error_text=settings.log_error_text,
    )


@asynccontextmanager
async def _host_lifespan(settings: Settings, runtime: Runtime) -> AsyncIterator[None]:
    """Enters the `lifespan` setting. While it is open, what it yielded takes the place of `state`."""
    async with settings.lifespan() if settings.lifespan else nullcontext() as state:
        runtime.host_state = settings.state if state is None else state
        try:
            yield
        finally:
            runtime.host_state = settings.state


def broker_for(settings: Settings) -> Broker | None:
    named, store = settings.broker, settings.session_store
    if named is None and isinstance(store, str) and is_redis(store):
        named = store
    return open_broker(named) if isinstance(named, str) else named


def opened(part: object) -> AbstractAsyncContextManager[object]:
    return part if isinstance(part, AbstractAsyncContextManager) else nullcontext()
