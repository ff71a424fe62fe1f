"""Exact search of the vectors in a SQLite index."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from hal_engine.plugins.retrieval.index.contract import Vector

MAX_CACHED_BYTES = 256 * 1024 * 1024
_OVERHEAD_BYTES = 1024
_BLOCK_ROWS = 2048
_IDS = "SELECT json_group_array(passage) FROM vectors WHERE collection = ? AND model = ?"
_VECTORS = """
SELECT passage, data FROM vectors WHERE passage IN (SELECT value FROM json_each(?)) AND length(data) = ?
ORDER BY passage
"""


class _Block(NamedTuple):
    """Some passages' ids, and a matrix with their vectors as its rows."""

    ids: NDArray[np.int64]
    matrix: NDArray[np.float32]


class _Space(NamedTuple):
    """Vectors can be compared only if they have the same model and the same number of bytes."""

    model: str
    width: int


@dataclass(frozen=True, slots=True)
class _Cached:
    space: _Space
    revision: int
    blocks: list[_Block]
    size: int


class VectorSearch:
    """Caches the vectors of the collections that were searched last. Only one thread may use it.

    A collection that is too large for the cache is read for each search, block by block.
    """

    def __init__(self) -> None:
        self._cache = LRUCache[int, _Cached](MAX_CACHED_BYTES, lambda cached: cached.size)

    def nearest(
        self,
        db: sqlite3.Connection,
        revisions: Mapping[int, int],
        model: str,
        vector: Vector,
        floor: float,
        limit: int,
    ) -> dict[int, float]:
        """Return the ids of the nearest passages. `revisions` has the collections to search, by their ids."""
        query = np.frombuffer(vector, "<f4")
        best: list[tuple[float, int]] = []
        for collection, revision in revisions.items():
            for ids, matrix in self._blocks(db, collection, revision, _Space(model, len(vector))):
                scores = np.einsum("ij,j->i", matrix, query)  # Unlike `@`, einsum keeps to one core.
                top = np.argsort(-scores, kind="stable")[:limit]
                top = top[scores[top] >= floor]
                best += zip((-scores[top]).tolist(), ids[top].tolist(), strict=True)
        return {id: -score for score, id in sorted(best)[:limit]}

    def drop_deleted(self, db: sqlite3.Connection, collection: int, revision: int | None) -> None:
        """Take the vectors of deleted passages out of the cache. A deleted collection has no revision."""
        if revision is None:
            self._cache.pop(collection, None)
        elif cached := self._cache.get(collection):
            self._blocks(db, collection, revision, cached.space)

    def _blocks(
        self, db: sqlite3.Connection, collection: int, revision: int, space: _Space
    ) -> Iterable[_Block]:
        """After a write, only the new vectors are read. This works because no id is used twice."""
        cached = self._cache.get(collection)
        if cached and (cached.space, cached.revision) == (space, revision):
            return cached.blocks
        self._cache.pop(collection, None)
        ids = np.array(json.loads(db.execute(_IDS, (collection, space.model)).fetchone()[0]), np.int64)
        size = _OVERHEAD_BYTES + (space.width + 8) * len(ids)
        if size > self._cache.maxsize:
            return _read_blocks(db, ids, space)
        blocks = _keep_only(cached.blocks, ids) if cached and cached.space == space else []
        if blocks and len(blocks[-1].ids) < _BLOCK_ROWS:
            blocks.pop()  # It is read again with the new vectors, so that small blocks do not pile up.
        if blocks:
            ids = ids[~np.isin(ids, np.concatenate([block.ids for block in blocks]))]
        blocks += _read_blocks(db, ids, space)
        self._cache[collection] = _Cached(space, revision, blocks, size)
        return blocks


def _keep_only(blocks: list[_Block], ids: NDArray[np.int64]) -> list[_Block]:
    """Return the blocks without the rows whose ids are not among `ids`."""
    if not blocks:
        return []
    is_kept = np.isin(np.concatenate([block.ids for block in blocks]), ids)
    masks = np.split(is_kept, np.cumsum([len(block.ids) for block in blocks[:-1]], dtype=int))
    return [
        block if mask.all() else _Block(block.ids[mask], block.matrix[mask])
        for block, mask in zip(blocks, masks, strict=True)
        if mask.any()
    ]


def _read_blocks(db: sqlite3.Connection, ids: NDArray[np.int64], space: _Space) -> Iterator[_Block]:
    cursor = db.execute(_VECTORS, (json.dumps(ids.tolist()), space.width))
    while rows := cursor.fetchmany(_BLOCK_ROWS):
        found, vectors = zip(*rows, strict=True)
        yield _Block(np.array(found), np.frombuffer(b"".join(vectors), "<f4").reshape(len(found), -1))
