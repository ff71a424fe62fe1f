"""A store in PostgreSQL, which any number of machines may share, and the schema that it creates."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import fields
from operator import attrgetter
from typing import Self

import asyncpg

from hal_engine.core.errors import ConfigError, StoreFull
from hal_engine.core.store import Head, Page
from hal_engine.databases.postgres import connection_url
from hal_engine.databases.remote import Remote, close_promptly, keeping_cancellation
from hal_engine.stores.format import check_format

_CALL_SECONDS = 10
_RELEASE_SECONDS = 2

_FIELDS = [field.name for field in fields(Head)]
_COLUMNS = ", ".join(_FIELDS)
_head_values = attrgetter(*_FIELDS)

_APPEND = "CALL hal_append(ROW($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11), $12, $13, NULL)"
_READ = f"""
    SELECT {_COLUMNS},
        ARRAY(SELECT data FROM hal_records WHERE id = $1 AND position >= $2 ORDER BY position LIMIT $3)
    FROM hal_heads WHERE id = $1
"""
_DUE = "SELECT id FROM hal_heads WHERE wake_at <= $1 ORDER BY wake_at LIMIT $2"

_DISK_FULL = "PostgreSQL's disk is full. Add space, or delete chats and run VACUUM hal_records, hal_heads."


FORMAT_VERSION = 1
_CREATION_LOCK = int.from_bytes(b"HALe")

# This is one message and so one transaction, which the server finishes without waiting for the client.
#
# Writes are procedures for the same reason. A plain statement keeps its row locks until the client's Sync
# message arrives, and a procedure can commit at once. Each starts a transaction of its own, so that a
# stricter default isolation level cannot turn a lost race into an error.
_CREATE = f"""
SELECT pg_advisory_xact_lock({_CREATION_LOCK});

CREATE TABLE hal_format (version integer PRIMARY KEY);
INSERT INTO hal_format VALUES ({FORMAT_VERSION});

CREATE TABLE hal_heads (
    id text COLLATE "C" PRIMARY KEY, kind text COLLATE "C" NOT NULL, owner text COLLATE "C" NOT NULL,
    length bigint NOT NULL, created_at float8 NOT NULL, updated_at float8 NOT NULL, title text NOT NULL,
    preview text NOT NULL, entry_count bigint NOT NULL, checkpoint bigint NOT NULL, wake_at float8
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX hal_heads_by_kind ON hal_heads (kind, updated_at, id);
CREATE INDEX hal_heads_by_owner ON hal_heads (kind, owner, updated_at, id);
CREATE INDEX hal_heads_by_wake ON hal_heads (wake_at) WHERE wake_at IS NOT NULL;

CREATE TABLE hal_records (
    id text COLLATE "C", position bigint, data bytea NOT NULL, PRIMARY KEY (id, position)
);

CREATE PROCEDURE hal_append(head hal_heads, expected_length bigint, records bytea[], INOUT accepted boolean)
LANGUAGE plpgsql AS $$ BEGIN
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    IF expected_length = 0 THEN
        INSERT INTO hal_heads SELECT head.* ON CONFLICT (id) DO NOTHING;
    ELSE
        UPDATE hal_heads SET kind = head.kind, owner = head.owner, length = head.length,
            created_at = head.created_at, updated_at = head.updated_at, title = head.title,
            preview = head.preview, entry_count = head.entry_count, checkpoint = head.checkpoint,
            wake_at = head.wake_at
        WHERE id = head.id AND length = expected_length;
    END IF;
    accepted := FOUND;
    IF accepted THEN
        INSERT INTO hal_records
        SELECT head.id, expected_length + n - 1, data FROM unnest(records) WITH ORDINALITY AS batch (data, n);
    END IF;
    COMMIT;
END $$;

CREATE PROCEDURE hal_delete(log_id text) LANGUAGE plpgsql AS $$ BEGIN
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    -- The head first: that waits for an append in progress, whose records the next statement then sees.
    DELETE FROM hal_heads WHERE id = log_id;
    IF FOUND THEN
        DELETE FROM hal_records WHERE id = log_id;
    END IF;
    COMMIT;
END $$;
"""

_MISSING_RIGHTS = """
    SELECT string_agg(privilege || ' on ' || name, ', ')
    FROM unnest('{hal_heads,hal_records}'::text[]) name,
        unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) privilege
    WHERE NOT has_table_privilege(name, privilege)
"""


class PostgresStore:
    """Use it in `async with`, which raises ConfigError if the database cannot be used.

    Each call is one statement. No transaction waits on this process, so freezing it blocks nobody.
    """

    def __init__(self, url: str, *, pool_size: int = 10, statement_cache_size: int = 100) -> None:
        self._remote = Remote("session_store", "PostgreSQL", connection_url("session_store", url), pool_size)
        if statement_cache_size < 0:
            raise ConfigError("session_store: statement_cache_size must be at least 0.")
        self._statement_cache_size = statement_cache_size
        self._pool: asyncpg.Pool[asyncpg.Record] | None = None
        self._releases: set[asyncio.Task[None]] = set()
        self._has_deleted = False
        """Whether rows were deleted since the last VACUUM. Their room is free only once one has run."""

    async def __aenter__(self) -> Self:
        if self._pool is not None:
            raise RuntimeError("This PostgresStore is already open. Give each engine its own.")
        async with AsyncExitStack() as on_failure, self._remote.starting():
            pool = await asyncpg.create_pool(
                self._remote.url,
                min_size=0,
                max_size=self._remote.pool_size,
                statement_cache_size=self._statement_cache_size,
                timeout=_CALL_SECONDS,
                command_timeout=_CALL_SECONDS,
                reset=_skip_reset,
            )
            on_failure.callback(pool.terminate)
            await _prepare_schema(pool)
            on_failure.pop_all()
        self._pool = pool
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            await close_promptly(pool.close(), *self._releases)

    async def append(
        self, session_id: str, expected_length: int, records: Sequence[bytes], head: Head
    ) -> bool:
        try:
            (row,) = await self._fetch(_APPEND, *_head_values(head), expected_length, records)
            return bool(row["accepted"])
        except asyncpg.DiskFullError as error:
            if not self._has_deleted:
                raise StoreFull(_DISK_FULL) from error
        self._has_deleted = False
        with suppress(asyncpg.PostgresError):
            await self._fetch("VACUUM (SKIP_LOCKED) hal_records, hal_heads")
        return await self.append(session_id, expected_length, records, head)

    async def read(self, session_id: str, after: int, limit: int) -> Page | None:
        rows = await self._fetch(_READ, session_id, after, limit)
        return Page(Head(*rows[0][:-1]), rows[0][-1]) if rows else None

    async def find(
        self, kind: str, owner: str | None, before: tuple[float, str] | None, limit: int
    ) -> Sequence[Head]:
        query = f"SELECT {_COLUMNS} FROM hal_heads WHERE kind = $2 AND (updated_at, id) < ($3, $4)"
        values = [limit, kind, *(before or (float("inf"), ""))]
        if owner is not None:
            query += " AND owner = $5"
            values.append(owner)
        rows = await self._fetch(f"{query} ORDER BY updated_at DESC, id DESC LIMIT $1", *values)
        return [Head(*row) for row in rows]

    async def due(self, now: float, limit: int) -> Sequence[str]:
        return [row["id"] for row in await self._fetch(_DUE, now, limit)]

    async def delete(self, session_id: str) -> None:
        await self._fetch("CALL hal_delete($1)", session_id)
        self._has_deleted = True

    async def _fetch(self, query: str, *values: object) -> list[asyncpg.Record]:
        if (pool := self._pool) is None:
            raise RuntimeError("This PostgresStore is not open. Start the engine, or use `async with store`.")
        with keeping_cancellation():
            try:
                return await self._fetch_from(pool, query, values)
            except asyncpg.ReadOnlySQLTransactionError:
                # The server is no longer the primary. New connections reach whatever now has its address.
                await pool.expire_connections()
                raise

    async def _fetch_from(
        self, pool: "asyncpg.Pool[asyncpg.Record]", query: str, values: Sequence[object]
    ) -> list[asyncpg.Record]:
        connection = await pool.acquire()

        async def release() -> None:
            with suppress(Exception):  # The pool has dropped the connection, and will open another.
                await pool.release(connection, timeout=_RELEASE_SECONDS)

        try:
            rows = await connection.fetch(query, *values)
        except BaseException:
            # Releasing waits for the server to confirm the cancellation. The caller's deadline must not.
            self._releases.add(task := asyncio.create_task(release()))
            task.add_done_callback(self._releases.discard)
            raise
        await release()
        return rows


async def _skip_reset(connection: object) -> None:
    """Replaces the pool's reset, which would waste a round trip: no call leaves state on a connection."""


async def _prepare_schema(pool: "asyncpg.Pool[asyncpg.Record]") -> None:
    """Create the schema if there is none. An existing schema is only read, which needs no DDL rights."""
    if await pool.fetchval("SHOW server_encoding") != "UTF8":
        raise ConfigError("session_store: the PostgreSQL database must be created with ENCODING 'UTF8'.")
    if await pool.fetchval("SHOW transaction_read_only") == "on":
        raise ConfigError("session_store: this PostgreSQL connection is read-only. Connect to the primary.")
    if not await _schema_exists(pool):
        try:
            await pool.execute(_CREATE)
        except asyncpg.DuplicateTableError:
            if not await _schema_exists(pool):  # Otherwise another replica came first.
                raise
    check_format("PostgreSQL", await pool.fetchval("SELECT max(version) FROM hal_format"), FORMAT_VERSION)
    if missing := await pool.fetchval(_MISSING_RIGHTS):
        raise ConfigError(f"session_store: the PostgreSQL user needs to be granted {missing}.")


async def _schema_exists(pool: "asyncpg.Pool[asyncpg.Record]") -> bool:
    return bool(await pool.fetchval("SELECT to_regclass('hal_format') IS NOT NULL"))
