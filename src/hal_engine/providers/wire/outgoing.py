"""What every vendor's request needs, whatever its format."""

import hashlib
import re

from hal_engine.core.messages import Part, ToolMessage
from hal_engine.core.provider import Request
from hal_engine.core.text import JsonObject

_NOT_PLAIN = re.compile(r"[^A-Za-z0-9_-]")


def tool_choice(request: Request, setting: str | None) -> str | None:
    """`auto`, `none`, `required`, a tool's name, or None for the vendor's default."""
    if request.must_answer:
        return "none"
    # Forcing a call after a result too would never let the model answer.
    is_forced = setting not in (None, "auto", "none")
    return None if is_forced and isinstance(request.messages[-1], ToolMessage) else setting


def echoed(part: Part, vendor: str) -> JsonObject:
    """What this vendor wants back with the part. Empty if another one wrote it."""
    return part.echo.data if part.echo and part.echo.vendor == vendor else {}


def plain_name(name: str) -> str:
    """A name that the model made up must not make the history unacceptable for ever."""
    return _NOT_PLAIN.sub("_", name)[:64] or "unnamed"


def plain_id(id: str, limit: int = 64) -> str:
    """Another vendor's id for a call, in a form that this one takes. Different ids stay different."""
    if len(id) > limit or _NOT_PLAIN.search(id):
        return hashlib.sha256(id.encode()).hexdigest()[:limit]
    return id


def with_extra(ours: JsonObject, extra: JsonObject) -> JsonObject:
    """Merges at every depth, for an API whose options are nested. A null removes a field."""
    merged = dict(ours)
    for name, value in extra.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict) and isinstance(ours.get(name), dict):
            merged[name] = with_extra(ours[name], value)
        else:
            merged[name] = value
    return merged
