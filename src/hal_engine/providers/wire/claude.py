"""What is true of Claude wherever it is served."""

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
    """The defaults stand for a model whose name gives no version."""

    family: str | None = None
    version: tuple[int, int] = (5, 0)

    @classmethod
    def named(cls, model: str) -> Self | None:
        name = _NAME.search(model)
        return cls(name[1], (int(name[2]), int(name[3] or 0))) if name else None

    @property
    def always_thinks(self) -> bool:
        return self.family in ("fable", "mythos")

    @property
    def binds_thinking(self) -> bool:
        """It refuses a thinking block once anything before that block has changed."""
        return self.version >= ((5, 1) if self.always_thinks else (5, 5))

    @property
    def _leads(self) -> bool:
        """It decides for itself when to think and whether to call a tool."""
        return self.binds_thinking and self.family != "haiku"

    def thinking_off(self, settings: ProviderSettings) -> JsonObject:
        """Claude's own `thinking` for the level `off`. Raises ConfigError if the model has none."""
        if (self.family, self.version) == ("sonnet", (5, 5)):
            return {"type": "between_tools"}
        if self.always_thinks or self._leads:
            settings.refuse("thinking", because=f"{settings.model} cannot turn it off")
        return {"type": "disabled"}

    def check_tool_choice(self, settings: ProviderSettings) -> None:
        if settings.tool_choice in (None, "auto", "none"):
            return
        if self._leads:
            settings.refuse("tool_choice", because=f"{settings.model} cannot be forced to call a tool")
        if self.version < (4, 6) and settings.thinking not in (None, "off"):
            settings.refuse("tool_choice", because=f"{settings.model} cannot be forced while it thinks")


def thinking_budget(level: str, max_tokens: int | None) -> int:
    """For the models before 4.6. Raises ConfigError if `max_tokens` leaves no room for one."""
    if not max_tokens:
        return _BUDGETS[level]
    if max_tokens <= _MIN_BUDGET:
        raise ConfigError(f"provider.max_tokens must be above {_MIN_BUDGET} for this model to think.")
    return max(_MIN_BUDGET, min(_BUDGETS[level], max_tokens // 2))


def choice_field(choice: str | None, parallel: bool | None) -> JsonObject | None:
    """Claude's own `tool_choice`, or None for its default."""
    if choice == "none":
        return {"type": "none"}
    serial: JsonObject = {"disable_parallel_tool_use": True} if parallel is False else {}
    if choice in (None, "auto"):
        return {"type": "auto", **serial} if serial else None
    return {"type": "any", **serial} if choice == "required" else {"type": "tool", "name": choice, **serial}


class Prefix:
    """A running digest, which tells whether all before a thinking block is still as the model saw it."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, role: str, blocks: list[JsonObject]) -> None:
        for block in blocks:
            self._hash.update(_encode((role, block)))

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()[:32]
