"""Finds run segments in the log. A segment is a period in which a turn runs in this process without a break.

A turn that waits for a person, or moves to another process, has several. Nothing is kept between them.
"""

import asyncio
import time
from collections.abc import Callable
from contextvars import Context, copy_context
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

import msgspec

from hal_engine.core.hooks import TurnStatus
from hal_engine.core.records import Finished
from hal_engine.core.text import JsonObject

T = TypeVar("T")


class Start(NamedTuple):
    session_id: str
    turn_id: str
    at: float


class End(NamedTuple):
    status: TurnStatus | Literal["held", "paused", "lost"]
    """A `held` turn ended without the model, because a person answers in its place.

    A `paused` turn waits for a person or another process. A `lost` one outlived this process's lease.
    """
    at: float
    finished: Finished | None = None


@dataclass(slots=True)
class _HeldClaim(Generic[T]):
    """A claim that this process holds on a session, and the segment that is running under it."""

    claim: int
    expiry: asyncio.TimerHandle
    since: float
    context: Context
    """The context variables of the caller whose request starts the next segment, if there is one."""
    running: tuple[str, T] | None = None
    has_answer: bool = False
    """The model's last reply in the running segment called no tool."""


class RunSegments(Generic[T]):
    def __init__(self, begin: Callable[[Start], T], end: Callable[[T, End], None]) -> None:
        """`begin` is called as a segment starts. What it returns is given to `end` exactly once."""
        self._begin, self._end = begin, end
        self._claims: dict[str, _HeldClaim[T]] = {}

    def observe(self, session_id: str, record: JsonObject) -> None:
        match record["kind"]:
            case "claimed":
                self._claim(session_id, record)
            case "started" | "retried" | "notified":
                self.current(session_id, record["input"]["turn_id"])
            case "replied" if self.current(session_id, record["turn_id"]) is not None:
                self._claims[session_id].has_answer = all(
                    part["type"] != "tool_call" for part in record["parts"]
                )
            case "finished" if self.current(session_id, record["turn_id"]) is not None:
                finished = msgspec.convert(record, Finished)
                self._close(
                    self._claims[session_id], End(self.status_of(session_id, record), finished.at, finished)
                )
            case "released" | "erased":
                self._drop(session_id, "paused")

    def current(self, session_id: str, turn_id: str) -> T | None:
        """Return what `begin` gave for the turn's segment, or None if the turn does not run here.

        A claim does not name its turn, so the segment of a resumed turn may begin only with this call.
        """
        if (held := self._claims.get(session_id)) is None:
            return None
        if held.running is None:
            held.running = turn_id, held.context.run(self._begin, Start(session_id, turn_id, held.since))
        return held.running[1] if held.running[0] == turn_id else None

    def status_of(self, session_id: str, finished: JsonObject) -> TurnStatus | Literal["held"]:
        """Return the status of a `finished` record that has not been observed yet.

        The hold itself may have been written by another process. But a turn is otherwise only done once the
        model has answered.
        """
        held = self._claims.get(session_id)
        status: TurnStatus = finished["status"]
        return "held" if status == "done" and held and not held.has_answer else status

    def running(self, session_id: str) -> T | None:
        """Return what `begin` gave for the session's segment, if one has begun."""
        held = self._claims.get(session_id)
        return held.running[1] if held and held.running else None

    def close(self) -> None:
        for session_id in list(self._claims):
            self._drop(session_id, "lost")

    def _claim(self, session_id: str, claim: JsonObject) -> None:
        # A runner that is replaced writes nothing more, so its segment ends when its lease does.
        seconds = claim["until"] - time.time()
        expiry = asyncio.get_running_loop().call_later(seconds, self._drop, session_id, "lost")
        if (held := self._claims.get(session_id)) and held.claim == claim["number"]:
            held.expiry.cancel()
            held.expiry = expiry
        else:
            self._drop(session_id, "lost")
            self._claims[session_id] = _HeldClaim(claim["number"], expiry, claim["at"], copy_context())

    def _drop(self, session_id: str, status: Literal["paused", "lost"]) -> None:
        if held := self._claims.pop(session_id, None):
            held.expiry.cancel()
            self._close(held, End(status, time.time()))

    def _close(self, held: _HeldClaim[T], end: End) -> None:
        running, held.running, held.since, held.context = held.running, None, end.at, Context()
        held.has_answer = False
        if running:
            self._end(running[1], end)
