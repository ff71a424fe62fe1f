"""What a tool receives and what it gives back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Generic, Literal

from typing_extensions import TypeVar

from hal_engine.core.messages import NamedFiles, Usage
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User

StateT = TypeVar("StateT", default=object, covariant=True)
Verdict = Literal["allow", "ask", "deny"]


@dataclass(frozen=True, slots=True)
class Ruling:
    """A verdict with its reason, which goes in the log and, for a denial, to the model."""

    verdict: Verdict
    reason: str = ""
    approver: str = ""
    """With "ask", the scope of the staff who decide, in place of the user."""
    fails_turn: bool = False
    """With "deny", the turn fails with the reason, and the model is not asked again."""


@dataclass(frozen=True, slots=True)
class Note:
    """Something that a plugin keeps in a session's log. It replaces the last note of its name."""

    name: str
    data: JsonObject
    _: KW_ONLY
    shown: bool = False
    """Clients get it too, among the `notes` of the user entry that began the turn."""
    usage: Usage = Usage()  # noqa: RUF009
    """Tokens that were spent on it, which count against the budgets."""


@dataclass(frozen=True, slots=True)
class Question:
    """Returned by a tool to wait for the user, whose answer becomes the call's result."""

    text: str
    options: Sequence[str] = ()
    multiple: bool = False
    state: JsonObject | None = None
    """If set, the answer goes to the tool instead, which is called again with this as `question_state`."""


@dataclass(frozen=True)
class ToolContext(Generic[StateT]):
    """What a tool knows of its call. Write `ToolContext[YourState]` to give `state` its type."""

    user: User
    session_id: str
    call_id: str
    """Unique, and the same on every retry and after a crash: use it as an idempotency key."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The request headers named in `transport.forward_headers`, in lower case. Never stored."""
    state: StateT = None  # type: ignore[assignment]
    """The engine's `state`, or what its `lifespan` yielded, such as a database pool."""
    progress: Callable[[str], None] = field(default=lambda text: None, repr=False)
    """Show a line of progress to whoever is watching. Safe to call from any thread."""
    notes: Mapping[str, JsonObject] = field(default_factory=dict, repr=False)
    """The data of the session's latest note of each name."""
    redact: Callable[[str], str] = field(default=str, repr=False)
    """Puts placeholders in place of secrets. Call it on a text before you cut it or keep it."""
    message_context: Any = field(default=None, repr=False)
    """The JSON that the client sent with the message, or None. The user can forge it, like their text."""
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The session's metadata, which only your server can set."""
    skills: Sequence[str] | None = field(default=None, repr=False)
    """If the turn has narrowed its skills, the patterns that their names must match."""
    question_state: JsonObject | None = field(default=None, repr=False)
    """The `state` of the `Question` that this call returned last, or None if it has asked nothing."""
    answer: Sequence[str] = field(default=(), repr=False)
    """The user's answer to that question: one text, or each of their choices."""
    agent: str = "default"
    """The name of the agent that made the call."""


@dataclass(frozen=True, slots=True)
class ToolResult:
    result: object
    """What the model reads. Anything but a string is sent as JSON."""
    _: KW_ONLY
    display: str | None = None
    """Shown to the user as an assistant entry."""
    client_messages: Sequence[Mapping[str, object]] = ()
    """Frames of your own, each with a `type`, for the clients that are watching."""
    suppress_response: bool = False
    """Hide what the model says in this turn, before and after the call."""
    is_error: bool = False
    files: NamedFiles = ()
    """Names and bytes of files for the user to download."""
    notes: Sequence[Note] = ()
    """Stored together with the result."""
    data: object = None
    """JSON for clients, such as the content of a card. It stays on the tool's entry. No model reads it."""
    images: NamedFiles = ()
    """Names and bytes of images for the model to look at. The user gets them too, after `files`."""

    def changed_to(self, change: object) -> "ToolResult":
        """Apply what a hook returned: a whole result, only the part that the model reads, or None."""
        if change is None:
            return self
        return change if isinstance(change, ToolResult) else replace(self, result=change)


DELEGATE = "delegate"


@dataclass(frozen=True, slots=True)
class Delegation:
    """Returned by the `delegate` tool to wait for another agent, whose answer becomes the call's result."""

    agent: str
    task: str


def is_among(name: str, globs: Iterable[str]) -> bool:
    """Whether a name matches one of the patterns, such as `github__*`, by which settings name tools."""
    return any(fnmatchcase(name, glob) for glob in globs)
