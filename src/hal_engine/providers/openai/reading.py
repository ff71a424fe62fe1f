"""What reading a reply takes in both APIs."""

import json
from collections.abc import Callable
from typing import TypeVar

import msgspec

from hal_engine.core.messages import Text, Thinking, Usage
from hal_engine.core.provider import Chunk

T = TypeVar("T")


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


class TokenDetails(msgspec.Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


def usage_of(
    read: int | None, written: int | None, of_read: TokenDetails | None, of_written: TokenDetails | None
) -> Usage:
    of_read, of_written = of_read or TokenDetails(), of_written or TokenDetails()
    return Usage(
        read or 0,
        written or 0,
        of_read.cached_tokens or 0,
        of_read.cache_write_tokens or 0,
        of_written.reasoning_tokens or 0,
    )


class Batch:
    """The chunks of the events that arrived together. Adjacent deltas become one."""

    def __init__(self) -> None:
        self.kind: type[Text | Thinking] = Text
        """That of the latest delta."""
        self.is_working = False
        """The model has written something that makes no chunk yet."""
        self._chunks: list[Chunk] = []
        self._texts: list[str] = []

    def write(self, kind: type[Text | Thinking], text: str) -> None:
        if kind is not self.kind:
            self._end_run()
            self.kind = kind
        self._texts.append(text)

    def add(self, chunk: Chunk) -> None:
        self._end_run()
        self._chunks.append(chunk)

    def take(self) -> list[Chunk]:
        self._end_run()
        chunks, self._chunks = self._chunks, []
        if self.is_working and not chunks:
            chunks.append(Text(""))
        self.is_working = False
        return chunks

    def _end_run(self) -> None:
        if self._texts:
            self._chunks.append(self.kind("".join(self._texts)))
            self._texts.clear()
