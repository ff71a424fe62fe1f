"""BM25 search of the terms in a SQLite index.

FTS5 finds the passages. Its own `bm25()` is not used, because that takes the number of passages and their
mean length from the whole file, so one tenant's documents would change another's ranking.
"""

import heapq
import json
import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cachetools import LRUCache

MAX_CACHED_PASSAGES = 1_000_000
_K1 = 1.2
_B = 0.75

# Each query gives one row of JSON, because Python takes the interpreter's lock again for every row.
_IDS = "SELECT json_group_array(id) FROM passages WHERE collection = ?"
_LENGTHS = """
SELECT json_group_array(json_array(id, (terms != '') + length(terms) - length(replace(terms, ' ', ''))))
FROM passages WHERE id IN (SELECT value FROM json_each(?))
"""
_USES = "SELECT json_group_array(doc) FROM word_uses WHERE term = ?"
CREATE_WORD_USES = "CREATE VIRTUAL TABLE temp.word_uses USING fts5vocab (main, words, instance)"
"""Gives a connection the table that has a row for each use of a term in a passage."""


def scoped_terms(collection: int | None, terms: str) -> str:
    """Put the collection's id before each term, so that a search never reads another collection's entries."""
    return " ".join(f"{collection}x{term}" for term in terms.split())


@dataclass(frozen=True, slots=True)
class _Statistics:
    """What BM25 needs to know of one collection at one revision."""

    revision: int
    lengths: dict[int, int]
    """The number of terms in each passage, by its id."""
    total_length: int


class KeywordSearch:
    """Caches the statistics of the collections that were searched last. Only one thread may use it."""

    def __init__(self) -> None:
        self._cache = LRUCache[int, _Statistics](MAX_CACHED_PASSAGES, lambda each: len(each.lengths) + 10)

    def matching(
        self, db: sqlite3.Connection, revisions: Mapping[int, int], terms: Sequence[str], limit: int
    ) -> dict[int, float]:
        """Return the best passages' scores by id. `revisions` has the collections to search, by their ids."""
        statistics = {id: self._statistics(db, id, revision) for id, revision in revisions.items()}
        passage_count = sum(len(each.lengths) for each in statistics.values())
        total_length = sum(each.total_length for each in statistics.values())
        if not total_length:
            return {}
        base, per_term = _K1 * (1 - _B), _K1 * _B * passage_count / total_length
        scores = defaultdict[int, float](float)
        for term in terms:
            uses = {id: Counter(_read_json(db, _USES, scoped_terms(id, term))) for id in statistics}
            rarity = math.log((passage_count + 1) / (sum(map(len, uses.values())) + 0.5))
            for id, counts in uses.items():
                lengths = statistics[id].lengths
                for passage, count in counts.items():
                    scores[passage] += rarity * count / (count + base + per_term * lengths[passage])
        best = heapq.nsmallest(limit, ((-score, passage) for passage, score in scores.items()))
        return {passage: -score for score, passage in best}

    def _statistics(self, db: sqlite3.Connection, collection: int, revision: int) -> _Statistics:
        """After a write, only the new passages are measured. This works because no id is used twice."""
        cached = self._cache.get(collection)
        if cached and cached.revision == revision:
            return cached
        self._cache.pop(collection, None)
        lengths = cached.lengths if cached else {}
        ids = set(_read_json(db, _IDS, collection))
        for deleted in lengths.keys() - ids:
            del lengths[deleted]
        (measured,) = db.execute(_LENGTHS, [json.dumps([*ids.difference(lengths)])]).fetchone()
        lengths.update(json.loads(measured))
        statistics = _Statistics(revision, lengths, sum(lengths.values()))
        if self._cache.getsizeof(statistics) <= self._cache.maxsize:
            self._cache[collection] = statistics
        return statistics


def _read_json(db: sqlite3.Connection, query: str, value: object) -> list[int]:
    return list(json.loads(db.execute(query, [value]).fetchone()[0]))
