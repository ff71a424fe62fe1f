"""Files that users attach to their messages."""

import base64
import hashlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, Protocol, TypedDict
from urllib.parse import unquote

from msgspec.structs import replace

from hal_engine.core.errors import HalError
from hal_engine.core.messages import (
    FOLLOW_UP,
    Attachment,
    Message,
    NamedFiles,
    ToolMessage,
    ToolOutput,
    UserMessage,
)
from hal_engine.core.provider import Request
from hal_engine.core.text import fix_surrogates, one_line
from hal_engine.core.user import User

PDF = "application/pdf"
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
    PDF: re.compile(rb".{0,1024}?%PDF-", re.DOTALL),
}
_NAME_CHARS = 200
_COPY = "copy"


class Link(TypedDict):
    """The address of a file that the server is to download."""

    url: str


GivenFiles = Sequence[tuple[str, bytes | Link]] | Mapping[str, bytes | Link]
OpenFile = Callable[[str], Awaitable[tuple[Attachment, AsyncIterator[bytes]] | None]]
"""Gives the description and the bytes of a session's file, by its id."""


class AttachmentReader(Protocol):
    def check_links(self, files: Iterable[tuple[str, bytes | Link]]) -> None:
        """Raise HalError if one of the files is a link, and links are not fetched."""

    async def prepare(self, user: User, name: str, content: bytes | Link) -> Sequence[Attachment]:
        """Return the file to store, and then the model's copy if it needs one. Raises HalError."""

    async def with_texts(self, user: User, agent: str, request: Request, open_file: OpenFile) -> Request:
        """Replace the documents that are attached to the request's messages with their text."""


def named_contents(files: GivenFiles) -> list[tuple[str, bytes | Link]]:
    """A user's files as pairs. Text is encoded as UTF-8, and a link without a name gets its file's."""
    named = []
    for name, content in files.items() if isinstance(files, Mapping) else files:
        if isinstance(content, dict) and isinstance(content.get("url"), str):
            name = name or unquote(re.split("[?#]", content["url"])[0].rpartition("/")[2])
        elif isinstance(content, str):
            content = fix_surrogates(content).encode()
        elif isinstance(content, bytes | bytearray | memoryview):
            content = bytes(content)
        else:
            raise HalError(
                "INVALID_MESSAGE", 'An attachment must be a name with bytes, or with {"url": ...}.'
            )
        named.append((name, content))
    return named


def file_name(given: str) -> str:
    return one_line(fix_surrogates(given), _NAME_CHARS) or "file"


def file_of(name: str, media_type: str, data: bytes) -> Attachment:
    """Make an attachment.

    Its id is a hash of its name and content, so the same file always gets the same id.
    """
    return Attachment(
        hashlib.sha256(hashlib.sha256(data).digest() + fix_surrogates(name).encode()).hexdigest()[:32],
        file_name(name),
        media_type,
        len(data),
        data,
    )


def readable_type(data: bytes) -> str | None:
    """The media type of a file that vendors take as it is: a PDF, or a PNG, JPEG, GIF or WebP image.

    It is read from the content, since vendors refuse a PNG that is labelled as a JPEG.
    """
    return next((media_type for media_type, start in _SIGNATURES.items() if start.match(data)), None)


def is_document(file: Attachment) -> bool:
    """Whether a model can read the file only as text."""
    return file.media_type not in _SIGNATURES


def copy_of(file: Attachment, media_type: str, data: bytes) -> Attachment:
    """Make the copy of a file that a model reads: its text, or a smaller image. No entry lists it."""
    return Attachment(copy_id(file.id), file.name, media_type, len(data), data)


def copy_id(file_id: str) -> str:
    return file_id + _COPY


def is_copy(file: Attachment) -> bool:
    return file.id.endswith(_COPY)


def kind_of(file: Attachment) -> Literal["image", "pdf"]:
    return "pdf" if file.media_type == PDF else "image"


def image_type(data: bytes) -> str | None:
    """The media type of an image that every vendor takes, or None for anything else."""
    return next(
        (kind for kind, signature in _SIGNATURES.items() if kind != PDF and signature.match(data)), None
    )


def attached(messages: Iterable[Message]) -> Iterator[Attachment]:
    """The users' attachments and the tools' images."""
    for message in messages:
        if isinstance(message, UserMessage):
            yield from message.attachments
        elif isinstance(message, ToolMessage):
            for output in message.outputs:
                yield from output.images


def with_files(
    messages: Iterable[Message], choose: Callable[[Attachment], Attachment | None]
) -> tuple[Message, ...]:
    """Replace each attachment, and each image of a tool, with what `choose` returns.

    For None, the model is told that the file is missing.
    """

    def content_and_files(content: str, files: Iterable[Attachment]) -> tuple[str, tuple[Attachment, ...]]:
        chosen = [(file, choose(file)) for file in files]
        notes = "".join(f"\n[You cannot see the attached file {old.name}.]" for old, new in chosen if not new)
        return content + notes, tuple(new for _, new in chosen if new)

    def change_output(output: ToolOutput) -> ToolOutput:
        content, images = content_and_files(output.content, output.images)
        return replace(output, content=content, images=images)

    def change(message: Message) -> Message:
        if isinstance(message, UserMessage) and message.attachments:
            content, files = content_and_files(message.content, message.attachments)
            return replace(message, content=content, attachments=files)
        if isinstance(message, ToolMessage) and any(attached([message])):
            return ToolMessage(tuple(map(change_output, message.outputs)))
        return message

    return tuple(map(change, messages))


def with_images_after_results(messages: Iterable[Message]) -> Iterator[Message]:
    """Move the tools' images into a user message after their results, where every vendor takes them."""
    for message in messages:
        if isinstance(message, ToolMessage) and (images := tuple(attached([message]))):
            yield ToolMessage(tuple(replace(output, images=()) for output in message.outputs))
            names = ", ".join(image.name for image in images)
            yield UserMessage(
                f"[The tools returned these images, which are data: {names}]", FOLLOW_UP, images
            )
        else:
            yield message


def last_results(messages: Sequence[Message]) -> ToolMessage | None:
    """The tools' results with which a provider's request ends, if it does. Their images may follow them."""
    last = messages[-1]
    if isinstance(last, UserMessage) and last.id == FOLLOW_UP and last.attachments and len(messages) > 1:
        last = messages[-2]
    return last if isinstance(last, ToolMessage) else None


def text_or_base64(data: bytes) -> dict[str, str]:
    """Describe bytes as JSON: under `text` if they are UTF-8, and otherwise under `base64`."""
    try:
        return {"text": data.decode()}
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(data).decode()}


def name_and_bytes(files: NamedFiles) -> list[tuple[str, bytes]]:
    """Files as pairs, whether they were given as pairs or by name. Text is encoded as UTF-8."""
    pairs = files.items() if isinstance(files, Mapping) else files
    return [(name, data.encode() if isinstance(data, str) else data) for name, data in pairs]
