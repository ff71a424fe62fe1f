"""Gives each message from one socket exactly one `stream_end`, in an order that any client can follow."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence

from hal_engine.core import frames as f
from hal_engine.core.records import Ending
from hal_engine.core.view import ending_frames


class Endings:
    """Tracks the messages that one socket has sent and that still need their `stream_end`."""

    def __init__(self, *, own_only: bool = False) -> None:
        """With `own_only`, the socket gets no ending of a message that it did not send."""
        self._own_only = own_only
        self._owed = Counter[str]()
        """How many endings are still due for each message id. A message may be sent more than once."""
        self._repeats: list[Ending] = []
        self._held: deque[tuple[set[str], Sequence[f.TurnFrame]]] = deque()
        """Refusals that are held back, each with the ids of the messages whose endings must go first."""

    @property
    def backlog(self) -> int:
        """The number of endings that are still to be sent."""
        return len(self._held) + self._owed.total()

    @property
    def open_messages(self) -> list[str]:
        """The ids of the messages that have had no ending yet, oldest first."""
        return list(self._owed)

    def expect(self, message_id: str) -> None:
        """Note that a message needs an ending.

        Call this before the message is stored, because its ending may come at any time after that.
        """
        self._owed[message_id] += 1

    def withdraw(self, message_id: str) -> bool:
        """Stop expecting the ending of a refused message. Returns False if it has had one already."""
        was_owed = message_id in self._owed
        self._owed -= Counter([message_id])
        return was_owed

    def repeat(self, ending: Ending) -> None:
        """Send an ending once more, for a message that was sent again after its turn had ended."""
        self._repeats.append(ending)

    def hold(self, refusal: Sequence[f.TurnFrame]) -> None:
        """Hold back a refusal until every earlier message has had its ending.

        A client that gives no ids assumes that any `stream_end` belongs to its oldest message.
        """
        self._held.append((set(self._owed), refusal))

    def merge_into(self, frames: Sequence[f.TurnFrame], is_caught_up: bool) -> Iterator[f.TurnFrame]:
        """Yield the session's frames, together with the endings that are meant for this socket alone."""
        for frame in self._without_others(frames) if self._own_only else frames:
            yield frame
            if type(frame) is f.StreamEnd:
                times_sent = self._owed.pop(frame.message_id or "", 1)
                yield from [frame] * (times_sent - 1)
        while is_caught_up and self._repeats:
            ending = self._repeats.pop(0)
            yield from ending_frames(ending) * self._owed.pop(ending.message_id, 0)
        while self._held and self._held[0][0].isdisjoint(self._owed):
            yield from self._held.popleft()[1]

    def _without_others(self, frames: Sequence[f.TurnFrame]) -> list[f.TurnFrame]:
        """Leave out the endings of other sockets' messages, and the error that goes with those."""
        kept = [each for each in frames if type(each) is not f.StreamEnd or each.message_id in self._owed]
        has_ending = any(type(each) is f.StreamEnd for each in kept)
        return [each for each in kept if has_ending or type(each) is not f.Error]
