"""The most paced streams that a server holds while a new turn still gets its first token promptly."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable

from benchmarks.bench import Bench, Figures
from benchmarks.catalog import PYTHON_PEERS, Server
from benchmarks.driver import Client, Driver, at_most
from benchmarks.workloads.streams import PER_SECOND, TOKENS, p99

HELD = "Streams held with first token p99 under 100 ms"
DRIVER_BUSY = "At that load, the driver's and the model's share of a core, %"
"""Near 100, it is the driver that limits the figure, and not the server."""

_PROMPT_SECONDS = 0.1
_STEP, _PRECISION = 1.5, 1.12


async def capacity(bench: Bench, server: Server) -> Figures:
    driver, busy = await bench.shared(server), {0: 0.0}

    async def holds(streams: int) -> bool:
        first_token, busy[streams] = await _trial(bench, driver, streams)
        return first_token < _PROMPT_SECONDS

    # The guess only shortens the search.
    held = await largest(holds, guess=bench.scaled(40 if server in PYTHON_PEERS else 200))
    return {HELD: held, DRIVER_BUSY: 100 * busy[held]}


async def largest(holds: Callable[[int], Awaitable[bool]], guess: int) -> int:
    """The largest number that was seen to hold, or 0. A number at most 12% or 1 above it was seen to fail."""
    held, failed, number = 0, None, guess
    while True:
        if await holds(number):
            held = number
        else:
            failed = number
        if failed is None:
            number = round(held * _STEP)
        elif failed <= max(held + 1, held * _PRECISION):
            return held
        else:
            number = (held + failed) // 2 if held else round(failed / _STEP)


async def _trial(bench: Bench, driver: Driver, streams: int) -> tuple[float, float]:
    """First token p99 in seconds with that many streams under way, and the share of a core that drove them.

    Turns start at random moments, at the rate that keeps that many streaming. The load is full after one
    answer's length, and only the turns that start from then on are timed. To save time, the answers that
    would outlast the trial are shorter.
    """
    tokens = bench.scaled(TOKENS)
    full_at = tokens / PER_SECOND
    ends_at = full_at * 1.5
    moments, first_tokens = random.Random(0), []
    starts = [moments.uniform(0, full_at) for _ in range(streams)]
    starts += [moments.uniform(full_at, ends_at) for _ in range(max(2, streams // 2))]

    async def ask(turn: tuple[Client, float]) -> None:
        client, start = turn
        await asyncio.sleep(start)
        remaining = 1 + round((ends_at - start) * PER_SECOND)
        timing = await client.ask(driver.question(min(tokens, remaining), PER_SECOND))
        if start >= full_at:
            first_tokens.append(timing.first)

    async def driving_seconds_after(delay: float) -> float:
        await asyncio.sleep(delay)
        return time.process_time() + bench.model.cpu_ms() / 1000

    async with driver.clients(len(starts)) as clients:
        turns = at_most(len(starts), ask, zip(clients, starts, strict=True))
        before, after, _ = await asyncio.gather(*map(driving_seconds_after, (full_at, ends_at)), turns)
    return p99(first_tokens), (after - before) / (ends_at - full_at)
