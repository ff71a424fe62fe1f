"""The least that a FastAPI server can do: no auth, no store, no history, no SDK."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import msgspec

from benchmarks.servers.serving import BASE_URL, INSTRUCTIONS, serve


class Delta(msgspec.Struct):
    content: str | None = None


class Choice(msgspec.Struct):
    delta: Delta


class Chunk(msgspec.Struct):
    choices: list[Choice]


decode = msgspec.json.Decoder(Chunk).decode


class Relay:
    @asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        connector, headers = aiohttp.TCPConnector(limit=0), {"Content-Type": "application/json"}
        async with aiohttp.ClientSession(connector=connector, headers=headers) as self._http:
            yield

    async def answer(self, prompt: str) -> AsyncIterator[str]:
        messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": prompt}]
        body = msgspec.json.encode({"model": "bench", "stream": True, "messages": messages})
        async with self._http.post(f"{BASE_URL}/chat/completions", data=body) as response:
            rest = b""
            async for data in response.content.iter_any():
                *events, rest = (rest + data).split(b"\n\n")
                for event in events:
                    if event != b"data: [DONE]":
                        for choice in decode(event.removeprefix(b"data: ")).choices:
                            if choice.delta.content:
                                yield choice.delta.content


relay = Relay()
serve(relay.answer, lambda frame: msgspec.json.encode(frame).decode(), relay.lifespan)
