import asyncio
import json
from contextlib import AsyncExitStack

import asyncpg
import pytest

from hal_engine.core.errors import ConfigError, StoreFull
from hal_engine.stores import open_store
from hal_engine.testing import STORE_CHECKS
from tests.support.logs import put
from tests.support.server import eventually
from tests.support.services import Postgres, forwarded

SYNC = b"S\0\0\0\4"


@pytest.fixture
async def postgres(tmp_path):
    async with Postgres(tmp_path) as postgres:
        postgres.admin = await asyncpg.connect(postgres.url)
        yield postgres
        await postgres.admin.close()


async def new_database(postgres, name, options):
    await postgres.admin.execute(f"CREATE DATABASE {name} TEMPLATE template0 {options}")
    return postgres.url.removesuffix("postgres") + name


async def test_replicas_start_together_and_conform_whatever_the_collation_and_isolation(postgres):
    url = await new_database(postgres, "english", "LOCALE_PROVIDER icu ICU_LOCALE 'en'")
    await postgres.admin.execute("ALTER DATABASE english SET default_transaction_isolation = serializable")
    async with AsyncExitStack() as stack:
        stores = await asyncio.gather(*(stack.enter_async_context(open_store(url)) for _ in range(8)))
        for check in STORE_CHECKS:
            await check(stores[0])
        assert sum(await asyncio.gather(*(put(store, "a") for store in stores))) == 1


async def test_start_up_needs_few_rights_and_names_what_is_wrong(postgres):
    async def refused(url, cause):
        with pytest.raises(ConfigError, match=cause) as error:
            await open_store(url).__aenter__()
        assert "hunter2" not in str(error.value)

    run, app = postgres.admin.execute, postgres.url.replace("hal@", "app:hunter2@")
    await refused(app, 'role "app" does not exist')
    await run("CREATE USER app; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    await refused(app, "permission denied for schema")
    await refused(await new_database(postgres, "latin", "ENCODING 'LATIN1'"), "UTF8")
    await refused(f"{postgres.url}?options=-c default_transaction_read_only%3Don", "read-only")
    await run("CREATE SCHEMA taken; CREATE TABLE taken.hal_heads ()")
    await refused(f"{postgres.url}?search_path=taken", '"hal_heads" already exists')
    async with open_store(postgres.url):
        await run("GRANT SELECT ON hal_format TO app; GRANT SELECT, INSERT ON hal_heads, hal_records TO app")
    await refused(app, "granted .*DELETE on hal_heads")
    await run("GRANT UPDATE, DELETE ON hal_heads, hal_records TO app")
    async with open_store(app) as store:
        assert await put(store, "a")
        await store.delete("a")
    assert await postgres.admin.fetchval("SELECT count(*) FROM hal_records") == 0
    await run("UPDATE hal_format SET version = 2")
    await refused(app, "format 2")


async def test_a_call_is_one_round_trip_and_a_client_frozen_within_it_blocks_nobody(postgres):
    sent, is_frozen = [], False

    def alter(data):
        sent.append(data)
        return data.removesuffix(SYNC) if is_frozen else data

    async with (
        forwarded(postgres, alter) as tap,
        open_store(tap.url) as store,
        open_store(postgres.url) as other,
    ):
        for at in 0, 1:  # The first use prepares the statements.
            sent.clear()
            await put(store, "a", at)
            await store.read("a", 0, 9)
        assert [data.count(SYNC) for data in sent] == [1, 1]

        async def has_committed():
            return (await other.read("a", 0, 0)).head.length == 3

        is_frozen = True
        frozen = asyncio.create_task(put(store, "a", 2))
        await eventually(has_committed)
        async with open_store(postgres.url) as newcomer:
            assert await put(newcomer, "a", 3)
        assert frozen.cancel()
        await postgres.kill()


async def test_a_full_disk_is_named_and_read_only_connections_are_replaced(postgres):
    run = postgres.admin.execute
    async with open_store(postgres.url) as store:
        await put(store, "a")
        await put(store, "old", records=[bytes(100)] * 1000)
        await store.delete("old")
        await run("""
            CREATE FUNCTION fill() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
            CREATE TRIGGER fill BEFORE INSERT ON hal_records EXECUTE FUNCTION fill()
        """)
        with pytest.raises(StoreFull) as full:
            await put(store, "a", 1)
        assert "disk is full" in full.value.cause
        assert (await store.read("a", 0, 0)).head.length == 1
        assert await postgres.admin.fetchval("SELECT pg_relation_size('hal_records')") == 8192  # Vacuumed.
        await run("DROP TRIGGER fill ON hal_records")

        # The pool's new connections are read-only, like those to a primary that has been demoted.
        await run("ALTER DATABASE postgres SET default_transaction_read_only = on")
        await asyncio.gather(*(store.read("a", 0, 0) for _ in range(5)))
        await run("ALTER DATABASE postgres RESET default_transaction_read_only")
        with pytest.raises(asyncpg.ReadOnlySQLTransactionError):
            await put(store, "a", 1)
        assert all(await asyncio.gather(*(put(store, name) for name in "bcdef")))


async def test_the_pool_is_bounded_and_no_query_scans_or_sorts(postgres, monkeypatch):
    admin = postgres.admin
    async with open_store(f"{postgres.url}?pool_size=2&application_name=store") as store:
        await asyncio.gather(*(put(store, f"log{n}") for n in range(30)))
        assert (
            await admin.fetchval("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'store'")
            == 2
        )
        await admin.execute("""
            INSERT INTO hal_heads SELECT n, 'session', n % 20, 1, n, n, '', '', 0, 0, nullif(n % 2 * n, 0)
            FROM generate_series(1, 10000) n;
            INSERT INTO hal_records SELECT n % 20, n, '' FROM generate_series(1, 10000) n;
            ANALYZE hal_heads, hal_records
        """)
        plans = []

        async def explain(query, *values):
            plans.append(await admin.fetchval(f"EXPLAIN (ANALYZE, FORMAT JSON) {query}", *values))
            return []

        monkeypatch.setattr(store, "_fetch", explain)
        for owner in None, "7":
            for before in None, (5000.0, "z"):
                await store.find("session", owner, before, 9)
        await store.due(5000.0, 9)
        await store.read("7", 5000, 9)

    def steps(plan):
        return [plan, *(step for child in plan.get("Plans", ()) for step in steps(child))]

    for plan in plans:
        for step in steps(json.loads(plan)[0]["Plan"]):
            assert step["Node Type"] in ("Limit", "Index Scan"), plan
            assert step["Actual Rows"] + step.get("Rows Removed by Filter", 0) <= 9, plan
    assert len(plans) == 6
