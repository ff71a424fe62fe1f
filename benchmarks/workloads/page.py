"""What the chat page adds to the server's cost: the same answers of Markdown, with and without their HTML."""

import asyncio
import random

from benchmarks.bench import Bench, Figures
from benchmarks.catalog import Server
from benchmarks.driver import Client, Driver, at_most
from benchmarks.question import MARKDOWN

CASES = {"1 answer": 1, "40 answers": 40}
"""Answers that stream together share the server's wake-ups, so rendering is more of their cost."""
ON_SOCKET = {case: f"Markdown on a bare socket, {case}, CPU ms each" for case in CASES}
ON_PAGE = {case: f"Markdown on the chat page, {case}, CPU ms each" for case in CASES}


async def page(bench: Bench, server: Server) -> Figures:
    driver, tokens = await bench.shared(server), bench.scaled(1 + len(MARKDOWN))
    await _cpu_per_answer(driver, 1, tokens, per_second=0, wants_html=True)  # This loads the code's lexer.
    figures = {}
    for case, count in CASES.items():
        for labels, wants_html in (ON_SOCKET, False), (ON_PAGE, True):
            figures[labels[case]] = await _cpu_per_answer(
                driver, bench.scaled(count, least=1), tokens, per_second=50, wants_html=wants_html
            )
    return figures


async def _cpu_per_answer(
    driver: Driver, count: int, tokens: int, per_second: int, wants_html: bool
) -> float:
    moments = random.Random(0)

    async def ask(client: Client) -> None:
        await asyncio.sleep(moments.uniform(0, count / 80))
        await client.ask(driver.question(tokens, per_second, is_markdown=True))

    async with driver.clients(count, wants_html=wants_html) as clients:
        return await driver.cpu_ms(at_most(count, ask, clients)) / count
