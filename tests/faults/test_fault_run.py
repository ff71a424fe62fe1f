"""Three replicas behind nginx keep every promise while they are killed or frozen and their store fails over.

HAL_TEST_TURNS asks for a long run of that many turns for each setup, and HAL_TEST_SEED picks other faults.
"""

import asyncio
import os
import signal
import time
from contextlib import AsyncExitStack
from random import Random

import httpx
import pytest
from aiohttp.test_utils import RawTestServer

from hal_engine.stores import open_store
from tests.faults.audit import SECRET, Audit, Receiver
from tests.faults.failover import PostgresPair, RedisPair
from tests.faults.people import REQUESTS, TENANTS, Customer, Run, supervise
from tests.support.nginx import Nginx
from tests.support.process import Process

IS_LONG = "HAL_TEST_TURNS" in os.environ
TURNS, SEED = int(os.environ.get("HAL_TEST_TURNS", 80)), int(os.environ.get("HAL_TEST_SEED", 1))
CUSTOMERS, LEASE_SECONDS, PAUSE_SECONDS = (30, 5, 10) if IS_LONG else (8, 1, 0.5)


async def cause_faults(replicas, services, random, counts):
    async def kill():
        await (replica := random.choice(replicas)).end()
        await replica.start()

    async def freeze():
        (replica := random.choice(replicas)).send(signal.SIGSTOP)
        try:
            await asyncio.sleep(LEASE_SECONDS + 1)
        finally:
            replica.send(signal.SIGCONT)

    async def restart():
        await random.choice(services).restart()

    async def failover():
        await services[counts["failover"] % len(services)].fail_over()

    faults = [kill, freeze, restart, failover]
    while True:
        for fault in random.sample(faults, len(faults)):
            await asyncio.sleep(PAUSE_SECONDS * random.uniform(0.5, 1.5))
            if counts["messages"] >= TURNS and all(counts[each.__name__] for each in faults):
                return
            await fault()
            counts[fault.__name__] += 1
            print(f"{time.strftime('%X')} {fault.__name__}, after {counts['messages']} messages")


@pytest.mark.timeout(900 + TURNS if IS_LONG else 300)
@pytest.mark.parametrize("setup", ["redis", "postgres", *["postgres+redis"] * IS_LONG])
async def test_no_fault_loses_or_doubles_anything(setup, tmp_path):
    receiver = Receiver()
    async with AsyncExitStack() as stack:
        enter, kinds = stack.enter_async_context, {"redis": RedisPair, "postgres": PostgresPair}
        services = [await enter(kinds[name](tmp_path / name)) for name in setup.split("+")]
        environment = dict(zip(("STORE", "BROKER"), (service.url for service in services), strict=False))
        environment["RECEIVER"] = f"http://127.0.0.1:{(await enter(RawTestServer(receiver))).port}"
        environment |= {"SECRET": SECRET, "LEASE_SECONDS": str(LEASE_SECONDS)}
        replicas = [Process("tests/faults/replica.py", tmp_path, **environment) for _ in range(3)]
        await asyncio.gather(*map(enter, replicas))
        nginx = await enter(Nginx(tmp_path, [replica.port for replica in replicas]))
        http = await enter(httpx.AsyncClient(trust_env=False, verify=False, timeout=3 * LEASE_SECONDS))
        run = Run(nginx.url, http, timeout=3 * LEASE_SECONDS)
        customers = [Customer(run, number, Random(SEED * 1000 + number)) for number in range(CUSTOMERS)]
        async with asyncio.TaskGroup() as group:
            tokens = [f"{name}.{tenant}.staff.supervisor" for name in ("sam", "sue") for tenant in TENANTS]
            supervisors = [group.create_task(supervise(run, token)) for token in tokens]
            faults = group.create_task(cause_faults(replicas, services, Random(SEED), run.counts))
            await asyncio.wait([group.create_task(each.chat(REQUESTS, faults.done)) for each in customers])
            for supervisor in supervisors:
                supervisor.cancel()

        audit = Audit(run, await enter(open_store(environment["STORE"])), tmp_path)
        await audit.check(customers)
        await audit.check_webhooks(receiver)

    run.conclude(setup)
    exercised = "rejoins", "retries", "verdicts", "staff posts", "browser calls", "firings", "webhooks"
    assert [name for name in exercised if not run.counts[name]] == []
