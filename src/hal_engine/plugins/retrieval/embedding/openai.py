"""Embeddings from any endpoint that speaks OpenAI's API."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import httpx2
import msgspec
import openai

from hal_engine.core.errors import ConfigError
from hal_engine.plugins.retrieval.embedding.contract import EmbeddingError
from hal_engine.plugins.retrieval.settings import EmbeddingSettings

_TIMEOUT = httpx2.Timeout(120, connect=10)


class _Item(msgspec.Struct):
    embedding: list[float]
    index: int = 0


class _Answer(msgspec.Struct):
    data: list[_Item]


class Endpoint:
    def __init__(self, settings: EmbeddingSettings) -> None:
        self._settings, self.batch_size = settings, settings.batch_size
        key = settings.api_key or ("" if settings.base_url else os.environ.get("OPENAI_API_KEY", ""))
        if not (key or settings.base_url or settings.headers):
            raise ConfigError("embedding: set OPENAI_API_KEY, or give api_key or base_url.")
        self._headers: dict[str, str | openai.Omit] = {
            "Authorization": f"Bearer {key.strip()}" if key else openai.omit,
            **{name.title(): value for name, value in settings.headers.items()},
        }

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[str]:
        self._client = await asyncio.to_thread(self._open)  # Loading the certificates blocks.
        async with self._client:
            yield f"{self._settings.model} {self._settings.dimensions}"

    async def embed(self, texts: list[str], retries: int) -> Sequence[object]:
        body = {"model": self._settings.model, "input": texts, "encoding_format": "float"}
        shorter = {"dimensions": size} if (size := self._settings.dimensions) else {}
        try:
            response = await self._client.post(
                "/embeddings",
                cast_to=httpx2.Response,
                content=msgspec.json.encode(body | shorter),
                options={"headers": self._headers, "max_retries": retries},
            )
            answer = msgspec.json.decode(response.content, type=_Answer)
        except openai.APIStatusError as error:
            status = error.status_code
            if status in (408, 429) or status >= 500:
                raise EmbeddingError(f"the endpoint answered {status}", is_outage=True) from None
            suspects = "api_key" if status in (401, 403) else "base_url, model and the model's input limit"
            raise EmbeddingError(f"the endpoint answered {status}. Check {suspects}") from None
        except (openai.APIConnectionError, httpx2.RequestError):
            raise EmbeddingError("the endpoint cannot be reached", is_outage=True) from None
        except msgspec.DecodeError:
            raise EmbeddingError("the endpoint's answer holds no embeddings. Check base_url") from None
        return [item.embedding for item in sorted(answer.data, key=lambda item: item.index)]

    def _open(self) -> openai.AsyncOpenAI:
        return openai.AsyncOpenAI(
            api_key="set on each request",
            base_url=self._settings.base_url,
            timeout=_TIMEOUT,
            http_client=openai.DefaultAioHttpClient(),
        )
