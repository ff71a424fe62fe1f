"""The settings of redaction."""

import inspect
from collections.abc import Callable
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from hal_engine.config.section import Section

_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
_SHORTEST_SECRET = 4


class MaskSettings(Section):
    """The secrets and patterns to replace with placeholders."""

    secrets: dict[_Name, str] = Field(default={}, repr=False)
    patterns: dict[_Name, str] = {}

    @field_validator("secrets")
    @classmethod
    def _are_distinctive(cls, secrets: dict[str, str]) -> dict[str, str]:
        for name, secret in secrets.items():
            if len(secret.strip()) < _SHORTEST_SECRET:
                raise ValueError(
                    f"has {name}, which is under {_SHORTEST_SECRET} characters and would match too much"
                )
        # Stripping removes the line break that ends a secret read from a file.
        return {name: secret.strip() for name, secret in secrets.items()}

    @field_validator("patterns")
    @classmethod
    def _compile(cls, patterns: dict[str, str]) -> dict[str, str]:
        import regex  # Only an engine that redacts pays for loading it.

        for name, pattern in patterns.items():
            try:
                if regex.compile(pattern).match(""):
                    raise ValueError(f"has {name}, which matches the empty text")
            except regex.error as error:
                raise ValueError(f"has {name}, which is not a regular expression: {error}") from None
            if regex.search(r"(?<!\\)(?:\\\\)*\\[1-9]", pattern):
                raise ValueError(f"has {name}, which refers to a group by number. Give the group a name")
        return patterns

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        for name in self.secrets.keys() & self.patterns.keys():
            raise ValueError(f"has both a secret and a pattern named {name}")
        return self


class RedactSettings(MaskSettings):
    """What to keep from the model, the store and clients, and the tools that get the real values."""

    key: str | None = Field(default=None, min_length=16, repr=False)
    old_keys: list[Annotated[str, Field(min_length=16)]] = Field(default=[], repr=False)
    restore: dict[str, list[str]] = {}
    scrub: Callable[[str], str] | None = None
    expand: Callable[[str], str] | None = None
    expand_for: list[str] = []

    @model_validator(mode="after")
    def _own_functions_are_usable(self) -> Self:
        if inspect.iscoroutinefunction(self.scrub) or inspect.iscoroutinefunction(self.expand):
            raise ValueError("needs plain functions as scrub and expand, not async ones")
        if bool(self.expand) != bool(self.expand_for):
            raise ValueError("needs both expand and expand_for, the tools whose arguments it gets")
        return self

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        if self.old_keys and not self.key:
            raise ValueError("has old_keys, but no key to take their place")
        for name in {name for names in self.restore.values() for name in names} - self.secrets.keys():
            if name not in self.patterns:
                raise ValueError(f"restores {name}, which is neither a secret nor a pattern")
            if not self.key:
                raise ValueError(f"needs a key in order to restore the pattern {name}")
        return self
