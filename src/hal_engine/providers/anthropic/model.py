"""What a model takes, which differs between Claude's generations and is known from its name."""

from dataclasses import dataclass
from typing import Self

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.text import JsonObject
from hal_engine.providers.claude import Claude, thinking_budget
from hal_engine.providers.wrappers import reply_tokens


@dataclass(frozen=True, slots=True)
class Model:
    max_tokens: int
    thinking: JsonObject | None
    effort: str | None
    has_budget: bool
    """It thinks through the whole of a turn or not at all."""
    binds_thinking: bool
    """It refuses a thinking block once anything before that block has changed."""

    @classmethod
    def of(cls, settings: ProviderSettings) -> Self:
        """Raises ConfigError for a setting that the model is known to refuse."""
        settings.refuse("temperature", "top_p", "top_k", "seed", because="Anthropic's API does not take it")
        if not all(text.strip() for text in settings.stop):
            raise ConfigError("provider.stop cannot hold a blank text, which Anthropic's API refuses.")
        named = Claude.named(settings.model)
        claude = named or Claude()
        family, version = claude.family, claude.version
        always_thinks = family in ("fable", "mythos")
        is_strict = version >= ((5, 1) if always_thinks else (5, 5))
        max_tokens = reply_tokens(settings.context_window, settings.max_tokens)
        level, has_budget = settings.thinking, version < (4, 6)
        thinking: JsonObject | None = None
        effort = None
        if level == "off":
            if (family, version) == ("sonnet", (5, 5)):
                thinking = {"type": "between_tools"}
            elif always_thinks or (is_strict and family != "haiku"):
                settings.refuse("thinking", because=f"{settings.model} cannot turn it off")
            else:
                thinking = {"type": "disabled"}
        elif level and has_budget:
            thinking = {"type": "enabled", "budget_tokens": thinking_budget(level, max_tokens)}
        elif level:
            thinking, effort = {"type": "adaptive", "display": "summarized"}, level
        if settings.tool_choice not in (None, "auto", "none"):
            if is_strict and family != "haiku":
                settings.refuse("tool_choice", because=f"{settings.model} cannot be forced to call a tool")
            if has_budget and level not in (None, "off"):
                settings.refuse("tool_choice", because=f"{settings.model} cannot be forced while it thinks")
        return cls(max_tokens, thinking, effort, has_budget, binds_thinking=is_strict or not named)
