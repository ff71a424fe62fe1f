"""What a vendor charges for one long chat, without documents and with them."""

import asyncio
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.bench import Bench, Figures
from benchmarks.bill.chat import DOCUMENTS, TURNS, WINDOW_TOKENS, exchanges
from benchmarks.bill.vendor import MODELS, Bill, Model
from benchmarks.catalog import Server
from benchmarks.process import listening
from benchmarks.workloads.growth import HIGH_LIMIT
from hal_engine import MockProvider, User, create_hal_engine

_CHATS = {False: "Plain chat", True: "With documents"}
NEW_BYTES = {chat: f"{chat}: request bytes that do not repeat, %" for chat in _CHATS.values()}


async def long_chats(bench: Bench, server: Server) -> Figures:
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        documents = DOCUMENTS if server.is_ours else await _write_passages(Path(folder, "passages.json"))
        for has_documents, chat in _CHATS.items():
            bills = [
                await _chat(bench, server, model, documents if has_documents else None) for model in MODELS
            ]
            for model, bill in zip(MODELS, bills, strict=True):
                figures[f"{chat}: {model.name}, cents"] = 100 * bill.dollars
                figures[f"{chat}: {model.name} with no cache, cents"] = 100 * bill.dollars_without_cache
            figures[f"{chat}: input tokens a request"] = bills[0].input_tokens / bills[0].requests
            figures[NEW_BYTES[chat]] = max(100 - 100 * b.repeated_bytes / b.later_bytes for b in bills)
    return figures


async def _chat(bench: Bench, server: Server, model: Model, documents: Path | None) -> Bill:
    provider = {"type": model.type, "model": model.name, "context_window": WINDOW_TOKENS}
    provider["prompt_caching"] = True  # At OpenAI's own address, breakpoints are sent without this.
    program = server.program if server.is_ours else server.program.replace(".py", "_chat.py")
    server = replace(server, program=program, provider=provider)
    settings = {"transport": HIGH_LIMIT, "documents": documents and str(documents)}
    async with (
        listening(
            [sys.executable, "-m", "benchmarks.bill.vendor"], bench.cores[-1:], {"MODEL": model.name}
        ) as vendor,
        replace(bench, model=vendor).fresh(server, users=1, **settings) as driver,
        driver.clients(1) as [client],
    ):
        for exchange in exchanges()[: bench.scaled(TURNS)]:
            await client.ask(exchange)
        async with bench.http.get(vendor.url) as response:
            return Bill(**await response.json())


async def _write_passages(file: Path) -> Path:
    """Write what HAL Engine finds for each question, so that a peer sends the very same passages."""
    model, passages = MockProvider(lambda request: "Yes."), {}
    async with create_hal_engine(provider=model, documents=DOCUMENTS) as engine:
        chat = await engine.create_session(User("reader"))
        for exchange in exchanges():
            await chat.run_turn(exchange.prompt)
            passages[exchange.prompt] = "\n\n".join(model.requests[-1].turn_sections)
    await asyncio.to_thread(file.write_text, json.dumps(passages))
    return file
