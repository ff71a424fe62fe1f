"""Hooks, and the events that they receive."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, TypeVar

from hal_engine.core.errors import ProviderError
from hal_engine.core.messages import Message, Usage
from hal_engine.core.text import JsonObject
from hal_engine.core.tool import ToolResult
from hal_engine.core.user import User

E = TypeVar("E")
R = TypeVar("R")
Callback = Callable[[E], R | Awaitable[R]]
"""A function of one event. A plain one runs in a thread."""

TurnStatus = Literal["done", "stopped", "failed"]


@dataclass(frozen=True, slots=True)
class ConnectionEvent:
    user: User
    session_id: str
    resumed: bool = False
    """Whether the socket rejoined a session, and did not start a new one."""


@dataclass(frozen=True, slots=True)
class TurnEvent:
    user: User
    session_id: str
    turn_id: str


@dataclass(frozen=True, slots=True)
class InputEvent(TurnEvent):
    content: str


@dataclass(frozen=True, slots=True)
class ContextEvent(InputEvent):
    """What a plugin's `prompt` gets before a model call. `content` is the user's latest message."""

    notes: Mapping[str, JsonObject]
    """The data of the session's latest note of each name."""
    history: Sequence[Message]
    """The latest messages: all, or at least `context.max_messages`."""
    earlier: int
    """How many of the session's messages came before `history`."""
    agent: str = "default"
    """The name of the agent that answers."""
    tools: Sequence[str] = ()
    """The names of the tools that the model is offered."""
    skills: Sequence[str] | None = None
    """If the turn has narrowed its skills, the patterns that their names must match."""


@dataclass(frozen=True, slots=True)
class PromptEvent(TurnEvent):
    system_prompt: str


@dataclass(frozen=True, slots=True)
class ToolCallEvent(TurnEvent):
    call_id: str
    name: str
    arguments: JsonObject
    agent: str = field(default="default", kw_only=True)
    """The name of the agent that made the call."""


@dataclass(frozen=True, slots=True)
class ToolResultEvent(ToolCallEvent):
    result: ToolResult
    error: Exception | None = None
    """What the tool raised. Its text reaches no client, model or log."""


@dataclass(frozen=True, slots=True)
class ResponseEvent(TurnEvent):
    text: str
    usage: Usage
    provider: str = ""
    model: str = ""
    """The model that answered, which may be a fallback."""
    prompt_version: str = ""
    is_final: bool = True
    """False if the reply calls tools, so that the turn goes on."""


@dataclass(frozen=True, slots=True)
class ErrorEvent(TurnEvent):
    error: Exception


@dataclass(frozen=True, slots=True)
class RecoveryEvent(TurnEvent):
    attempt: int


@dataclass(frozen=True, slots=True)
class TurnEndEvent(TurnEvent):
    status: TurnStatus
    usage: Usage
    _: KW_ONLY
    provider: str = ""
    model: str = ""
    """The model of the turn's last reply. Like the fields beside it, it is empty if there was none."""
    prompt_version: str = ""


@dataclass(frozen=True, slots=True)
class FallbackEvent:
    user: User | None
    failed: str
    """The model that failed, as `type:model`, or the class of a provider of your own."""
    next: str
    error: ProviderError


@dataclass(frozen=True, slots=True, kw_only=True)
class Hooks:
    """A `before_` or `rewrite_` hook that raises fails what it guards. Any other is only logged."""

    before_turn: Callback[TurnEvent, object] | None = None
    before_user_input: Callback[InputEvent, str | None] | None = None
    """May return the text that the model reads in place of the user's."""
    after_user_input: Callback[InputEvent, object] | None = None
    before_model_response: Callback[PromptEvent, str | None] | None = None
    """Runs before each model call. May return the system prompt to use for it."""
    before_tool_call: Callback[ToolCallEvent, JsonObject | ToolResult | None] | None = None
    """May return other arguments, or a result in place of the tool's. An error result declines the call."""
    rewrite_tool_result: Callback[ToolResultEvent, object] | None = None
    """May return what the model reads in place of the tool's result, or a whole `ToolResult`."""
    after_tool_call: Callback[ToolResultEvent, object] | None = None
    on_tool_budget_exhausted: Callback[TurnEvent, str | None] | None = None
    """Runs after the model's last call. May return a closing sentence, used if the model gave no answer."""
    rewrite_response: Callback[ResponseEvent, str | None] | None = None
    """May return other text for a reply, or raise to fail the turn. Replies then do not stream."""
    after_model_response: Callback[ResponseEvent, object] | None = None
    """Runs after each model call that completed."""
    on_error: Callback[ErrorEvent, object] | None = None
    on_recovery: Callback[RecoveryEvent, object] | None = None
    after_turn: Callback[TurnEndEvent, object] | None = None
