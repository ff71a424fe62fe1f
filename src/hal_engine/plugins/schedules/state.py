"""Says when a schedule fires, and holds all that is stored about it."""

import unicodedata
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from msgspec.structs import replace

from hal_engine.core.hooks import TurnEndEvent
from hal_engine.core.messages import Value
from hal_engine.core.records import DEFAULT_AGENT
from hal_engine.core.text import JsonObject
from hal_engine.plugins.schedules.cron import standard_cron

if TYPE_CHECKING:
    from cronsim import CronSim

DAY = 86_400
MAX_SECONDS = 3660 * DAY
_MAX_NAME_CHARS = 100
_NOT_IN_A_NAME = ("Cc", "Cs", "Zl", "Zp")
"""The Unicode categories of control characters, lone surrogates and line breaks."""


@dataclass(frozen=True, slots=True)
class ScheduleEvent(TurnEndEvent):
    """A scheduled turn has ended. `text` is what the assistant said."""

    name: str
    text: str
    checkpoint: JsonObject = field(default_factory=dict, hash=False)
    """The schedule's own JSON. Change it in place, and the next firing's handler gets it as you left it."""


class Timing(Value, frozen=True):
    """When a schedule fires: at the times of a cron expression, or at a fixed interval."""

    cron: str | None = None
    every_seconds: float | None = None
    timezone: str = "UTC"

    def check(self, now: float) -> None:
        """Raise ValueError with the cause if the timing is invalid or never fires."""
        if (self.cron is None) == (self.every_seconds is None):
            raise ValueError("give either cron or every_seconds")
        _zone(self.timezone)
        if self.every_seconds is not None and not 0.01 <= self.every_seconds <= MAX_SECONDS:
            raise ValueError("every_seconds must be from 0.01 to ten years")
        if self.after(now, now) is None:
            raise ValueError("cron never fires")

    def after(self, moment: float, origin: float) -> float | None:
        """Return the first firing time after `moment`. Intervals count from `origin`, so they never drift."""
        if step := self.every_seconds:
            count = (moment - origin) // step + 1
            return origin + (count + (origin + count * step <= moment)) * step
        assert self.cron is not None
        start = datetime.fromtimestamp(moment, _zone(self.timezone))
        # In an hour that the clocks repeat, the first match may be the one that has already passed.
        return next((at for match in _matches(self.cron, start) if (at := match.timestamp()) > moment), None)

    @property
    def shortest_gap(self) -> float:
        """The fewest seconds between two firings. A cron expression counts as if it fired every day."""
        if self.cron is None:
            return self.every_seconds or 0
        fields = _matches(self.cron, datetime.fromtimestamp(0, UTC))
        times = sorted(hour * 3600 + minute * 60 for hour in fields.hours for minute in fields.minutes)
        return min(later - earlier for earlier, later in pairwise([*times, times[0] + DAY]))


def _zone(name: str) -> ZoneInfo:
    """Return the time zone of a name in any letter case. Raises ValueError if there is none."""
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        if known := _zone_names().get("_".join(name.lower().split())):
            return ZoneInfo(known)
        raise ValueError("timezone is unknown: give an IANA name, such as Europe/Oslo") from None


@cache
def _zone_names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


def _matches(cron: str, start: datetime) -> "CronSim":
    """Return the times after `start` that match. Raises ValueError if the expression is invalid."""
    from cronsim import CronSim, CronSimError  # Only an engine with a cron schedule pays for loading it.

    try:
        return CronSim(standard_cron(cron), start)
    except CronSimError as error:
        raise ValueError(f"cron is invalid or never fires: {str(error).lower()}") from None


class Job(Value, frozen=True):
    """What a schedule sends, and when."""

    name: str
    message: str
    timing: Timing
    agent: str = DEFAULT_AGENT
    scopes: tuple[str, ...] = ()

    def check(self, now: float) -> None:
        """Raise ValueError with the cause if the name, the message or the timing is invalid."""
        name = self.name
        if (
            len(name) > _MAX_NAME_CHARS
            or not name.strip()
            or any(unicodedata.category(each) in _NOT_IN_A_NAME for each in name)
        ):
            raise ValueError(f"name must have 1 to {_MAX_NAME_CHARS} characters, on one line")
        if not self.message.strip():
            raise ValueError("message must not be blank")
        self.timing.check(now)


class ScheduleState(Value, frozen=True):
    """One version of a schedule. Each record of its log holds a whole version, so only the last is read."""

    id: str
    owner: str
    job: Job
    session_id: str
    created_at: float
    due_at: float | None
    """The time of the next regular firing."""
    from_config: bool = False
    version: int = 0
    asked_at: float | None = None
    """The time of an extra firing that a user or the handler asked for."""
    paused: bool = False
    firings: int = 0
    last_at: float | None = None
    error: str | None = None
    unhandled: str | None = None
    """The id of the message whose outcome the handler has yet to see."""
    not_before: float = 0
    """The schedule is not woken before this time, because it waits for a turn or a handler."""
    is_retired: bool = False
    """Whether the schedule was deleted, or is no longer in the config of any running process."""
    checkpoint: JsonObject = {}  # noqa: RUF012
    """What the handler keeps between firings."""

    @property
    def next_at(self) -> float | None:
        times = (self.asked_at, None if self.paused else self.due_at)
        return min((at for at in times if at is not None), default=None)

    @property
    def message_id(self) -> str:
        """The id of the next firing's message."""
        return f"schedule-{self.id}-{self.next_at}"

    @property
    def wake_at(self) -> float | None:
        if self.is_retired:
            return None if self.from_config else self.not_before
        if self.unhandled:
            return self.not_before
        return self.next_at and max(self.next_at, self.not_before)

    def fired(self, now: float, error: str | None = None) -> "ScheduleState":
        """Return the state after a firing. One firing stands for all that were due by `now`."""
        is_early = self.due_at is not None and self.due_at > now
        return replace(
            self,
            due_at=self.due_at if is_early else self._after(now),
            asked_at=self.asked_at if self.asked_at and self.asked_at > now else None,
            firings=self.firings + 1,
            last_at=now,
            error=error,
        )

    def with_extra_firing(self, at: float) -> "ScheduleState":
        """Return the state with an extra firing at `at`, unless one is due by then anyway."""
        return self if self.next_at is not None and self.next_at <= at else replace(self, asked_at=at)

    def resumed(self, now: float) -> "ScheduleState":
        return replace(self, paused=False, due_at=self._after(now)) if self.paused else self

    def configured(self, job: Job, now: float) -> "ScheduleState":
        """Return the state with the config's job.

        Only a new timing moves the next firing, and never a firing that is already due.
        """
        changed = replace(self, job=job, is_retired=False)
        if job.timing == self.job.timing or (self.due_at is not None and self.due_at <= now):
            return changed
        return replace(changed, due_at=changed._after(now))

    def _after(self, now: float) -> float | None:
        return self.job.timing.after(now, self.created_at)
