"""Embeddings from an ONNX model in this process, through fastembed."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from huggingface_hub import snapshot_download

from hal_engine.core.errors import ConfigError
from hal_engine.plugins.retrieval.embedding.contract import EmbeddingError
from hal_engine.plugins.retrieval.settings import EmbeddingSettings

_WEIGHTS = ("onnx/model.onnx", "model.onnx")


class LocalModel:
    """Embeds one text at a time, in a thread. A CPU gains little from batches, and they delay queries."""

    batch_size = 1

    def __init__(self, settings: EmbeddingSettings) -> None:
        self._settings = settings

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[str]:
        try:
            self._model = await asyncio.to_thread(self._load)
        except Exception as error:
            which = self._settings.model or self._settings.path
            raise ConfigError(f"embedding: cannot load {which}: {error}") from error
        self._thread = ThreadPoolExecutor(1, "hal-embedding")
        try:
            yield self._model.model_name
        finally:
            await asyncio.to_thread(self._thread.shutdown, cancel_futures=True)

    async def embed(self, texts: list[str], retries: int) -> Sequence[object]:
        try:
            return await asyncio.wrap_future(self._thread.submit(lambda: list(self._model.embed(texts))))
        except Exception as error:
            raise EmbeddingError(f"it raised {type(error).__name__}") from None

    def _load(self) -> TextEmbedding:
        name, threads, pooling = self._settings.model or "", self._settings.threads, self._settings.pooling
        if name.lower() in {each["model"].lower() for each in TextEmbedding.list_supported_models()}:
            return TextEmbedding(name, threads=threads)
        wanted = ["*.json", *(f"{file}*" for file in _WEIGHTS)]
        folder = self._settings.path or Path(snapshot_download(name, allow_patterns=wanted))
        weights = next((file for file in _WEIGHTS if (folder / file).is_file()), None)
        if weights is None:
            raise FileNotFoundError(f"found no {' or '.join(_WEIGHTS)} there.")
        # Named by content, so that new weights in the same folder are noticed and a moved folder is not.
        with (folder / weights).open("rb") as file:
            name = f"{hashlib.file_digest(file, 'sha256').hexdigest()}/{weights}/{pooling}"
        with suppress(ValueError):  # fastembed has one registry for the process, which may have it already.
            source = ModelSource(hf=name)
            TextEmbedding.add_custom_model(name, PoolingType(pooling.upper()), False, source, 0, weights)
        return TextEmbedding(name, threads=threads, specific_model_path=str(folder))
