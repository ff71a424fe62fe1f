"""Exact search of the vectors in a SQLite index."""

import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from hal_engine.plugins.retrieval.index.contract import Vector

MAX_HELD_BYTES = 256 * 1024 * 1024
_OVERHEAD_BYTES = 1024
_BLOCK_ROWS = 2048
_WHICH = "FROM vectors WHERE collection = ? AND model = ? AND length(data) = ?"

_Block = tuple[NDArray[np.int64], NDArray[np.float32]]


@dataclass(frozen=True, slots=True)
class _Held:
    stamp: object
    blocks: list[_Block]
    size: int


class Vectors:
    """Holds the collections that were searched last. One that is too large is read anew, block by block."""

    def __init__(self) -> None:
        self._held: LRUCache[int, _Held] = LRUCache(MAX_HELD_BYTES, lambda held: held.size)

    def nearest(
        self, db: sqlite3.Connection, collection: int, model: str, vector: Vector, floor: float, limit: int
    ) -> list[int]:
        query = np.frombuffer(vector, "<f4")
        best: list[tuple[float, int]] = []
        for keys, matrix in self._blocks(db, collection, model, len(vector)):
            scores = np.einsum("ij,j->i", matrix, query)  # Unlike `@`, it keeps to one core.
            top = np.argsort(-scores, kind="stable")[:limit]
            top = top[scores[top] >= floor]
            best += zip((-scores[top]).tolist(), keys[top].tolist(), strict=True)
        return [key for _, key in sorted(best)[:limit]]

    def forget(self, collection: int) -> None:
        self._held.pop(collection, None)

    def _blocks(self, db: sqlite3.Connection, collection: int, model: str, width: int) -> Iterable[_Block]:
        which = collection, model, width
        stamp = which, db.execute("SELECT revision FROM collections WHERE id = ?", [collection]).fetchone()
        if (held := self._held.get(collection)) and held.stamp == stamp:
            return held.blocks
        self.forget(collection)
        size = _OVERHEAD_BYTES + (width + 8) * db.execute(f"SELECT count(*) {_WHICH}", which).fetchone()[0]
        blocks = _read(db.execute(f"SELECT passage, data {_WHICH}", which))
        if size > self._held.maxsize:
            return blocks
        held = self._held[collection] = _Held(stamp, list(blocks), size)
        return held.blocks


def _read(cursor: sqlite3.Cursor) -> Iterator[_Block]:
    while rows := cursor.fetchmany(_BLOCK_ROWS):
        keys, vectors = zip(*rows, strict=True)
        yield np.array(keys), np.frombuffer(b"".join(vectors), "<f4").reshape(len(keys), -1)
