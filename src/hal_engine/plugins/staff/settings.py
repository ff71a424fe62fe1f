"""Settings of the staff plugin."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, PositiveFloat, field_validator

from hal_engine.config.section import Section
from hal_engine.core.errors import ConfigError
from hal_engine.core.user import User
from hal_engine.plugins.retrieval.settings import index_file

IN_MEMORY = "memory://"

_Scope = Annotated[str, Field(min_length=1)]


class StaffSettings(Section):
    scope: _Scope = "staff"
    access: Callable[[User, User], bool | Awaitable[bool]] | None = None
    """Gets a member of staff and a chat's owner. It takes the place of the rule that they share a tenant."""
    approvers: dict[str, _Scope] = {}
    """By pattern of tool names, the scope that must approve a call. It suits the tools of an MCP server."""
    hand_off: bool = True
    hold_seconds: PositiveFloat = 900
    index: str | None = Field(default=None, repr=False)
    """Where the lists' index is. By default that follows from the session store."""

    @field_validator("index", mode="before")
    @classmethod
    def _is_an_address(cls, index: object) -> object:
        index = os.fspath(index) if isinstance(index, os.PathLike) else index
        if isinstance(index, str) and index != IN_MEMORY:
            try:
                index_file(index)
            except ConfigError:
                raise ValueError(f"give a file's path, postgresql://HOST/DATABASE or {IN_MEMORY}") from None
        return index

    def _beside(self, directory: Path) -> Self:
        file = index_file(self.index) if self.index and self.index != IN_MEMORY else None
        return self.model_copy(update={"index": str(directory / file)}) if file else self
