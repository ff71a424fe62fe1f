"""Adds the turn, the agent and the step to every frame, for a client that asks with `?origins=1`."""

import msgspec

from hal_engine.core import frames as f
from hal_engine.core import records as r
from hal_engine.orchestrator.sessions import OpenSession

_BEGINNINGS = (r.Started, r.Retried, r.Notified)


class Origins:
    """Follows a session's records. A step is one call of the model, with the tools that it calls."""

    def __init__(self, session: OpenSession) -> None:
        self._session = session
        self._turn_id: str | None = None
        self._replies = self._step = 0

    async def start_at(self, position: int) -> None:
        """Read the turn in which this position of the log lies, as far as the position."""
        state = self._session.state
        starts = [
            each.position for each in (*state.endings, state.turn) if each and each.position <= position
        ]
        async for page in self._session.record_pages(max(starts, default=position), position):
            for record in page:
                self.follow(record)
        self.follow(None)

    def follow(self, record: r.Record | None) -> None:
        """Note what the next frames show: this record, or with None whatever is not stored yet."""
        if isinstance(record, _BEGINNINGS):
            self._turn_id, self._replies = record.input.turn_id, 0
        elif isinstance(record, r.Released | r.Posted) and not self._is_running:
            self._turn_id, self._replies = None, 0
        self._replies += isinstance(record, r.Replied)
        turn = self._session.state.turn
        is_drafting = record is None and turn is not None and self._is_running and not turn.calls
        self._step = self._replies + is_drafting

    def encode(self, frame: f.Frame) -> bytes:
        """A frame keeps any of the three fields that it has, as a child's keeps its own agent and turn."""
        origin = {"turnId": self._turn_id, "agent": self._session.state.agent, "step": self._step}
        fields = frame.content if type(frame) is f.ClientMessage else msgspec.to_builtins(frame)
        return msgspec.json.encode(origin | fields)

    @property
    def _is_running(self) -> bool:
        turn = self._session.state.turn
        return turn is not None and turn.id == self._turn_id
