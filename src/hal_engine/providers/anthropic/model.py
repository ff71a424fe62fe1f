"""Works out from a model's name which fields it accepts, since Claude's generations differ."""

from dataclasses import dataclass
from typing import Self

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.text import JsonObject
from hal_engine.providers.wire.claude import Claude, thinking_budget
from hal_engine.providers.wrappers.fitting import reply_tokens


@dataclass(frozen=True, slots=True)
class Model:
    max_tokens: int
    thinking: JsonObject | None
    effort: str | None
    has_budget: bool
    """Whether thinking is set by a token budget. Such a model thinks through a whole turn or not at all."""
    binds_thinking: bool

    @classmethod
    def of(cls, settings: ProviderSettings) -> Self:
        """Describe the settings' model. Raises ConfigError for a setting that it is known to refuse."""
        sampling = ("temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")
        settings.refuse(*sampling, because="Anthropic's API does not take it")
        if not all(text.strip() for text in settings.stop):
            raise ConfigError("provider.stop cannot hold a blank text, which Anthropic's API refuses.")
        named = Claude.from_name(settings.model)
        claude = named or Claude()
        claude.check_tool_choice(settings)
        max_tokens = reply_tokens(settings.context_window, settings.max_tokens)
        level, has_budget = settings.thinking, claude.version < (4, 6)
        thinking: JsonObject | None = None
        effort = None
        if level == "off":
            thinking = claude.thinking_off(settings)
        elif level and has_budget:
            thinking = {"type": "enabled", "budget_tokens": thinking_budget(level, max_tokens)}
        elif level:
            thinking, effort = {"type": "adaptive", "display": "summarized"}, level
        return cls(max_tokens, thinking, effort, has_budget, claude.binds_thinking or not named)
