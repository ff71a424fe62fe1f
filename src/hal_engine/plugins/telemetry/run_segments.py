"""Reads from the log the stretches for which a turn runs in this process.

A turn that waits for a person, or changes hands, has several. Nothing is kept between them.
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
    status: TurnStatus | Literal["paused", "lost"]
    """`paused`: the turn waits for a person or another process. `lost`: this process's lease ran out."""
    at: float
    finished: Finished | None = None


@dataclass(slots=True)
class _Hold(Generic[T]):
    claim: int
    expiry: asyncio.TimerHandle
    since: float
    context: Context
    """That of the caller who set the next stretch off, if one did."""
    running: tuple[str, T] | None = None


class RunSegments(Generic[T]):
    def __init__(self, begin: Callable[[Start], T], end: Callable[[T, End], None]) -> None:
        """Whatever `begin` returns is given to `end` exactly once."""
        self._begin, self._end = begin, end
        self._holds: dict[str, _Hold[T]] = {}

    def observe(self, session_id: str, record: JsonObject) -> None:
        match record["kind"]:
            case "claimed":
                self._claim(session_id, record)
            case "started" | "retried":
                self.current(session_id, record["input"]["turn_id"])
            case "finished" if self.current(session_id, record["turn_id"]) is not None:
                finished = msgspec.convert(record, Finished)
                self._close(self._holds[session_id], End(finished.status, finished.at, finished))
            case "released" | "erased":
                self._drop(session_id, "paused")

    def current(self, session_id: str, turn_id: str) -> T | None:
        """The turn's stretch, if it runs here. A claim names no turn, so a resumed one may begin only now."""
        if (hold := self._holds.get(session_id)) is None:
            return None
        if hold.running is None:
            hold.running = turn_id, hold.context.run(self._begin, Start(session_id, turn_id, hold.since))
        return hold.running[1] if hold.running[0] == turn_id else None

    def close(self) -> None:
        for session_id in list(self._holds):
            self._drop(session_id, "lost")

    def _claim(self, session_id: str, claim: JsonObject) -> None:
        # A runner that is replaced writes nothing more, so only the end of its lease tells.
        seconds = claim["until"] - time.time()
        expiry = asyncio.get_running_loop().call_later(seconds, self._drop, session_id, "lost")
        if (hold := self._holds.get(session_id)) and hold.claim == claim["number"]:
            hold.expiry.cancel()
            hold.expiry = expiry
        else:
            self._drop(session_id, "lost")
            self._holds[session_id] = _Hold(claim["number"], expiry, claim["at"], copy_context())

    def _drop(self, session_id: str, status: Literal["paused", "lost"]) -> None:
        if hold := self._holds.pop(session_id, None):
            hold.expiry.cancel()
            self._close(hold, End(status, time.time()))

    def _close(self, hold: _Hold[T], end: End) -> None:
        running, hold.running, hold.since, hold.context = hold.running, None, end.at, Context()
        if running:
            self._end(running[1], end)
