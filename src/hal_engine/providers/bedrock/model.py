"""Works out from a model's id which fields it accepts. Bedrock refuses a field that a model does not know."""

import re

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.text import JsonObject
from hal_engine.providers.wire.claude import Claude, thinking_budget
from hal_engine.providers.wrappers.fitting import reply_tokens

_NOVA = re.compile(r"amazon\.nova-")
_WITHOUT_STOP = re.compile(r"\b(openai|xai|qwen|google|zai|moonshot(ai)?|minimax|nvidia)\.")
_ANSWER_TOKENS = 4096


class Model:
    """What one model accepts. Making it raises ConfigError for a setting that the model would refuse."""

    def __init__(self, settings: ProviderSettings) -> None:
        self.settings = settings
        self.vendor = f"bedrock:{settings.model}"
        """The name on this model's echoes.

        It includes the model, since a signature is of no use to another.
        """
        self.is_claude = "claude-" in settings.model
        self._claude = Claude.from_name(settings.model) or Claude()
        self._claude_version = self._claude.version if self.is_claude else (0, 0)
        self.is_nova = bool(_NOVA.search(settings.model))
        self.binds_thinking = self._claude_version >= (5, 1)
        self.enforces_schemas = (4, 5) <= self._claude_version < (4, 7)
        self.caches = settings.prompt_caching and (self.is_nova or self._claude_version >= (3, 7))
        self.budget = self._budget()
        self.thinking = self._thinking()
        self._check_sampling()
        self._check_tools()

    def inference_config(self) -> JsonObject:
        settings = self.settings
        config = {
            "maxTokens": self._max_tokens(),
            "temperature": settings.temperature,
            "topP": settings.top_p,
            "stopSequences": settings.stop or None,
        }
        return {name: value for name, value in config.items() if value is not None}

    def top_k(self) -> JsonObject:
        if not (top_k := self.settings.top_k):
            return {}
        return {"inferenceConfig": {"topK": top_k}} if self.is_nova else {"top_k": top_k}

    def _max_tokens(self) -> int | None:
        if self._claude_version >= (4, 6):  # Without a limit, Bedrock cuts these models at 4,096 tokens.
            return reply_tokens(self.settings.context_window, self.settings.max_tokens)
        return self.settings.max_tokens or (self.budget and self.budget + _ANSWER_TOKENS)

    def _budget(self) -> int | None:
        level = self.settings.thinking
        if level is None or level == "off" or not (3, 7) <= self._claude_version < (4, 6):
            return None
        return thinking_budget(level, self.settings.max_tokens)

    def _thinking(self) -> JsonObject:
        level, model = self.settings.thinking, self.settings.model
        if level is None:
            return {}
        if level == "off":
            if re.search("gpt-oss|deepseek.r1", model):
                self.settings.refuse("thinking", because="this model cannot stop thinking")
            return (
                {"thinking": self._claude.thinking_off(self.settings)}
                if self._claude_version >= (3, 7)
                else {}
            )
        if self.budget:
            return {"thinking": {"type": "enabled", "budget_tokens": self.budget}}
        if self._claude_version >= (4, 6):
            # From 4.7 the text of the thinking is left out unless it is asked for.
            shown = {"display": "summarized"} if self._claude_version >= (4, 7) else {}
            return {"thinking": {"type": "adaptive", **shown}, "output_config": {"effort": level}}
        if "amazon.nova-2" in model:
            return {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": level}}
        if "gpt-oss" in model:
            return {"reasoning_effort": level}
        raise ConfigError(
            "provider.thinking cannot be used: no levels are known for this model. "
            "Give the model's own field in provider.extra.additionalModelRequestFields."
        )

    def _check_sampling(self) -> None:
        settings = self.settings
        settings.refuse("seed", because="Bedrock has no seed")
        settings.refuse(
            "frequency_penalty",
            "presence_penalty",
            because="Bedrock takes it only as a model's own field, in extra.additionalModelRequestFields",
        )
        if (settings.temperature or 0) > 1:
            raise ConfigError("provider.temperature must be at most 1 for Bedrock.")
        if not (self.is_claude or self.is_nova):
            settings.refuse("top_k", because="on Bedrock it is known only for Claude and Nova")
        if _WITHOUT_STOP.search(settings.model):
            settings.refuse("stop", because="this model takes no stop sequences on Bedrock")
        if self._claude_version >= (4, 7):
            settings.refuse("temperature", "top_p", "top_k", because="this model takes no sampling settings")
        if self.is_claude and settings.thinking not in (None, "off"):
            settings.refuse("temperature", "top_k", because="Claude refuses it while it thinks")
            if (settings.top_p or 1) < 0.95:
                raise ConfigError("provider.top_p must be at least 0.95 while Claude thinks.")
        if self._claude_version >= (4, 1) and settings.temperature is not None:
            settings.refuse("top_p", because="this model refuses it together with temperature")

    def _check_tools(self) -> None:
        settings = self.settings
        if self.is_claude:
            self._claude.check_tool_choice(settings)
        if settings.parallel_tool_calls is False and not self.is_claude:
            settings.refuse("parallel_tool_calls", because="on Bedrock only Claude can turn them off")
