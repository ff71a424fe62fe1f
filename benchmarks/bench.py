"""What a workload is given: the model, and a way to start servers against it."""

import asyncio
import json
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
    core: int
    """The servers'. Everything else runs on another."""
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
        if server.name not in self._shared:
            driver = await self.stack.enter_async_context(self.fresh(server))
            await driver.visits(self.scaled(100))
            await driver.visits(self.scaled(5), tokens=1000)
            self._shared[server.name] = driver
        return self._shared[server.name]

    @asynccontextmanager
    async def fresh(
        self, server: Server, users: int = USERS, count_reads: bool = False, **settings: object
    ) -> AsyncIterator[Driver]:
        """A new process with an empty store. Only HAL Engine heeds the options."""
        command = await asyncio.to_thread(server.install)
        provider = {"type": "openai", "model": "bench", "base_url": self.model.url, **server.provider}
        if provider["type"] == "anthropic":
            provider["api_key"] = "dummy"
        async with AsyncExitStack() as stack:
            store = _store(server.store, stack)
            ours = {"provider": provider, "orchestrator": server.orchestrator, "session_store": store}
            variables = {
                "MODEL_URL": self.model.url,
                "SETTINGS": json.dumps(ours | settings),
                "USERS": str(users),
                "COUNT_READS": "yes" if count_reads else "",
            }
            process = await stack.enter_async_context(listening(command, self.core, variables))
            if self.profile and server.is_ours:
                await stack.enter_async_context(profiled(process, self.profile))
            yield Driver(self.http, process, users)


@dataclass(frozen=True)
class Workload:
    name: str
    measure: Callable[[Bench, Server], Awaitable[Figures]]
    servers: Sequence[Server]
    once: Sequence[Server] = ()
    """Those that get only one round, because it takes them long."""


def _store(kind: str, stack: AsyncExitStack) -> str:
    directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="hal-bench-"))
    if service := {"redis": Redis, "postgres": Postgres}.get(kind):
        # On a standard event loop, since uvloop cannot start a program as another user.
        portal = stack.enter_context(start_blocking_portal())
        try:
            return stack.enter_context(portal.wrap_async_context_manager(service(directory))).url
        except (pytest.skip.Exception, pytest.fail.Exception) as missing:
            raise Failure(str(missing)) from None
    return f"sqlite:///{directory}/hal.db" if kind == "sqlite" else "memory://"
