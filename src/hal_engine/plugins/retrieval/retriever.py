"""The one retriever behind documents, rules, skills and memory."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

from hal_engine.core.text import fix_surrogates
from hal_engine.extras import needs
from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.index.contract import Index, Row, Vector, Version
from hal_engine.plugins.retrieval.index.sqlite import SqliteIndex
from hal_engine.plugins.retrieval.settings import DEFAULT_INDEX, EmbeddingSettings, index_file
from hal_engine.plugins.retrieval.terms import query_terms, terms

if TYPE_CHECKING:
    from hal_engine.plugins.retrieval.embedding.fallback import Embedding


MAX_QUERY_CHARS = 2_000
_CANDIDATES = 20
_RANK_OFFSET = 60


class Retriever:
    """BM25 and vectors fused by reciprocal rank, or BM25 alone without an embedding model.

    Use it in `async with`, which raises ConfigError if the index or the model cannot be used.
    """

    def __init__(
        self, embedding: EmbeddingSettings | None = None, index: str | Path | None = None, namespace: str = ""
    ) -> None:
        """Retrievers with different namespaces can share an index, and never see each other's collections."""
        self._prefix = f"{namespace}/" if namespace else ""
        self._index = _open_index(str(index or DEFAULT_INDEX))
        self._embedding: Embedding | None = None
        if embedding:
            with needs("vectors" if embedding.type == "openai" else "fastembed", "embedding"):
                from hal_engine.plugins.retrieval.embedding import fallback as embeddings

                self._embedding = embeddings.Embedding(embedding)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._index)
            if self._embedding:
                await stack.enter_async_context(self._embedding)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._stack.aclose()

    async def fingerprints(self, collection: str) -> dict[str, str]:
        """Of every source. One that the present model has not embedded has "", so that it is put again."""
        return {
            source: version.fingerprint
            if not self._embedding or version.model == self._embedding.name
            else ""
            for source, version in (await self._index.versions(self._prefix + collection)).items()
        }

    async def put(self, collection: str, source: str, fingerprint: str, passages: Sequence[Passage]) -> None:
        """Replace the source, atomically. While the model is down, it is indexed for BM25 alone."""
        source = _storable(source)
        clean = [Passage(source, _storable(each.text), _storable(each.heading)) for each in passages]
        texts = [f"{each.heading}\n{each.text}".strip() for each in clean]
        words = await asyncio.to_thread(lambda: [" ".join(terms(text)) for text in texts])
        model = ""
        vectors: Sequence[Vector | None] = [None] * len(texts)
        if self._embedding and (embedded := await self._embedding.of_passages(texts)) is not None:
            model, vectors = self._embedding.name, embedded
        rows = [Row(*parts) for parts in zip(clean, words, vectors, strict=True)]
        await self._index.put(self._prefix + collection, source, Version(fingerprint, model), rows)

    async def remove(self, collection: str, sources: Collection[str]) -> None:
        """Erase the sources' text, terms and vectors. An unknown source is ignored."""
        if sources:
            await self._index.remove(self._prefix + collection, [_storable(source) for source in sources])

    async def search(self, collections: str | Sequence[str], query: str, limit: int) -> list[Passage]:
        """Return the related passages of one collection, or of several ranked as one, the best first.

        `query` is plain text of any length.
        """
        names = [
            self._prefix + name for name in ([collections] if isinstance(collections, str) else collections)
        ]
        if len(query) > MAX_QUERY_CHARS:  # The question in a long message is at its start or its end.
            query = f"{query[: MAX_QUERY_CHARS // 2]}\n{query[-MAX_QUERY_CHARS // 2 :]}"
        if limit < 1 or not names or not (query := _storable(query).strip()):
            return []
        depth = max(limit, _CANDIDATES)
        rankings = await asyncio.gather(
            self._matching(names, query, depth), self._nearest(names, query, depth)
        )
        return _fused(rankings)[:limit]

    async def _matching(self, collections: Sequence[str], query: str, limit: int) -> list[Passage]:
        words = query_terms(query)
        return await self._index.matching(collections, words, limit) if words else []

    async def _nearest(self, collections: Sequence[str], query: str, limit: int) -> list[Passage]:
        if not (model := self._embedding) or (vector := await model.of_query(query)) is None:
            return []
        return await self._index.nearest(collections, model.name, vector, model.min_similarity, limit)


def _fused(rankings: Sequence[Sequence[Passage]]) -> list[Passage]:
    scores: defaultdict[Passage, float] = defaultdict(float)
    for ranking in rankings:
        for rank, passage in enumerate(dict.fromkeys(ranking), start=1):
            scores[passage] += 1 / (_RANK_OFFSET + rank)
    return sorted(scores, key=lambda passage: -scores[passage])


def _storable(text: str) -> str:
    return fix_surrogates(text).replace("\0", " ")


def _open_index(address: str) -> Index:
    if file := index_file(address):
        return SqliteIndex(file)
    with needs("postgres", "An index in PostgreSQL"):
        from hal_engine.plugins.retrieval.index.postgres import PostgresIndex
    return PostgresIndex(address)
