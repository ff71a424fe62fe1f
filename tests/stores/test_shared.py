"""What the stores that many machines share have in common."""

import asyncio
import sys
from contextlib import AsyncExitStack

import pytest
from redis.asyncio import Redis as Client

from hal_engine.core.errors import ConfigError
from hal_engine.databases import remote
from hal_engine.stores import open_store
from hal_engine.testing import STORE_CHECKS
from tests.support.logs import put, stored_ids
from tests.support.ports import free_port
from tests.support.server import Server, eventually
from tests.support.services import Postgres, Redis
from tests.support.wire import new_chat, refusal


@pytest.fixture(params=[Redis, Postgres])
async def service(request, tmp_path):
    async with request.param(tmp_path) as service:
        yield service


async def test_it_conforms_and_can_be_entered_again(service):
    store = open_store(f"{service.url}?pool_size=3")
    records = [bytes([n]) * 256 * 1024 for n in range(40)]
    async with store:
        for check in STORE_CHECKS:
            await check(store)
        await put(store, "file", records=records)
        with pytest.raises(RuntimeError, match="already open"):
            await store.__aenter__()
    with pytest.raises(RuntimeError, match="not open"):
        await put(store, "late")
    async with store:
        assert (await store.read("file", 0, 99)).records == records
        times = [1e300, 1.0, 5e-324, 0.0, -5e-324, -1.0, -2.0]
        for time in times:
            await put(store, str(time), kind="timed", updated_at=time)
        assert [head.updated_at for head in await store.find("timed", None, None, 9)] == times


async def test_an_engine_refuses_messages_during_an_outage_and_recovers_by_itself(service):
    url = f"{service.url}?pool_size=4"
    async with Server(session_store=url, transport={"rate_limit": False}) as server:
        http = server.http()
        chat = await new_chat(http)

        async def send(content):
            return await http.post(f"{chat}/messages", json={"content": content})

        async def is_ready():
            return (await http.get("/ready")).status_code == 200

        assert (await send("before")).status_code == 201
        assert (await http.get("/chats/a%00b")).status_code == 404
        await service.kill()
        assert refusal(await send("meanwhile")) == (503, "SERVICE_UNAVAILABLE")
        assert not await is_ready()
        await service.start()
        await eventually(is_ready)
        assert (await send("after")).status_code == 201
        entries = (await http.get(chat)).json()["entries"]
        assert [entry["content"] for entry in entries if entry["role"] == "user"] == ["before", "after"]


async def test_calls_to_a_frozen_server_can_be_cancelled_and_leave_no_stray_reply(service, monkeypatch):
    async with open_store(f"{service.url}?pool_size=2") as store:
        await asyncio.gather(*(put(store, name, records=[name.encode()]) for name in "abcd"))
        service.freeze()
        calls = [asyncio.create_task(store.read(name, 0, 1)) for name in "abcd"]
        with monkeypatch.context() as patch:
            patch.setattr(remote, "START_SECONDS", 0.1)
            with pytest.raises(ConfigError, match="did not answer"):
                await open_store(service.url).__aenter__()
        for call in calls:
            assert call.cancel()
        await asyncio.wait(calls)
        service.thaw()
        for name in "dcba":
            assert (await store.read(name, 0, 1)).records == [name.encode()]


async def test_closing_does_not_wait_for_a_frozen_server_and_leaves_no_task(service):
    before = asyncio.all_tasks()
    async with open_store(service.url) as store:
        await asyncio.gather(*(put(store, name) for name in "abcd"))
        service.freeze()
        with pytest.raises(TimeoutError):  # It is more than the sockets' buffers take.
            await asyncio.wait_for(put(store, "file", records=[bytes(2**24)]), 0.1)
    await eventually(lambda: asyncio.all_tasks() <= before, 1)


async def test_a_cluster_conforms_and_is_followed_when_the_slot_moves(tmp_path):
    async with AsyncExitStack() as stack:
        nodes, clients, bus_ports = [], [], [free_port(), free_port()]
        for port in map(str, bus_ports):
            (tmp_path / port).mkdir()
            node = Redis(tmp_path / port, "--cluster-enabled", "yes", "--cluster-port", port)
            nodes.append(await stack.enter_async_context(node))
            clients.append(await stack.enter_async_context(Client.from_url(node.url, decode_responses=True)))
        first, second = clients
        await first.execute_command("CLUSTER ADDSLOTSRANGE", 0, 8191)
        await second.execute_command("CLUSTER ADDSLOTSRANGE", 8192, 16383)
        await first.execute_command("CLUSTER MEET", "127.0.0.1", nodes[1].port, bus_ports[1])

        async def is_formed():
            return {(await client.cluster("INFO"))["cluster_state"] for client in clients} == {"ok"}

        await eventually(is_formed, 30)
        url = f"redis+cluster://127.0.0.1:{nodes[0].port}"
        store = await stack.enter_async_context(open_store(f"{url}?prefix=a"))
        for check in STORE_CHECKS:
            await check(store)
        await put(store, "moved")
        async with open_store(f"{url}?prefix=b") as neighbour:
            await put(neighbour, "other")
        assert {key[:3] for key in await first.keys()} == {"{b}"}
        assert {key[:3] for key in await second.keys()} == {"{a}"}

        slot = await first.cluster("KEYSLOT", "a")
        to, source = [await client.execute_command("CLUSTER MYID") for client in clients]
        await first.cluster("SETSLOT", slot, "IMPORTING", source)
        await second.cluster("SETSLOT", slot, "MIGRATING", to)
        await second.migrate("127.0.0.1", nodes[0].port, await second.keys(), 0, 5000)
        for client in clients:
            await client.cluster("SETSLOT", slot, "NODE", to)
        assert await put(store, "moved", 1)
        assert await stored_ids(store) == {"moved"}


@pytest.mark.parametrize("scheme", ["redis", "rediss", "redis+cluster", "postgresql", "POSTGRES"])
async def test_an_unreachable_server_is_named_on_entering_and_not_before(scheme):
    store = open_store(f"{scheme}://ann:hunter2@127.0.0.1:{free_port()}/0")
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"cannot use .*127\.0\.0\.1") as error:
            await store.__aenter__()
        assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("scheme", ["redis", "postgresql"])
@pytest.mark.parametrize(
    ("rest", "remedy"),
    [
        ("127.0.0.1:hunter2/x@127.0.0.1", "percent-encode"),
        ("127.0.0.1:hunter2#x@127.0.0.1", "percent-encode"),
        ("ann:x@hunter2@127.0.0.1", "percent-encode"),
        ("ann:[hunter2@127.0.0.1", "percent-encode"),
        ("127.0.0.1:hunter2", "Check its port"),
        ("127.0.0.1:x?hunter2@127.0.0.1", "takes: .*pool_size|percent-encode"),
        ("127.0.0.1?pool_size=0", "at least 1"),
        ("127.0.0.1?pool_size=hunter2", "whole number"),
    ],
)
async def test_a_bad_url_gets_a_remedy_and_is_not_quoted(scheme, rest, remedy):
    with pytest.raises(ConfigError, match=remedy) as error:
        await open_store(f"{scheme}://{rest}").__aenter__()
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(("extra", "package"), [("redis", "redis.asyncio"), ("postgres", "asyncpg")])
def test_a_missing_driver_is_reported_with_its_extra(extra, package, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(f"hal_engine.stores.{extra}")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ConfigError, match=rf"hal-engine\[{extra}\]"):
        open_store(f"{extra}://127.0.0.1")
