"""How Claude's models behave, whether Anthropic or Bedrock serves them."""

import hashlib
import re
from dataclasses import dataclass
from typing import Self

import msgspec

from hal_engine.config.provider import ProviderSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.text import JsonObject

_NAME = re.compile(r"claude-(?:([a-z]+)-)?v?(\d+)(?:[-.](\d{1,2})(?!\d))?")
_MIN_BUDGET = 1024
_BUDGETS = {"low": 2048, "medium": 8192, "high": 16_384}

# A store may give an object's keys back in another order.
_encode = msgspec.json.Encoder(order="sorted").encode


@dataclass(frozen=True, slots=True)
class Claude:
    """A model's family and version. The defaults stand for a model whose name gives no version."""

    family: str | None = None
    version: tuple[int, int] = (5, 0)

    @classmethod
    def from_name(cls, model: str) -> Self | None:
        name = _NAME.search(model)
        return cls(name[1], (int(name[2]), int(name[3] or 0))) if name else None

    @property
    def always_thinks(self) -> bool:
        return self.family in ("fable", "mythos")

    @property
    def binds_thinking(self) -> bool:
        """Whether the model refuses a thinking block once anything before that block has changed."""
        return self.version >= ((5, 1) if self.always_thinks else (5, 5))

    @property
    def _controls_itself(self) -> bool:
        """Whether the model alone decides when to think and whether to call a tool."""
        return self.binds_thinking and self.family != "haiku"

    def thinking_off(self, settings: ProviderSettings) -> JsonObject:
        """The request's `thinking` field for the level `off`. Raises ConfigError if the model must think."""
        if (self.family, self.version) == ("sonnet", (5, 5)):
            return {"type": "between_tools"}
        if self.always_thinks or self._controls_itself:
            settings.refuse("thinking", because=f"{settings.model} cannot turn it off")
        return {"type": "disabled"}

    def check_tool_choice(self, settings: ProviderSettings) -> None:
        if settings.tool_choice in (None, "auto", "none"):
            return
        if self._controls_itself:
            settings.refuse("tool_choice", because=f"{settings.model} cannot be forced to call a tool")
        if self.version < (4, 6) and settings.thinking not in (None, "off"):
            settings.refuse("tool_choice", because=f"{settings.model} cannot be forced while it thinks")


def thinking_budget(level: str, max_tokens: int | None) -> int:
    """The tokens that a model before 4.6 may spend on thinking.

    Raises ConfigError if `max_tokens` leaves no room for them.
    """
    if not max_tokens:
        return _BUDGETS[level]
    if max_tokens <= _MIN_BUDGET:
        raise ConfigError(f"provider.max_tokens must be above {_MIN_BUDGET} for this model to think.")
    return max(_MIN_BUDGET, min(_BUDGETS[level], max_tokens // 2))


def tool_choice_field(choice: str | None, parallel: bool | None) -> JsonObject | None:
    """The request's `tool_choice` field, or None for Claude's default."""
    if choice == "none":
        return {"type": "none"}
    serial: JsonObject = {"disable_parallel_tool_use": True} if parallel is False else {}
    if choice in (None, "auto"):
        return {"type": "auto", **serial} if serial else None
    return {"type": "any", **serial} if choice == "required" else {"type": "tool", "name": choice, **serial}


class PrefixDigest:
    """A running hash of a request. It tells whether everything before a thinking block is unchanged."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, role: str, blocks: list[JsonObject]) -> None:
        for block in blocks:
            self._hash.update(_encode((role, block)))

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()[:32]
