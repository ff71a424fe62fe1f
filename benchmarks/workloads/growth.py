"""The same work at two sizes, one ten times the other."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from benchmarks.bench import Bench, Figures
from benchmarks.catalog import Server
from benchmarks.driver import Client, Driver, at_most
from benchmarks.process import Failure
from benchmarks.workloads.footprint import outlast_polling

SOCKET_TURN = {size: f"Socket turn after {size:,} entries, CPU ms" for size in (200, 2000)}
HTTP_TURN = {size: f"HTTP turn after {size:,} entries, CPU ms" for size in (200, 2000)}
CONTEXT = {size: f"Model request after {size:,} entries, KB" for size in (200, 2000)}
LISTING = {size: f"Listing among {size:,} sessions, CPU ms" for size in (500, 5000)}
SWEEPING = {size: f"Idle with {size:,} sessions, CPU ms a second" for size in (500, 5000)}
LENGTH = {size: f"Answer of {size:,} tokens, CPU ms per 1,000" for size in (1000, 10_000)}

# One user does all the work here. The limiter still runs.
HIGH_LIMIT = {"rate_limit": {"messages_per_minute": 1_000_000, "burst": 100_000}}
_PAGE = 50
_IDLE_SECONDS = 5


async def history(bench: Bench, server: Server) -> Figures:
    async with bench.fresh(server, transport=HIGH_LIMIT) as driver:
        return {**await _turns_after(bench, driver, 200), **await _turns_after(bench, driver, 2000)}


async def sessions(bench: Bench, server: Server) -> Figures:
    figures, stored = {}, 0
    async with bench.fresh(server, users=1, transport=HIGH_LIMIT) as driver:
        for size in LISTING:
            stored += len(await driver.visits(bench.scaled(size, least=_PAGE) - stored, tokens=1))
            async with driver.clients(1) as [client]:
                await outlast_polling()
                figures[SWEEPING[size]] = await driver.cpu_ms(asyncio.sleep(_IDLE_SECONDS)) / _IDLE_SECONDS
                figures[LISTING[size]] = await _cpu_each(driver, partial(_list, client), bench.scaled(200))
    return figures


async def length(bench: Bench, server: Server) -> Figures:
    """Paced, because work that grows with the text so far is done once for each frame."""
    driver, figures = await bench.shared(server), {}

    async def cpu_per_thousand(tokens: int) -> float:
        async with driver.clients(4) as clients:
            turns = at_most(4, lambda client: client.ask(driver.question(tokens, per_second=2500)), clients)
            return await driver.cpu_ms(turns) / (4 * tokens) * 1000

    for size, label in LENGTH.items():
        figures[label] = await cpu_per_thousand(bench.scaled(size))
    return figures


async def _turns_after(bench: Bench, driver: Driver, entries: int) -> Figures:
    turns = bench.scaled(50)
    async with driver.clients(1) as [client]:
        for _ in range(bench.scaled(entries // 2)):
            await client.ask(driver.question(20))
        before = await bench.number_at(bench.model.url)
        over_socket = await _cpu_each(driver, lambda: client.ask(driver.question(20)), turns)
        context = (await bench.number_at(bench.model.url) - before) / turns / 1024
    # Now no socket holds the session in memory. The first request warms the route.
    await driver.post(client, driver.question(20))
    over_http = await _cpu_each(driver, lambda: driver.post(client, driver.question(20)), turns)
    return {SOCKET_TURN[entries]: over_socket, HTTP_TURN[entries]: over_http, CONTEXT[entries]: context}


async def _list(client: Client) -> None:
    await client.send(type="list_conversations", limit=_PAGE)
    if (listed := len((await client.frame()).conversations)) != _PAGE:
        raise Failure(f"{listed} sessions were listed, not {_PAGE}")


async def _cpu_each(driver: Driver, work: Callable[[], Awaitable[object]], times: int) -> float:
    return await driver.cpu_ms(at_most(1, lambda _: work(), range(times))) / times
