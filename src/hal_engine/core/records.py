"""What a session's log holds. These types are the stored format.

A new field needs a default, and a new meaning needs a new kind. Records name the entry indices that
they fill, so that any stretch of a log can be shown without reading what came before it.
"""

from typing import Any, Literal, get_args

import msgspec

from hal_engine.core.errors import ErrorCode
from hal_engine.core.hooks import TurnStatus
from hal_engine.core.messages import Attachment, FinishReason, Message, Part, Usage, Value
from hal_engine.core.provider import ToolSpec
from hal_engine.core.text import JsonObject
from hal_engine.core.tool import Question, Verdict

FORMAT = 1
DEFAULT_AGENT = "default"
"""The name of the agent that the top-level settings describe. Like any default, it is not stored."""

Role = Literal["assistant", "thinking"]
Outcome = Literal["done", "failed", "denied", "interrupted"]
ToolStatus = (
    Literal["running", "awaiting_approval", "awaiting_answer", "awaiting_staff", "awaiting_client"] | Outcome
)
Decision = Literal["allow", "deny", "allow_and_remember"]
ReviewVerdict = Literal["allow", "deny", "expired", "withdrawn"]


class ApprovedCall(Value, frozen=True):
    """A call of an earlier turn that an approver has allowed. Its entry is at `index`."""

    call_id: str
    index: int
    tool_name: str
    arguments: JsonObject
    approvers: tuple[str, ...]
    """The scopes that the approver was required to have."""


class Input(Value, frozen=True):
    """A user's message, with all that any process needs to answer it.

    Two other things wait in the same queue, and so are inputs too: a notice, and a post.
    """

    id: str
    turn_id: str
    """The id of the turn that the message starts. It is unused if the message joins another turn."""
    content: str
    scopes: tuple[str, ...] = ()
    attachments: tuple[Attachment, ...] = ()
    prompt: JsonObject | None = None
    route: str | None = None
    agent: str = DEFAULT_AGENT
    """The session's agent. The first message chooses it."""
    schedule: str = ""
    """The name of the schedule that sent the message, if no person did."""
    granted: tuple[str, ...] = ()
    """Scopes from the server's config. They come from no token, so no later token takes them away."""
    interjects: bool = False
    """The message joins the running turn, and does not wait for a turn of its own."""
    unattended: bool = False
    """Nobody can approve a call or answer a question in its turn, so both are declined."""
    is_answer: bool = False
    """The message answered a tool's question, so the model reads it as that call's result."""
    context: Any = None
    """JSON from the client, such as the page that is open. It says nothing trustworthy about the user."""
    max_tokens: int | None = None
    """The limit on its turn's tokens, if `budget.tokens_per_turn` is a function of the user."""
    client_tools: tuple[ToolSpec, ...] = ()
    """Tools that the client offers to run in this message's turn."""
    allow_lists: tuple[tuple[str, ...], ...] = ()
    """The message's turn has only the tools that match a pattern in each of these lists."""
    skills: tuple[str, ...] | None = None
    """If set, the message's turn has only the skills that match one of these patterns."""
    is_verbatim: bool = False
    """The model is not told that a schedule sent it, because `prompt.system` allows no additions."""
    is_rewritten: bool = False
    """The hook `before_user_input` saw the message before it was stored, and `content` is its result."""
    is_notice: bool = False
    """The engine wrote it, to tell the model of something that has happened. It gets no entry."""
    call: ApprovedCall | None = None
    """For a notice, the call that its turn makes before it asks the model."""
    author: str = ""
    """If set, this is a post: text for the user, which starts no turn. Clients are shown this name."""
    by: str = ""
    """For a post, the `User.owner` of its writer. Empty if the host's own code wrote it."""


class Parent(Value, frozen=True):
    """The tool call that a child session works for."""

    session_id: str
    call_id: str
    owner: str
    agents: tuple[str, ...]
    """The agents of the child's ancestors. Each narrows what it may do. The default one is stored as ""."""
    tokens: int | None = None
    """The child's share of the parent turn's token limit."""
    performed: tuple[str, ...] = ()
    """The parent's `Snapshot.performed`, which hold for its children too."""
    metadata: JsonObject = {}
    """The parent's metadata, which its children's tools get too."""
    is_scratch: bool = False
    """The session at the top serves one request, and is deleted with its children soon after."""


class Child(Value, frozen=True, rename="camel"):
    """The session and the turn in which another agent does a delegated task."""

    session_id: str
    turn_id: str
    agent: str


class ChildSpec(Value, frozen=True):
    """All that any process needs to start a child."""

    child: Child
    parent: Parent
    task: Input


class Failure(Value, frozen=True):
    """Why a turn failed, in words that a client may see."""

    code: ErrorCode
    message: str
    retry_after: float | None = None
    filtered: bool = False
    """Whether the vendor's content filter refused the request."""


class Line(Value, frozen=True):
    """A finished text entry that is no part of a model's reply."""

    index: int
    at: float
    role: Role = "assistant"
    content: str = ""


class Ending(Value, frozen=True):
    """How the turn of one message ended."""

    message_id: str
    turn_id: str
    status: TurnStatus
    position: int
    """The position in the log at which the turn starts."""
    usage: Usage = Usage()
    failure: Failure | None = None
    retried: tuple[str, ...] = ()
    """If the turn was a retry, the ids of the messages that it answered."""


class Snapshot(Value, frozen=True):
    """All that an idle session knows, apart from its history."""

    created_at: float = 0
    keep_seconds: float | None = None
    parent: Parent | None = None
    agent: str = DEFAULT_AGENT
    title: str = ""
    preview: str = ""
    metadata: JsonObject = {}
    """The host's own data about the session. No client and no model gets it."""
    entry_count: int = 0
    message_count: int = 0
    claim_count: int = 0
    endings: tuple[Ending, ...] = ()
    """The latest endings, by which a message that is sent again is recognised."""
    allowed: tuple[str, ...] = ()
    """Tools that the user allowed for the rest of the session."""
    interrupted: tuple[str, ...] = ()
    """Fingerprints of calls with an unknown outcome, which only the user may have repeated."""
    performed: tuple[str, ...] = ()
    """Fingerprints of side effects that happened but that the history does not show, as after an edit."""
    notes: dict[str, JsonObject] = {}
    """The latest note of each name, whoever wrote it."""
    notes_by: dict[str, dict[str, JsonObject]] = {}
    """The latest notes of each plugin, so that two plugins can use one name."""
    marks: tuple[tuple[int, int], ...] = ((0, 0),)
    """Position and message count of each checkpoint that the history reaches back to."""
    referrals: tuple["Referred", ...] = ()
    """The calls that wait for an approver."""
    hold: "Held | None" = None
    """Set while a person answers in place of the model."""
    post_ids: tuple[str, ...] = ()
    """The ids of the latest posts, by which one that is sent again is recognised."""
    last_started: int = 0
    """The index of the latest user entry that began a turn."""
    amendments: dict[int, tuple[int, ...]] = {}
    """For an entry before `last_started`, the positions of the records that have changed it since."""


class _Record(Value, frozen=True, tag_field="kind"):
    at: float


class Created(_Record, frozen=True, tag="created"):
    """The first record of every log."""

    format: int
    keep_seconds: float | None = None
    """If set, this is a scratch session, which is deleted once it has been idle for this long."""
    parent: Parent | None = None


class Seeded(_Record, frozen=True, tag="seeded"):
    """History that a stateless caller brought. The model reads it, and it has no entries."""

    messages: tuple[Message, ...]


class Queued(_Record, frozen=True, tag="queued"):
    """A message was accepted while a turn was running, and waits."""

    input: Input


class Started(_Record, frozen=True, tag="started"):
    """A message begins a turn, and becomes the user entry at `index`."""

    index: int
    input: Input


class Joined(_Record, frozen=True, tag="joined"):
    """A message becomes part of the running turn."""

    index: int
    input: Input


class Retried(_Record, frozen=True, tag="retried"):
    """A new turn goes on from where the last one failed. It adds no entry.

    `index` is that of the user entry that began the failed turn, and `input` has no content.
    """

    index: int
    input: Input
    drops_reply: bool = False
    """The history ended in a reply that was cut short, which the model now writes again."""
    unscreened: tuple[Input, ...] = ()
    """The failed turn's messages that never got past the input hooks."""
    performed: tuple[str, ...] = ()
    """Fingerprints of the failed turn's side effects. Repeating one in this turn needs approval."""


class Notified(_Record, frozen=True, tag="notified"):
    """A notice begins a turn. It adds no entry, and `index` is that of the latest user entry."""

    index: int
    input: Input


class Posted(_Record, frozen=True, tag="posted"):
    """A post becomes the assistant entry at `index`."""

    index: int
    input: Input


class Held(_Record, frozen=True, tag="held"):
    """A person takes the session over from the model, or renews their hold. `by` is their `User.owner`."""

    by: str
    author: str
    until: float


class HandedBack(_Record, frozen=True, tag="handed_back"):
    """The model answers again. `by` is empty if the hold ran out."""

    by: str = ""


class Viewed(_Record, frozen=True, tag="viewed"):
    """Someone other than the owner read the session. That does not count as an update of it."""

    by: str


class Authorized(_Record, frozen=True, tag="authorized"):
    """The owner resumed the turn, which from here on acts with the credentials of that request."""

    credentials_id: str
    """Names headers and claims that only the process which took the request has."""
    scopes: tuple[str, ...] = ()


class Forked(_Record, frozen=True, tag="forked"):
    """Ends the part of a log that was copied from another session."""

    performed: tuple[str, ...] = ()
    """Fingerprints of the side effects in the part that was not copied."""


class Screened(_Record, frozen=True, tag="screened"):
    """The input hooks have seen a message. `content` is what the model reads instead, if they changed it."""

    message_id: str
    content: str | None = None


class Claimed(_Record, frozen=True, tag="claimed"):
    """A runner takes the session, or with the same number renews its hold."""

    number: int
    runner: str
    until: float


class Released(_Record, frozen=True, tag="released"):
    """The runner gives up its claim."""


class Reserved(_Record, frozen=True, tag="reserved"):
    """Clients may have seen a draft at any index below `slots`, so each must be filled."""

    slots: int


class Replied(_Record, frozen=True, tag="replied"):
    """One reply of the model. Its parts become the entries from `index` on."""

    turn_id: str
    claim: int
    index: int
    started_at: float
    parts: tuple[Part, ...]
    usage: Usage
    reason: FinishReason | Literal["cut"] = "stop"
    hidden: bool = False
    first_chunk_at: float | None = None
    provider: str = ""
    model: str = ""
    prompt_version: str = ""


class _CallRecord(_Record, frozen=True):
    """A record about one tool call, whose entry is at `index`."""

    call_id: str
    index: int


class Judged(_CallRecord, frozen=True, tag="judged"):
    """The policies' verdict on a call. `by` names the plugin whose verdict was the strongest."""

    verdict: Verdict
    by: str = ""
    reason: str = ""
    fails_turn: bool = False


class Parked(_CallRecord, frozen=True, tag="parked"):
    """A call waits: for the answer to `question`, the child of `child_spec`, a client, or else approval."""

    arguments: JsonObject
    until: float
    question: Question | None = None
    child_spec: ChildSpec | None = msgspec.field(default=None, name="order")
    reason: str = ""
    """Why approval is needed, if that is because the call may already have run."""
    repeats: tuple[str, ...] = ()
    """The fingerprints among `performed` that the call matches. Approval clears them."""
    for_client: bool = False
    """The call waits for a client to run it."""
    tab: str = ""
    """In the state only: the client that has claimed the call."""


class TabClaimed(_CallRecord, frozen=True, tag="tab_claimed"):
    """One client will run a call that waits for a client, so the others must not."""

    tab: str


class Decided(_CallRecord, frozen=True, tag="decided"):
    """A person allowed or denied a call that waited for approval."""

    verdict: Decision
    reason: str = ""


class Answered(_CallRecord, frozen=True, tag="answered"):
    """The user answered a question that has a `state`, so its tool is called again."""

    answer: tuple[str, ...]


class Referred(_CallRecord, frozen=True, tag="referred"):
    """A call waits for a user with all the scopes in `approvers`. The turn goes on meanwhile."""

    tool_name: str
    arguments: JsonObject
    approvers: tuple[str, ...]
    until: float
    notice: Input
    """The input of the turn that will bring the outcome. It has the owner's scopes, and no content yet."""
    reason: str = ""
    """What the approver should know, such as that the same call has run before."""


class Reviewed(_CallRecord, frozen=True, tag="reviewed"):
    """A referred call waits no longer. `by` is the approver's `User.owner`, and `author` their name."""

    verdict: ReviewVerdict
    by: str = ""
    author: str = ""
    reason: str = ""


class ToolStarted(_CallRecord, frozen=True, tag="tool_started"):
    """The tool is about to run. If no result follows, its outcome is unknown."""

    arguments: JsonObject


class ShownOutcome(Value, frozen=True):
    """The part of a call's result that its user may read."""

    question: str = ""
    answer: tuple[str, ...] = ()
    reason: str = ""
    """Why the user denied the call."""
    error: str = ""
    """Why a child did not finish. A tool's own error is for the model alone."""


class ToolFinished(_CallRecord, frozen=True, tag="tool_finished"):
    """A call's result. The model reads `content`."""

    status: Outcome
    content: str
    suppress: bool = False
    client_messages: tuple[JsonObject, ...] = ()
    files: tuple[Attachment, ...] = ()
    child: Child | None = None
    """The child that reported this, having spent `usage`."""
    usage: Usage = Usage()
    data: Any = None
    """JSON for clients, which the model does not read."""
    images: tuple[Attachment, ...] = ()
    """The images among `files` that the model looks at."""
    outcome: ShownOutcome | None = None


class Shown(_Record, frozen=True, tag="shown"):
    """Adds or replaces entries: a tool's own answer, or blanks in place of withdrawn text."""

    lines: tuple[Line, ...]


class Noted(_Record, frozen=True, tag="noted"):
    """A plugin's own data. `index` is that of the user entry that began the turn."""

    index: int
    name: str
    data: JsonObject
    shown: bool = False
    usage: Usage = Usage()
    by: str = ""
    """The plugin that wrote it. Empty for the host's own tools, and in the first release's logs."""


class Emitted(_Record, frozen=True, tag="emitted"):
    """An item for the outbox. It becomes a plugin's log with the one record `data`, which is due at once."""

    log_kind: str
    log_name: str
    data: JsonObject


class Delivered(_Record, frozen=True, tag="delivered"):
    """The outbox's oldest item was carried out. If it was for a child, `index` is the call's entry."""

    index: int = 0
    child: Child | None = None


class StopAsked(_Record, frozen=True, tag="stop_asked"):
    """The user asked to stop the running turn."""


class Finished(_Record, frozen=True, tag="finished"):
    """A turn ends, and with it each of the messages that it answered."""

    turn_id: str
    message_ids: tuple[str, ...]
    status: TurnStatus
    usage: Usage = Usage()
    failure: Failure | None = None


class Renamed(_Record, frozen=True, tag="renamed"):
    """The session gets a title."""

    title: str
    by_model: bool = False
    usage: Usage = Usage()


class MetadataSet(_Record, frozen=True, tag="metadata_set"):
    """Replaces the session's metadata."""

    metadata: JsonObject


class Erased(_Record, frozen=True, tag="erased"):
    """The tombstone of a session, whose records are deleted a few seconds later."""


class Checkpoint(_Record, frozen=True, tag="checkpoint"):
    """The state so far, from which a load can start without reading what came before."""

    facts: Snapshot


class Unknown(Value, frozen=True):
    """A record of a kind that a later release wrote. It stays in the log, and is passed over."""

    kind: str
    at: float


_Known = (
    Created
    | Seeded
    | Queued
    | Started
    | Joined
    | Retried
    | Notified
    | Posted
    | Held
    | HandedBack
    | Viewed
    | Authorized
    | Forked
    | Screened
    | Claimed
    | Released
    | Reserved
    | Replied
    | Judged
    | Parked
    | TabClaimed
    | Decided
    | Answered
    | Referred
    | Reviewed
    | ToolStarted
    | ToolFinished
    | Shown
    | Noted
    | Emitted
    | Delivered
    | StopAsked
    | Finished
    | Renamed
    | MetadataSet
    | Erased
    | Checkpoint
)
Record = _Known | Unknown
CallChange = Parked | TabClaimed | Decided | Answered | Referred | Reviewed | ToolStarted | ToolFinished
"""The records that change a tool call's entry."""

_KINDS = frozenset(record.__struct_config__.tag for record in get_args(_Known))
_DECODER: msgspec.json.Decoder[Record] = msgspec.json.Decoder(_Known)


def begins_turn_of(record: Record | None, message_id: str) -> bool:
    """Whether the model starts to work on this message, retry or notice with the record."""
    return isinstance(record, Started | Joined | Retried | Notified) and record.input.id == message_id


def encode(record: Record) -> bytes:
    return msgspec.json.encode(record)


def decode(data: bytes) -> Record:
    try:
        return _DECODER.decode(data)
    except msgspec.ValidationError:
        unknown = msgspec.json.decode(data, type=Unknown)
        if unknown.kind in _KINDS:
            raise
        return unknown
