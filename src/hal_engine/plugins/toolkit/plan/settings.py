"""The settings of the `plan` tool."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from hal_engine.config.section import Section
from hal_engine.core.user import User

_Kind = Annotated[str, Field(min_length=1, max_length=64)]
Checklist = Annotated[list[Annotated[str, Field(min_length=1, max_length=500)]], Field(max_length=30)]
_Supplied = Sequence[str] | None


class PlanSettings(Section):
    max_phases: int = Field(default=20, ge=1, le=100)
    checklists: dict[_Kind, Checklist] | Literal[False] = {}
    supply_checklist: Callable[[str, User], _Supplied | Awaitable[_Supplied]] | None = None

    @model_validator(mode="after")
    def _can_be_supplied(self) -> Self:
        if self.supply_checklist and self.checklists is False:
            raise ValueError("supply_checklist would never be called, so remove checklists: false")
        return self
