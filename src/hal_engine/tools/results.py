"""Makes whatever a tool returned fit to store, to show and to give a model."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hal_engine.core.errors import HalError
from hal_engine.core.frames import RESERVED_TYPES
from hal_engine.core.messages import checked
from hal_engine.core.records import Noted, Role
from hal_engine.core.redaction import MAX_HELD_CHARS, Redactor
from hal_engine.core.text import JsonObject, cap, clean_json, fix_surrogates, parse_json
from hal_engine.core.tool import Note, ToolResult
from hal_engine.diagnostics import log_failure, logger
from hal_engine.tools.plain_data import Unreadable, plain_data

MAX_SHOWN_CHARS = 1_000_000
MAX_NOTE_CHARS = 200_000
MAX_ENTRIES = 100

_ENTRY_FRAMES = ("entry_upsert", "entry_delta", "entry_commit")
_JSON_STRING = re.compile(r'"((?:[^"\\]|\\u.{4}|\\[^u])*+)("?)')
"""Its body, and its closing quote unless the text was cut before that."""


class _Unsendable(Exception):
    """Says what is wrong with a tool's frames, in words that are safe to log."""


class Rendered(NamedTuple):
    content: str
    entries: Sequence[tuple[Role, str]]
    """The role and the text of each entry that the tool shows."""
    frames: tuple[JsonObject, ...]
    is_unreadable: bool


def render(tool_name: str, result: ToolResult, max_chars: int, redactor: Redactor | None = None) -> Rendered:
    """Never fails: the tool has run, so a flaw in one part of its result must not lose the others."""
    is_unreadable = False
    try:
        content = result.result if isinstance(result.result, str) else _dumps(result.result)
    except Exception as error:
        log_failure(f"Writing the {type(result.result).__name__} from tool {tool_name} as JSON", error)
        cause = f" It is of the type {error}." if isinstance(error, Unreadable) else ""
        content, is_unreadable = f"The tool ran, but its result could not be read.{cause}", True
    if redactor and not isinstance(result.result, str):
        content = _hide_escaped(content, max_chars + MAX_HELD_CHARS, redactor)
    frames: tuple[JsonObject, ...] = ()
    entries: list[tuple[Role, str]] = [("assistant", str(result.display))] if result.display else []
    try:
        messages = _client_messages(result)
        entries += _entries_among(messages)
        frames = _own_frames(messages)
    except _Unsendable as error:
        logger.error("The client_messages of tool %s were not sent: %s", tool_name, error)
    except Exception as error:
        log_failure(f"Writing the client_messages of tool {tool_name} as JSON", error)
    content = _fit(content, max_chars, redactor)
    entries = [(role, _fit(text, MAX_SHOWN_CHARS, redactor)) for role, text in entries]
    return Rendered(content if content.strip() else "(no output)", entries, frames, is_unreadable)


def _hide_escaped(text: str, end: int, redactor: Redactor) -> str:
    """Searches JSON's strings as they read: an escaped line break would join its n to the next word."""

    def hide(string: re.Match[str]) -> str:
        if "\\" not in string[1]:
            return string[0]
        return _dumps(redactor.hide_or_withhold(json.loads(f'"{string[1]}"')))[:-1] + string[2]

    return _JSON_STRING.sub(hide, text[:end]) + text[end:]


def _fit(text: str, limit: int, redactor: Redactor | None) -> str:
    """Redacts before it cuts, or the cut could leave half a secret that nothing recognises."""
    if redactor:
        searched = limit + MAX_HELD_CHARS
        try:
            text = redactor.scrubbed(text[:searched]) + text[searched:]
            head, end = redactor.release(text[:searched], 0, min(limit, len(text)))
        except HalError as error:
            return error.message
        return fix_surrogates(cap(head + " " * (len(text) - end), len(head)))
    return fix_surrogates(cap(text, limit))


def render_notes(notes: Sequence[Note], by: str, index: int, now: float) -> list[Noted]:
    """Never fails: a note that cannot be stored is logged and left out."""
    records = []
    for note in notes:
        try:
            # As deep as it will lie among the session's notes, which are copied for each reader.
            data = render_json({"note": note.data})["note"]
            if len(_dumps(data)) > MAX_NOTE_CHARS:
                logger.error(
                    "The note %s was not stored: it has over %d characters", note.name, MAX_NOTE_CHARS
                )
            else:
                records.append(
                    checked(
                        Noted(now, index, fix_surrogates(note.name), data, bool(note.shown), note.usage, by)
                    )
                )
        except Exception as error:
            log_failure("Writing a note as JSON", error)
    return records


def render_data(tool_name: str, data: object) -> tuple[object, str]:
    """A result's `data` as JSON, or else None and the reason why it cannot be stored."""
    if data is None:
        return None, ""
    try:
        # A table with gaps has NaN, for which JavaScript also writes null.
        parsed = clean_json(json.loads(_dumps(data), parse_constant=lambda name: None))
    except Exception as error:
        log_failure(f"Writing the data of tool {tool_name} as JSON", error)
        return None, "it is not JSON"
    if len(_dumps(parsed)) > MAX_SHOWN_CHARS:
        logger.error(
            "The data of tool %s was not stored: it has over %d characters", tool_name, MAX_SHOWN_CHARS
        )
        return None, "it is too large"
    return parsed, ""


def render_json(value: Mapping[str, object]) -> JsonObject:
    parsed = parse_json(_dumps(dict(value)))
    assert isinstance(parsed, dict)
    return parsed


def _dumps(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        return json.dumps(plain_data(value), ensure_ascii=False)


def _client_messages(result: ToolResult) -> list[JsonObject]:
    messages = [*map(render_json, result.client_messages)]
    if messages and len(_dumps(messages)) > MAX_SHOWN_CHARS:
        raise _Unsendable(f"they are longer than {MAX_SHOWN_CHARS} characters")
    return messages


def _entries_among(messages: Sequence[JsonObject]) -> list[tuple[Role, str]]:
    """The entries that a tool wrote as the protocol's frames. The server gives them their indices."""
    entries: list[tuple[Role, str]] = []
    for message in messages:
        match message:
            case {
                "type": "entry_upsert",
                "entry": {"role": "assistant" | "thinking" as role, "content": str(text)},
            }:
                entries.append(("thinking" if role == "thinking" else "assistant", text))
            case {"type": "entry_delta", "delta": str(text)} if entries:
                entries[-1] = entries[-1][0], entries[-1][1] + text
            case {"type": "entry_upsert" | "entry_delta"}:
                raise _Unsendable("an entry needs the role assistant or thinking, and text as its content")
    if len(entries) > MAX_ENTRIES:
        raise _Unsendable(f"they hold more than {MAX_ENTRIES} entries")
    return entries


def _own_frames(messages: Sequence[JsonObject]) -> tuple[JsonObject, ...]:
    frames = tuple(message for message in messages if message.get("type") not in _ENTRY_FRAMES)
    if any(not isinstance(frame.get("type"), str) or frame["type"] in RESERVED_TYPES for frame in frames):
        raise _Unsendable("each needs a type that is not one of the protocol's; use display to show an entry")
    return frames
