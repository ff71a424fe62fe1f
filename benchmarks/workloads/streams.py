"""Turns on sockets that are already open. Each turn has a fresh session, so no server has any history."""

import asyncio
import random
import statistics
import time
from dataclasses import replace

from benchmarks.bench import Bench, Figures
from benchmarks.catalog import Server
from benchmarks.driver import Client, Driver, Timing, at_most

PACED = "Paced, CPU ms per 1,000 tokens"
SHORT = "Short turn, CPU ms"
TOOL = "Turn with a tool call, CPU ms"
BURST = "Burst, CPU ms per 1,000 tokens"
FIRST_TOKEN = "200 streams, first token p99, ms"
ANSWER_TIME = "200 streams, answer time p99 ÷ ideal"
WATCHED = "100 watchers, CPU ms per 1,000 tokens to each"
WATCHED_FIRST_TOKEN = "100 watchers, last first token, ms"

TOKENS, PER_SECOND = 150, 50


async def paced(bench: Bench, server: Server) -> Figures:
    count, tokens = bench.scaled(40), bench.scaled(TOKENS)
    cpu, _ = await _staggered(await bench.shared(server), count, tokens, over_seconds=bench.scale / 2)
    return {PACED: cpu / (count * tokens) * 1000}


async def crowd(bench: Bench, server: Server) -> Figures:
    count, tokens = bench.scaled(200), bench.scaled(TOKENS)
    _, timings = await _staggered(await bench.shared(server), count, tokens, over_seconds=bench.scale * 2)
    return {
        FIRST_TOKEN: p99([timing.first for timing in timings]) * 1000,
        ANSWER_TIME: p99([timing.whole for timing in timings]) / ((tokens - 1) / PER_SECOND),
    }


async def short(bench: Bench, server: Server) -> Figures:
    return {SHORT: await cpu_per_turn(await bench.shared(server), bench.scaled(200), tokens=20)}


async def tool(bench: Bench, server: Server) -> Figures:
    """A short turn in which the model first calls a tool that does no work."""
    driver = await bench.shared(replace(server, has_tool=True))
    return {TOOL: await cpu_per_turn(driver, bench.scaled(100), tokens=20)}


async def burst(bench: Bench, server: Server) -> Figures:
    return {BURST: await cpu_per_turn(await bench.shared(server), bench.scaled(10), tokens=1000)}


async def watchers(bench: Bench, server: Server) -> Figures:
    driver, count = await bench.shared(server), bench.scaled(100)
    question, timings = driver.question(bench.scaled(TOKENS), PER_SECOND), []
    async with driver.clients(await driver.visits(1) * count) as clients:

        async def turn() -> None:
            sent = time.perf_counter()
            await clients[0].send(type="user_message", content=question.prompt)
            timings.extend(await at_most(count, lambda client: client.watch(question, sent), clients))

        cpu = await driver.cpu_ms(turn())
    return {
        WATCHED: cpu / (count * question.tokens) * 1000,
        WATCHED_FIRST_TOKEN: max(timing.first for timing in timings) * 1000,
    }


async def cpu_per_turn(driver: Driver, turns: int, tokens: int, after_seconds: float = 0.02) -> float:
    """Of unpaced answers, ten at a time."""
    async with driver.clients(turns) as clients:
        work = at_most(10, lambda client: client.ask(driver.question(tokens)), clients)
        return await driver.cpu_ms(work, after_seconds) / turns


async def _staggered(
    driver: Driver, count: int, tokens: int, over_seconds: float
) -> tuple[float, list[Timing]]:
    """Paced turns that start at independent random moments, the same ones for every server."""
    moments, timings = random.Random(0), []

    async def ask(client: Client) -> None:
        await asyncio.sleep(moments.uniform(0, over_seconds))
        timings.append(await client.ask(driver.question(tokens, PER_SECOND)))

    async with driver.clients(count) as clients:
        return await driver.cpu_ms(at_most(count, ask, clients)), timings


def p99(values: list[float]) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[-1]
