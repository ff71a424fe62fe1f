"""What reading every vendor's reply needs, whatever its format."""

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
    """The function that it gives raises ValueError or RecursionError."""
    fast = msgspec.json.Decoder(shape).decode

    def decode(data: bytes) -> T:
        try:
            return fast(data)
        except ValueError:
            # msgspec refuses half a surrogate pair, which a server sends when a token ends inside an emoji.
            return msgspec.convert(json.loads(data.decode(errors="replace")), shape)

    return decode


class Batch:
    """The chunks of the events that arrived together. Adjacent deltas become one."""

    def __init__(self) -> None:
        self.kind: type[Text | Thinking] = Text
        """That of the latest delta."""
        self.is_working = False
        """The model has written something that makes no chunk yet."""
        self.usage: Usage | None = None
        """The latest report, which replaces any before it."""
        self._chunks: list[Chunk] = []
        self._texts: list[str] = []

    def write(self, kind: type[Text | Thinking], text: str) -> None:
        if kind is not self.kind:
            self._end_run()
            self.kind = kind
        self._texts.append(text)

    def add(self, *chunks: Chunk) -> None:
        self._end_run()
        self._chunks += chunks

    def take(self) -> list[Chunk]:
        self._end_run()
        chunks, self._chunks = self._chunks, []
        if self.is_working and not chunks:
            chunks.append(Text(""))
        if self.usage:
            chunks.append(_countable(self.usage))
        self.is_working, self.usage = False, None
        return chunks

    def _end_run(self) -> None:
        if self._texts:
            self._chunks.append(self.kind("".join(self._texts)))
            self._texts.clear()


def _countable(usage: Usage) -> Usage:
    """A count below zero would refund a budget, and a vast one overflow its sums."""
    wild = {name: count for name, count in asdict(usage).items() if not 0 <= count <= _MAX_TOKENS}
    return replace(usage, **{name: min(max(count, 0), _MAX_TOKENS) for name, count in wild.items()})
