"""Puts together the tiers of memory that the settings ask for, to fit each agent's model."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from hal_engine.config.provider import ProviderSettings
from hal_engine.config.settings import DEFAULT_AGENT, Settings
from hal_engine.core.errors import ConfigError
from hal_engine.core.provider import Provider
from hal_engine.plugin import Plugin
from hal_engine.plugins.memory.facts import Facts
from hal_engine.plugins.memory.recall import recall_plugin
from hal_engine.plugins.memory.summary import Summariser, Window, summary_plugin

_SMALLEST_WINDOW = 1_000

_Source = ProviderSettings | Provider


def memory_plugins(
    settings: Settings,
    facts: Facts | None,
    model_of: Callable[[str], Provider],
    room_in: Callable[[_Source], int],
    is_lasting: Callable[[str], Awaitable[bool]],
) -> list[Plugin]:
    """`model_of` takes an agent's name, and `room_in` gives a request's most tokens. Raises ConfigError."""
    context, summary = settings.orchestrator.context, settings.memory and settings.memory.summary
    sources = {name: agent.provider or settings.provider for name, agent in settings.agents.items()}
    sources = {DEFAULT_AGENT: settings.provider, **sources}
    rooms = {
        name: min(room := room_in(source), context.max_tokens or room) for name, source in sources.items()
    }
    _check_rooms(rooms)
    plugins = [recall_plugin(facts, rooms)] if facts else []
    if not summary:
        return plugins
    if summary.route is not None and not _has_route(settings.provider, summary.route):
        raise ConfigError(f"memory.summary.route: provider.routes has no route named {summary.route}.")
    # The rest of the time that a prompt may take is for the other plugins.
    seconds = min(summary.timeout_seconds, settings.orchestrator.tool_timeout_seconds * 2 / 3)
    summarisers = {}
    for name, source in sources.items():
        route = summary.route if _has_route(source, summary.route) else None
        own = summary.model_copy(update={"timeout_seconds": seconds, "route": route})
        window = Window(rooms[name], context.max_messages)
        summarisers[name] = Summariser(own, window, partial(model_of, name), is_lasting)
    return [summary_plugin(summarisers), *plugins]


def _check_rooms(rooms: Mapping[str, int]) -> None:
    for name, room in rooms.items():
        if room < _SMALLEST_WINDOW:
            key = "provider" if name == DEFAULT_AGENT else f"agents.{name}.provider"
            raise ConfigError(
                f"memory needs room for {_SMALLEST_WINDOW} tokens in a request, and there is room for "
                f"{room}. Raise {key}.context_window or orchestrator.context.max_tokens."
            )


def _has_route(source: _Source, name: str | None) -> bool:
    return isinstance(source, ProviderSettings) and any(route.name == name for route in source.routes)
