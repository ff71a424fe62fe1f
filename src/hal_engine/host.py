"""What the engine offers a plugin's set-up function."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol, TypeVar, cast

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.provider import Provider
from hal_engine.core.records import DEFAULT_AGENT
from hal_engine.core.redaction import Redactor
from hal_engine.core.user import User
from hal_engine.orchestrator.credentials import Caller
from hal_engine.orchestrator.session import Session
from hal_engine.orchestrator.sessions import Metadata, Sessions
from hal_engine.orchestrator.storage.log import Storage
from hal_engine.orchestrator.storage.plugin_logs import Logs
from hal_engine.plugin import Plugin
from hal_engine.providers import BuildEach, build_provider, check_prices
from hal_engine.providers.wrappers.cache import Cached
from hal_engine.providers.wrappers.masked import Masked
from hal_engine.providers.wrappers.redacted import Redacted
from hal_engine.settings import Settings
from hal_engine.transport.http.request import Admitted
from hal_engine.transport.service import Service

T = TypeVar("T")
ModelSource = ProviderSettings | Provider


class CounterSeries(Protocol):
    def __call__(self, name: str, meaning: str, **labels: str) -> Callable[[], None]:
        """Make sure that a metric has the series with these labels. Return the function that adds one."""


Probe = Callable[[User, float], Awaitable[str]]
"""Tries a connection for a user, within some seconds, and says what it found or raises ConfigError."""


class Kernel:
    """The private parts of the engine, for the built-in plugins. Any of this may change between releases."""

    def __init__(self, settings: Settings, storage: Storage, sessions: Sessions, service: Service) -> None:
        self.settings, self.storage, self.sessions, self.service = settings, storage, sessions, service
        self.agents = sessions.runtime.agents
        """Empty until every plugin has been set up."""
        self.plugins: list[Plugin] = []
        """The plugins that have been set up so far, those of single agents included."""
        self.logs: dict[str, Logs] = {}
        self.shared: dict[Callable[[Host], object], object] = {}
        self.build_each_model: BuildEach | None = None
        """Builds each route's model. `Plugin.wrap_model` is above the routes, and cannot tell them apart."""
        self.response_caches: list[Cached] = []
        """The caches of all the models that have been built."""
        self.compact_store: Callable[[], Awaitable[None]] | None = None
        """Removes what deleted logs leave in the store's files, if the store can do that."""
        self.required_scopes: Mapping[str, Sequence[str]] = {}
        """Becomes each agent's `required_scopes`."""
        self.probes: dict[str, Probe] = {}
        """The plugins' connections that `hal check --connect` tries, by name."""
        self.has_approvers = False
        """Whether anyone can decide on a call that needs an approver."""
        self.counter: CounterSeries = lambda name, meaning, **labels: lambda: None
        """Counts nothing unless metrics are on."""

    def build_model(self, source: ModelSource) -> Provider:
        """A model from which secrets are kept, and whose cost can be counted if a budget needs that."""
        if self.settings.orchestrator.budget.counts_cost:
            check_prices(source)
        model = build_provider(source, self.build_each_model, self.response_caches)
        if self.settings.mask:
            model = Masked(model, Redactor(**dict(self.settings.mask)))
        if redactor := self.storage.redactor:
            model = Redacted(model, redactor, is_wrapped=any(plugin.wrap_model for plugin in self.plugins))
        return model

    def resources(self) -> list[AbstractAsyncContextManager[object]]:
        """The shared objects that must be open while the engine runs."""
        return [each for each in self.shared.values() if isinstance(each, AbstractAsyncContextManager)]


class Host:
    """Keep it for the plugin's routes, hooks and timers.

    While the set-up function runs, only `logs` is ready.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    async def current_user(self, request: Admitted) -> User:
        """For `Depends()` in the plugin's routes."""
        return request.user

    async def create_session(self, user: User, *, metadata: Metadata | None = None) -> Session:
        return (await self.kernel.sessions.create(Caller(user), metadata))[0]

    async def session_for(self, user: User, key: str, *, metadata: Metadata | None = None) -> Session:
        """The user's chat for a key of your own, such as a Slack thread. It is made on first use."""
        return await self.kernel.sessions.for_key(Caller(user), key, metadata)

    async def get_session(self, user: User, session_id: str) -> Session:
        """Raises HalError if there is no such session, or if it is someone else's."""
        return await self.kernel.sessions.get(Caller(user), session_id)

    def logs(self, kind: str) -> Logs:
        """The plugin's own logs of one kind, such as `reminder`."""
        return self.kernel.logs.setdefault(kind, Logs(self.kernel.storage, kind))

    def model(self, agent: str = DEFAULT_AGENT) -> Provider:
        """An agent's model, with its retries, fallbacks and wrappers."""
        if agent not in self.kernel.agents:
            known = ", ".join(self.kernel.agents) or "none yet, since the plugins are still being set up"
            raise ConfigError(f"There is no agent {agent}. The agents are: {known}.")
        return self.kernel.agents[agent].provider

    def redact(self, text: str) -> str:
        """Puts placeholders in place of secrets. For a text of many pages, call it in a thread."""
        redactor = self.kernel.storage.redactor
        return redactor.hide_long(text) if redactor else text

    def now(self) -> float:
        """The engine's clock, in Unix seconds."""
        return self.kernel.storage.now()


def shared(host: Host, make: Callable[[Host], T]) -> T:
    """The engine's one object of this maker, for built-in plugins that work on the same thing.

    If it is an async context manager, it is entered before any plugin's lifespan.
    """
    if make not in host.kernel.shared:
        host.kernel.shared[make] = make(host)
    return cast(T, host.kernel.shared[make])
