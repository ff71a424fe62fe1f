"""The settings `embedding` and `index`."""

import os
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from hal_engine.config.section import Section, split_type_and_model
from hal_engine.core.errors import ConfigError
from hal_engine.databases.address import Address

DEFAULT_INDEX = ".hal/index.db"
_SQLITE = "sqlite:///"


class EmbeddingSettings(Section):
    type: Literal["openai", "fastembed"]
    model: str | None = Field(default=None, min_length=1)
    path: Path | None = None
    base_url: str | None = Field(default=None, pattern=r"^https?://[^/\s]", repr=False)
    api_key: str | None = Field(default=None, repr=False)
    headers: dict[str, str] = Field(default={}, repr=False)
    dimensions: int | None = Field(default=None, ge=1, le=16_000)
    batch_size: int = Field(default=32, ge=1, le=2048)
    pooling: Literal["mean", "cls"] = "mean"
    threads: int = Field(default=1, ge=1, le=256)
    query_prefix: str = ""
    passage_prefix: str = ""
    min_similarity: float = Field(default=0.25, ge=-1, le=1)
    query_timeout_seconds: float = Field(default=3, gt=0)

    @classmethod
    def _expand(cls, value: object) -> object:
        return split_type_and_model(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        remote = self.type == "openai"
        endpoint_keys = ("base_url", "api_key", "headers", "dimensions", "batch_size")
        foreign = ("path", "pooling", "threads") if remote else endpoint_keys
        if given := [key for key in foreign if getattr(self, key) != type(self).model_fields[key].default]:
            raise ValueError(f"the type {self.type} takes no {' or '.join(given)}")
        if (self.model is None) == (self.path is None):
            raise ValueError(
                "give a model" if remote else "give either a model's name or the path of its folder"
            )
        return self


def index_file(index: str) -> Path | None:
    """Return the SQLite file that `index` names, or None for PostgreSQL. Anything else is a ConfigError."""
    if Address.of("index", index).is_postgres:
        return None
    path = index.removeprefix(_SQLITE)
    if "://" in path or path in ("", ":memory:"):
        raise ConfigError("index must be a file's path, sqlite:///PATH or postgresql://HOST/DATABASE.")
    return Path(os.path.expanduser(path))  # noqa: PTH111  (Path's raises for a name such as ~draft)


def index_address(index: str | Path | None, session_store: object, directory: Path = Path()) -> str:
    """Return the index's address: as given, or beside a SQLite session store, or else under `directory`."""
    if index is None and isinstance(session_store, str) and session_store.startswith(_SQLITE):
        index = f"{session_store.partition('?')[0].removesuffix('.db')}.index.db"
    file = index_file(str(index or DEFAULT_INDEX))
    return str(directory / file if file else index)
