"""Checks what a caller wants stored in a session, and redacts it. Each function refuses with a HalError."""

import asyncio
import math
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace
from pydantic.alias_generators import to_snake

from hal_engine.audience import visible_to
from hal_engine.callbacks import call
from hal_engine.config.parse import parse_section
from hal_engine.config.plans import limit_for
from hal_engine.config.prompt import OverlaySettings, PromptSettings
from hal_engine.core import records as r
from hal_engine.core.attachments import GivenFiles, file_name, is_copy, named_contents
from hal_engine.core.commands import MAX_ID_CHARS
from hal_engine.core.errors import HalError
from hal_engine.core.hooks import InputEvent
from hal_engine.core.messages import Attachment
from hal_engine.core.prompt import Overlay
from hal_engine.core.provider import ToolSpec
from hal_engine.core.records import DEFAULT_AGENT
from hal_engine.core.state import LABEL_CHARS, WITHHELD
from hal_engine.core.steps import OUT_OF_TOKENS
from hal_engine.core.text import JsonObject, cap, clean_json, fix_surrogates, one_line
from hal_engine.core.user import User
from hal_engine.diagnostics import log_failure
from hal_engine.orchestrator.agent import Agent
from hal_engine.orchestrator.runtime import Runtime
from hal_engine.orchestrator.storage.files import MAX_REQUEST_BYTES
from hal_engine.tools.registry import is_tool_name

MAX_PATTERNS = 1_000

T = TypeVar("T")
PromptOverride = PromptSettings | Mapping[str, object]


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


async def max_tokens_for(runtime: Runtime, user: User) -> int | None:
    """A limit that depends on the user is fixed with the message, while their claims are known."""
    limit = runtime.settings.budget.tokens_per_turn
    if not callable(limit):
        return None
    tokens = await limit_for(user, limit, "budget.tokens_per_turn")
    if tokens == 0:
        raise HalError(OUT_OF_TOKENS.code, OUT_OF_TOKENS.message)
    return None if tokens is None else math.ceil(tokens)


async def rewritten_by_hook(
    runtime: Runtime, user: User, session_id: str, agent: Agent, message: r.Input
) -> r.Input:
    """The message as `before_user_input` leaves it. If that hook fails, the message is refused."""
    if not (hook := agent.hooks.before_user_input):
        return message
    event = InputEvent(user, session_id, message.turn_id, message.content)
    try:
        async with asyncio.timeout(runtime.settings.hook_seconds):
            rewritten = await call(hook, event)
        if rewritten is not None and rewritten != message.content:
            message = replace(message, content=fix_surrogates(rewritten) or WITHHELD)
    except HalError:
        raise
    except Exception as error:
        log_failure("before_user_input", error)
        raise HalError("SERVER_ERROR", "Something went wrong on the server.") from None
    return replace(message, is_rewritten=True)


def checked_client_result(runtime: Runtime, value: object) -> tuple[str, object]:
    """The result of a client's tool as the model reads it, and as its entry keeps it."""
    data = checked_json(runtime, "content", value, runtime.settings.max_message_chars)
    text = data if isinstance(data, str) else msgspec.json.encode(data).decode()
    is_empty = data is None or not text.strip()
    return "(no output)" if is_empty else cap(text, runtime.settings.max_tool_result_chars), data


async def checked_files(runtime: Runtime, user: User, attachments: GivenFiles) -> Sequence[Attachment]:
    """Check and convert a message's attachments. The result also has the copies that a model reads."""
    if user.is_guest and not runtime.guests_may_attach:
        raise HalError("FORBIDDEN", "Sign in to attach files.")
    if len(attachments) > (limit := runtime.settings.max_attachments):
        raise invalid(f"A message may have {limit} attachments.")
    reader, files = runtime.attachments, list[Attachment]()
    for name, content in named_contents(attachments):
        files += await reader.prepare(user, file_name(redacted(runtime, name)), content)
    if sum(file.size for file in file_references(files)) > MAX_REQUEST_BYTES:
        raise HalError("TOO_LARGE", f"A message's attachments may have {MAX_REQUEST_BYTES} bytes in all.")
    return files


async def checked_agent(
    runtime: Runtime, user: User, name: str, *, is_chosen: bool, route: str | None
) -> Agent:
    """Refuses an agent or a route that the message chose, unless it exists for this user."""
    if is_chosen and name not in (visible := await runtime.agents_for(user)):
        raise invalid(f"agent must be one of {', '.join(visible)}.")
    agent = runtime.agents.get(name) or runtime.agents[DEFAULT_AGENT]
    if route is not None and route not in (routes := await visible_to(user, agent.routes, agent.routes.get)):
        raise invalid(f"provider must be the name of one of provider.routes: {sorted(routes)}.")
    return agent


def file_references(files: Sequence[Attachment]) -> tuple[Attachment, ...]:
    """The files as a message in the log lists them."""
    return tuple(replace(file, data=b"") for file in files if not is_copy(file))


def checked_prompt(
    runtime: Runtime, agent: Agent, prompt: PromptOverride | None, overlays: Sequence[Overlay | str]
) -> JsonObject | None:
    """The changes that one turn makes to the agent's prompt settings."""
    if prompt is None and not overlays:
        return None
    if isinstance(overlays, str):
        raise invalid("overlays must be a list.")
    given = prompt.model_dump(exclude_unset=True) if isinstance(prompt, PromptSettings) else prompt or {}
    changes: JsonObject = {to_snake(key): value for key, value in given.items()}
    try:
        if overlays:
            added = [parse_section(OverlaySettings, each, "overlays") for each in overlays]
            earlier = agent.prompt_with(clean_json(changes)).overlays if changes else agent.prompt.overlays
            changes["overlays"] = [each.model_dump() for each in (*earlier, *added)]
        checked = clean_json(agent.prompt_with(clean_json(changes)).model_dump(include=set(changes)))
    except ValueError as error:
        raise invalid(str(error)) from None
    return redacted(runtime, checked)


def redacted(runtime: Runtime, value: T) -> T:
    """Redact a value, or refuse one that cannot be searched, of which the log would keep a notice."""
    return runtime.redactor.hide_json(clean_json(value)) if runtime.redactor else clean_json(value)


def check_id(id: str | None) -> None:
    if id is not None and not 0 < len(id) <= MAX_ID_CHARS:
        raise invalid(f"id must have 1 to {MAX_ID_CHARS} characters.")


def invalid(message: str) -> HalError:
    return HalError("INVALID_MESSAGE", message)
