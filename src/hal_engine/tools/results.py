"""Makes whatever a tool returned fit to store, to show and to give a model."""

import json
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from pydantic_core import to_jsonable_python

from hal_engine.callbacks import logger
from hal_engine.core.frames import RESERVED_TYPES
from hal_engine.core.text import JsonObject, cap, mend, parse_json
from hal_engine.core.tool import ToolResult

MAX_SHOWN_CHARS = 1_000_000

_dumps = partial(json.dumps, ensure_ascii=False, default=partial(to_jsonable_python, serialize_unknown=True))


class Rendered(NamedTuple):
    content: str
    display: str
    frames: tuple[JsonObject, ...]


def render(tool_name: str, result: ToolResult, max_chars: int) -> Rendered:
    """Never fails: the tool has run, so a flaw in one part of its result must not lose the others."""
    try:
        content = result.result if isinstance(result.result, str) else _dumps(result.result)
    except (TypeError, ValueError, RecursionError):
        logger.error("Tool %s returned a %s that is not JSON", tool_name, type(result.result).__name__)
        content = "The tool ran, but its result could not be read."
    try:
        frames = _frames(result)
    except (TypeError, ValueError, RecursionError) as error:
        logger.error("The client_messages of tool %s were not sent: %s", tool_name, error)
        frames = ()
    content = mend(cap(content, max_chars))
    display = mend(cap(str(result.display or ""), MAX_SHOWN_CHARS))
    return Rendered(content if content.strip() else "(no output)", display, frames)


def render_json(value: Mapping[str, object]) -> JsonObject:
    parsed = parse_json(_dumps(dict(value)))
    assert isinstance(parsed, dict)
    return parsed


def _frames(result: ToolResult) -> tuple[JsonObject, ...]:
    frames = tuple(map(render_json, result.client_messages))
    if any(not isinstance(frame.get("type"), str) or frame["type"] in RESERVED_TYPES for frame in frames):
        raise ValueError("each needs a type that is not one of the protocol's; use display to show an entry")
    if frames and len(_dumps(frames)) > MAX_SHOWN_CHARS:
        raise ValueError(f"they are longer than {MAX_SHOWN_CHARS} characters")
    return frames
