"""The loopback model. It sends bytes that it rendered earlier, so that it is never what limits a run.

A GET tells how many bytes of request bodies it has had.
"""

import asyncio
import os
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import httptools
import uvloop

from benchmarks.formats import BY_PATH, Format, openai_tool_call
from benchmarks.question import Question, later_tokens
from benchmarks.servers.tool import status_of


class Rendered(NamedTuple):
    """All of a response but its first token."""

    format: Format
    opening: bytes
    tokens: list[bytes]
    closing: bytes


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


def _head(content_type: str) -> bytes:
    return f"HTTP/1.1 200 OK\r\nContent-Type: {content_type}\r\nTransfer-Encoding: chunked\r\n\r\n".encode()


def call_tool(question: Question, request: bytes) -> bytes:
    """A response with the tool call. It is a refusal if the tool is not offered, or gave a wrong result."""
    if b"look_up_order" not in request or b"tool_call_id" in request:
        return b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n"
    return _head("text/event-stream") + chunk(openai_tool_call(question.number)) + b"0\r\n\r\n"


@cache
def render(vendor: Callable[[], Format], count: int, is_markdown: bool) -> Rendered:
    format = vendor()
    tokens = [chunk(format.token(text)) for text in later_tokens(count, is_markdown)]
    closing = chunk(format.closing(count)) + b"0\r\n\r\n"
    return Rendered(format, _head(format.content_type) + chunk(format.opening), tokens, closing)


class Model:
    received = 0


class Connection(asyncio.Protocol):
    def __init__(self, model: Model) -> None:
        self._model, self._loop = model, asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._path = self._body = b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, path: bytes) -> None:
        self._path += path

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        path, body, self._path, self._body = self._path, self._body, b"", b""
        self._model.received += len(body)
        if self._parser.get_method() == b"GET":
            self._transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: 20\r\n\r\n%20d" % self._model.received)
        else:
            self._answer(next(vendor for part, vendor in BY_PATH.items() if part in path), body)

    def _answer(self, vendor: Callable[[], Format], body: bytes) -> None:
        question = Question.last_in(body)
        if question.needs_tool and status_of(question.number).encode() not in body:
            self._transport.write(call_tool(question, body))
            return
        format, opening, tokens, closing = render(vendor, question.tokens, question.is_markdown)
        writes = [opening + chunk(format.token(question.first_token)), *tokens]
        writes[-1] += closing
        if question.per_second:
            self._pace(writes, 0, self._loop.time(), 1 / question.per_second)
        else:
            self._transport.write(b"".join(writes))

    def _pace(self, writes: list[bytes], position: int, due: float, gap: float) -> None:
        if self._transport.is_closing():
            return
        self._transport.write(writes[position])
        if position + 1 < len(writes):
            self._loop.call_at(due + gap, self._pace, writes, position + 1, due + gap, gap)


async def serve() -> None:
    model, loop = Model(), asyncio.get_running_loop()
    server = await loop.create_server(
        lambda: Connection(model), "127.0.0.1", os.environ["PORT"], backlog=2048
    )
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve())
