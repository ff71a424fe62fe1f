"""The contract of a session store. It keeps logs of opaque bytes and knows nothing of turns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable


@dataclass(frozen=True, slots=True)
class Head:
    """A log's summary, replaced by each append. Its strings hold no U+0000 and no lone surrogate."""

    id: str
    kind: str
    """`session`, or another use of a log, such as `budget`. An append may change it."""
    owner: str
    length: int
    """How many records the log holds."""
    created_at: float
    updated_at: float
    title: str = ""
    preview: str = ""
    entry_count: int = 0
    checkpoint: int = 0
    """The position from which reading is enough to continue the session."""
    wake_at: float | None = None
    """When the log next needs attention. Like the other times, it is in Unix seconds."""


@dataclass(frozen=True, slots=True)
class Page:
    head: Head
    records: Sequence[bytes]


@runtime_checkable
class SessionStore(Protocol):
    """Any method may raise when the store is unreachable.

    A store that is also an async context manager is entered at start-up and left at shutdown.
    """

    async def append(
        self, session_id: str, expected_length: int, records: Sequence[bytes], head: Head
    ) -> bool:
        """Add all the records (one or more) and replace the head, or do nothing.

        False means that the log's length is not `expected_length`: another writer came first.
        A log that does not exist has length 0.
        """
        ...

    async def read(self, session_id: str, after: int, limit: int) -> Page | None:
        """The head and up to `limit` (maybe 0) records that follow the first `after`, as of one moment.

        Sees every append that has returned. None means that there is no such log.
        """
        ...

    async def find(
        self, kind: str, owner: str | None, before: tuple[float, str] | None, limit: int
    ) -> Sequence[Head]:
        """Heads in descending order of `(updated_at, id)`, strictly below `before`.

        Ids compare by code point. An owner of None means everyone's.
        """
        ...

    async def due(self, now: float, limit: int) -> Sequence[str]:
        """Ids of logs whose `wake_at` is at or before `now`, earliest first."""
        ...

    async def delete(self, session_id: str) -> None:
        """Remove the log and its head. Deleting one that does not exist is no error."""
        ...
