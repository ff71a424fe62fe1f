"""The parts of writing a request that are the same for every vendor."""

import hashlib
import re

from hal_engine.core.attachments import last_results
from hal_engine.core.messages import Part
from hal_engine.core.provider import Request
from hal_engine.core.text import JsonObject

_NOT_PLAIN = re.compile(r"[^A-Za-z0-9_-]")


def tool_choice(request: Request, setting: str | None) -> str | None:
    """The choice for this call: `auto`, `none`, `required`, a tool's name, or None for the default."""
    if request.must_answer:
        return "none"
    # A call is not forced after a tool's result, or the model could never answer.
    is_forced = setting not in (None, "auto", "none")
    return None if is_forced and last_results(request.messages) else setting


def echoed(part: Part, vendor: str) -> JsonObject:
    """The data that this vendor wants back with the part. It is empty if another vendor wrote the part."""
    return part.echo.data if part.echo and part.echo.vendor == vendor else {}


def plain_name(name: str) -> str:
    """A tool's name in a form that vendors accept.

    Otherwise a name that the model made up would fail every later turn.
    """
    return _NOT_PLAIN.sub("_", name)[:64] or "unnamed"


def plain_id(id: str, limit: int = 64) -> str:
    """A call's id in a form that vendors accept, whoever made it. Different ids stay different."""
    if len(id) > limit or _NOT_PLAIN.search(id):
        return hashlib.sha256(id.encode()).hexdigest()[:limit]
    return id


def with_extra(ours: JsonObject, extra: JsonObject) -> JsonObject:
    """Merge `extra` into a body at every depth. A null in `extra` removes the field."""
    merged = dict(ours)
    for name, value in extra.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict) and isinstance(ours.get(name), dict):
            merged[name] = with_extra(ours[name], value)
        else:
            merged[name] = value
    return merged
