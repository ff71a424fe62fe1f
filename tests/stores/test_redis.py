import asyncio
import subprocess
from contextlib import suppress

import pytest
from redis.asyncio import Redis as Client
from redis.exceptions import ConnectionError, ReadOnlyError

from hal_engine.brokers import open_broker
from hal_engine.core.errors import ConfigError, StoreFull
from hal_engine.databases.redis import RedisServer
from hal_engine.stores import open_store
from tests.support.logs import put, stored_ids
from tests.support.ports import free_port
from tests.support.programs import need
from tests.support.server import eventually
from tests.support.services import Redis, forwarded


@pytest.fixture
async def redis(tmp_path):
    async with Redis(tmp_path) as redis, Client.from_url(redis.url) as redis.admin:
        yield redis


async def test_prefixes_stay_apart_and_deleting_leaves_nothing(redis):
    async with open_store(redis.url) as store, open_store(f"{redis.url}?prefix=other") as other:
        await put(store, "a", wake_at=1.0)
        await put(store, "a", 1, owner="bob", kind="erased", wake_at=2.0)
        assert await other.read("a", 0, 1) is None
        await store.delete("a")
    assert set(await redis.admin.keys()) == {b"{hal}:format", b"{other}:format"}


async def test_a_full_server_refuses_an_append_whole_and_still_opens_reads_and_deletes(redis):
    async with open_store(redis.url) as store:
        await put(store, "a", wake_at=1.0)
        await redis.admin.config_set("maxmemory", 1)
        await redis.admin.delete("{hal}:format")
    async with store:
        with pytest.raises(StoreFull) as full:
            await put(store, "a", 1, owner="bob")
        assert "maxmemory" in full.value.cause
        assert (await store.read("a", 0, 9)).records == [b"r"]
        assert await stored_ids(store) == set(await store.due(1.0, 9)) == {"a"}
        await store.delete("a")
        assert not await stored_ids(store)


@pytest.mark.parametrize("key", ["heads", "by_kind", "by_owner", "by_wake", "log:a"])
async def test_whichever_key_is_evicted_every_log_can_be_written_and_deleted(redis, key):
    async with open_store(redis.url) as store:
        for name in "abc":
            await put(store, name, records=[b"old", b"old"], wake_at=1.0)
        await redis.admin.delete(f"{{hal}}:{key}")
        if key == "log:a":
            page = await store.read("a", 0, 9)
            assert (page.head.length, page.records) == (2, [])
            assert not await put(store, "a", 2)
        kept = [] if key in ("heads", "log:a") else [b"old", b"old"]
        assert await put(store, "a", len(kept), [b"new"], owner="bob", updated_at=2.0, wake_at=2.0)
        assert (await store.read("a", 0, 9)).records == [*kept, b"new"]

        of_ann = [] if key in ("heads", "by_owner") else ["c", "b"]
        assert [head.id for head in await store.find("session", "ann", None, 9)] == of_ann
        assert await store.due(2.0, 1) == ["a" if key in ("heads", "by_wake") else "b"]
        if key == "heads":
            assert await redis.admin.keys("*log*") == [b"{hal}:log:a"]
        for name in "abc":
            await store.delete(name)
        assert not await stored_ids(store)
    assert await redis.admin.keys() == [b"{hal}:format"]


async def test_the_store_the_broker_and_a_pool_follow_a_failover(redis, tmp_path):
    (tmp_path / "new").mkdir()
    async with (
        Redis(tmp_path / "new") as new,
        Client.from_url(new.url) as new_admin,
        forwarded(redis) as address,
        open_store(address.url) as store,
        open_broker(address.url) as broker,
        RedisServer("cache", address.url).node() as cache,
    ):
        await broker.publish("news", b"")
        await asyncio.gather(*(put(store, name) for name in "abcd"), *(cache.get("k") for _ in range(4)))
        await redis.admin.replicaof("127.0.0.1", free_port())
        address.service = new
        for write in put(store, "e"), cache.set("k", 1):
            with pytest.raises(ReadOnlyError):
                await write
        assert all(await asyncio.gather(*(put(store, name) for name in "abcd")))
        assert all(await asyncio.gather(*(cache.set("k", 1) for _ in range(4))))

        async def messages_reach_the_new_primary():
            await broker.publish("news", b"")
            return "cmdstat_publish" in await new_admin.info("commandstats")

        await eventually(messages_reach_the_new_primary)


async def test_a_cancellation_is_never_lost_whenever_it_comes(redis):
    async with open_store(redis.url) as store, open_broker(redis.url) as broker:
        calls = (
            lambda: store.read("a", 0, 1),
            lambda: broker.publish("t", b""),
            lambda: broker.take("k", 1, 1),
        )
        for call in calls:
            for steps in range(1, 12):
                await call()
                task = asyncio.create_task(call())
                for _ in range(steps):
                    await asyncio.sleep(0)
                was_running = task.cancel()
                with suppress(asyncio.CancelledError):
                    await task
                assert task.cancelled() == was_running
                assert await store.due(1.0, 9) == []  # It gets its own reply.


async def test_a_write_whose_connection_drops_is_not_sent_again(redis):
    async with open_store(redis.url) as store:
        await put(store, "a")
        await redis.admin.client_pause(60_000, all=False)
        append = asyncio.create_task(put(store, "a", 1))
        while not (await redis.admin.info("clients"))["blocked_clients"]:
            assert not append.done()
        await redis.admin.client_kill_filter(_type="normal", skipme=True)
        await redis.admin.client_unpause()
        with pytest.raises(ConnectionError):
            await append
        assert await put(store, "a", 1)


async def test_find_and_due_touch_only_what_they_return(redis):
    async with open_store(redis.url) as store:
        await asyncio.gather(*(put(store, f"{n:03}", wake_at=1.0) for n in range(300)))
        await redis.admin.config_resetstat()
        assert [head.id for head in await store.find("session", "ann", (1.0, "150"), 2)] == ["149", "148"]
        assert len(await store.due(1.0, 2)) == 2
    stats = await redis.admin.info("commandstats")
    assert [stats[f"cmdstat_{name}"]["calls"] for name in ("zrevrangebylex", "hget")] == [1, 2]


@pytest.mark.parametrize(("policy", "warns"), [("allkeys-lru", True), ("volatile-lru", False)])
async def test_a_policy_that_drops_sessions_is_warned_of(redis, caplog, policy, warns):
    await redis.admin.config_set("maxmemory-policy", policy)
    async with open_store(redis.url):
        assert ("Set it to noeviction" in caplog.text) == warns


async def test_a_server_that_cannot_serve_is_refused_with_the_cause(redis):
    async def refused(cause, url=redis.url):
        with pytest.raises(ConfigError, match=cause) as error:
            await open_store(url).__aenter__()
        assert "hunter2" not in str(error.value)

    await refused("invalid username-password", redis.url.replace("//", "//ann:hunter2@"))
    await refused("(?i)cluster mode", redis.url.replace("redis", "redis+cluster"))
    await refused("database", f"{redis.url}x")
    await refused("prefix must", f"{redis.url}?prefix=}}")
    await redis.admin.set("{hal}:format", 2)
    await refused("format 2")
    await redis.admin.replicaof("127.0.0.1", free_port())
    await refused("read only replica")


async def test_tls_checks_the_certificate(tmp_path):
    key, cert, port = str(tmp_path / "key"), str(tmp_path / "cert"), str(free_port())
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [need("openssl"), *request.split(), "-keyout", key, "-out", cert]
    await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True)
    tls = "--tls-port", port, "--tls-key-file", key, "--tls-cert-file", cert, "--tls-auth-clients", "no"
    async with Redis(tmp_path, *tls):
        with pytest.raises(ConfigError, match="certificate"):
            await open_store(f"rediss://127.0.0.1:{port}").__aenter__()
        async with open_store(f"rediss://127.0.0.1:{port}?ssl_ca_certs={cert}") as store:
            assert await put(store, "a")
