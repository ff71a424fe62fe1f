"""Fits a history into a model's context window."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from sys import getsizeof

import msgspec
from cachetools import LRUCache
from msgspec.structs import replace

from hal_engine.core.attachments import PDF
from hal_engine.core.messages import (
    FOLLOW_UP,
    AssistantMessage,
    Attachment,
    Message,
    Part,
    Text,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from hal_engine.core.provider import Request
from hal_engine.core.text import cap

_MESSAGE_OVERHEAD = 4
_SHORTEST_OUTPUT = 200
_IMAGE_TOKENS = 1_600
_BYTES_PER_PAGE = 100_000
_SESSIONS_KEPT = 10_000


def text_tokens(text: str) -> int:
    """Estimate a text's tokens on the high side for any tokenizer, as one for every three bytes of UTF-8."""
    return (len(text) if text.isascii() else len(text.encode(errors="replace"))) // 3 + 1


def part_tokens(part: Part) -> int:
    if isinstance(part, ToolCall):
        return len(msgspec.json.encode((part.name, part.arguments))) // 3 + _MESSAGE_OVERHEAD
    return text_tokens(part.text)


def _file_tokens(file: Attachment) -> int:
    """Estimate a file's tokens.

    Vendors scale images down to a fixed size, and a PDF's pages are guessed from its bytes.
    """
    return _IMAGE_TOKENS * (1 + file.size // _BYTES_PER_PAGE if file.media_type == PDF else 1)


def message_tokens(message: Message) -> int:
    if isinstance(message, UserMessage):
        return _MESSAGE_OVERHEAD + text_tokens(message.content) + sum(map(_file_tokens, message.attachments))
    if isinstance(message, AssistantMessage):
        return _MESSAGE_OVERHEAD + sum(map(part_tokens, message.parts))
    return sum(
        _MESSAGE_OVERHEAD + text_tokens(output.content) + _IMAGE_TOKENS * len(output.images)
        for output in message.outputs
    )


def request_tokens(request: Request) -> int:
    return _preamble_tokens(request) + sum(map(message_tokens, request.messages))


def history_bytes(history: Sequence[Message]) -> int:
    """About how much memory the messages' texts take."""
    size = 0
    for message in history:
        if isinstance(message, UserMessage):
            size += getsizeof(message.content)
        elif isinstance(message, ToolMessage):
            size += sum(getsizeof(output.content) for output in message.outputs)
        else:
            size += sum(getsizeof(part.text) for part in message.parts if not isinstance(part, ToolCall))
    return size


def latest(history: tuple[Message, ...], max_messages: int) -> tuple[Message, ...]:
    """The last messages, cut before a user's message so that no call loses its result.

    The last user message and all that follows it are kept, however many they are.
    """
    cut = max(len(history) - max_messages, 0)
    for position in (*range(cut, len(history)), *reversed(range(cut))):
        message = history[position]
        if isinstance(message, UserMessage) and (message.id != FOLLOW_UP or position == 0):
            return history[position:]
    return ()


def capped(messages: tuple[Message, ...], limit: int) -> tuple[Message, ...]:
    """Cut each text to `limit` characters, except in the user's newest message, which is being answered."""
    newest = next((m for m in reversed(messages) if isinstance(m, UserMessage)), None)

    def cut(message: Message) -> Message:
        if isinstance(message, ToolMessage):
            return _cap_outputs(message, limit)
        if isinstance(message, UserMessage):
            return message if message is newest else replace(message, content=cap(message.content, limit))
        parts = (
            Text(cap(part.text, limit)) if isinstance(part, Text) and len(part.text) > limit else part
            for part in message.parts
        )
        return replace(message, parts=tuple(parts))

    return tuple(map(cut, messages))


def fit(request: Request, max_tokens: int) -> Request:
    """Drop the oldest exchanges until the request fits. If the newest is too large, cut its tool output."""
    room = max_tokens - _preamble_tokens(request)
    used = fitting = 0
    for message in reversed(request.messages):
        used += message_tokens(message)
        if used > room:
            break
        fitting += 1
    else:
        return request
    messages = latest(request.messages, fitting)
    return replace(request, messages=messages if len(messages) <= fitting else _shorten(messages, room))


def count_in_steps(message_count: int, max_messages: int) -> int:
    """How many of a session's last messages to send, so that the first changes only every half window."""
    step = max(max_messages // 2, 1)
    steps = math.ceil(max(message_count - max_messages, 0) / step)
    return message_count - steps * step


class StepTrimmer:
    """Fits requests as `fit` does, but drops half the history at once.

    A vendor caches the start of a request, so one whose first message changes every turn is never cached.
    """

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._first_kept: LRUCache[str, str] = LRUCache(_SESSIONS_KEPT)
        """By session, the id of the message at the last cut. A shorter prompt must not move the cut back."""

    def fit(self, request: Request) -> Request:
        messages, session = request.messages, request.session_id or ""
        ids = [m.id if isinstance(m, UserMessage) and m.id != FOLLOW_UP else "" for m in messages]
        first_kept = self._first_kept.get(session)
        start = ids.index(first_kept) if first_kept in ids else 0
        room = self._max_tokens - _preamble_tokens(request)
        # Cuts depend only on the messages, so another replica, which remembers none, mostly makes the same.
        sizes = [*map(message_tokens, messages[start:])]
        left, dropped, step = sum(sizes), 0, min(self._max_tokens // 2, room * 2 // 3)
        cut = start
        for position, size in enumerate(sizes, start):
            if left <= room:
                break
            if ids[position] and dropped >= step:
                cut, left, dropped = position, left - dropped, 0
            dropped += size
        if cut and session:
            self._first_kept[session] = ids[cut]
        trimmed = replace(request, messages=messages[cut:]) if cut else request
        return trimmed if left <= room else fit(trimmed, self._max_tokens)


def trimmer(max_tokens: int, *, in_steps: bool) -> Callable[[Request], Request]:
    return StepTrimmer(max_tokens).fit if in_steps else partial(fit, max_tokens=max_tokens)


def _preamble_tokens(request: Request) -> int:
    return text_tokens(request.system) + len(msgspec.json.encode(request.tools)) // 3


def _shorten(messages: Sequence[Message], room: int) -> tuple[Message, ...]:
    outputs = [output for m in messages if isinstance(m, ToolMessage) for output in m.outputs]
    limit = max((len(output.content) for output in outputs), default=0)
    shortened = tuple(messages)
    while limit > _SHORTEST_OUTPUT and sum(map(message_tokens, shortened)) > room:
        limit = max(limit * 3 // 4, _SHORTEST_OUTPUT)
        shortened = tuple(_cap_outputs(m, limit) if isinstance(m, ToolMessage) else m for m in messages)
    return shortened


def _cap_outputs(message: ToolMessage, limit: int) -> ToolMessage:
    """Cut each output to `limit`.

    One that is just over it stays whole, since the note about the cut would be longer.
    """
    return ToolMessage(
        tuple(
            replace(output, content=min(output.content, cap(output.content, limit), key=text_tokens))
            for output in message.outputs
        )
    )
