"""The name, logo, colour and texts of the chat page and the widget, as `transport.ui` sets them."""

import json
import re
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cache
from pathlib import Path

from hal_engine.config.ui import UiSettings
from hal_engine.core.entries import Wire
from hal_engine.core.errors import ConfigError

_LANGUAGES = Path(__file__).with_name("languages")
_RIGHT_TO_LEFT = frozenset({"ar", "ckb", "dv", "fa", "he", "ps", "sd", "ug", "ur", "yi"})
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_LUMINANCE_OF_EQUAL_CONTRAST = 0.179
"""Black and white text are equally easy to read on a colour of this luminance."""


class Look(Wire, frozen=True):
    """What a browser needs before it draws anything. It is open to anyone."""

    title: str
    language: str
    direction: str
    strings: dict[str, str]
    accent: str | None
    on_accent: str | None
    """The colour of text on a background of `accent`."""
    suggestions: Sequence[str] | None


def check_look(settings: UiSettings) -> None:
    """Raise ConfigError for a logo, a language or a text that the page could not use."""
    if settings.logo and not settings.logo.is_file():
        raise ConfigError(f"transport.ui.logo is not a file: {settings.logo}")
    if settings.language != "auto" and _primary(settings.language) not in _tables() and not settings.strings:
        raise ConfigError(
            f"transport.ui.language: there are no texts for {settings.language}. "
            f"Choose auto or one of {', '.join(_tables())}, or give your own in transport.ui.strings."
        )
    for key, text in settings.strings.items():
        english = _tables()["en"]
        if key not in english:
            hint = "".join(f" Did you mean {match}?" for match in get_close_matches(key, english, 1))
            raise ConfigError(f"transport.ui.strings: no text is named {key}.{hint}")
        if unknown := set(_PLACEHOLDER.findall(text)) - set(_PLACEHOLDER.findall(english[key])):
            raise ConfigError(
                f"transport.ui.strings.{key} has no {{{min(unknown)}}} to fill in. "
                f"Its English text is: {english[key]}"
            )


def look_of(settings: UiSettings, preferred: Sequence[str]) -> Look:
    """With the language `auto`, the texts are in the first of the `preferred` languages that has a table."""
    tables, language = _tables(), settings.language
    if language == "auto":
        language = next((_primary(tag) for tag in preferred if _primary(tag) in tables), "en")
    strings = {**tables["en"], **tables.get(_primary(language), {}), **settings.strings}
    if settings.welcome:
        strings["welcome"] = settings.welcome
    return Look(
        title=settings.title,
        language=language,
        direction="rtl" if _primary(language) in _RIGHT_TO_LEFT else "ltr",
        strings=strings,
        accent=settings.accent,
        on_accent=settings.accent and _text_on(settings.accent),
        suggestions=settings.suggestions,
    )


@cache
def _tables() -> dict[str, dict[str, str]]:
    return {path.stem: json.loads(path.read_bytes()) for path in sorted(_LANGUAGES.glob("*.json"))}


def _primary(tag: str) -> str:
    return tag.partition("-")[0].lower()


def _text_on(colour: str) -> str:
    """Black or white, whichever has the greater contrast by WCAG's formula."""
    channels = [byte / 255 for byte in bytes.fromhex(colour[1:])]
    red, green, blue = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels)
    luminance = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    return "#000" if luminance > _LUMINANCE_OF_EQUAL_CONTRAST else "#fff"
