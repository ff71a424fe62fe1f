"""The settings of the chat page and the widget."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import Field, field_validator

from hal_engine.config.section import Section

LOGO_TYPES = {
    ".svg": "image/svg+xml",
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".webp": "image/webp",
}

_Text = Annotated[str, Field(min_length=1, max_length=500)]


class UiSettings(Section):
    """How the chat page and the widget look, and which language they speak."""

    title: str = Field(default="HAL Engine", min_length=1, max_length=100)
    logo: Path | None = None
    accent: str | None = None
    language: str = "en"
    strings: dict[str, _Text] = {}
    welcome: _Text | None = None
    suggestions: Annotated[list[_Text], Field(max_length=12)] | None = None

    @field_validator("logo")
    @classmethod
    def _is_an_image(cls, logo: Path | None) -> Path | None:
        if logo and (logo.suffix.lower() not in LOGO_TYPES or {"http:", "https:"} & {*logo.parts}):
            raise ValueError(f"give the path of a file that ends in one of {' '.join(LOGO_TYPES)}")
        return logo and logo.absolute()

    @field_validator("accent", mode="before")
    @classmethod
    def _has_six_digits(cls, accent: object) -> str:
        # None is refused too, because YAML reads a colour without quotes as a comment.
        if not isinstance(accent, str) or not re.fullmatch(r"#([0-9a-fA-F]{3}){1,2}", accent):
            raise ValueError('give a colour such as "#0a7d55", with the quotes')
        return accent if len(accent) == 7 else "#" + "".join(2 * digit for digit in accent[1:])

    @field_validator("language")
    @classmethod
    def _is_a_tag(cls, language: str) -> str:
        if not re.fullmatch(r"auto|[a-z]{2,3}(-[A-Z][a-z]{3})?(-[A-Z]{2}|-[0-9]{3})?", language):
            raise ValueError("give auto, or a language tag such as de or pt-BR")
        return language
