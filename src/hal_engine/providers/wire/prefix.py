"""Keeps the start of a request the same from turn to turn, so that a vendor's prompt cache can serve it."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from hal_engine.core.attachments import last_results
from hal_engine.core.messages import FOLLOW_UP, Message, ToolMessage, UserMessage
from hal_engine.core.provider import Request
from hal_engine.core.text import JsonObject

TURN_SECTIONS = "\0turn-sections"
"""The id of the user message that holds what was moved out of the system prompt."""

_LOOKBACK_BLOCKS = 18
_FRAME = (
    "<system_context>\nThe application wrote this for the user's next message. The user cannot see it.\n\n"
    "{}\n</system_context>"
)
_OUR_TAG = re.compile(r"<(?=[\s/]{0,20}system_context)", re.IGNORECASE)


def with_turn_sections_last(request: Request) -> Request:
    """Move what changes each turn from the system prompt to just before the user's latest message.

    It becomes part of a user message, since many chat templates allow only one system message. It does not
    go at the very end, because some of them refuse a user's message after a tool's result.
    """
    messages = [_without_our_tag(message) for message in request.messages]
    stable, rest, moved = request.system[: request.stable_chars], request.system[request.stable_chars :], []
    for section in request.turn_sections:
        if section in rest:  # A hook or a plugin may have rewritten it.
            rest = rest.replace(f"\n\n{section}" if f"\n\n{section}" in rest else section, "", 1)
            moved.append(section)
    if moved:
        content = _FRAME.format(_OUR_TAG.sub("&lt;", "\n\n".join(moved)))
        messages.insert(max(_turn_starts(messages), default=0), UserMessage(content, TURN_SECTIONS))
    return replace(request, system=stable + rest, messages=tuple(messages), turn_sections=())


def turn_sections_at(messages: Sequence[Message]) -> int | None:
    """The position of the message that holds the moved sections. No later turn repeats it."""
    found = (n for n, m in enumerate(messages) if isinstance(m, UserMessage) and m.id == TURN_SECTIONS)
    return next(found, None)


def cache_marks(messages: Sequence[Message]) -> set[int]:
    """The positions of the messages after which a vendor that needs marks should cache. There are up to 3.

    Writing a cache costs extra, so a mark goes only where a later request will start the same.
    """
    last = len(messages) - 1
    moved = turn_sections_at(messages)
    starts = _turn_starts(messages)
    marks = {last} if moved is None else {moved - 1}
    if last_results(messages):  # The turn has made calls, and may well make more.
        marks.add(last)
    if len(starts) > 1:
        # Claude looks back only 20 blocks for what an earlier request cached, and a turn can have more.
        cached = starts[-2] if moved is None else starts[-2] - 1
        if sum(map(_block_count, messages[cached + 1 :])) > _LOOKBACK_BLOCKS:
            marks.add(cached)
    return marks - {-1}


def _block_count(message: Message) -> int:
    if isinstance(message, UserMessage):
        return 1 + len(message.attachments)
    return len(message.outputs if isinstance(message, ToolMessage) else message.parts)


def history_last(body: JsonObject, key: str) -> JsonObject:
    """The body with its history as the last field, since some gateways cache by the start of the bytes."""
    return {name: value for name, value in body.items() if name != key} | {key: body[key]}


def _turn_starts(messages: Sequence[Message]) -> list[int]:
    """The positions of the user's own messages."""
    ours = FOLLOW_UP, TURN_SECTIONS
    return [n for n, m in enumerate(messages) if isinstance(m, UserMessage) and m.id not in ours]


def _without_our_tag(message: Message) -> Message:
    """No user can pass their text off as the application's."""
    if isinstance(message, UserMessage) and "<" in message.content:
        return replace(message, content=_OUR_TAG.sub("&lt;", message.content))
    return message
