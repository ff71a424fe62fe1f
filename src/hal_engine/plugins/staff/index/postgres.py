"""The staff's index in PostgreSQL, which any number of replicas may share. It needs no extension."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import cast

import asyncpg

from hal_engine.core.errors import ConfigError
from hal_engine.databases.postgres import connection_url
from hal_engine.databases.remote import Remote, close_promptly, keeping_cancellation
from hal_engine.plugins.staff.index.database import FORMAT_VERSION, Batch, Row, shared_schema

POOL_SIZE = 4
_CALL_SECONDS = 20

_TERMS = "string_to_array(terms, ' ')"
_TABLES = shared_schema(
    key="bigint", serial="bigint GENERATED ALWAYS AS IDENTITY", text='text COLLATE "C"', blob="bytea"
)
_SCHEMA = f"""
CREATE TABLE hal_staff_format AS SELECT {FORMAT_VERSION} AS version;
{_TABLES}
CREATE INDEX hal_staff_search ON hal_staff_words USING gin ({_TERMS}) WITH (gin_pending_list_limit = 512);
"""
_EXISTS = "SELECT count(*) FROM pg_class WHERE relname = 'hal_staff_format' AND pg_table_is_visible(oid)"

# Every query has an index, but the planner's statistics lag while the index is built, and know no rare word.
_PLANS = "SET LOCAL enable_seqscan = off; SET LOCAL jit = off"
_BEGIN_READ = f"BEGIN READ ONLY; {_PLANS}"
# The time limit frees the lock of a replica that froze.
_BEGIN_WRITE = f"""
BEGIN ISOLATION LEVEL READ COMMITTED; {_PLANS};
SET LOCAL idle_in_transaction_session_timeout = '10s';
SELECT pg_advisory_xact_lock({int.from_bytes(b"HALs")})
"""


class PostgresDatabase:
    find_in_text = "strpos"
    has_terms = f"number = ANY(ARRAY(SELECT number FROM hal_staff_words WHERE {_TERMS} @> {{}}::text[]))"

    def __init__(self, url: str) -> None:
        self._remote = Remote("staff.index", "PostgreSQL", connection_url("staff.index", url), POOL_SIZE)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with self._remote.starting():
            # No prepared statements: the best plan for a small tenant is not the best for a large one.
            self._pool = await asyncpg.create_pool(
                self._remote.url, min_size=0, max_size=POOL_SIZE, statement_cache_size=0, reset=_keep_as_it_is
            )
        try:
            async with self._remote.starting():
                await self._check_or_create_schema()
            yield
        finally:
            await close_promptly(self._pool.close())

    def encode_terms(self, terms: Sequence[str]) -> Sequence[str]:
        return terms

    async def read(self, query: str, *values: object) -> Sequence[Row]:
        async with self._transaction(_BEGIN_READ) as db:
            return cast(Sequence[Row], await db.fetch(query, *values))

    async def write(
        self, query: str, values: Sequence[object], decide: Callable[[Sequence[Row]], Sequence[Batch]]
    ) -> None:
        async with self._transaction(_BEGIN_WRITE) as db:
            for statement, runs in decide(cast(Sequence[Row], await db.fetch(query, *values))):
                if runs:
                    await db.executemany(statement, runs)

    async def scrub(self) -> None:
        """Do nothing. As in the store, dead rows stay in PostgreSQL's files until it reuses their room."""

    async def _check_or_create_schema(self) -> None:
        if not (await self.read(_EXISTS))[0][0]:
            async with self._transaction(_BEGIN_WRITE) as db:
                if not await db.fetchval(_EXISTS):  # Otherwise another replica came first.
                    await db.execute(_SCHEMA)
        [(found,)] = await self.read("SELECT version FROM hal_staff_format")
        if found != FORMAT_VERSION:
            raise ConfigError(
                f"staff.index: it has format {found}, and this release reads format {FORMAT_VERSION}. "
                "Drop the tables whose names start with hal_staff_, and the index is built anew."
            )

    @asynccontextmanager
    async def _transaction(
        self, begin: str
    ) -> AsyncIterator["asyncpg.pool.PoolConnectionProxy[asyncpg.Record]"]:
        with keeping_cancellation():
            async with asyncio.timeout(_CALL_SECONDS), self._pool.acquire() as db:
                try:
                    await db.execute(begin)
                    yield db
                    await db.execute("COMMIT")
                except BaseException:
                    with suppress(asyncpg.InterfaceError):  # It may be gone already.
                        db.terminate()  # This rolls back without waiting for a server that may be frozen.
                    raise


async def _keep_as_it_is(connection: object) -> None:
    """Replaces the pool's reset, since every setting and lock here ends with its transaction."""
