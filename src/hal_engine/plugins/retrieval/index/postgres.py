"""The index in PostgreSQL with pgvector, which any number of replicas may share."""

import asyncio
import json
import struct
from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Self

import asyncpg

from hal_engine.core.errors import ConfigError
from hal_engine.databases.postgres import connection_url
from hal_engine.databases.remote import Remote
from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.index import postgres_sql as sql
from hal_engine.plugins.retrieval.index.contract import Ranking, Row, Vector, Version

POOL_SIZE = 5
_READ_SECONDS = 10
_WRITE_SECONDS = 120
_CLOSE_SECONDS = 2


class PostgresIndex:
    def __init__(self, url: str) -> None:
        self._remote = Remote("index", "PostgreSQL", connection_url("index", url), POOL_SIZE)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as on_failure, self._remote.starting():
            # No prepared statements: the best plan for a user's few facts is not the best for a library.
            self._pool = await asyncpg.create_pool(
                self._remote.url,
                min_size=0,
                max_size=POOL_SIZE,
                statement_cache_size=0,
                timeout=_READ_SECONDS,
            )
            on_failure.callback(self._pool.terminate)
            await self._prepare()
            on_failure.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        with suppress(Exception):  # A pool that cannot close politely drops its connections.
            await asyncio.wait_for(self._pool.close(), _CLOSE_SECONDS)

    async def versions(self, collection: str) -> dict[str, Version]:
        return {row[0]: Version(row[1], row[2]) for row in await self._read(sql.VERSIONS, collection)}

    async def put(self, collection: str, source: str, version: Version, rows: Sequence[Row]) -> None:
        columns = await asyncio.to_thread(_columns, rows)
        async with self._writing(collection) as db:
            await db.execute(sql.REMOVE, collection, [source])
            await db.execute(sql.PUT, collection, source, version.fingerprint, version.model, *columns)

    async def remove(self, collection: str, sources: Collection[str]) -> None:
        async with self._writing(collection) as db:
            await db.execute(sql.REMOVE, collection, list(sources))

    async def rewrite(self) -> None:
        """Do nothing. Only VACUUM FULL overwrites dead rows, and it would stop every replica's searches."""

    async def matching(self, collections: Sequence[str], terms: Sequence[str], limit: int) -> Ranking:
        rows = await self._read(sql.MATCHING, collections, terms, limit)
        return {Passage(*fields): score for *fields, score in rows}

    async def nearest(
        self, collections: Sequence[str], model: str, vector: Vector, floor: float, limit: int
    ) -> Ranking:
        rows = await self._read(sql.NEAREST, collections, model, _literal(vector), floor, limit)
        return {Passage(*fields): score for *fields, score in rows}

    async def _prepare(self) -> None:
        async with self._writing("") as db:
            if not await db.fetchval("SELECT to_regtype('vector') IS NOT NULL"):
                try:
                    await db.execute("CREATE EXTENSION vector")
                except asyncpg.PostgresError as error:
                    raise ConfigError(
                        f"index: PostgreSQL needs the pgvector extension: {error.args[0]}. "
                        "Install it on the server, and run CREATE EXTENSION vector as a superuser."
                    ) from None
            if not await db.fetchval(sql.EXISTS):
                await db.execute(sql.CREATE)
            if (found := await db.fetchval("SELECT version FROM hal_index_format")) != sql.FORMAT_VERSION:
                raise ConfigError(
                    f"index: it has format {found}, and this release reads format {sql.FORMAT_VERSION}."
                )
            await db.execute(sql.REMOVE, "", [])  # Fails for a reader, or on a standby.

    async def _read(self, query: str, *values: object) -> list[asyncpg.Record]:
        async with self._connection(_READ_SECONDS) as db:
            return await db.fetch(query, *values)

    @asynccontextmanager
    async def _writing(self, collection: str) -> AsyncIterator["sql.Connection"]:
        """Open a transaction that no other writer of the collection overlaps."""
        async with self._connection(_WRITE_SECONDS) as db:
            await db.execute(sql.BEGIN)
            await db.execute(sql.LOCK, collection)
            yield db
            await db.execute("COMMIT")

    @asynccontextmanager
    async def _connection(self, seconds: float) -> AsyncIterator["sql.Connection"]:
        async with asyncio.timeout(seconds), self._pool.acquire() as db:
            try:
                yield db
            except BaseException:
                with suppress(asyncpg.InterfaceError):  # It may be gone already.
                    db.terminate()  # This rolls back without waiting for a server that may be frozen.
                raise


def _columns(rows: Sequence[Row]) -> list[Sequence[object]]:
    counts = [Counter(row.terms.split()) for row in rows]
    return [
        [row.passage.text for row in rows],
        [row.passage.heading for row in rows],
        [json.dumps(each) for each in counts],
        [each.total() for each in counts],
        [_literal(row.vector) if row.vector else None for row in rows],
    ]


def _literal(vector: Vector) -> str:
    size = len(vector) // 4
    return f"[{','.join(['%.7g'] * size)}]" % struct.unpack(f"<{size}f", vector)
