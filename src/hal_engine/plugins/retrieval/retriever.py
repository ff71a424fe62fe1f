"""The one retriever behind documents, rules, skills and memory."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

from hal_engine.config.parse import parse_section
from hal_engine.core.errors import ConfigError
from hal_engine.core.text import fix_surrogates
from hal_engine.extras import needs
from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.index.contract import Index, Ranking, Row, Vector, Version
from hal_engine.plugins.retrieval.index.sqlite import SqliteIndex
from hal_engine.plugins.retrieval.relevance import close_in_meaning, close_in_words
from hal_engine.plugins.retrieval.settings import DEFAULT_INDEX, EmbeddingSettings, index_file
from hal_engine.plugins.retrieval.terms import query_terms, terms

if TYPE_CHECKING:
    from hal_engine.plugins.retrieval.embedding.fallback import Embedding


MAX_QUERY_CHARS = 2_000
_CANDIDATES = 20
_RANK_OFFSET = 60


class Retriever:
    """Searches passages by keywords (BM25) and, with an embedding model, by meaning too.

    A collection holds sources, such as files, and a source holds passages.
    Use it in `async with`, which raises ConfigError if the index or the model cannot be used.
    """

    def __init__(
        self,
        embedding: EmbeddingSettings | Mapping[str, object] | str | None = None,
        index: str | Path | None = None,
        namespace: str = "",
    ) -> None:
        """Retrievers with different namespaces can share an index, and never see each other's collections."""
        self._prefix = f"{namespace}/" if namespace else ""
        self._index = _index_at(str(index or DEFAULT_INDEX))
        self._stack: AsyncExitStack | None = None
        self._embedding: Embedding | None = None
        if embedding:
            settings = parse_section(EmbeddingSettings, embedding, "embedding")
            with needs("vectors" if settings.type == "openai" else "fastembed", "embedding"):
                from hal_engine.plugins.retrieval.embedding import fallback as embeddings

                self._embedding = embeddings.Embedding(settings)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._index)
            if self._embedding:
                await stack.enter_async_context(self._embedding)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        stack, self._stack = self._stack, None
        if stack:
            await stack.aclose()

    @property
    def is_open(self) -> bool:
        return self._stack is not None

    async def fingerprints(self, collection: str) -> dict[str, str]:
        """Return the fingerprint that each source was put with.

        It is "" for a source that the present model has not embedded, so that the caller puts it again.
        """
        self._check_open()
        return {
            source: version.fingerprint
            if not self._embedding or version.model == self._embedding.name
            else ""
            for source, version in (await self._index.versions(self._prefix + collection)).items()
        }

    async def put(self, collection: str, source: str, fingerprint: str, passages: Sequence[Passage]) -> None:
        """Add or replace a source, atomically. While the model is down, it is indexed for BM25 alone.

        `fingerprint` is any text that changes when the source does, such as a hash.
        """
        self._check_open()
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

    async def remove(self, collection: str, sources: str | Collection[str], *, rewrite: bool = True) -> None:
        """Erase the sources' text, terms and vectors. An unknown source is ignored.

        With `rewrite`, a SQLite file is then rewritten, so that no stray copy of a row stays in it. That
        raises HalError if a long read, such as a backup, still needs the old pages.
        """
        self._check_open()
        if names := [_storable(source) for source in ([sources] if isinstance(sources, str) else sources)]:
            await self._index.remove(self._prefix + collection, names)
            if rewrite:
                await self._index.rewrite()

    async def search(self, collections: str | Sequence[str], query: str, limit: int) -> list[Passage]:
        """Return the related passages of one collection, or of several ranked as one, the best first.

        `query` is plain text of any length.
        """
        return _fused(await self._rankings(collections, query, limit))[:limit]

    async def _search_closely(
        self, collections: Sequence[str], query: str, limit: int, share: float
    ) -> list[Passage]:
        """As `search`, without the passages that score under a `share` of the best one's."""
        by_words, by_meaning = await self._rankings(collections, query, limit)
        close = await asyncio.to_thread(close_in_words, by_words, query[:MAX_QUERY_CHARS], share)
        return _fused([close, close_in_meaning(by_meaning, share)])[:limit]

    async def _rankings(
        self, collections: str | Sequence[str], query: str, limit: int
    ) -> tuple[Ranking, Ranking]:
        self._check_open()
        names = [
            self._prefix + name for name in ([collections] if isinstance(collections, str) else collections)
        ]
        if len(query) > MAX_QUERY_CHARS:  # The question in a long message is at its start or its end.
            query = f"{query[: MAX_QUERY_CHARS // 2]}\n{query[-MAX_QUERY_CHARS // 2 :]}"
        if limit < 1 or not names or not (query := _storable(query).strip()):
            return {}, {}
        depth = max(limit, _CANDIDATES)
        return await asyncio.gather(self._matching(names, query, depth), self._nearest(names, query, depth))

    def _check_open(self) -> None:
        if not self.is_open:
            raise ConfigError("The retriever is not open. Use it inside `async with`.")

    async def _matching(self, collections: Sequence[str], query: str, limit: int) -> Ranking:
        words = query_terms(query)
        return await self._index.matching(collections, words, limit) if words else {}

    async def _nearest(self, collections: Sequence[str], query: str, limit: int) -> Ranking:
        if not (model := self._embedding) or (vector := await model.of_query(query)) is None:
            return {}
        return await self._index.nearest(collections, model.name, vector, model.min_similarity, limit)


def _fused(rankings: Sequence[Iterable[Passage]]) -> list[Passage]:
    """Merge the rankings by reciprocal rank fusion."""
    scores: defaultdict[Passage, float] = defaultdict(float)
    for ranking in rankings:
        for rank, passage in enumerate(ranking, start=1):
            scores[passage] += 1 / (_RANK_OFFSET + rank)
    return sorted(scores, key=lambda passage: -scores[passage])


def _storable(text: str) -> str:
    return fix_surrogates(text).replace("\0", " ")


def _index_at(address: str) -> Index:
    if file := index_file(address):
        return SqliteIndex(file)
    with needs("postgres", "An index in PostgreSQL"):
        from hal_engine.plugins.retrieval.index.postgres import PostgresIndex
    return PostgresIndex(address)
