"""Puts together the tiers of memory that the settings ask for."""

from collections.abc import Awaitable, Callable

from hal_engine.config.provider import ProviderSettings
from hal_engine.config.settings import Settings
from hal_engine.core.errors import ConfigError
from hal_engine.core.provider import Provider
from hal_engine.plugins.knowledge.facts import Facts
from hal_engine.plugins.knowledge.recall import recall_plugin
from hal_engine.plugins.knowledge.summary import Summariser, Window
from hal_engine.tools.plugin import Plugin

_SMALLEST_WINDOW = 1_000


def memory_plugins(
    settings: Settings,
    facts: Facts | None,
    model: Callable[[], Provider],
    model_tokens: int,
    is_lasting: Callable[[str], Awaitable[bool]],
) -> list[Plugin]:
    """`model_tokens` is the size of the largest request that every model takes. Raises ConfigError."""
    context, summary = settings.orchestrator.context, settings.memory and settings.memory.summary
    window = Window(min(model_tokens, context.max_tokens or model_tokens), context.max_messages)
    if settings.prompt.system is not None:
        raise ConfigError("memory adds to the prompt, so it cannot be used with prompt.system. Use identity.")
    if window.tokens < _SMALLEST_WINDOW:
        raise ConfigError(
            f"memory needs room for {_SMALLEST_WINDOW} tokens in a request, and there is room for "
            f"{window.tokens}. Raise provider.context_window or orchestrator.context.max_tokens."
        )
    plugins = [recall_plugin(facts, window.tokens)] if facts else []
    if not summary:
        return plugins
    routes = settings.provider.routes if isinstance(settings.provider, ProviderSettings) else []
    if summary.route is not None and all(route.name != summary.route for route in routes):
        raise ConfigError(f"memory.summary.route: provider.routes has no route named {summary.route}.")
    # The rest of the time that a prompt may take is for the other plugins.
    seconds = min(summary.timeout_seconds, settings.orchestrator.tool_timeout_seconds * 2 / 3)
    summary = summary.model_copy(update={"timeout_seconds": seconds})
    return [Summariser(summary, window, model, is_lasting).plugin, *plugins]
