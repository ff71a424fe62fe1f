"""Replicas of the first release are replaced one by one, while customers chat and calls wait for them."""

import asyncio
import io
import os
import signal
import subprocess
import sys
import tarfile
from contextlib import AsyncExitStack
from random import Random

import httpx
import pytest

from hal_engine.stores import open_store
from tests.faults.audit import Audit
from tests.faults.people import RELEASED_REQUESTS, Customer, Run
from tests.support.nginx import Nginx
from tests.support.process import ROOT, Process
from tests.support.server import eventually
from tests.support.services import Postgres, Redis

FIRST_RELEASE = "3e88bfd"
IS_LONG = "HAL_TEST_TURNS" in os.environ
TURNS, SEED = int(os.environ.get("HAL_TEST_TURNS", 45)), int(os.environ.get("HAL_TEST_SEED", 1))
CUSTOMERS = 30 if IS_LONG else 8


@pytest.fixture
def first_release(tmp_path):
    """The `PYTHONPATH` under which a replica runs the first release."""
    command = "git", "archive", FIRST_RELEASE, "src", "tests/support"
    try:
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"This copy lacks the git history, and so the source of release {FIRST_RELEASE}.")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(tmp_path / "release", filter="data")
    return os.pathsep.join([str(tmp_path / "release/src"), str(tmp_path / "release")])


@pytest.mark.timeout(900 + TURNS if IS_LONG else 300)
@pytest.mark.parametrize("kind", [Postgres, *[Redis] * IS_LONG])
async def test_a_rolling_upgrade_loses_no_turn_and_no_waiting_call(kind, first_release, tmp_path):
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        environment = {"STORE": (await enter(kind(tmp_path))).url, "LEASE_SECONDS": "3"}
        old = [
            Process(
                "tests/faults/replica.py", tmp_path, sys.executable, PYTHONPATH=first_release, **environment
            )
            for _ in "ab"
        ]
        new = [Process("tests/faults/replica.py", tmp_path, **environment) for _ in "ab"]
        await asyncio.gather(*map(enter, old))
        nginx = await enter(Nginx(tmp_path, [replica.port for replica in old + new]))
        http = await enter(httpx.AsyncClient(trust_env=False, verify=False, timeout=10))
        run = Run(nginx.url, http, timeout=10)
        assert (await run.request("ada.acme", "GET", "/permissions")).status_code == 404  # It came later.

        everyone = [Customer(run, number, Random(SEED * 1000 + number)) for number in range(CUSTOMERS + 6)]
        absent, chatting, returns = everyone[:6], everyone[6:], []
        for customer, request in zip(absent, ["refund", "ask", "clerk"] * 2, strict=True):
            await customer.open_chat()
            returns.append(await customer.leave_waiting(request))

        async def let_them_chat():
            goal = run.counts["messages"] + TURNS / 3
            await eventually(lambda: run.counts["messages"] >= goal, run.patience + TURNS)

        async def upgrade():
            for leaving, coming, waiting in zip(old, new, (returns[:3], returns[3:]), strict=True):
                await let_them_chat()
                await enter(coming)
                await leaving.end(signal.SIGTERM)
                assert await asyncio.gather(*(go_on() for go_on in waiting)) == ["done"] * 3
            await let_them_chat()

        async with asyncio.TaskGroup() as group:
            upgrading = group.create_task(upgrade())
            for customer in chatting:
                group.create_task(customer.chat(RELEASED_REQUESTS, upgrading.done))
        await asyncio.gather(*(customer.leave_chat() for customer in absent))
        assert (await run.request("ada.acme", "GET", "/permissions")).status_code == 200
        await Audit(run, await enter(open_store(environment["STORE"])), tmp_path).check(everyone)
    run.conclude(f"upgrade on {kind.__name__}")
