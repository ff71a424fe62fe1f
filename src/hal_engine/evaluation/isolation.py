"""Builds a config's engine so that it answers as in production, but leaves nothing behind."""

from pathlib import Path
from typing import TypeVar

from hal_engine.config.orchestrator import BudgetSettings
from hal_engine.config.provider import ProviderSettings
from hal_engine.plugin import PluginSetup
from hal_engine.settings import Settings

S = TypeVar("S")

_KEPT = (
    *("name", "prompt", "tools", "redact", "state", "lifespan", "log_error_text"),
    *("mcp", "guardrails", "memory", "embedding", "documents", "rules", "skills"),
)
"""The settings that are used as they are. One that this module does not name is left at its default, so a
feature cannot reach production from an evaluation by being forgotten here.
"""


def isolated(settings: Settings, stand_in: PluginSetup, scratch: Path) -> Settings:
    """The settings with a store in memory, files under `scratch`, and `stand_in` as the outermost plugin."""
    turns, toolkit, staff = settings.orchestrator, settings.toolkit, settings.staff
    if toolkit.allow and not toolkit.shared:
        toolkit = toolkit.model_copy(update={"root": scratch / "workspaces"})
    changed = {
        "provider": uncached(settings.provider),
        "agents": {
            name: agent.model_copy(update={"provider": uncached(agent.provider)})
            for name, agent in settings.agents.items()
        },
        "orchestrator": turns.model_copy(
            update={
                # A daily or monthly budget would make a case's outcome depend on the cases before it.
                "budget": BudgetSettings(tokens_per_turn=turns.budget.tokens_per_turn),
                "shutdown_grace_seconds": 0,
            }
        ),
        "plugins": [stand_in, *settings.plugins],
        "toolkit": toolkit,
        "index": str(scratch / "index.db"),
        "staff": staff and staff.model_copy(update={"index": None}),
    }
    return Settings().model_copy(update={name: getattr(settings, name) for name in _KEPT} | changed)


def uncached(source: S) -> S:
    """A model without its response caches, which production shares and which would answer every repeat."""
    if not isinstance(source, ProviderSettings):
        return source
    routes = [route.model_copy(update={"provider": uncached(route.provider)}) for route in source.routes]
    fallbacks = [*map(uncached, source.fallbacks)]
    return source.model_copy(update={"cache": False, "fallbacks": fallbacks, "routes": routes})
