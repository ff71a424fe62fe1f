"""A user, as a config file names one."""

from pydantic import Field

from hal_engine.config.section import Section


class UserSettings(Section):
    id: str = Field(min_length=1)
    tenant: str | None = None
    scopes: list[str] = []
