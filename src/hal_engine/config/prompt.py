"""The settings of the system prompt."""

from dataclasses import replace
from typing import Annotated, Self

from pydantic import (
    Field,
    model_validator,
)

from hal_engine.config.section import Section
from hal_engine.core.profiles import Profile
from hal_engine.core.prompt import DEFAULT_TOOL_PREAMBLE, VARIABLE, Overlay, Position, Prompt


class OverlaySettings(Section):
    """A text that is added to the system prompt. A bare string or an `Overlay` may be given instead."""

    content: str
    position: Position = "end"
    stable: bool = True

    @classmethod
    def _expand(cls, value: object) -> object:
        if isinstance(value, Overlay):
            return {"content": value.content, "position": value.position, "stable": value.stable}
        return {"content": value} if isinstance(value, str) else value


class PromptSettings(Section):
    """The parts from which the system prompt is built, or the exact prompt as `system`."""

    identity: str = "You are a helpful assistant."
    profile: Profile | None = None
    domain_context: str = ""
    response_guidelines: str = ""
    tool_preamble: str = DEFAULT_TOOL_PREAMBLE
    overlays: list[OverlaySettings] = []
    variables: dict[str, str | int | float] = {}
    language: str = ""
    system: str | None = None
    version: Annotated[str, Field(max_length=100)] = ""

    @classmethod
    def _expand(cls, value: object) -> object:
        if isinstance(value, str):
            raise ValueError("give the text as its identity, or as its system to have it sent exactly")
        return value

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        """Check that `system` stands alone, and that every variable in the texts has a value."""
        if self.system is not None and (others := self.model_fields_set - {"system", "version"}):
            raise ValueError(f"system is sent exactly as given, so remove {', '.join(sorted(others))}")
        texts = [self.identity, self.domain_context, self.response_guidelines, self.tool_preamble]
        for text in (*texts, *(overlay.content for overlay in self.overlays)):
            for name in VARIABLE.findall(text):
                if name not in self.variables:
                    raise ValueError(f"{{{{{name}}}}} has no value: add {name} to variables")
        return self

    def as_prompt(self) -> Prompt:
        overlays = [Overlay(**dict(overlay)) for overlay in self.overlays]
        variables = {name: str(value) for name, value in self.variables.items()}
        return replace(Prompt(**dict(self)), overlays=overlays, variables=variables)
