"""The format of the index in PostgreSQL, and the statements that use it."""

from typing import TypeAlias

import asyncpg

Connection: TypeAlias = "asyncpg.pool.PoolConnectionProxy[asyncpg.Record]"

FORMAT_VERSION = 1

# The time limit frees the lock of a replica that froze.
BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '30s'"
LOCK = f"SELECT pg_advisory_xact_lock({int.from_bytes(b'HALi')}, hashtext($1))"

EXISTS = "SELECT count(*) FROM pg_class WHERE relname = 'hal_index_format' AND pg_table_is_visible(oid)"
CREATE = f"""
CREATE TABLE hal_index_format AS SELECT {FORMAT_VERSION} AS version;
CREATE TABLE hal_index_sources (
    collection text COLLATE "C", name text COLLATE "C", fingerprint text NOT NULL, model text NOT NULL,
    passages integer NOT NULL, length bigint NOT NULL, PRIMARY KEY (collection, name)
);
CREATE TABLE hal_index_passages (
    id bigserial PRIMARY KEY, collection text COLLATE "C" NOT NULL, source text COLLATE "C" NOT NULL,
    text text NOT NULL, heading text NOT NULL, terms jsonb NOT NULL, length integer NOT NULL,
    FOREIGN KEY (collection, source) REFERENCES hal_index_sources ON DELETE CASCADE
) WITH (toast_tuple_target = 8160);
CREATE INDEX ON hal_index_passages (collection, source);
CREATE INDEX ON hal_index_passages USING gin (terms) WITH (gin_pending_list_limit = 512);
CREATE TABLE hal_index_vectors (
    passage bigint PRIMARY KEY REFERENCES hal_index_passages ON DELETE CASCADE,
    collection text COLLATE "C" NOT NULL, model text COLLATE "C" NOT NULL, data vector NOT NULL
) WITH (toast_tuple_target = 8160);
CREATE INDEX ON hal_index_vectors (collection, model);
"""

VERSIONS = "SELECT name, fingerprint, model FROM hal_index_sources WHERE collection = $1"
REMOVE = "DELETE FROM hal_index_sources WHERE collection = $1 AND name = ANY($2::text[])"
PUT = """
WITH given AS (
    SELECT nextval('hal_index_passages_id_seq') AS id, *
    FROM unnest($5::text[], $6::text[], $7::text[], $8::int[], $9::text[])
        AS _ (text, heading, terms, length, data)
), source AS (
    INSERT INTO hal_index_sources
    SELECT $1::text, $2::text, $3, $4::text, count(*), coalesce(sum(length), 0) FROM given
), passages AS (
    INSERT INTO hal_index_passages SELECT id, $1, $2, text, heading, terms::jsonb, length FROM given
)
INSERT INTO hal_index_vectors SELECT id, $1, $4, data::vector FROM given WHERE data IS NOT NULL
"""

SCANNED_PASSAGES = 1_000
"""A search of up to this many passages reads them all. The index of terms would read every tenant's uses."""

# PostgreSQL's own ranking ignores how rare a term is, so this is BM25 with k1 = 1.2 and b = 0.75.
# The score is rounded to float4, so that the order in which a plan adds its parts cannot break a tie.
MATCHING = f"""
WITH whole AS (
    SELECT sum(passages)::float8 AS size, sum(length)::float8 / nullif(sum(passages), 0) AS mean_length
    FROM hal_index_sources WHERE collection = ANY($1::text[])
), candidates AS (
    SELECT id, length, terms FROM hal_index_passages
    WHERE collection = ANY($1) AND (SELECT size FROM whole) <= {SCANNED_PASSAGES}
    UNION ALL
    SELECT id, length, terms FROM hal_index_passages
    WHERE collection = ANY($1) AND (SELECT size FROM whole) > {SCANNED_PASSAGES} AND terms ?| $2::text[]
), hits AS MATERIALIZED (
    SELECT id, length, term, (terms -> term)::float8 AS uses
    FROM candidates, unnest($2::text[]) term WHERE terms -> term IS NOT NULL
), rarity AS MATERIALIZED (
    SELECT term, ln((size + 1) / (count(*) + 0.5)) AS weight, mean_length
    FROM hits, whole GROUP BY term, size, mean_length
), best AS (
    SELECT id, sum(weight * uses * 2.2 / (uses + 1.2 * (0.25 + 0.75 * length / mean_length)))::float4 AS score
    FROM hits JOIN rarity USING (term) GROUP BY id ORDER BY score DESC, id LIMIT $3
)
SELECT source, text, heading, score FROM best JOIN hal_index_passages USING (id) ORDER BY score DESC, id
"""

NEAREST = """
WITH query AS MATERIALIZED (SELECT $3::text::vector AS data), best AS (
    SELECT passage AS id, data <#> (SELECT data FROM query) AS distance
    FROM hal_index_vectors
    WHERE collection = ANY($1::text[]) AND model = $2
        AND vector_dims(data) = (SELECT vector_dims(data) FROM query)
    ORDER BY distance, id LIMIT $5
)
SELECT source, text, heading, -distance FROM best JOIN hal_index_passages USING (id)
WHERE -distance >= $4 ORDER BY distance, id
"""
