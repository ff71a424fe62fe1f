"""Turns text into vectors, or into None while the model is failing, so that BM25 answers alone."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Self

import numpy as np

from hal_engine.core.errors import ConfigError
from hal_engine.diagnostics import logger
from hal_engine.plugins.retrieval.embedding.contract import EmbeddingError, Model
from hal_engine.plugins.retrieval.index.contract import Vector
from hal_engine.plugins.retrieval.settings import EmbeddingSettings

MAX_EMBEDDED_CHARS = 8_000
REST_SECONDS = 15
_PROBE_SECONDS = 10


class Embedding:
    """After an outage the model is left alone for a while, so that only one caller waits to learn of it."""

    name: str
    """The model's name, set on entering. Only vectors that were made under one name can be compared."""

    def __init__(self, settings: EmbeddingSettings) -> None:
        self._settings, self._model = settings, _model(settings)
        self.min_similarity = settings.min_similarity

    async def __aenter__(self) -> Self:
        self._queries_resume_at = self._passages_resume_at = 0.0
        self._one_batch = asyncio.Lock()
        async with AsyncExitStack() as stack:
            identity = await stack.enter_async_context(self._model.opened())
            self.name = f"{identity} {self._settings.passage_prefix}"
            try:
                await self._embed(["Hello"], retries=0, seconds=_PROBE_SECONDS)
            except EmbeddingError as error:
                if not error.is_outage:
                    raise ConfigError(f"embedding: cannot use the model: {error}.") from None
                logger.warning("The embedding model is not available yet: %s.", error)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._stack.aclose()

    async def of_query(self, query: str) -> Vector | None:
        if time.monotonic() < self._queries_resume_at:
            return None
        text, seconds = self._settings.query_prefix + query, self._settings.query_timeout_seconds
        try:
            return (await self._embed([text], retries=1, seconds=seconds))[0]
        except EmbeddingError as error:
            logger.warning("Searching with BM25 alone, as the embedding model failed: %s.", error)
            self._queries_resume_at = _next_attempt(error)
            return None

    async def of_passages(self, texts: Sequence[str]) -> list[Vector] | None:
        vectors: list[Vector] = []
        prefix, size = self._settings.passage_prefix, self._model.batch_size
        for start in range(0, len(texts), size):
            # Endpoints refuse an empty text.
            batch = [prefix + (text[:MAX_EMBEDDED_CHARS] or ".") for text in texts[start : start + size]]
            async with self._one_batch:  # A query then waits behind at most one batch.
                if time.monotonic() < self._passages_resume_at:
                    return None
                try:
                    vectors += await self._embed(batch, retries=4, seconds=None)
                except EmbeddingError as error:
                    logger.warning("Indexing for BM25 alone, as the embedding model failed: %s.", error)
                    self._passages_resume_at = _next_attempt(error)
                    return None
        return vectors

    async def _embed(self, texts: list[str], retries: int, seconds: float | None) -> list[Vector]:
        try:
            async with asyncio.timeout(seconds):
                rows = await self._model.embed(texts, retries)
        except TimeoutError:
            raise EmbeddingError("it did not answer in time", is_outage=True) from None
        try:
            matrix = np.array(rows, "<f4")
        except (TypeError, ValueError):
            matrix = np.empty(0)
        if matrix.ndim != 2 or len(matrix) != len(texts) or not matrix.size or not np.isfinite(matrix).all():
            raise EmbeddingError("it did not give one vector for each text")
        lengths = np.linalg.norm(matrix, axis=1, keepdims=True)
        return [row.tobytes() for row in matrix / np.maximum(lengths, 1e-12)]


def _next_attempt(error: EmbeddingError) -> float:
    """Return when to use the model again. Only an outage pauses it, not one user's refused text."""
    return time.monotonic() + REST_SECONDS if error.is_outage else 0


def _model(settings: EmbeddingSettings) -> Model:
    if settings.type == "openai":
        from hal_engine.plugins.retrieval.embedding.openai import Endpoint

        return Endpoint(settings)
    from hal_engine.plugins.retrieval.embedding.local import LocalModel

    return LocalModel(settings)
