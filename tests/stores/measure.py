"""Prints the figures in docs/operate/stores.md: python -m tests.stores.measure"""

import asyncio
import statistics
import tempfile
import time

from hal_engine.stores import open_store
from tests.support.logs import put
from tests.support.services import Postgres, Redis


async def timed(call):
    start = time.perf_counter()
    assert await call
    return (time.perf_counter() - start) * 1000


async def appends(store, writers, each):
    async def write(name):
        return [await timed(put(store, name, at, [b"r" * 500], updated_at=time.time())) for at in range(each)]

    start = time.perf_counter()
    runs = await asyncio.gather(*(write(f"{writers}-{n}") for n in range(writers)))
    rate = writers * each / (time.perf_counter() - start)
    cuts = statistics.quantiles([ms for run in runs for ms in run], n=100)
    print(f"  {writers} writing: median {cuts[49]:.2f} ms, p99 {cuts[98]:.1f} ms, {rate:.0f} a second")


async def searches(store, start, end):
    for first in range(start, end, 100):
        await asyncio.gather(*(put(store, str(n), wake_at=float(n)) for n in range(first, first + 100)))
    find = statistics.median([await timed(store.find("session", "ann", None, 20)) for _ in range(200)])
    due = statistics.median([await timed(store.due(1e9, 20)) for _ in range(200)])
    print(f"  {end} logs: find {find:.2f} ms, due {due:.2f} ms")


async def main():
    with tempfile.TemporaryDirectory() as directory:
        for service in Redis(directory), Postgres(directory, fsync="on"):
            print(type(service).__name__)
            async with service, open_store(service.url) as store:
                await appends(store, 1, 1000)
                await appends(store, 50, 60)
                await searches(store, 0, 200)
                await searches(store, 200, 20_000)


if __name__ == "__main__":
    asyncio.run(main())
