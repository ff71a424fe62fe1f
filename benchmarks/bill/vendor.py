"""A loopback vendor that answers one long chat, and keeps its bill at list prices. A GET returns the bill."""

import json
import os
from dataclasses import asdict, dataclass
from typing import NamedTuple

import genai_prices
from aiohttp import web

from benchmarks import formats
from benchmarks.bill.caches import (
    BYTES_PER_TOKEN,
    Breakpoints,
    Input,
    LongestPrefix,
    claude,
    gpt_5_6,
    prompt_of,
    shared_bytes,
)
from benchmarks.bill.chat import exchanges


class Model(NamedTuple):
    type: str
    name: str


GPT_5, GPT_5_6 = Model("openai", "gpt-5"), Model("openai", "gpt-5.6-terra")
CLAUDE = Model("anthropic", "claude-sonnet-5")
MODELS = (GPT_5, GPT_5_6, CLAUDE)


@dataclass
class Bill:
    dollars: float = 0
    dollars_without_cache: float = 0
    requests: int = 0
    input_tokens: int = 0
    later_bytes: int = 0
    """The size of every request's body but the first."""
    repeated_bytes: int = 0
    """Those of `later_bytes` that repeat the start of the body before."""


class Vendor:
    def __init__(self, model: Model) -> None:
        self._model, self._bill, self._last_body = model, Bill(), b""
        self._format = formats.anthropic() if model == CLAUDE else formats.openai_chat()
        self._cache = (
            LongestPrefix() if model == GPT_5 else Breakpoints(claude if model == CLAUDE else gpt_5_6)
        )

    async def answer(self, request: web.Request) -> web.Response:
        body, bill = await request.read(), self._bill
        prompt, (question, answer) = prompt_of(json.loads(body)), exchanges()[bill.requests]
        if question.encode() not in [block.data for block in prompt.blocks if block.role == "user"][-1]:
            raise web.HTTPBadRequest(text=f"The last user message lacks the question {question!r}.")
        used, output = self._cache.use(prompt), len(answer) // BYTES_PER_TOKEN
        bill.dollars += self._price(used, output)
        bill.dollars_without_cache += self._price(Input(used.tokens), output)
        bill.requests += 1
        bill.input_tokens += used.tokens
        bill.later_bytes += len(body) if self._last_body else 0
        bill.repeated_bytes += shared_bytes(body, self._last_body)
        self._last_body = body
        opening, token, closing, content_type = self._format
        return web.Response(body=opening + token(answer) + closing(output), content_type=content_type)

    async def bill(self, request: web.Request) -> web.Response:
        return web.json_response(asdict(self._bill))

    def _price(self, used: Input, output: int) -> float:
        usage = genai_prices.Usage(
            input_tokens=used.tokens,
            cache_read_tokens=used.read,
            cache_write_tokens=used.written,
            output_tokens=output,
        )
        return float(
            genai_prices.calc_price(usage, self._model.name, provider_id=self._model.type).total_price
        )


if __name__ == "__main__":
    vendor, app = (
        Vendor(next(model for model in MODELS if model.name == os.environ["MODEL"])),
        web.Application(),
    )
    app.add_routes([web.get("/", vendor.bill), web.post("/{path:.*}", vendor.answer)])
    web.run_app(app, host="127.0.0.1", port=int(os.environ["PORT"]))
