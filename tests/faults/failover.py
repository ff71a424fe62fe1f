"""Stores with a standby. After each failover the old primary becomes the standby, so there can be another."""

import asyncio
from contextlib import AsyncExitStack, suppress

import asyncpg
from redis.asyncio import Redis as Client
from redis.exceptions import RedisError

from tests.support.services import Postgres, Redis


async def until(condition):
    async with asyncio.timeout(60):
        while True:
            with suppress(OSError, RedisError, asyncpg.PostgresError):
                if await condition():
                    return
            await asyncio.sleep(0.1)


async def query(postgres, statement):
    connection = await asyncpg.connect(postgres.url)
    try:
        return await connection.fetchval(statement)
    finally:
        await connection.close()


async def command(redis, *words):
    async with Client.from_url(redis.url, decode_responses=True) as client:
        return await client.execute_command(*words)


class PostgresPair(AsyncExitStack):
    """A primary and a synchronous standby. `url` names both, and the driver finds the one that can write."""

    def __init__(self, folder):
        super().__init__()
        settings = {"synchronous_standby_names": "*", "wal_retrieve_retry_interval": "100ms"}
        self._primary, self._standby = (Postgres(folder / name, **settings) for name in ("first", "second"))

    async def __aenter__(self):
        await self.enter_async_context(self._primary)
        self.push_async_exit(self._standby)
        await self._standby.follow(self._primary)
        await self._until_in_step()
        hosts = ",".join(f"127.0.0.1:{server.port}" for server in (self._primary, self._standby))
        self.url = f"postgresql://hal@{hosts}/postgres?target_session_attrs=primary"
        return self

    async def restart(self):
        await self._primary.kill()
        await self._primary.start()
        await self._until_in_step()

    async def fail_over(self):
        await self._primary.kill()
        assert await query(self._standby, "SELECT pg_promote()")
        self._primary, self._standby = self._standby, self._primary
        await self._standby.follow(self._primary)
        await self._until_in_step()

    async def _until_in_step(self):
        await until(lambda: query(self._primary, "SELECT sync_state = 'sync' FROM pg_stat_replication"))


class RedisPair(AsyncExitStack):
    """A primary and a replica, with a Sentinel that `url` names."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    async def __aenter__(self):
        folders = [self._folder / name for name in ("first", "second", "sentinel")]
        for folder in folders:
            folder.mkdir(parents=True)
        self._primary, self._replica = [
            await self.enter_async_context(Redis(folder, "--repl-diskless-sync-delay", "0"))
            for folder in folders[:2]
        ]
        await self._follow()
        self._sentinel = await self.enter_async_context(Redis(folders[2], watches=self._primary))
        self.url = f"redis+sentinel://127.0.0.1:{self._sentinel.port}/chats"
        return self

    async def restart(self):
        await self._primary.kill()
        await self._primary.start()
        await until(self._is_in_step)

    async def fail_over(self):
        """Redis replicates after it has confirmed a write, so the replica first gets time to catch up."""
        await command(self._primary, "CLIENT", "PAUSE", 120_000, "WRITE")
        await until(self._is_in_step)
        await self._primary.kill()
        await until(lambda: command(self._sentinel, "SENTINEL", "FAILOVER", "chats"))
        self._primary, self._replica = self._replica, self._primary
        await until(self._is_named_by_sentinel)
        await self._replica.start("--replicaof", "127.0.0.1", str(self._primary.port))
        await until(self._is_in_step)

    async def _follow(self):
        await command(self._replica, "REPLICAOF", "127.0.0.1", self._primary.port)
        await until(self._is_in_step)

    async def _is_in_step(self):
        written = (await command(self._primary, "INFO"))["master_repl_offset"]
        replica = await command(self._replica, "INFO")
        return replica.get("master_link_status") == "up" and replica["slave_repl_offset"] >= written

    async def _is_named_by_sentinel(self):
        state = (await command(self._sentinel, "INFO"))["master0"]
        return state["address"] == f"127.0.0.1:{self._primary.port}"
