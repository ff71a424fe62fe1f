"""A store in Redis or Redis Cluster, which any number of machines may share."""

import asyncio
import hashlib
import math
import re
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any, Self

from redis.asyncio import Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, OutOfMemoryError, ResponseError

from hal_engine.core.errors import ConfigError, StoreFull
from hal_engine.core.store import Head, Page
from hal_engine.databases.redis import RedisServer
from hal_engine.databases.remote import Remote, close_promptly, keeping_cancellation
from hal_engine.diagnostics import logger
from hal_engine.stores.format import check_format
from hal_engine.stores.redis import scripts


class RedisStore:
    """Use it in `async with`, which raises ConfigError if the server cannot be used.

    Each call is one script, sent once. The prefix is every key's hash tag, so a cluster keeps the whole
    store on one shard: that is what lets an append change the log and the indexes together.
    """

    def __init__(self, url: str, *, prefix: str = "hal", pool_size: int = 16) -> None:
        self._remote = Remote("session_store", "Redis", url, pool_size)
        if not re.fullmatch(r"[\w.:-]{1,100}", prefix):
            raise ConfigError("session_store: prefix must be 1 to 100 letters, digits or _ . : -")
        self._server = RedisServer("session_store", url)
        self._prefix = prefix
        self._client: Redis | RedisCluster | None = None
        self._free_connections = asyncio.Semaphore(pool_size)
        """Makes calls wait in order for a connection. The driver's pool would refuse them when it is full."""

    async def __aenter__(self) -> Self:
        if self._client is not None:
            raise RuntimeError("This RedisStore is already open. Give each engine its own.")
        async with AsyncExitStack() as on_failure, self._remote.starting():
            self._client = self._server.client(
                self._remote.pool_size + 1,  # A cluster's client needs one more, to ask about the topology.
                # A write is never retried, since it would find its own records and report a lost race.
                retry=Retry(NoBackoff(), 0),
                protocol=2,
            )
            on_failure.push_async_callback(self.__aexit__)
            self._free_connections = asyncio.Semaphore(self._remote.pool_size)
            found = await self._run(scripts.CLAIM_FORMAT, ["format"], scripts.FORMAT_VERSION)
            check_format("Redis", found, scripts.FORMAT_VERSION)
            await self._warn_of_eviction(self._client)
            on_failure.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        client, self._client = self._client, None
        if client is not None:
            await close_promptly(client.aclose())

    async def append(
        self, session_id: str, expected_length: int, records: Sequence[bytes], head: Head
    ) -> bool:
        keys = [*scripts.SHARED_KEYS, f"log:{session_id}"]
        wake_at = "" if head.wake_at is None else head.wake_at
        arguments = session_id, expected_length, scripts.encode_head(head), wake_at, *records
        try:
            return bool(await self._run(scripts.APPEND, keys, *arguments))
        except OutOfMemoryError as error:
            cause = "Redis has reached its maxmemory. Raise that, delete chats, or lower retention_days."
            raise StoreFull(cause) from error

    async def read(self, session_id: str, after: int, limit: int) -> Page | None:
        keys = ["heads", f"log:{session_id}"]
        reply = await self._run(scripts.READ, keys, session_id, after, after + limit - 1)
        return Page(scripts.decode_head(reply[0]), reply[1]) if reply else None

    async def find(
        self, kind: str, owner: str | None, before: tuple[float, str] | None, limit: int
    ) -> Sequence[Head]:
        index, names = ("by_kind", [kind]) if owner is None else ("by_owner", [kind, owner])
        time, session_id = before or (math.inf, "")
        below = scripts.sortable_time(time) + session_id.encode()
        heads = await self._search(scripts.FIND, index, scripts.index_prefix(*names), below, limit)
        return [scripts.decode_head(head) for head in heads]

    async def due(self, now: float, limit: int) -> Sequence[str]:
        return [session_id.decode() for session_id in await self._search(scripts.DUE, "by_wake", now, limit)]

    async def delete(self, session_id: str) -> None:
        await self._run(scripts.DELETE, [*scripts.SHARED_KEYS, f"log:{session_id}"], session_id)

    def _key(self, name: str) -> str:
        return f"{{{self._prefix}}}:{name}"

    async def _search(self, script: str, index: str, *arguments: bytes | float) -> list[bytes]:
        """Search an index until no stale member is met, and delete the records that have lost their head."""
        while True:
            found, stale = await self._run(script, ["heads", index], *arguments)
            if not stale:
                return list(found)
            logs = [f"log:{session_id.decode()}" for session_id in stale]
            await self._run(scripts.DELETE_HEADLESS, ["heads", *logs], *stale)

    async def _run(self, script: str, keys: Sequence[str], *arguments: bytes | str | float) -> Any:
        digest = hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
        rest = len(keys), *map(self._key, keys), *arguments
        async with self._free_connections:
            try:
                return await self._send("EVALSHA", digest, *rest)
            except NoScriptError:  # Nothing has run. EVAL also loads the script, on the node that needs it.
                return await self._send("EVAL", script, *rest)

    async def _send(self, *command: bytes | str | float) -> Any:
        if self._client is None:
            raise RuntimeError("This RedisStore is not open. Start the engine, or use `async with store`.")
        send: Any = self._client.execute_command
        with keeping_cancellation():
            return await send(*command)

    async def _warn_of_eviction(self, client: Redis | RedisCluster) -> None:
        with suppress(ResponseError):  # An ACL may forbid INFO.
            if isinstance(client, RedisCluster):
                memory = await client.info("memory", target_nodes=client.get_node_from_key(self._key("")))
            else:
                memory = await client.info("memory")
            # The volatile policies take only keys that expire, and none of ours does.
            if (policy := memory.get("maxmemory_policy", "")).startswith("allkeys"):
                logger.warning(
                    "Redis has maxmemory-policy %s, so it drops sessions when full. Set it to noeviction.",
                    policy,
                )
