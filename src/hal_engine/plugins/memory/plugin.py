"""Sets up the summary and the facts, each sized to fit the context window of each agent's model."""

from collections.abc import Mapping
from functools import partial

from hal_engine.audience import is_in
from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.provider import Provider
from hal_engine.core.records import DEFAULT_AGENT
from hal_engine.core.user import User
from hal_engine.host import Host, shared
from hal_engine.orchestrator.storage.kinds import SCRATCH
from hal_engine.plugin import Plugin
from hal_engine.plugins.memory.facts import Facts
from hal_engine.plugins.memory.recall import recall_plugin
from hal_engine.plugins.memory.settings import MemorySettings
from hal_engine.plugins.memory.summary import Summariser, Window, summary_plugin
from hal_engine.plugins.retrieval.shared import retriever_for
from hal_engine.providers import smallest_room

_SMALLEST_WINDOW = 1_000

_Source = ProviderSettings | Provider


def setup(memory: MemorySettings, host: Host) -> list[Plugin]:
    retriever_for("memory", host)  # Called even for a summary alone, because it checks the prompt settings.
    settings, summary = host.kernel.settings, memory.summary
    context = settings.orchestrator.context

    async def is_persistent(session_id: str) -> bool:
        head = await host.kernel.storage.store.head(session_id)
        return head is not None and head.kind != SCRATCH

    sources = {name: agent.provider or settings.provider for name, agent in settings.agents.items()}
    sources = {DEFAULT_AGENT: settings.provider, **sources}
    window_tokens = {
        name: min(room := smallest_room(source), context.max_tokens or room)
        for name, source in sources.items()
    }
    _check_windows(window_tokens)
    plugins = [recall_plugin(shared(host, Facts), window_tokens)] if memory.facts else []
    if not summary:
        return plugins
    if summary.route is not None and not _has_route(settings.provider, summary.route):
        raise ConfigError(f"memory.summary.route: provider.routes has no route named {summary.route}.")
    # Building a prompt has a time limit, and a third of it is left for the other plugins.
    seconds = min(summary.timeout_seconds, settings.orchestrator.hook_seconds * 2 / 3)
    summarisers = {}
    for name, source in sources.items():
        with_timeout = summary.model_copy(update={"timeout_seconds": seconds})
        route_for = partial(_summary_route, source, summary.route)
        window = Window(window_tokens[name], context.max_messages)
        summarisers[name] = Summariser(
            with_timeout, window, partial(host.model, name), route_for, is_persistent
        )
    return [summary_plugin(summarisers), *plugins]


def _check_windows(window_tokens: Mapping[str, int]) -> None:
    for name, room in window_tokens.items():
        if room < _SMALLEST_WINDOW:
            key = "provider" if name == DEFAULT_AGENT else f"agents.{name}.provider"
            raise ConfigError(
                f"memory needs room for {_SMALLEST_WINDOW} tokens in a request, and there is room for "
                f"{room}. Raise {key}.context_window or orchestrator.context.max_tokens."
            )


async def _summary_route(source: _Source, wanted: str | None, user: User) -> str | None:
    """Return `wanted` if this user's summaries may take that route, or None to route them like any request.

    A route that has only an audience takes all of that audience's requests, so it takes their summaries too.
    """
    if wanted is None or not isinstance(source, ProviderSettings):
        return None
    for route in source.routes:
        has_only_audience = route.name is None and route.needs is None and route.min_tokens is None
        if has_only_audience and await is_in(route.audience, user):
            return None
    for route in source.routes:
        if route.name == wanted and await is_in(route.audience, user):
            return wanted
    return None


def _has_route(source: _Source, name: str | None) -> bool:
    return isinstance(source, ProviderSettings) and any(route.name == name for route in source.routes)
