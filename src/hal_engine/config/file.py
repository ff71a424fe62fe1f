"""Loads a config file: the arguments of `create_hal_engine()`, with variables, imports and paths resolved."""

import json
import os
import re
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from hal_engine.config.annotations import Expected
from hal_engine.config.auth import AuthSettings
from hal_engine.config.formats import Unquoted, read_document
from hal_engine.config.imports import REFERENCE, import_reference, is_beside
from hal_engine.config.parse import parse_section
from hal_engine.config.provider import ProviderSettings
from hal_engine.config.section import Section
from hal_engine.config.settings import KernelSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.text import fix_surrogates

S = TypeVar("S", bound=KernelSettings)

_VARIABLE = re.compile(r"\$\$\{|\$\{(?:(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^{}]*))?\})?")
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?")
_SQLITE = "sqlite:///"


def load_file(section: type[S], path: str | os.PathLike[str]) -> S:
    """Read a config file as `section`. Raises a ConfigError that starts with the file's path."""
    directory = Path(path).absolute().parent.resolve()
    try:
        settings = parse_section(section, read_document(Path(path)), "", partial(_resolve, directory))
    except ConfigError as error:
        raise ConfigError(f"{os.fspath(path)}: {error}") from error.__cause__
    for name, value in settings:
        if isinstance(value, Section) and (moved := value._beside(directory)) is not value:
            settings = settings.model_copy(update={name: moved})
    settings, store = settings._beside(directory), settings.session_store
    if isinstance(store, str) and store.startswith(_SQLITE) and store not in (_SQLITE, f"{_SQLITE}:memory:"):
        database = _beside(directory, store.removeprefix(_SQLITE))
        return settings.model_copy(update={"session_store": f"{_SQLITE}{database}"})
    return settings


def _resolve(directory: Path, value: object, expected: Expected) -> object:
    """Give a value from a file its meaning: substitute variables, anchor paths and import code."""
    if isinstance(value, Unquoted):
        if not _takes_text(expected):
            return value.value
        value = value.text
    if not isinstance(value, str):
        return value
    text = fix_surrogates(_VARIABLE.sub(_substitute, value))
    if Any in expected and _VARIABLE.fullmatch(value) and _JSON_SCALAR.fullmatch(text):
        # No field type says what the vendor expects, and the text "false" would read as true.
        return json.loads(text)
    if Path in expected or _stands_for_a_path(expected, text):
        if not text:
            raise ValueError("it is empty. For the config file's own folder, write a dot")
        return _beside(directory, text)
    if _is_import(text, expected, directory):
        return import_reference(text, directory)
    if expected.holds_code and not (_takes_text(expected) or expected.section or object in expected):
        if text.isdecimal() and int in expected:
            return text
        raise ValueError("this is code, so name it as module:name")
    return text


def _stands_for_a_path(expected: Expected, text: str) -> bool:
    """Whether the text is the shorthand of a section, and that section reads it as a path."""
    section = expected.section
    return bool(text.strip() and section and issubclass(section, Section) and section._names_a_path(text))


def _takes_text(expected: Expected) -> bool:
    """Whether text fits here. A section counts, since its shorthand may be text, unless it is a switch."""
    is_switch = any(isinstance(choice, bool) for choice in expected.choices)
    return str in expected or Path in expected or (expected.section is not None and not is_switch)


def _is_import(text: str, expected: Expected, directory: Path) -> bool:
    """Whether the text is a `module:name` reference to import, rather than plain text."""
    if not REFERENCE.fullmatch(text):
        return False
    if expected.section is ProviderSettings:
        types = Expected(ProviderSettings.model_fields["type"].annotation).choices
        return text.partition(":")[0] not in types and is_beside(text, directory)
    if str in expected or object in expected:
        # Text fits here too, and an API key may look like a reference.
        return expected.holds_code and is_beside(text, directory)
    item = expected.item
    return expected.holds_code or expected.section is AuthSettings or (item is not None and item.holds_code)


def _substitute(match: re.Match[str]) -> str:
    """Return the text that replaces one `${NAME}`, `${NAME:-default}` or escaped `$${`."""
    if match[0] == "$${":
        return "${"
    name, default = match["name"], match["default"]
    if name is None:
        raise ValueError("write a variable as ${NAME} or ${NAME:-default}, and a literal ${ as $${")
    if default is not None:
        return os.environ.get(name) or default
    if name not in os.environ:
        raise ValueError(
            f"the environment variable {name} is not set. Set it, "
            f"or write ${{{name}:-default}} for a default or $${{{name}}} for the literal text"
        )
    return os.environ[name]


def _beside(directory: Path, path: str) -> Path:
    """Resolve a path against the config file's folder.

    `Path.expanduser` is not used because it raises for a name such as `~draft`.
    """
    return directory / os.path.expanduser(path)  # noqa: PTH111
