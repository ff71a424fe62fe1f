"""Checks what a caller wants stored in a session, and redacts it. Each function refuses with a HalError."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from hal_engine.core import records as r
from hal_engine.core.commands import MAX_ID_CHARS
from hal_engine.core.errors import HalError
from hal_engine.core.provider import ToolSpec
from hal_engine.core.state import LABEL_CHARS
from hal_engine.core.text import JsonObject, clean_json, fix_surrogates, one_line
from hal_engine.orchestrator.runtime import Runtime
from hal_engine.tools.registry import is_tool_name

MAX_PATTERNS = 1_000


def checked_text(runtime: Runtime, name: str, text: str) -> str:
    """A person's text, as it is stored. Raises HalError if it is blank or too long."""
    if len(text) > (limit := runtime.settings.max_message_chars):
        raise invalid(f"{name} has {len(text)} characters, and the limit is {limit}.")
    if not text.strip():
        raise invalid(f"{name} must not be blank.")
    return runtime.redactor.hide_json(fix_surrogates(text)) if runtime.redactor else fix_surrogates(text)


def checked_post(runtime: Runtime, text: str, author: str, id: str | None) -> r.Input:
    check_id(id)
    name = (
        isinstance(author, str)
        and len(author) <= LABEL_CHARS
        and one_line(fix_surrogates(author), LABEL_CHARS)
    )
    if not name:
        raise invalid(f"author must have 1 to {LABEL_CHARS} characters.")
    return r.Input(
        fix_surrogates(id or uuid.uuid4().hex), "", checked_text(runtime, "content", text), author=name
    )


def checked_json(runtime: Runtime, name: str, value: object, max_bytes: int | None = None) -> Any:
    """JSON from a caller, such as a message's context, as it is stored."""
    if value is None:
        return None
    try:
        encoded = msgspec.json.encode(clean_json(value))
    except (TypeError, ValueError) as error:
        raise invalid(f"{name} must be JSON: {error}.") from None
    if len(encoded) > (limit := max_bytes or runtime.settings.max_context_bytes):
        raise HalError("TOO_LARGE", f"{name} has {len(encoded)} bytes as JSON, and the limit is {limit}.")
    decoded = msgspec.json.decode(encoded)
    return runtime.redactor.hide_json(decoded) if runtime.redactor else decoded


def changed_metadata(runtime: Runtime, metadata: JsonObject, changes: Mapping[str, object]) -> JsonObject:
    if not isinstance(changes, Mapping):
        raise invalid("metadata must be a mapping.")
    merged = {key: value for key, value in {**metadata, **changes}.items() if value is not None}
    return dict(checked_json(runtime, "metadata", merged))


def checked_client_tools(runtime: Runtime, tools: Sequence[ToolSpec]) -> tuple[ToolSpec, ...]:
    """Tools that come with a message. Where the settings allow none, they are passed over."""
    if not (tools and (limit := runtime.settings.max_client_tools)):
        return ()
    if len(tools) > limit:
        raise HalError("TOO_LARGE", f"A message may bring {limit} tools.")
    for tool in tools:
        if not is_tool_name(tool.name):
            raise invalid(
                "A tool's name may have up to 64 letters, digits, _ and -, starting with a letter or _."
            )
        if tool.input_schema.get("type", "object") != "object":
            raise invalid(f'The schema of the tool {tool.name} must have "type": "object".')
    texts = checked_json(runtime, "tools", [[tool.description, tool.input_schema] for tool in tools])
    specs = {
        tool.name: ToolSpec(tool.name, description, {"type": "object", "properties": {}} | schema)
        for tool, (description, schema) in zip(tools, texts, strict=True)
    }
    # The order in which a page registered them must not change the start of the model's request.
    return tuple(specs[name] for name in sorted(specs))


def checked_patterns(name: str, patterns: Sequence[str] | None) -> tuple[str, ...] | None:
    if patterns is None:
        return None
    if isinstance(patterns, str) or not all(isinstance(each, str) for each in patterns):
        raise invalid(f"{name} must be a list of names, or of patterns such as github__*.")
    if len(patterns) > MAX_PATTERNS or any(len(each) > MAX_ID_CHARS for each in patterns):
        raise invalid(f"{name} may have {MAX_PATTERNS} patterns, of {MAX_ID_CHARS} characters each.")
    return tuple(map(fix_surrogates, patterns))


def check_id(id: str | None) -> None:
    if id is not None and not 0 < len(id) <= MAX_ID_CHARS:
        raise invalid(f"id must have 1 to {MAX_ID_CHARS} characters.")


def invalid(message: str) -> HalError:
    return HalError("INVALID_MESSAGE", message)
