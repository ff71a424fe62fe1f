"""The conversation as a model sees it, the same for every vendor."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeVar

from msgspec import Struct, field, json
from msgspec.structs import replace

from hal_engine.core.text import JsonObject, parse_json


class Value(Struct, frozen=True, omit_defaults=True):
    """An immutable struct. Fields that hold their default are not stored."""


V = TypeVar("V", bound=Value)


def checked(value: V) -> V:
    """Return the value as it would be read back from a log.

    Raises if outside code gave a field the wrong type.
    """
    return json.decode(json.encode(value), type=type(value), strict=False)


class Echo(Value, frozen=True):
    """Something that a vendor wants back with a part, such as a signature. Other vendors ignore it."""

    vendor: str
    data: JsonObject


class Text(Value, frozen=True, tag="text"):
    text: str
    echo: Echo | None = None


class Thinking(Value, frozen=True, tag="thinking"):
    text: str
    echo: Echo | None = None


class ToolCall(Value, frozen=True, tag="tool_call"):
    name: str
    arguments: JsonObject = {}
    id: str = ""
    """The vendor's id. In a request it is never empty, and no other call has it."""
    problem: str | None = None
    """Why the model's arguments could not be read. Such a call is answered, not run."""
    echo: Echo | None = None

    @classmethod
    def parse(cls, name: str, arguments: str, id: str = "", echo: Echo | None = None) -> "ToolCall":
        """A call whose arguments arrived as JSON text, which may be empty or broken."""
        try:
            parsed = parse_json(arguments.strip() or "{}", strict=False)
            if isinstance(parsed, str):  # Some servers encode the arguments twice.
                parsed = parse_json(parsed.strip() or "{}", strict=False)
        except ValueError as error:
            return cls(name, {}, id, f"they are not valid JSON ({error})", echo)
        if parsed is None or parsed == []:  # That is how some servers write "no arguments".
            return cls(name, {}, id, None, echo)
        if not isinstance(parsed, dict):
            return cls(name, {}, id, "they are not a JSON object", echo)
        return cls(name, parsed, id, None, echo)


Part = Text | Thinking | ToolCall

NamedFiles = Sequence[tuple[str, bytes]] | Mapping[str, bytes]


class Attachment(Value, frozen=True, rename="camel"):
    """A file of a session. The log holds this reference, and the store holds the bytes apart from it."""

    id: str
    name: str
    media_type: str
    size: int
    data: bytes = b""
    """The file's bytes.

    Only a request has them, and then the file is a PDF or a PNG, JPEG, GIF or WebP image.
    """


class ToolOutput(Value, frozen=True):
    id: str
    """The `id` of the `ToolCall` that this answers."""
    name: str
    content: str
    is_error: bool = False
    images: tuple[Attachment, ...] = ()
    """The call's images. A provider gets them in a user message after the results, and not here."""


FOLLOW_UP = "\0follow-up"
"""The id of a user message that the engine wrote. It means nothing without the exchange before it."""


class UserMessage(Value, frozen=True, tag="user"):
    content: str
    id: str = ""
    attachments: tuple[Attachment, ...] = ()


class AssistantMessage(Value, frozen=True, tag="assistant"):
    parts: tuple[Part, ...]
    """The parts in the order in which they were streamed.

    At least one is a call, or a text that is not blank.
    """

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]


class ToolMessage(Value, frozen=True, tag="tool"):
    outputs: tuple[ToolOutput, ...]
    """One output for each call of the message before, in the same order."""


Message = UserMessage | AssistantMessage | ToolMessage


COST_DIGITS = 9
"""Costs are rounded to a billionth of a dollar."""


class Usage(Value, frozen=True, rename="camel"):
    """Token counts. Cached tokens are part of the input, and reasoning tokens are part of the output."""

    # A field with a factory is encoded even when it is 0, which clients rely on.
    input_tokens: int = field(default_factory=int)
    output_tokens: int = field(default_factory=int)
    cached_tokens: int = field(default_factory=int)
    cache_write_tokens: int = field(default_factory=int)
    reasoning_tokens: int = field(default_factory=int)
    estimated: bool = field(default_factory=bool)
    """Whether some counts are estimates, because the vendor never reported them, as for a stopped stream."""
    cost: float | None = None
    """In US dollars. None if the price of any of the tokens is unknown."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        costs = [each.cost for each in (self, other) if each.cost is not None]
        is_known = costs and not any(each.cost is None and each.total_tokens for each in (self, other))
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.estimated or other.estimated,
            round(sum(costs), COST_DIGITS) if is_known else None,
        )


FinishReason = Literal["stop", "length", "refusal"]
"""`stop` also covers a reply that ends in tool calls."""


def without_unanswered(history: tuple[Message, ...]) -> tuple[Message, ...]:
    """Blank what follows the model's last reply, or the filter that refused it would refuse every turn."""
    note = "[The provider's content filter refused this, so it is left out.]"
    messages = list(history)
    for position, message in reversed(list(enumerate(history))):
        if isinstance(message, AssistantMessage):
            break
        if isinstance(message, UserMessage):
            messages[position] = UserMessage(note, message.id)
        else:
            messages[position] = ToolMessage(tuple(replace(each, content=note) for each in message.outputs))
    return tuple(messages)
