"""What the server sends to clients."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import msgspec

from hal_engine.core import records as r
from hal_engine.core.entries import Entry, Review, Wire, iso
from hal_engine.core.errors import ErrorCode, HalError
from hal_engine.core.fork import family_of
from hal_engine.core.hooks import TurnStatus
from hal_engine.core.messages import Attachment, Usage
from hal_engine.core.store import Head
from hal_engine.core.text import JsonObject

ResumeFailure = Literal["expired", "unknown"]


class _Frame(Wire, frozen=True, tag_field="type"):
    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class EntryUpsert(_Frame, frozen=True, tag="entry_upsert"):
    index: int
    entry: Entry


class EntryDelta(_Frame, frozen=True, tag="entry_delta"):
    index: int
    delta: str


class EntryCommit(_Frame, frozen=True, tag="entry_commit"):
    index: int


class EntrySkip(_Frame, frozen=True, tag="entry_skip"):
    index: int


class ToolStatus(_Frame, frozen=True, tag="tool_status"):
    index: int
    tool_call_id: str
    status: r.ToolStatus
    progress: str | None = None
    tool_input: JsonObject | None = None
    """The arguments that an approval is for. A hook may have changed those of the entry."""
    question: str | None = None
    options: Sequence[str] | None = None
    multiple: bool | None = None
    expires_at: str | None = None
    files: tuple[Attachment, ...] = ()
    child: r.Child | None = None
    reason: str | None = None
    """Why an approval is needed, if that is because the call may already have run."""
    review: Review | None = None
    """The entry's new `review`. A status without one leaves the old one in place."""
    data: Any = None
    tab: str | None = None
    """The client that has claimed a call which is `awaiting_client`."""
    outcome: r.ShownOutcome | None = None


class EntryNote(_Frame, frozen=True, tag="entry_note"):
    """Sets one of a user entry's `notes`."""

    index: int
    name: str
    data: JsonObject


class MessageQueued(_Frame, frozen=True, tag="message_queued"):
    message_id: str


class TurnResumed(_Frame, frozen=True, tag="turn_resumed"):
    """A turn begins that adds no user entry. A `stream_end` with this `message_id` will end it."""

    message_id: str
    turn_id: str


class ModelRetrying(_Frame, frozen=True, tag="model_retrying"):
    """The model call has failed before its reply began, and is being made again."""


class ChatHeld(_Frame, frozen=True, tag="chat_held"):
    """A person with this name answers in place of the model. With None, the model answers again."""

    held_by: str | None


class ChatTitled(_Frame, frozen=True, tag="chat_titled"):
    """A model has given the chat a title."""

    title: str


class Error(_Frame, frozen=True, tag="error"):
    code: ErrorCode
    message: str
    retry_after_ms: int | None = None

    @classmethod
    def of(cls, cause: HalError | r.Failure) -> "Error":
        wait = cause.retry_after
        return cls(cause.code, cause.message, None if wait is None else round(wait * 1000))


class StreamEnd(_Frame, frozen=True, tag="stream_end"):
    status: TurnStatus | Literal["rejected"]
    turn_id: str | None = None
    message_id: str | None = None
    usage: Usage | None = None


class LastTurn(Wire, frozen=True):
    status: TurnStatus
    turn_id: str
    message_id: str
    error: Error | None = None


class Connected(_Frame, frozen=True, tag="connected"):
    session_id: str
    message: str
    example_prompts: Sequence[str]
    resumed: bool
    busy: bool
    queued: Sequence[str]
    entry_count: int | None = None
    last_turn: LastTurn | None = None
    started_id: str | None = None
    """The `message_id` of the running turn, if that turn has no user entry."""
    held_by: str | None = None
    agent: str = r.DEFAULT_AGENT
    agents: dict[str, str] = {}
    """The agents that a new session may choose, with their descriptions."""
    user_key: str = ""
    """Tells this user from others, so that a browser can keep their drafts apart. It is no secret."""
    first_index: int = 0
    """If the client asked for only the newest entries, the index of the first that it gets."""
    resume_failure: ResumeFailure | None = None
    """Why this is a new session, though the client named another."""


class EarlierLoaded(_Frame, frozen=True, tag="earlier_loaded"):
    """Ends the answer to `load_earlier`. The client now has every entry from `first_index` on."""

    first_index: int


class Pong(_Frame, frozen=True, tag="pong"):
    timestamp: int | float | str


class Conversation(Wire, frozen=True):
    session_id: str
    created_at: str
    updated_at: str
    entry_count: int
    preview: str
    title: str
    family: str
    """Equal for a chat and its forks, which a list may show as versions of one chat."""
    waiting: bool = False
    """Something in the chat waits for a person: the user, an approver, or staff who hold it."""

    @classmethod
    def of(cls, head: Head, lease_seconds: float) -> "Conversation":
        # A running turn falls due within one lease, and only a wait falls due later.
        waiting = head.wake_at is not None and head.wake_at > head.updated_at + lease_seconds + 1
        times = iso(head.created_at), iso(head.updated_at)
        return cls(head.id, *times, head.entry_count, head.preview, head.title, family_of(head.id), waiting)


class ConversationList(_Frame, frozen=True, tag="conversation_list"):
    conversations: Sequence[Conversation]


class ChildFrame(_Frame, frozen=True, tag="child"):
    """A frame of the agent that works for the tool entry at `index`. Its own indices count from 0."""

    index: int
    agent: str
    turn_id: str
    frame: "TurnFrame"


class ClientMessage(_Frame, frozen=True, tag="client_message"):
    """A tool's own frame. On the wire it is `content` alone."""

    content: JsonObject


TurnFrame = (
    EntryUpsert
    | EntryDelta
    | EntryCommit
    | EntrySkip
    | EntryNote
    | ToolStatus
    | MessageQueued
    | TurnResumed
    | ModelRetrying
    | ChatHeld
    | ChatTitled
    | Error
    | StreamEnd
    | ChildFrame
    | ClientMessage
)
Frame = TurnFrame | Connected | EarlierLoaded | Pong | ConversationList

RESERVED_TYPES = frozenset(
    frame.__struct_config__.tag
    for frame in get_args(Frame)
    if frame not in (ClientMessage, TurnResumed, ModelRetrying, ChatHeld, ChatTitled, EarlierLoaded)
)
"""The types that a tool's own frames cannot have. Later types are left out, since a tool may use them."""


def encode_frame(frame: Frame) -> bytes:
    return msgspec.json.encode(frame.content if type(frame) is ClientMessage else frame)
