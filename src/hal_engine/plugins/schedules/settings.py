"""The settings `schedules` and `scheduling`."""

import time
from collections.abc import Sequence
from typing import Self

from pydantic import Field, PositiveInt, model_validator

from hal_engine.config.auth import UserSettings
from hal_engine.config.section import Section
from hal_engine.config.settings import KernelSettings
from hal_engine.core.hooks import Callback
from hal_engine.core.records import DEFAULT_AGENT
from hal_engine.core.text import fix_surrogates
from hal_engine.core.user import User
from hal_engine.plugins.schedules.state import DAY, Job, ScheduleEvent, Timing


class ScheduleSettings(Section):
    name: str
    user: UserSettings
    message: str
    cron: str | None = None
    every_seconds: float | None = None
    timezone: str = "UTC"
    agent: str | None = None
    handler: Callback[ScheduleEvent, float | None] | None = None

    @model_validator(mode="after")
    def _fires(self) -> Self:
        self.as_job().check(time.time())
        return self

    @property
    def owner(self) -> str:
        return User(self.user.id, self.user.tenant).owner

    def as_job(self) -> Job:
        timing = Timing(self.cron, self.every_seconds, self.timezone)
        return Job(
            self.name,
            fix_surrogates(self.message),
            timing,
            self.agent or DEFAULT_AGENT,
            tuple(self.user.scopes),
        )


class SchedulingSettings(Section):
    users_may_add: bool = False
    max_per_user: PositiveInt = 20
    min_interval_seconds: float = Field(default=60, gt=0, le=DAY)


def check_schedules(schedules: Sequence[ScheduleSettings], engine: KernelSettings) -> None:
    """Raise ValueError for a schedule that the rest of the settings would keep from firing."""
    agents, seen = (DEFAULT_AGENT, *engine.agents), set()
    for index, each in enumerate(schedules):
        if each.agent not in (None, *agents):
            raise ValueError(f"schedules[{index}].agent must be one of {', '.join(agents)}")
        if len(each.message) > engine.orchestrator.max_message_chars:
            raise ValueError(f"schedules[{index}].message is longer than orchestrator.max_message_chars")
        if (each.owner, each.name) in seen:
            raise ValueError(f"schedules[{index}].name is that of another schedule of the same user")
        seen.add((each.owner, each.name))
