"""What the retriever needs from the place where passages are kept."""

from collections.abc import Collection, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from hal_engine.plugins.quoting import Passage

Vector = bytes
"""Little-endian float32 values, scaled to length 1."""
Ranking = dict[Passage, float]
"""Passages with their scores, the best first."""


@dataclass(frozen=True, slots=True)
class Version:
    """What a source's passages were made from, and by which embedding model, if any."""

    fingerprint: str
    model: str


@dataclass(frozen=True, slots=True)
class Row:
    passage: Passage
    terms: str
    """The passage's terms, separated by spaces."""
    vector: Vector | None


class Index(AbstractAsyncContextManager[object], Protocol):
    """Several processes may share an index. Each write is atomic, and no call reads another collection."""

    async def versions(self, collection: str) -> dict[str, Version]: ...

    async def put(self, collection: str, source: str, version: Version, rows: Sequence[Row]) -> None: ...

    async def remove(self, collection: str, sources: Collection[str]) -> None: ...

    async def rewrite(self) -> None:
        """Remove what deleted rows have left in the index's files, as far as a client can."""

    async def matching(self, collections: Sequence[str], terms: Sequence[str], limit: int) -> Ranking:
        """Return passages with any of the terms, the best by BM25 first.

        The collections are ranked as one, and no other collection affects the statistics.
        """

    async def nearest(
        self, collections: Sequence[str], model: str, vector: Vector, floor: float, limit: int
    ) -> Ranking:
        """Return the passages that `model` embedded with a cosine of at least `floor`, the nearest first."""
