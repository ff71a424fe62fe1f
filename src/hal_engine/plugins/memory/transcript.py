"""Writes a conversation as plain text, in pieces of a bounded size."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hal_engine.core.messages import FOLLOW_UP, AssistantMessage, Message, UserMessage

_OMITTED_TOOLS = ("remember", "forget")
"""Calls of these tools are left out. They hold facts, and a copy in the summary could not be erased."""


class Cursor(NamedTuple):
    """A position in a conversation's transcript."""

    messages: int
    """How many messages have been read whole."""
    chars: int
    """How many characters of the next message have been read."""


def pieces(messages: Sequence[Message], start: Cursor, max_bytes: int) -> Iterator[tuple[str, Cursor]]:
    """Yield each piece of the transcript with the position at which it ends.

    `start` is the position of the first of the messages in its session.
    """
    (position, skipped), piece, room = start, "", max_bytes
    for message in messages:
        text = _as_text(message)
        while len(taken := first_bytes(text[skipped : skipped + room], room)) < len(text) - skipped:
            if not piece:  # Only a message that no piece can hold is split.
                piece, skipped = taken, skipped + len(taken)
            yield piece, Cursor(position, skipped)
            piece, room = "", max_bytes
        piece, room = piece + taken, room - len(taken.encode())
        position, skipped = position + 1, 0
    if messages:
        yield piece, Cursor(position, 0)


def first_bytes(text: str, limit: int) -> str:
    return text.encode()[:limit].decode(errors="ignore")


def _as_text(message: Message) -> str:
    if isinstance(message, UserMessage) and message.id == FOLLOW_UP:
        lines = [f"Note from the server to the assistant: {message.content}"]
    elif isinstance(message, UserMessage):
        lines = [f"User: {message.content}", *(f"User attached: {f.name}" for f in message.attachments)]
    elif isinstance(message, AssistantMessage):
        lines = [f"Assistant: {message.text}"] if message.text.strip() else []
        lines += [
            f"Assistant called {call.name}: {json.dumps(call.arguments, ensure_ascii=False)}"
            for call in message.tool_calls
            if call.name not in _OMITTED_TOOLS
        ]
    else:
        lines = [f"Result of {out.name}: {out.content}" for out in message.outputs]
    return "".join(f"{line}\n" for line in lines)
