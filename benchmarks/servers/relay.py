"""The least that a FastAPI server can do: no auth, no store, no history, no SDK."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import msgspec

from benchmarks.servers.serving import BASE_URL, INSTRUCTIONS, serve
from benchmarks.servers.tool import HAS_TOOL, look_up_order

_PARAMETERS = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
_FUNCTION = {"name": "look_up_order", "description": look_up_order.__doc__, "parameters": _PARAMETERS}
_OPTIONS = {"tools": [{"type": "function", "function": _FUNCTION}]} if HAS_TOOL else {}


class Delta(msgspec.Struct):
    content: str | None = None
    tool_calls: list[dict] | None = None


class Choice(msgspec.Struct):
    delta: Delta


class Chunk(msgspec.Struct):
    choices: list[Choice]


decode = msgspec.json.Decoder(Chunk).decode


async def run_tool(pieces: list[dict]) -> list[dict]:
    """Join the streamed pieces of one call, run it, and return the two messages that record it."""
    call, arguments = pieces[0], "".join(piece["function"]["arguments"] for piece in pieces)
    call["function"]["arguments"] = arguments
    result = await look_up_order(**msgspec.json.decode(arguments))
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
    ]


class Relay:
    @asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        connector, headers = aiohttp.TCPConnector(limit=0), {"Content-Type": "application/json"}
        async with aiohttp.ClientSession(connector=connector, headers=headers) as self._http:
            yield

    async def answer(self, prompt: str) -> AsyncIterator[str]:
        messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": prompt}]
        while True:
            body = msgspec.json.encode({"model": "bench", "stream": True, "messages": messages, **_OPTIONS})
            pieces = []
            async with self._http.post(f"{BASE_URL}/chat/completions", data=body) as response:
                rest = b""
                async for data in response.content.iter_any():
                    *events, rest = (rest + data).split(b"\n\n")
                    for event in events:
                        if event != b"data: [DONE]":
                            for choice in decode(event.removeprefix(b"data: ")).choices:
                                if choice.delta.content:
                                    yield choice.delta.content
                                elif choice.delta.tool_calls:
                                    pieces += choice.delta.tool_calls
            if not pieces:
                return
            messages += await run_tool(pieces)


relay = Relay()
serve(relay.answer, lambda frame: msgspec.json.encode(frame).decode(), relay.lifespan)
