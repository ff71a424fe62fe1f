"""`python -m benchmarks.retrieval.tenants [TENANTS] [INDEX]`: a small tenant's search among many others.

Each tenant adds one synthetic document of 100 passages. Some tenants then search, and their results and times
are compared with those of an engine that has only that tenant's document.
"""

import asyncio
import sys
import time
import zlib
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.retrieval.scale import RandomVectors, texts
from hal_engine import User, create_hal_engine
from hal_engine.host import shared
from hal_engine.plugins.knowledge.documents.corpus import Corpus

PASSAGES = 100
SEARCHING_TENANTS = 10
QUERIES = 40


class VectorsOfText(RandomVectors):
    """Gives a text the same random vector in every engine."""

    async def embed(self, texts, retries):
        return [np.random.default_rng(zlib.crc32(text.encode())).standard_normal(384) for text in texts]


def new_engine(folder, name, index=None):
    engine = create_hal_engine(
        documents=True,
        session_store=f"sqlite:///{folder}/{name}.db",
        index=index,
        embedding={"type": "openai", "model": "random", "api_key": "unused", "min_similarity": -1},
    )
    shared(engine._host, Corpus).retriever._embedding._model = VectorsOfText()
    return engine


async def add(engine, tenant, text):
    await engine.documents.add("handbook.md", text, audience={"tenants": [tenant]})


async def search(engine, tenant, queries, milliseconds):
    results = []
    for query in queries:
        began = time.perf_counter()
        results.append(await engine.documents.search(User("ada", tenant), query))
        milliseconds.append((time.perf_counter() - began) * 1000)
    return results


async def main(count=1_000, index=None):
    tenants = [f"tenant{number}" for number in range(int(count))]
    searching = dict.fromkeys(tenants[:: max(1, len(tenants) // SEARCHING_TENANTS)])
    among_others, alone, same = [], [], 0
    with TemporaryDirectory() as folder:
        began = time.perf_counter()
        async with new_engine(folder, "all", index) as engine:
            for tenant in tenants:
                text = "\n".join(f"# Part {n}\n{words}" for n, words in enumerate(texts(PASSAGES, 130)))
                await add(engine, tenant, text)
                if tenant in searching:
                    searching[tenant] = text
        print(f"adding {len(tenants) * PASSAGES:,} passages: {time.perf_counter() - began:.0f} s")
        began = time.perf_counter()
        async with new_engine(folder, "all", index) as engine:
            print(f"restart: {time.perf_counter() - began:.1f} s")
            for tenant, text in searching.items():
                queries = texts(QUERIES, 5)  # These have the commonest words too, which every tenant uses.
                found = await search(engine, tenant, queries, among_others)
                async with new_engine(folder, tenant) as own:
                    await add(own, tenant, text)
                    expected = await search(own, tenant, queries, alone)
                same += sum(len(a) == 5 and a == b for a, b in zip(found, expected, strict=True))
    print(f"the same five passages in the same order as alone: {same} of {len(alone)}")
    for name, times in ("among others", among_others), ("alone, on SQLite", alone):
        median, p95, longest = np.percentile(times, [50, 95, 100])
        print(f"{name}: median {median:.1f} ms, p95 {p95:.1f} ms, longest {longest:.1f} ms")
    return same == len(alone)


if __name__ == "__main__":
    sys.exit(not asyncio.run(main(*sys.argv[1:])))
