"""`python -m benchmarks.retrieval.scale CHUNKS [INDEX]`: indexing and query time, with synthetic data."""

import asyncio
import sys
import time
from contextlib import nullcontext
from tempfile import TemporaryDirectory

import numpy as np

from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.retriever import Retriever
from hal_engine.plugins.retrieval.settings import EmbeddingSettings

CHUNKS_A_FILE = 100
VOCABULARY = 50_000
QUERIES = 40
random = np.random.default_rng(1)


class RandomVectors:
    batch_size = CHUNKS_A_FILE

    def opened(self):
        return nullcontext("random")

    async def embed(self, texts, retries):
        return random.standard_normal((len(texts), 384), np.float32)


def texts(count, words, skip=0):
    """Words drawn by Zipf's law, leaving out the `skip` commonest."""
    ranks = np.exp(random.uniform(np.log(skip + 1), np.log(VOCABULARY), (count, words))).astype(int)
    return [" ".join(f"w{rank:04}" for rank in row) for row in ranks.tolist()]


async def timed(work):
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def tick(delays):
    while True:
        delays.append(await timed(asyncio.sleep(0.01)) - 0.01)


async def measure(retriever, chunks):
    files, indexing = [str(n) for n in range(chunks // CHUNKS_A_FILE)], 0
    for file in files:
        passages = [Passage(file, text) for text in texts(CHUNKS_A_FILE, 130)]
        indexing += await timed(retriever.put("benchmark", file, "1", passages))
    print(f"indexing: {indexing:.1f} s")
    ticker = asyncio.create_task(tick(delays := []))
    print(f"first query: {await timed(retriever.search('benchmark', 'w0100', 5)) * 1000:.0f} ms")
    queries = texts(QUERIES, 5, skip=50)
    for name, search in (
        ("BM25", retriever._matching),
        ("vectors", retriever._nearest),
        ("both", retriever.search),
    ):
        times = [await timed(search(["benchmark"], query, 5)) * 1000 for query in queries]
        print(f"{name}: median {np.median(times):.0f} ms, p95 {np.percentile(times, 95):.0f} ms")
    print(f"erasing a file: {await timed(retriever.remove('benchmark', files[:1])) * 1000:.0f} ms")
    ticker.cancel()
    print(f"longest delay of the event loop: {max(delays) * 1000:.0f} ms")


async def main(chunks, index=None):
    with TemporaryDirectory() as folder:
        settings = EmbeddingSettings(type="openai", model="random", api_key="unused", min_similarity=-1)
        retriever = Retriever(settings, index or f"{folder}/index.db")
        retriever._embedding._model = RandomVectors()
        async with retriever:
            await measure(retriever, int(chunks))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
