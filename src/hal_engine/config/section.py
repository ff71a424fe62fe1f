"""What all settings have in common."""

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
        """The mapping that a short way of writing this section stands for. Any other value is unchanged."""
        return value

    @classmethod
    def _names_a_path(cls, text: str) -> bool:
        """Whether text that stands for the whole section is a path, which in a config file
        is relative to it.
        """
        return False

    def _beside(self, directory: Path) -> Self:
        """These settings for a config file in `directory`, at which their default paths start."""
        return self


def split_type_and_model(text: str) -> dict[str, object]:
    """Read the shorthand `TYPE:MODEL`."""
    kind, _, model = text.strip().partition(":")
    if re.search(r"[\d/-]", kind):  # As in most models' names, and in no type.
        raise ValueError("write the type before the model, as in openai:MODEL")
    return {"type": kind, "model": model.strip() or None}
