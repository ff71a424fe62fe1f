"""`python -m benchmarks.retrieval.recall`: recall@5 on a model-labelled set, and the model's speed."""

import asyncio
import time
from functools import partial
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

from ruamel.yaml import YAML

from hal_engine.plugins.quoting import Passage
from hal_engine.plugins.retrieval.retriever import Retriever
from hal_engine.plugins.retrieval.settings import EmbeddingSettings

MODEL = EmbeddingSettings(type="fastembed", model="Xenova/all-MiniLM-L6-v2")
HANDBOOK = YAML(typ="safe").load(Path(__file__).with_name("handbook.yaml"))


async def recall(retriever):
    for source, text in HANDBOOK["passages"].items():
        await retriever.put("handbook", source, "1", [Passage(source, text)])
    for name, search in (
        ("BM25", retriever._matching),
        ("vectors", retriever._nearest),
        ("both", retriever.search),
        ("both, as for a message", partial(retriever._search_closely, share=0.5)),
    ):
        ask, figures, found = partial(search, ["handbook"], limit=5), [], []
        for kind, questions in HANDBOOK["questions"].items():
            sources = {text: [each.source for each in await ask(text)] for text in questions}
            hits = [answer in sources[text] for text, answer in questions.items()]
            found += map(len, sources.values())
            figures.append(f"{kind} {sum(hits)}/{len(hits)}")
        figures.append(f"{mean(found):.1f} passages a question")
        silent = [not await ask(text) for text in HANDBOOK["unrelated"]]
        print(f"{name}: {', '.join(figures)}, nothing for the unrelated {sum(silent)}/{len(silent)}")


async def speed(retriever):
    prose = " ".join(HANDBOOK["passages"].values())
    chunks = [Passage("sample", prose[start : start + 800]) for start in range(0, 5000, 50)]
    wall, cpu = time.perf_counter(), time.process_time()
    await retriever.put("sample", "sample", "1", chunks)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(
        f"chunks of 800 characters: {len(chunks) / wall:.0f} a second, {len(chunks) / cpu:.0f} a CPU second"
    )
    times = []
    for question in HANDBOOK["questions"]["everyday"]:
        began = time.perf_counter()
        await retriever._embedding.of_query(question)
        times.append(time.perf_counter() - began)
    print(f"embedding a question: {median(times) * 1000:.0f} ms")


async def main():
    with TemporaryDirectory() as folder:
        async with Retriever(MODEL, f"{folder}/index.db") as retriever:
            await recall(retriever)
            await speed(retriever)


if __name__ == "__main__":
    asyncio.run(main())
