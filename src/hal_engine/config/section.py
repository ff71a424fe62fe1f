"""The base class of every group of settings."""

import re
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


class Section(BaseModel):
    """A group of settings. Keys are snake_case or camelCase, and an unknown one is an error."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        alias_generator=to_camel,
        validate_by_name=True,
        arbitrary_types_allowed=True,
        hide_input_in_errors=True,
        allow_inf_nan=False,
        loc_by_alias=False,
    )

    @classmethod
    def _expand(cls, value: object) -> object:
        """Return the mapping that a shorthand for this section stands for, or else the value unchanged."""
        return value

    @classmethod
    def _names_a_path(cls, text: str) -> bool:
        """Whether this shorthand for the section is a path, which is then relative to the config file."""
        return False

    def _beside(self, directory: Path) -> Self:
        """Return these settings with their default paths starting at `directory`, the config's folder."""
        return self


def split_type_and_model(text: str) -> dict[str, object]:
    """Read the shorthand `TYPE:MODEL`."""
    kind, _, model = text.strip().partition(":")
    if re.search(r"[\d/-]", kind):  # Most model names have one of these characters, and no type does.
        raise ValueError("write the type before the model, as in openai:MODEL")
    return {"type": kind, "model": model.strip() or None}
