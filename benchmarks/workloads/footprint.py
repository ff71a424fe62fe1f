"""What a server costs when it is not answering: memory, reads of the store, and the time to start."""

import asyncio
import time

from benchmarks.bench import Bench, Figures
from benchmarks.catalog import Server
from benchmarks.driver import Driver

IDLE_MEMORY = "10,000 idle sockets, KB each"
IDLE_READS = "10,000 idle sockets, store reads a second"
FEW_IDLE_READS = "10 idle sockets, store reads a second"
REJOINED_READS = "2,000 rejoined idle sockets, store reads a second"
MEMORY_AFTER = {part: f"After {part * 5000:,} visits, MB" for part in (1, 2, 3, 4)}
START_UP = "Start-up to first answer, ms"


async def idle(bench: Bench, server: Server) -> Figures:
    count, figures = bench.scaled(10_000), {}
    async with bench.fresh(server, users=count, count_reads=True) as driver:
        await driver.visits(10)
        before = driver.process.memory_kb()
        async with driver.clients(count):
            await asyncio.sleep(0.5)
            figures[IDLE_MEMORY] = (driver.process.memory_kb() - before) / count
            if not server.is_ours:
                return figures
            figures[IDLE_READS] = await _reads_per_second(bench, driver)
        async with driver.clients(10):
            figures[FEW_IDLE_READS] = await _reads_per_second(bench, driver)
        async with driver.clients(await driver.visits(bench.scaled(2000))):
            await outlast_polling()
            figures[REJOINED_READS] = await _reads_per_second(bench, driver)
    return figures


async def churn(bench: Bench, server: Server) -> Figures:
    figures = {}
    async with bench.fresh(server) as driver:
        for label in MEMORY_AFTER.values():
            await driver.visits(bench.scaled(5000))
            figures[label] = driver.process.memory_kb() / 1024
    return figures


async def start_up(bench: Bench, server: Server) -> Figures:
    """Up to the first answer, so that an import which is put off still counts."""
    async with bench.fresh(server, users=1) as driver:
        await driver.visits(1)
        return {START_UP: (time.perf_counter() - driver.process.started_at) * 1000}


async def outlast_polling() -> None:
    """The poll for other processes' writes looks a few seconds back, so it costs more just after turns."""
    await asyncio.sleep(3)


async def _reads_per_second(bench: Bench, driver: Driver, seconds: float = 3) -> float:
    url = f"{driver.process.url}/reads"
    before = await bench.number_at(url)
    await asyncio.sleep(seconds)
    return (await bench.number_at(url) - before) / seconds
