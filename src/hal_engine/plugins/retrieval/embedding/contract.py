"""What a kind of embedding model provides."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol


class EmbeddingError(Exception):
    """The model failed. The message is safe to log: it quotes neither the input nor an endpoint's answer."""

    def __init__(self, cause: str, *, is_outage: bool = False) -> None:
        super().__init__(cause)
        self.is_outage = is_outage


class Model(Protocol):
    batch_size: int

    def opened(self) -> AbstractAsyncContextManager[str]:
        """Load the model, and yield a name that changes when the model does. Raises ConfigError."""

    async def embed(self, texts: list[str], retries: int) -> Sequence[object]:
        """Return a list of numbers for each text, in order. Raises EmbeddingError."""
