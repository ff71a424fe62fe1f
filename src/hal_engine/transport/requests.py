"""The messages that clients send. A WebSocket frame and the body of its HTTP route share one type."""

from datetime import UTC, datetime
from types import UnionType
from typing import Annotated, Any, TypeVar, cast, get_args

import msgspec

from hal_engine.core.attachments import GivenFiles, Link
from hal_engine.core.commands import MAX_ID_CHARS, IfBusy, UserVerdict
from hal_engine.core.entries import Wire
from hal_engine.core.errors import HalError
from hal_engine.core.provider import ToolSpec
from hal_engine.core.text import fix_surrogates, one_line
from hal_engine.orchestrator.session import Session
from hal_engine.orchestrator.sessions import MAX_PAGE
from hal_engine.orchestrator.turn import Turn

T = TypeVar("T")

MAX_TAIL = 1_000
"""The most entries that a client can ask for at a time."""

_CHOICES = {"`$.verdict`": get_args(UserVerdict), "`$.ifBusy`": get_args(IfBusy)}
"""The valid values of each choice, by its path in msgspec's error, which does not list them itself."""


class _Request(Wire, frozen=True, tag_field="type"):
    """A request that can be a WebSocket frame, where its `type` field says which one it is."""


class Upload(Wire, frozen=True):
    """A file that is attached to a message. It has either its `data` in base64, or a `url`."""

    name: str = ""
    data: bytes | None = None
    url: str | None = None


def files_of(uploads: list[Upload] | None) -> GivenFiles:
    if any((each.data is None) == (each.url is None) for each in uploads or ()):
        raise HalError("INVALID_MESSAGE", "An attachment must have either data or a url.")
    return [(each.name, Link(url=each.url) if each.url else each.data or b"") for each in uploads or ()]


class ClientTool(Wire, frozen=True):
    """A tool that the client offers to run."""

    name: str
    description: str = ""
    input_schema: dict[str, Any] = msgspec.field(default_factory=dict)

    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, self.description, self.input_schema)


class UserMessage(_Request, frozen=True, tag="user_message"):
    """A message from the user."""

    content: str = ""
    """It may be empty only beside attachments."""
    id: str | None = None
    if_busy: IfBusy | None = None
    attachments: list[Upload] | None = None
    agent: str | None = None
    context: Any = None
    client_tools: list[ClientTool] | None = None

    async def send(self, session: Session, id: str | None) -> Turn:
        """Start the message's turn under `id`, which the caller may have made up for it."""
        return await session.start_turn(
            self.content,
            id=id,
            if_busy=self.if_busy,
            attachments=files_of(self.attachments),
            agent=self.agent,
            context=self.context,
            client_tools=[tool.spec() for tool in self.client_tools or ()],
        )


class Retry(_Request, frozen=True, tag="retry"):
    """A request to continue the last turn, which failed."""

    id: str | None = None

    async def send(self, session: Session, id: str | None) -> Turn:
        return await session.retry(id=id)


class Ping(_Request, frozen=True, tag="ping"):
    """A request for a `pong` with the same timestamp."""

    timestamp: int | float | str


class Cursor(Wire, frozen=True):
    """The last chat of the previous page."""

    updated_at: datetime
    session_id: str

    def key(self) -> tuple[float, str]:
        """Return the cursor in the form by which the store sorts sessions."""
        time = self.updated_at.replace(tzinfo=self.updated_at.tzinfo or UTC)
        return round(time.timestamp(), 3), one_line(fix_surrogates(self.session_id), 128)


class ListConversations(_Request, frozen=True, tag="list_conversations"):
    """A request for one page of the user's chats."""

    limit: Annotated[int, msgspec.Meta(ge=1, le=MAX_PAGE)] | None = None
    before: Cursor | None = None


class LoadEarlier(_Request, frozen=True, tag="load_earlier"):
    """A request for about this many of the entries before those that the socket has had."""

    limit: Annotated[int, msgspec.Meta(ge=1, le=MAX_TAIL)] = 100


class Stop(_Request, frozen=True, tag="stop"):
    """A request to stop the current turn."""


class Decide(_Request, frozen=True, tag="decision"):
    """A person's verdict on a tool call that waits for approval."""

    tool_call_id: str
    verdict: UserVerdict
    reason: str | None = None


class Answer(_Request, frozen=True, tag="answer"):
    """A person's answer to a question, or the result of a tool that runs on the client."""

    tool_call_id: str
    content: Any
    is_error: bool = False
    attachments: list[Upload] | None = None

    async def send(self, session: Session) -> Turn:
        files = files_of(self.attachments)
        return await session.answer(
            self.tool_call_id, self.content, is_error=self.is_error, attachments=files
        )


class Claim(_Request, frozen=True, tag="claim"):
    """A client's offer to run a call that waits for one. `tab` is any id that tells it from the others."""

    tool_call_id: str
    tab: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_ID_CHARS)]


class Fork(Wire, frozen=True):
    """A request for a new chat that has the entries before `index`."""

    index: int


class Rename(Wire, frozen=True):
    """A chat's new title."""

    title: str


ClientFrame = UserMessage | Retry | Ping | ListConversations | LoadEarlier | Stop | Decide | Answer | Claim


def validate(value: object, shape: type[T] | UnionType) -> T:
    """Convert parsed JSON to `shape`, or raise a HalError that names the bad field."""
    try:
        return cast(T, msgspec.convert(value, cast(Any, shape)))
    except ValueError as error:
        choices = _CHOICES.get(str(error).rpartition(" - at ")[2])
        hint = f". Use one of {', '.join(choices)}." if choices else ""
        raise HalError("INVALID_MESSAGE", str(error)[:300] + hint) from None
