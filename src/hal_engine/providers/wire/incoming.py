"""The parts of reading a reply that are the same for every vendor."""

import json
from collections.abc import Callable
from typing import TypeVar

import msgspec
from msgspec.structs import asdict, replace

from hal_engine.core.messages import Text, Thinking, Usage
from hal_engine.core.provider import Chunk

T = TypeVar("T")

_MAX_TOKENS = 2**31 - 1


def decoder(shape: type[T]) -> Callable[[bytes], T]:
    """Make a function that decodes JSON into `shape`. That function raises ValueError or RecursionError."""
    fast = msgspec.json.Decoder(shape, strict=False).decode  # Some servers write the count 3 as 3.0.

    def decode(data: bytes) -> T:
        try:
            return fast(data)
        except ValueError:
            # msgspec refuses half a surrogate pair, which a server sends when a token ends inside an emoji.
            return msgspec.convert(json.loads(data.decode(errors="replace")), shape, strict=False)

    return decode


class Batch:
    """Collects the chunks of the events that arrived together, and joins adjacent deltas into one."""

    def __init__(self) -> None:
        self.kind: type[Text | Thinking] = Text
        """Whether the latest delta was text or thinking."""
        self.is_working = False
        """Whether the model has sent something that makes no chunk yet.

        An empty `Text` then tells the idle timeout that the model is alive.
        """
        self.usage: Usage | None = None
        """The latest usage report, which replaces any before it."""
        self._chunks: list[Chunk] = []
        self._texts: list[str] = []

    def write(self, kind: type[Text | Thinking], text: str) -> None:
        if kind is not self.kind:
            self._join_texts()
            self.kind = kind
        self._texts.append(text)

    def add(self, *chunks: Chunk) -> None:
        self._join_texts()
        self._chunks += chunks

    def take(self) -> list[Chunk]:
        self._join_texts()
        chunks, self._chunks = self._chunks, []
        if self.is_working and not chunks:
            chunks.append(Text(""))
        if self.usage:
            chunks.append(_clamped(self.usage))
        self.is_working, self.usage = False, None
        return chunks

    def _join_texts(self) -> None:
        if self._texts:
            self._chunks.append(self.kind("".join(self._texts)))
            self._texts.clear()


def _clamped(usage: Usage) -> Usage:
    """Keep each count in range. A negative count would refund a budget, and a huge one overflow its sums."""
    out_of_range = {name: n for name, n in asdict(usage).items() if n and not 0 <= n <= _MAX_TOKENS}
    return replace(usage, **{name: min(max(count, 0), _MAX_TOKENS) for name, count in out_of_range.items()})
