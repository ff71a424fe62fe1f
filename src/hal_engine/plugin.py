"""The seam through which everything optional arrives, built in or the user's own."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass, field
from os import PathLike
from typing import TYPE_CHECKING

from hal_engine.core.errors import ConfigError
from hal_engine.core.hooks import Callback, ContextEvent, Hooks, ToolCallEvent
from hal_engine.core.prompt import Overlay
from hal_engine.core.provider import Provider
from hal_engine.core.text import JsonObject
from hal_engine.core.tool import Note, Ruling, ToolResult, Verdict
from hal_engine.core.user import User
from hal_engine.tools.registry import ToolRegistry

if TYPE_CHECKING:
    from fastapi import APIRouter

ToolWrapper = Callable[[ToolCallEvent, Callable[[], Awaitable[ToolResult]]], Awaitable[ToolResult]]

CALLBACK_SECONDS = 300
"""How long a plugin's `export_user` or `erase_user` may take."""


@dataclass(frozen=True, slots=True)
class Plugin:
    name: str
    _: KW_ONLY
    lifespan: Callable[[], AbstractAsyncContextManager[object]] | None = None
    """Entered before the first turn and left after the last, both in one task."""
    tools: ToolRegistry | None = None
    """Read anew for each model call, so it may gain tools while the engine runs."""
    user_tools: Callback[User, ToolRegistry | None] | None = None
    """Gives one user's own tools, before each model or tool call. They never replace other tools."""
    prompt: Callback[ContextEvent, str | Sequence[Overlay | Note] | None] | None = None
    """Prompt sections for a model call, and notes to store before it. A string goes last in the prompt."""
    policy: Callback[ToolCallEvent, Verdict | Ruling | None] | None = None
    """Among all policies, deny beats ask beats allow. One that raises denies."""
    wrap_model: Callable[[Provider], Provider] | None = None
    """Called as the engine is made, once for each model. The first plugin's wrapper is the outermost."""
    wrap_tool: ToolWrapper | None = None
    """Receives the call and a function that runs it."""
    observe: Callable[[str, JsonObject], None] | None = None
    """Receives a session's id and each record that this process stores. It must not block."""
    hooks: Hooks | None = None
    """A plugin's hooks run after the engine's own, in the order of the plugins."""
    routes: "APIRouter | None" = None
    """Served under the base path, to signed-in users and within their limits."""
    open_routes: "APIRouter | None" = None
    """Served under the base path to anyone. Such a route checks its callers itself."""
    on_due: Mapping[str, Callback[str, object]] = field(default_factory=dict)
    """For a kind of `Host.logs`, the function that gets a log's name when its `wake_at` has passed."""
    view: str | PathLike[str] | None = None
    """A JavaScript module that draws the plugin's notes on the chat page."""
    skills: str | PathLike[str] | None = None
    """A folder of skill packs, which join those of the setting `skills`."""
    export_user: Callback[User, object] | None = None
    """Returns what the plugin keeps about a user outside `Host.logs`, as JSON or as an iterator of JSON."""
    erase_user: Callback[User, object] | None = None
    """Erases what the plugin keeps about a user outside `Host.logs`. It must be safe to call again."""

    def __post_init__(self) -> None:
        for part in (
            "lifespan",
            "user_tools",
            "prompt",
            "policy",
            "wrap_model",
            "wrap_tool",
            "observe",
            "export_user",
            "erase_user",
        ):
            if (given := getattr(self, part)) is not None and not callable(given):
                raise ConfigError(f"The {part} of plugin {self.name} must be a function.")
        if not isinstance(self.hooks, Hooks | None):
            raise ConfigError(f"The hooks of plugin {self.name} must be a Hooks object.")
        if not isinstance(self.on_due, Mapping) or not all(map(callable, self.on_due.values())):
            raise ConfigError(f"The on_due of plugin {self.name} must map each kind of log to a function.")
        if inspect.isasyncgenfunction(self.lifespan):
            raise ConfigError(f"The lifespan of plugin {self.name} needs @contextlib.asynccontextmanager.")


@dataclass(frozen=True, slots=True)
class PluginSetup:
    """An entry `{use: "module:setup", ...}` of `plugins`, with its function imported
    and its settings checked.
    """

    function: Callable[..., Plugin | Sequence[Plugin]]
    settings: object | None = None
    """None if the function takes only the host."""
