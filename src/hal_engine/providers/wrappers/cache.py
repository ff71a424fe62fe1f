"""Answers a request that has been answered before, without calling the model."""

import asyncio
import hashlib
import json
import math
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Protocol, cast

import msgspec
from cachetools import TTLCache
from msgspec.structs import replace

from hal_engine.config.provider import CacheSettings, ProviderSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.messages import AssistantMessage, Message, Part, ToolCall, Usage, UserMessage
from hal_engine.core.provider import Chunk, Finish, Provider, Request
from hal_engine.core.reply import ReplyBuilder
from hal_engine.core.user import User
from hal_engine.databases.address import Address
from hal_engine.diagnostics import logger
from hal_engine.extras import needs
from hal_engine.providers.wrappers.closing import close

_PATIENCE_SECONDS = 1
_REST_SECONDS = 5
_KEY_PREFIX = "hal:reply:1:"

# Listed by exclusion, so that a new setting is part of the key until someone decides otherwise.
_NO_SAY_IN_THE_REPLY = frozenset(
    {"use", "api_key", "access_token", "cache", "fallbacks", "on_fallback", "routes", "retries"}
    | {"prices", "delay_seconds", "first_chunk_timeout_seconds", "idle_timeout_seconds"}
    | {"credentials", "client"}
)
_ADDRESS_VARIABLES = {
    "openai": ("OPENAI_BASE_URL",),
    "anthropic": ("ANTHROPIC_BASE_URL",),
    "bedrock": ("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"),
    "vertex": ("GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION"),
}
_ENTRY_OVERHEAD_BYTES = 512
_KEYS_PER_SCAN = 500
_SCAN_SECONDS = 10


class _Entry(msgspec.Struct):
    """A stored reply. The first release stored only the list of parts."""

    writer: str
    """A digest of the user whose request the model answered. It comes first, so `erase_user` reads little."""
    parts: tuple[Part, ...]


class Cached:
    """Keeps one model's complete replies. Storage that is down, slow or garbled is only ever a miss."""

    def __init__(self, inner: Provider, model: ProviderSettings, settings: CacheSettings) -> None:
        for name in "api_key", "access_token":
            if settings.shared and callable(getattr(model, name)):
                raise ConfigError(
                    f"provider.cache.shared cannot be used with a function for provider.{name}, because a "
                    "user whom it refuses would get other users' replies. Remove one of them."
                )
        self._inner, self._is_shared = inner, settings.shared
        self._storage = open_storage(settings)
        self._model = (
            {name: value for name, value in model if name not in _NO_SAY_IN_THE_REPLY},
            model.use and f"{type(model.use).__module__}.{type(model.use).__qualname__}",
            [os.environ.get(name) for name in _ADDRESS_VARIABLES.get(model.type, ())],
            str(getattr(model.client, "base_url", "")),
        )
        self._resting_until = 0.0
        self.is_in_memory = isinstance(self._storage, _Memory)

    @asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        if (key := self._key(request)) is None:
            async with self._inner.stream(request) as chunks:
                yield chunks
        elif parts := _decoded(await self._try(lambda: self._storage.get(key))):
            async with aclosing(_replay(parts)) as replayed:
                yield replayed
        else:
            async with (
                self._inner.stream(request) as chunks,
                aclosing(self._keeping(key, request.user, chunks)) as kept,
            ):
                yield kept

    async def erase_user(self, user: User) -> None:
        """Delete the replies to this user's requests. Unlike a lookup, this raises if the storage fails.

        The first release's entries do not say whose they are, so all of those are deleted too.
        """
        await self._storage.delete_starting_with((b'{"writer":"%b"' % _writer(user).encode(), b"["))

    async def aclose(self) -> None:
        async with aclosing(self._storage):
            await close(self._inner)

    def _key(self, request: Request) -> str | None:
        if self._is_shared:
            owner = None
        elif request.user:
            owner = request.user.owner
        else:
            return None
        messages = tuple(map(_without_ids, request.messages))
        asked = replace(request, messages=messages, route=None, user=None, session_id=None, turn_id=None)
        asked = replace(asked, turn_sections=(), prompt_version="")
        everything = json.dumps(msgspec.to_builtins((self._model, owner, asked)))
        return _KEY_PREFIX + hashlib.sha256(everything.encode()).hexdigest()

    async def _keeping(
        self, key: str, user: User | None, chunks: AsyncIterator[Chunk]
    ) -> AsyncGenerator[Chunk]:
        reply = ReplyBuilder()
        async for chunk in chunks:
            reply.add(chunk)
            yield chunk
        message = AssistantMessage(tuple(reply.parts()))
        if reply.reason == "stop" and _is_worth_keeping(message):
            entry = msgspec.json.encode(_Entry(_writer(user), message.parts))
            await self._try(lambda: self._storage.set(key, entry))

    async def _try(self, action: Callable[[], Awaitable[bytes | None]]) -> bytes | None:
        """After a failure the storage is left alone for a while, so that an outage delays few turns."""
        if time.monotonic() >= self._resting_until:
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    return await action()
            except Exception as error:
                self._resting_until = time.monotonic() + _REST_SECONDS
                logger.warning(
                    "The response cache raised %s, and is skipped for %s s.",
                    type(error).__name__,
                    _REST_SECONDS,
                )
        return None


def _without_ids(message: Message) -> Message:
    """An attachment's id stays: it is the hash of the bytes, and stands in for them."""
    if isinstance(message, UserMessage):
        files = tuple(replace(file, data=b"") for file in message.attachments)
        return replace(message, id="", attachments=files)
    if isinstance(message, AssistantMessage):
        parts = tuple(replace(p, id="") if isinstance(p, ToolCall) else p for p in message.parts)
        return replace(message, parts=parts)
    return replace(message, outputs=tuple(replace(output, id="") for output in message.outputs))


def _is_worth_keeping(reply: AssistantMessage) -> bool:
    """A blank reply or an unreadable call is an accident, which asking again may put right."""
    calls = reply.tool_calls
    return bool(calls or reply.text.strip()) and not any(call.problem for call in calls)


def _writer(user: User | None) -> str:
    return hashlib.sha256(user.owner.encode()).hexdigest()[:32] if user else ""


def _decoded(stored: bytes | None) -> list[Part]:
    try:
        entry: _Entry | list[Part] = msgspec.json.decode(stored or b"[]", type=_Entry | list[Part])
    except (ValueError, msgspec.DecodeError):
        return []
    return list(entry.parts) if isinstance(entry, _Entry) else entry


async def _replay(parts: list[Part]) -> AsyncGenerator[Chunk]:
    yield Usage()
    for part in parts:
        yield part
    yield Finish()


class Storage(Protocol):
    """May forget a value at any time, and does once its time is up."""

    async def get(self, key: str) -> bytes | None: ...

    async def set(self, key: str, value: bytes) -> None: ...

    async def delete_starting_with(self, starts: tuple[bytes, ...]) -> None:
        """Delete every value that starts with one of these."""
        ...

    async def aclose(self) -> None: ...


def open_storage(settings: CacheSettings) -> Storage:
    """Connects on first use. Raises ConfigError, which never quotes the address: it may hold a password."""
    if settings.url == "memory://":
        return _Memory(settings)
    if Address.of("provider.cache.url", settings.url).is_redis:
        return _Redis(settings)
    raise ConfigError("provider.cache.url must be memory://, or start with redis:// or rediss://.")


class _Memory:
    def __init__(self, settings: CacheSettings) -> None:
        self._values: TTLCache[str, bytes] = TTLCache(
            settings.max_bytes, settings.ttl_seconds, getsizeof=_size
        )

    async def get(self, key: str) -> bytes | None:
        return self._values.get(key)

    async def set(self, key: str, value: bytes) -> None:
        if _size(value) <= self._values.maxsize:
            self._values[key] = value

    async def delete_starting_with(self, starts: tuple[bytes, ...]) -> None:
        self._values.expire()  # Until this is called, expired values are hidden but still held.
        for key in list(self._values):
            if self._values.get(key, b"").startswith(starts):
                self._values.pop(key, None)

    async def aclose(self) -> None:
        self._values.clear()


def _size(value: bytes) -> int:
    return len(value) + _ENTRY_OVERHEAD_BYTES


class _Redis:
    def __init__(self, settings: CacheSettings) -> None:
        with needs("redis", "A response cache in Redis"):
            from hal_engine.databases.redis import RedisServer
        server = RedisServer("provider.cache.url", settings.url)
        if server.is_cluster:
            raise ConfigError(
                "provider.cache.url must name a single Redis server or Sentinel, not a cluster."
            )
        self._client = server.node()
        self._ttl_ms = math.ceil(settings.ttl_seconds * 1000)

    async def get(self, key: str) -> bytes | None:
        return cast(bytes | None, await self._client.get(key))

    async def set(self, key: str, value: bytes) -> None:
        await self._client.set(key, value, px=self._ttl_ms)

    async def delete_starting_with(self, starts: tuple[bytes, ...]) -> None:
        """Scans every reply. A list of each user's keys would be quicker, but Redis could evict it."""
        cursor, length = 0, max(map(len, starts))
        while True:
            async with asyncio.timeout(_SCAN_SECONDS), self._client.pipeline(transaction=False) as reads:
                cursor, keys = await self._client.scan(cursor, f"{_KEY_PREFIX}*", _KEYS_PER_SCAN)
                for key in keys:
                    reads.getrange(key, 0, length - 1)
                values = zip(keys, await reads.execute(), strict=True)
                if matching := [key for key, start in values if start.startswith(starts)]:
                    await self._client.delete(*matching)
            if not cursor:
                return

    async def aclose(self) -> None:
        await self._client.aclose()
