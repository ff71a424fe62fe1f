"""A real embedding model, a real pgvector, and an embeddings endpoint on loopback."""

import asyncio
import functools
import os
from pathlib import Path

import pytest
from aiohttp import web
from huggingface_hub import snapshot_download

from tests.support.services import Postgres

MINILM = "Xenova/all-MiniLM-L6-v2"


def _missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@functools.cache
def minilm():
    """The `embedding` setting for all-MiniLM-L6-v2, which is downloaded once."""
    try:
        folder = snapshot_download(MINILM, allow_patterns=["*.json", "onnx/model.onnx"])
    except Exception as error:
        _missing(f"{MINILM} cannot be downloaded: {error}")
    return {"type": "fastembed", "path": folder}


def pgvector(directory, **settings):
    """A `Postgres` that has the extension: the distribution's, or the one that .ci/run installs."""
    for control in Path("/usr/share/postgresql").glob("*/extension/vector.control"):
        return Postgres(directory, f"/usr/lib/postgresql/{control.parts[-3]}/bin", **settings)
    programs = Path(os.environ.get("PGVECTOR_PREFIX") or Path(__file__).parents[2] / ".pgvector") / "bin"
    if not (programs / "initdb").exists():
        _missing("pgvector is not installed: see .ci/run")
    return Postgres(directory, programs, **settings)


class Embeddings:
    """Knows two topics, pets and money. It first gives each of `failures`: a status, a body or "hang"."""

    def __init__(self):
        self.requests, self.keys, self.failures = [], [], []

    async def __aenter__(self):
        app = web.Application()
        app.router.add_post("/v1/embeddings", self._answer)
        self._runner = web.AppRunner(app, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        self.settings = {"type": "openai", "model": "topics", "base_url": url}
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _answer(self, request):
        self.requests.append(body := await request.json())
        self.keys.append(request.headers.get("Authorization"))
        match self.failures.pop(0) if self.failures else None:
            case int(status):
                return web.json_response({"error": body}, status=status, headers={"retry-after-ms": "1"})
            case "hang":
                await asyncio.Event().wait()
            case str(text):
                return web.Response(text=text)
        topics = [("dog", "puppy"), ("invoice", "bill")]
        rows = [[9 * any(word in text for word in topic) for topic in topics] for text in body["input"]]
        data = [{"index": n, "embedding": [*row, (not any(row) and 9) or 0]} for n, row in enumerate(rows)]
        return web.json_response({"data": data[::-1]})
