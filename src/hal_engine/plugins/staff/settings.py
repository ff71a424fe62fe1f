"""Settings of the staff plugin."""

from collections.abc import Awaitable, Callable
from typing import Annotated

from pydantic import Field, PositiveFloat

from hal_engine.config.section import Section
from hal_engine.core.user import User

_Scope = Annotated[str, Field(min_length=1)]


class StaffSettings(Section):
    scope: _Scope = "staff"
    access: Callable[[User, User], bool | Awaitable[bool]] | None = None
    """Gets a member of staff and a chat's owner. It takes the place of the rule that they share a tenant."""
    approvers: dict[str, _Scope] = {}
    """By pattern of tool names, the scope that must approve a call. It suits the tools of an MCP server."""
    hand_off: bool = True
    hold_seconds: PositiveFloat = 900
