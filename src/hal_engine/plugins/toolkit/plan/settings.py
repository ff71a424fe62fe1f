"""The settings of the `plan` tool."""

from typing import Annotated, Literal

from pydantic import Field

from hal_engine.config.section import Section

_Kind = Annotated[str, Field(min_length=1, max_length=64)]
_Checklist = Annotated[list[Annotated[str, Field(min_length=1, max_length=500)]], Field(max_length=30)]


class PlanSettings(Section):
    max_phases: int = Field(default=20, ge=1, le=100)
    checklists: dict[_Kind, _Checklist] | Literal[False] = {}
