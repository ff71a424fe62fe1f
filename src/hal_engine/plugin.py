"""The seam through which everything optional arrives, built in or the user's own."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass

from hal_engine.core.errors import ConfigError
from hal_engine.core.hooks import Callback, ContextEvent, ToolCallEvent
from hal_engine.core.prompt import Overlay
from hal_engine.core.provider import Provider
from hal_engine.core.text import JsonObject
from hal_engine.core.tool import Note, Ruling, ToolResult, Verdict
from hal_engine.tools.registry import ToolRegistry

ToolWrapper = Callable[[ToolCallEvent, Callable[[], Awaitable[ToolResult]]], Awaitable[ToolResult]]


@dataclass(frozen=True, slots=True)
class Plugin:
    name: str
    _: KW_ONLY
    lifespan: Callable[[], AbstractAsyncContextManager[object]] | None = None
    """Entered before the first turn and left after the last, both in one task."""
    tools: ToolRegistry | None = None
    """Read anew for each model call, so it may gain tools while the engine runs."""
    prompt: Callback[ContextEvent, str | Sequence[Overlay | Note] | None] | None = None
    """Prompt sections for a model call, and notes to store before it. A string goes last in the prompt."""
    policy: Callback[ToolCallEvent, Verdict | Ruling | None] | None = None
    """Among all policies, deny beats ask beats allow. One that raises denies."""
    wrap_model: Callable[[Provider], Provider] | None = None
    """Called once, at start-up. The first plugin's wrapper is the outermost."""
    wrap_tool: ToolWrapper | None = None
    """Receives the call and a function that runs it."""
    observe: Callable[[str, JsonObject], None] | None = None
    """Receives a session's id and each record that this process stores. It must not block."""

    def __post_init__(self) -> None:
        for part in ("lifespan", "prompt", "policy", "wrap_model", "wrap_tool", "observe"):
            if (given := getattr(self, part)) is not None and not callable(given):
                raise ConfigError(f"The {part} of plugin {self.name} must be a function.")
        if inspect.isasyncgenfunction(self.lifespan):
            raise ConfigError(f"The lifespan of plugin {self.name} needs @contextlib.asynccontextmanager.")
