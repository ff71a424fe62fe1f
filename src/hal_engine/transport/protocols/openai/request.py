"""Reads a chat completion request as a history and one new message."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Literal, NamedTuple

import msgspec

from hal_engine.core.attachments import Link
from hal_engine.core.errors import HalError
from hal_engine.core.messages import AssistantMessage, Message, Text, UserMessage, Value
from hal_engine.transport.protocols.uploads import from_url

MAX_MESSAGES = 10_000
MAX_HISTORY_CHARS = 4_000_000


class _Text(Value, frozen=True, tag="text"):
    """A content part that holds text."""

    text: str


class _Refusal(Value, frozen=True, tag="refusal"):
    """A content part that holds an earlier refusal by the model."""

    text: str = msgspec.field(name="refusal")


class _ImageUrl(Value, frozen=True):
    """The address of an image, or a data URL."""

    url: str


class _Image(Value, frozen=True, tag="image_url"):
    """A content part that holds an image."""

    image_url: _ImageUrl


class _FileData(Value, frozen=True):
    """A file's name, and its bytes as a data URL."""

    file_data: str = ""
    filename: str | None = None


class _File(Value, frozen=True, tag="file"):
    """A content part that holds a file."""

    file: _FileData


class _Message(Value, frozen=True):
    """One item of the request's `messages`."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Text | _Refusal | _Image | _File] | None = None

    @property
    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        return _joined([part.text for part in self.content if isinstance(part, _Text | _Refusal)])

    def files(self) -> Iterator[tuple[str, str]]:
        """Yield the name and the URL of each image and file in the message."""
        for part in self.content if isinstance(self.content, list) else ():
            if isinstance(part, _Image):
                yield "image", part.image_url.url
            elif isinstance(part, _File):
                yield part.file.filename or "file", part.file.file_data


class _StreamOptions(Value, frozen=True):
    """The request's `stream_options`."""

    include_usage: bool | None = None


class _Format(Value, frozen=True):
    """The request's `response_format`."""

    type: str


class Conversation(NamedTuple):
    """The earlier messages of a request, and the text and files of its last one."""

    history: tuple[Message, ...]
    content: str
    attachments: list[tuple[str, bytes | Link]]


class CompletionRequest(Value, frozen=True):
    """The body of a request for a chat completion.

    Parameters that are not named here, such as `temperature`, are ignored, because the host sets them.
    So are `tools`: a model may always answer without calling any, and some clients send them unasked.
    """

    model: str
    messages: Annotated[list[_Message], msgspec.Meta(max_length=MAX_MESSAGES)]
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: int | None = None
    tool_choice: object = None
    function_call: object = None
    response_format: _Format | None = None
    modalities: list[str] | None = None
    logprobs: bool | None = None

    def __post_init__(self) -> None:
        """Refuse parameters that would make the caller expect another kind of answer than it gets."""
        for is_asked, cause in (
            (self.n not in (None, 1), "n must be 1"),
            (
                any(
                    choice not in (None, "auto", "none") for choice in (self.tool_choice, self.function_call)
                ),
                "tool_choice must be auto or none, since this server calls only its own tools",
            ),
            (self.response_format not in (None, _Format("text")), "response_format must be text"),
            (set(self.modalities or ()) - {"text"}, "modalities must be text"),
            (self.logprobs, "logprobs are not supported"),
        ):
            if is_asked:
                raise _invalid(f"{cause}.")

    def conversation(self) -> Conversation:
        """Split the messages into a history and a new message.

        System and developer messages become part of the new message, so that nothing in a request has more
        authority than the user's own words.
        """
        dialogue = [message for message in self.messages if message.role not in ("system", "developer")]
        if not dialogue or dialogue[-1].role != "user":
            raise _invalid("messages must end with a user message.")
        *earlier, last = dialogue
        if not all(url for message in dialogue for _, url in message.files()):
            raise _invalid("A file must be a data URL. This server knows no file ids.")
        attachments = [(name, from_url(url)) for name, url in last.files()]
        if not last.text.strip() and not attachments:
            raise _invalid("The last message must not be blank.")
        instructions = _joined(
            [message.text for message in self.messages if message.role in ("system", "developer")]
        )
        content = _joined([instructions and f"[From the user's app:]\n{instructions}\n[End.]", last.text])
        return Conversation(_history(earlier), content, attachments)


def _history(messages: Sequence[_Message]) -> tuple[Message, ...]:
    """Turn earlier messages into a history that any vendor accepts.

    It starts with the user, its roles alternate, and it has no blank text and no tool calls.
    """
    texts = [
        (message.role, text)
        for message in messages
        if message.role in ("user", "assistant")
        and (
            text := _joined(
                [message.text, *("[You can no longer see a file sent here.]" for _ in message.files())]
            )
        )
    ]
    if sum(len(text) for _, text in texts) > MAX_HISTORY_CHARS:
        raise HalError("TOO_LARGE", f"The earlier messages may have {MAX_HISTORY_CHARS} characters in all.")
    if texts and texts[0][0] != "user":
        texts.insert(0, ("user", "[The conversation begins.]"))
    runs = ((role, _joined([text for _, text in run])) for role, run in groupby(texts, lambda pair: pair[0]))
    return tuple(
        UserMessage(text) if role == "user" else AssistantMessage((Text(text),)) for role, text in runs
    )


def _joined(texts: Sequence[str]) -> str:
    return "\n\n".join(text for text in texts if text.strip())


def _invalid(message: str) -> HalError:
    return HalError("INVALID_MESSAGE", message)
