"""What a workload is given: the model, and a way to start servers against it."""

import asyncio
import json
import os
import resource
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import pytest
from anyio.from_thread import start_blocking_portal

from benchmarks.catalog import Server
from benchmarks.driver import USERS, Driver
from benchmarks.process import Failure, Process, listening, profiled
from tests.support.services import Postgres, Redis

Figures = Mapping[str, float]
"""By label, which names the unit."""


@dataclass
class Bench:
    http: aiohttp.ClientSession
    model: Process
    cores: Sequence[int]
    """The driver and the model run on the first. A server gets one for each worker, from the last back."""
    scale: float
    profile: Path | None
    stack: AsyncExitStack
    _shared: dict[str, Driver] = field(default_factory=dict)

    def scaled(self, count: int, least: int = 2) -> int:
        return max(least, round(count * self.scale))

    async def number_at(self, url: str) -> int:
        async with self.http.get(url) as response:
            return int(await response.text())

    async def shared(self, server: Server) -> Driver:
        """A warm server that runs to the end, for the workloads that any number of sessions suits."""
        key = repr(server)
        if key not in self._shared:
            driver = await self.stack.enter_async_context(self.fresh(server))
            await driver.visits(self.scaled(100))
            await driver.visits(self.scaled(5), tokens=1000)
            self._shared[key] = driver
        return self._shared[key]

    @asynccontextmanager
    async def fresh(
        self,
        server: Server,
        users: int = USERS,
        *,
        count_reads: bool = False,
        count_calls: bool = False,
        **settings: object,
    ) -> AsyncIterator[Driver]:
        """A new process with an empty store. Only HAL Engine heeds the options."""
        command = await asyncio.to_thread(server.install)
        provider = {"type": "openai", "model": "bench", "base_url": self.model.url, **server.provider}
        if provider["type"] == "anthropic":
            provider["api_key"] = "dummy"
        async with AsyncExitStack() as stack:
            store = _store(server.store, stack)
            ours = {"provider": provider, "session_store": store, **server.settings}
            variables = {
                "MODEL_URL": self.model.url,
                "SETTINGS": json.dumps(ours | settings),
                "USERS": str(users),
                "COUNT_READS": "yes" if count_reads else "",
                "COUNT_CALLS": "yes" if count_calls else "",
                "HAS_TOOL": "yes" if server.has_tool else "",
            }
            # The port of several workers is open before they all serve.
            announcement = b"is serving at" if server.workers > 1 else b""
            cores = self.cores[-server.workers :]
            process = await stack.enter_async_context(listening(command, cores, variables, announcement))
            if self.profile and server.is_ours:
                await stack.enter_async_context(profiled(process, self.profile))
            yield Driver(self.http, process, users, has_tool=server.has_tool)


@asynccontextmanager
async def open_bench(scale: float = 1, profile: Path | None = None) -> AsyncIterator[Bench]:
    """Pin this process to the first core, and start the model beside it."""
    cores = sorted(os.sched_getaffinity(0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    async with AsyncExitStack() as stack:
        os.sched_setaffinity(0, cores[:1])
        stack.callback(os.sched_setaffinity, 0, cores)
        http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)
        await stack.enter_async_context(http)
        model = await stack.enter_async_context(
            listening([sys.executable, "-m", "benchmarks.model"], cores[:1], {})
        )
        yield Bench(http, model, cores, scale, profile, stack)


@dataclass(frozen=True)
class Workload:
    name: str
    measure: Callable[[Bench, Server], Awaitable[Figures]]
    servers: Sequence[Server]
    once: Sequence[Server] = ()
    """Those that get only one round, because it takes them long."""


def _store(kind: str, stack: AsyncExitStack) -> str:
    directory = stack.enter_context(
        tempfile.TemporaryDirectory(prefix="hal-bench-", ignore_cleanup_errors=True)
    )
    if service := {"redis": Redis, "postgres": Postgres}.get(kind):
        # On a standard event loop, since uvloop cannot start a program as another user.
        portal = stack.enter_context(start_blocking_portal())
        try:
            return stack.enter_context(portal.wrap_async_context_manager(service(directory))).url
        except (pytest.skip.Exception, pytest.fail.Exception) as missing:
            raise Failure(str(missing)) from None
    return f"sqlite:///{directory}/hal.db" if kind == "sqlite" else "memory://"
