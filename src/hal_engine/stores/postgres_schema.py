"""The format of the sessions in PostgreSQL, and how replicas agree to create it."""

import asyncpg

from hal_engine.core.errors import ConfigError
from hal_engine.stores.format import check_format

FORMAT_VERSION = 1
_CREATION_LOCK = int.from_bytes(b"HALe")

# One message and so one transaction, which the server finishes without hearing from the client again.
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


async def prepare(pool: "asyncpg.Pool[asyncpg.Record]") -> None:
    """Create the schema if there is none. One that is current is only read, and needs no DDL rights."""
    if await pool.fetchval("SHOW server_encoding") != "UTF8":
        raise ConfigError("session_store: the PostgreSQL database must be created with ENCODING 'UTF8'.")
    if await pool.fetchval("SHOW transaction_read_only") == "on":
        raise ConfigError("session_store: this PostgreSQL connection is read-only. Connect to the primary.")
    if not await _exists(pool):
        try:
            await pool.execute(_CREATE)
        except asyncpg.DuplicateTableError:
            if not await _exists(pool):  # Otherwise another replica came first.
                raise
    check_format("PostgreSQL", await pool.fetchval("SELECT max(version) FROM hal_format"), FORMAT_VERSION)
    if missing := await pool.fetchval(_MISSING_RIGHTS):
        raise ConfigError(f"session_store: the PostgreSQL user needs to be granted {missing}.")


async def _exists(pool: "asyncpg.Pool[asyncpg.Record]") -> bool:
    return bool(await pool.fetchval("SELECT to_regclass('hal_format') IS NOT NULL"))
