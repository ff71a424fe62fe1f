"""Addresses as hosts hand them out, on real servers."""

import pytest
from redis.asyncio import Redis as Client

from hal_engine import ConfigError, HalError, MockProvider, User, create_hal_engine
from hal_engine.databases.postgres import connection_url
from hal_engine.stores import open_store
from tests.support.server import eventually
from tests.support.services import Postgres, Redis


async def answers(**settings):
    async with create_hal_engine(provider=MockProvider(["Hello."]), **settings) as engine:
        chat = await engine.create_session(User("ada"))
        return (await chat.run_turn("Hi")).text == "Hello."


async def test_postgres_addresses_of_hosts_and_other_drivers(tmp_path, caplog):
    async with Postgres(tmp_path) as postgres:
        location = postgres.url.partition("://")[2]
        for url in (
            f"postgresql://{location}?sslmode=prefer&channel_binding=require&connect_timeout=10",
            f"postgres://{location}?pgbouncer=true&connection_limit=2&schema=public&supa=base-pooler.x",
            f"postgresql+asyncpg://{location}?ssl=false&keepalives=1",
            f" JDBC:PostgreSQL://{location}?ApplicationName=shop\n",
        ):
            assert await answers(session_store=url, staff=True), url
        assert "sslmode=verify-full" in caplog.text
        with pytest.raises(ConfigError, match="SSL"):  # This server has no TLS, which the option demands.
            await answers(session_store=f"{postgres.url}?sslrootcert=system")
    assert "sslmode=verify-full" in connection_url("index", "postgres://h/d?sslrootcert=system")


async def test_redis_addresses_of_hosts_and_other_drivers(tmp_path):
    async with Redis(tmp_path, "--requirepass", "p@ss") as redis:
        host = f"127.0.0.1:{redis.port}"
        for database, url in enumerate(
            [f"valkey://:p%40ss@{host}?family=0", f"redis://{host}?db=1&password=p%40ss&socket_timeout=5"]
        ):
            assert await answers(session_store=url)
            async with Client(host="127.0.0.1", port=redis.port, db=database, password="p@ss") as client:
                assert await client.hlen("{hal}:heads") == 1


async def test_sentinel_leads_to_the_primary_also_after_a_failover(tmp_path):
    folders = [tmp_path / name for name in "abc"]
    for folder in folders:
        folder.mkdir()
    async with (
        Redis(folders[0], "--repl-diskless-sync-delay", "0") as first,
        Redis(folders[1], "--replicaof", "127.0.0.1", str(first.port)) as second,
        Redis(folders[2], watches=first) as sentinel,
        Client.from_url(first.url) as primary,
        Client.from_url(second.url) as replica,
        Client.from_url(sentinel.url) as control,
    ):
        url = f"redis+sentinel://127.0.0.1:1,127.0.0.1:{sentinel.port}/chats/1"
        async with create_hal_engine(provider=MockProvider(["One.", "Two."]), session_store=url) as engine:
            chat = await engine.create_session(User("ada"))
            await chat.run_turn("Hi")
            await primary.set("last", 1)
            await eventually(lambda: replica.get("last"))
            await first.kill()
            await replica.replicaof("NO", "ONE")
            await control.execute_command("SENTINEL", "REMOVE", "chats")
            await control.execute_command("SENTINEL", "MONITOR", "chats", "127.0.0.1", second.port, 1)

            async def is_back():
                try:
                    return await chat.run_turn("Again", id="again")
                except HalError:
                    return None

            await eventually(is_back)
            assert [entry.content for entry in await chat.entries()] == ["Hi", "One.", "Again", "Two."]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://h/d?sslmod=require", "the option sslmod, which is unknown"),
        ("redis://h?databse=1", "the option databse, which is unknown"),
        ("redis://h?ssl_ca_certs=a.pem", "the option ssl_ca_certs"),
        ("postgresql://ann:a?hunter=2@h/d", "has an option, which is unknown"),
        ("redis+sentinel://:hunter@h", "HOST,HOST/SERVICE"),
        ("valkeys://:hunter@h?ssl_cert_reqs=sometimes", "not a valid Redis URL"),
    ],
)
def test_an_unknown_option_is_named_unless_it_may_be_part_of_a_password(url, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        open_store(url)
    assert "hunter" not in str(refusal.value)
