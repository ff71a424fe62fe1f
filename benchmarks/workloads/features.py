"""A short turn with the staff console, documents and costs on. The documents are this project's manual."""

from dataclasses import replace

import msgspec

from benchmarks.bench import Bench, Figures
from benchmarks.bill.chat import DOCUMENTS
from benchmarks.catalog import Server
from benchmarks.driver import Driver
from benchmarks.process import Failure
from benchmarks.workloads.streams import cpu_per_turn

FEATURES = "Short turn with staff, documents and costs, CPU ms"

_PRICED_MODEL = "gpt-4.1-mini"
_INDEXING_SECONDS = 1
"""The staff's index takes a turn in after the turn has ended, and that work counts too."""


async def features(bench: Bench, server: Server) -> Figures:
    settings = {**server.settings, "staff": True, "documents": str(DOCUMENTS)}
    driver = await bench.shared(replace(server, provider={"model": _PRICED_MODEL}, settings=settings))
    await _check_sources_and_cost(driver)
    return {FEATURES: await cpu_per_turn(driver, bench.scaled(200), 20, after_seconds=_INDEXING_SECONDS)}


async def _check_sources_and_cost(driver: Driver) -> None:
    """A turn that found no passages, or that had no price, would be too cheap."""
    async with driver.clients(1) as [client]:
        await client.send(type="user_message", content=driver.question(20).prompt)
        frames = []
        while not frames or frames[-1]["type"] != "stream_end":
            frames.append(await client.socket.receive_json())
    if b'"sources":[{' not in msgspec.json.encode(frames):
        raise Failure("the turn found nothing in the documents")
    if not frames[-1].get("usage", {}).get("cost"):
        raise Failure(f"the turn had no cost, so the price of {_PRICED_MODEL} is not known")
