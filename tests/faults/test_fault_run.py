"""Three replicas behind nginx keep every promise while they and their store are killed and frozen.

HAL_TEST_FAULTS=full makes it 50 clients and 1,000 turns, and HAL_TEST_SEED picks other faults.
"""

import asyncio
import os
import signal
import time
from collections import Counter
from contextlib import AsyncExitStack
from random import Random

import pytest

from hal_engine.core import records as r
from hal_engine.stores import open_store
from tests.faults.user import Chatter
from tests.support.nginx import Nginx
from tests.support.process import Process
from tests.support.services import Postgres, Redis

IS_FULL = os.environ.get("HAL_TEST_FAULTS") == "full"
CLIENTS, TURNS, ROUNDS = (50, 1000, 4) if IS_FULL else (10, 40, 1)
SEED = int(os.environ.get("HAL_TEST_SEED", 1))


async def cause_faults(replicas, services, random, counts):
    async def kill():
        await (replica := random.choice(replicas)).end()
        await replica.start()

    async def freeze():
        (replica := random.choice(replicas)).send(signal.SIGSTOP)
        try:
            await asyncio.sleep(2.5)  # Longer than its leases.
        finally:
            replica.send(signal.SIGCONT)

    async def restart():
        await (service := services[counts["restart"] % len(services)]).kill()
        await asyncio.sleep(0.5)
        await service.start()

    while True:
        for fault in random.sample([kill, freeze, restart], 3):
            await asyncio.sleep(random.uniform(0.5, 1.5))
            await fault()
            counts[fault.__name__] += 1
        if counts["turns"] >= TURNS and counts["kill"] >= ROUNDS:
            return


@pytest.mark.timeout(900 if IS_FULL else 120)
@pytest.mark.parametrize("setup", ["redis", "postgres", *["postgres+redis"] * IS_FULL])
async def test_no_fault_loses_or_doubles_anything(setup, tmp_path):
    counts, started = Counter(), time.monotonic()
    async with AsyncExitStack() as stack:
        kinds = {"redis": Redis, "postgres": Postgres}
        services = [await stack.enter_async_context(kinds[name](tmp_path)) for name in setup.split("+")]
        addresses = dict(zip(("STORE", "BROKER"), (service.url for service in services), strict=False))
        replicas = [Process("tests/faults/replica.py", tmp_path, **addresses) for _ in range(3)]
        await asyncio.gather(*map(stack.enter_async_context, replicas))
        nginx = await stack.enter_async_context(Nginx(tmp_path, [replica.port for replica in replicas]))
        users = [Chatter(nginx.url, f"user{n}", Random(SEED * 1000 + n), counts) for n in range(CLIENTS)]
        async with asyncio.TaskGroup() as group:
            faults = group.create_task(cause_faults(replicas, services, Random(SEED), counts))
            for user in users:
                group.create_task(user.chat(faults.done))

        effects = Counter((tmp_path / "effects").read_text().split())
        store = await stack.enter_async_context(open_store(addresses["STORE"]))
        for user in users:
            pieced_together, fresh = await user.settle()
            assert pieced_together == fresh
            assert [entry["content"] for entry in fresh if entry["role"] == "user"] == user.sent
            records = [*map(r.decode, (await store.read(user.client.session_id, 0, 1_000_000)).records)]
            endings = [(*end.message_ids, end.status) for end in records if isinstance(end, r.Finished)]
            assert endings == [(text.split()[0], "done") for text in user.sent]
            for call in (entry for entry in fresh if entry.get("toolName") in ("charge", "refund")):
                assert (
                    effects[call["toolInput"]["order"]]
                    in {"done": [1], "interrupted": [0, 1]}[call["status"]]
                )
                counts["unknown outcomes"] += call["status"] == "interrupted"
            claims = {record.number for record in records if isinstance(record, r.Claimed)}
            counts["takeovers"] += len(claims) - sum(isinstance(record, r.Released) for record in records)
    assert max(effects.values()) == 1
    assert not (tmp_path / "objections").exists()
    assert counts["rejoins"], "The faults reached no client"
    print(f"\n{setup}: {dict(counts)}, {len(effects)} side effects, {time.monotonic() - started:.0f} s")
