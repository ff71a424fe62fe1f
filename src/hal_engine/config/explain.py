"""Writes the error for a bad setting: its key, the cause and the remedy.

An error never shows the value, which may be a secret.
"""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches

from pydantic import ValidationError
from pydantic.alias_generators import to_snake
from pydantic_core import ErrorDetails

from hal_engine.core.errors import ConfigError

_FORMS = {
    "string_type": "text",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "float_type": "a number",
    "float_parsing": "a number",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "list_type": "a list",
    "dict_type": "a mapping",
    "model_type": "a mapping of settings",
    "callable_type": "a function",
    "is_subclass_of": "a subclass of {class}",
    "is_instance_of": "a {class} object",
    "literal_error": "{expected}",
}
"""What a value must be, by the type of Pydantic's error."""


_TYPESCRIPT_KEYS = {
    "after_session": "after_turn",
    "before_session": "before_turn",
    "context_config": "context",
    "error_handler": "exception_handlers",
    "fallback_providers": "provider.fallbacks",
    "forward_headers": "transport.forward_headers",
    "heartbeat_interval_ms": "heartbeat_seconds, in seconds",
    "logger": "Python's logger hal_engine, which needs no setting",
    "max_content_length": "max_content_chars",
    "model_id": "model",
    "on_failover": "provider.on_fallback",
    "privacy": "mask",
    "project_id": "project",
    "resilience": "provider.retries and provider.first_chunk_timeout_seconds",
    "session": "session_store",
    "tool_timeout_ms": "tool_timeout_seconds, in seconds",
}
"""The keys of the TypeScript HAL Engine, in snake case, with what takes the place of each."""


def join(key: str, part: object) -> str:
    """Return the path of a field or a list item under `key`, as in `auth.tokens[0].user`."""
    if isinstance(part, int):
        return f"{key}[{part}]"
    return f"{key}.{part}" if key else str(part)


def nearest(word: str, known: Collection[str]) -> str | None:
    """Return the known word that `word` is probably a misspelling of, if there is one."""
    return next(iter(get_close_matches(to_snake(word), known, n=1, cutoff=0.7)), None)


def unknown_key(key: str, given: object, known: Collection[str], *, may_be_secret: bool) -> ConfigError:
    """Return the error for a key that is not a setting. With `may_be_secret`, the key is not quoted."""
    # A missing space, as in `{api_key:abc}`, makes the value a part of the key.
    name = re.split(r"[:=\n]", str(given))[0][:60]
    if name in known:
        return ConfigError(f"{join(key, name)} needs a colon and a space before its value.")
    if match := _TYPESCRIPT_KEYS.get(to_snake(name)) or nearest(name, known):
        return ConfigError(f"{join(key, name)} is not a setting. Did you mean {match}?")
    subject = f"A key of {key}" if may_be_secret else join(key, name)
    return ConfigError(f"{subject} is not a setting. The settings here are: {', '.join(known)}.")


def invalid(key: str, error: ValidationError, values: Mapping[str, object]) -> ConfigError:
    """Explain the first bad field. Pydantic reports it once for each member of its union."""
    details = error.errors(include_url=False)
    field = details[0]["loc"][:1]
    located = [(_path(key, detail, values), detail) for detail in details if detail["loc"][:1] == field]
    path = max((path for path, _ in located), key=len)
    causes = [detail for place, detail in located if place == path]
    if field and field[0] not in values and causes[0]["type"] != "missing":
        path += " (read from the environment)"
    return ConfigError(f"{path}{_cause(causes)}".removeprefix(": "))


def _path(key: str, detail: ErrorDetails, value: object) -> str:
    """Return the path of the bad value.

    Pydantic's location also holds the names of union members. Following it through the value drops them.
    """
    for depth, part in enumerate(detail["loc"]):
        if isinstance(value, Mapping) and (depth == 0 or part in value):
            key, value = join(key, part), value.get(part)
        elif isinstance(value, list) and isinstance(part, int):
            key, value = join(key, part), value[part]
    return key


def _cause(details: list[ErrorDetails]) -> str:
    """Return the end of the sentence that starts with the path of the bad value."""
    for detail in details:
        if detail["type"] == "missing":
            return " is required."
        if detail["type"] in ("string_too_short", "too_short") and not detail["input"]:
            return " must not be empty."
        if detail["msg"].startswith("Input should") and detail["type"] not in _FORMS:
            return f" must{detail['msg'].removeprefix('Input should')}."
        if detail["type"] not in _FORMS:
            return f": {detail['msg'].removeprefix('Value error, ').rstrip('.')}."
    forms = dict.fromkeys(_FORMS[detail["type"]].format_map(detail.get("ctx", {})) for detail in details)
    cause = f" must be {' or '.join(forms)}."
    given = details[0]["input"]
    match = isinstance(given, str) and nearest(given[:60], re.findall(r"'([^']+)'", cause))
    return f"{cause} Did you mean {match}?" if match else cause
