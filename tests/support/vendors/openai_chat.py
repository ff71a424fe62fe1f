"""A loopback server that speaks OpenAI's chat completions, and refuses what OpenAI refuses.

    async with OpenAIChatServer([calls(("get_weather", {"city": "Berlin"})), says("It is sunny.")]) as vendor:
        engine = create_hal_engine(provider=vendor.settings())

A script has one reply for each request, or is a function of the request's body. A reply is a string,
an aiohttp response (see `fails`), or a list of steps: a dict is one event, bytes are written as they
are, an asyncio.Event pauses until it is set, and DROP cuts the connection.
"""

import asyncio
import json
import re

from aiohttp import web

DONE = b"data: [DONE]\n\n"
DROP = object()
NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


def delta(**fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": None}]}


def fragment(index=0, id=None, name=None, arguments=None, **more):
    return delta(
        tool_calls=[{"index": index, "id": id, "function": {"name": name, "arguments": arguments}, **more}]
    )


def ending(reason="stop"):
    return [
        {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]},
        {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5}},
        DONE,
    ]


def says(text):
    return [*(delta(content=word) for word in re.findall(r"\s*\S+|\s+", text)), *ending()]


def calls(*named_arguments):
    steps = []
    for index, (name, arguments) in enumerate(named_arguments):
        text = json.dumps(arguments)
        steps += [fragment(index, f"call_{index}", name, text[:3]), fragment(index, arguments=text[3:])]
    return [*steps, *ending("tool_calls")]


def fails(status, message="Something went wrong.", headers=None, **labels):
    return web.json_response({"error": {"message": message, **labels}}, status=status, headers=headers)


def encode(*steps):
    return b"".join(s if isinstance(s, bytes) else f"data: {json.dumps(s)}\n\n".encode() for s in steps)


def objection(body):
    """Why OpenAI would answer this request with 400, if it would."""
    if not body.get("model") or not body.get("messages"):
        return "model and messages are required"
    if body.get("tools") == [] or (
        body.keys() & {"tool_choice", "parallel_tool_calls"} and "tools" not in body
    ):
        return "tool settings need at least one tool"
    waiting, seen = set(), set()
    named = list(body.get("tools", []))
    for message in body["messages"]:
        made = message.get("tool_calls", [])
        if not isinstance(message.get("content"), str) and not made:
            return "a message has no content"
        if message.get("tool_calls") == []:
            return "tool_calls is empty"
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                return "a tool message answers no call"
            waiting.remove(message["tool_call_id"])
        elif waiting:
            return "a call has no result"
        for call in made:
            if not call["id"] or call["id"] in seen or not isinstance(call["function"]["arguments"], str):
                return "a call needs an id of its own, and its arguments as text"
            waiting.add(call["id"])
            seen.add(call["id"])
        named += made
    if not all(NAME.fullmatch(item["function"]["name"]) for item in named):
        return "a function's name is not valid"
    return "a call has no result" if waiting else None


class OpenAIChatServer:
    def __init__(self, script=(), *, api_key=None):
        self.script = script if callable(script) else list(script)
        self.api_key = api_key
        self.requests = []
        self.headers = []
        self.objections = []
        self.connections = set()
        self.abandoned = asyncio.Event()
        """Set when a client closes its connection in mid-reply."""

    def settings(self, **more):
        return {
            "type": "openai",
            "model": "test",
            "base_url": self.url,
            "api_key": self.api_key or "key",
            **more,
        }

    async def __aenter__(self):
        app = web.Application(client_max_size=64 * 1024 * 1024)
        app.router.add_post("/v1/chat/completions", self._complete)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _complete(self, request):
        body = await request.json()
        self.requests.append(body)
        self.headers.append(request.headers)
        self.connections.add(request.transport.get_extra_info("peername"))
        if self.api_key and (sent := request.headers.get("Authorization")) != f"Bearer {self.api_key}":
            return fails(401, f"Incorrect API key provided: {sent}", code="invalid_api_key")
        if problem := objection(body) or (not self.script and "the script has run out"):
            self.objections.append(problem)
            return fails(400, problem, type="invalid_request_error")
        reply = self.script(body) if callable(self.script) else self.script.pop(0)
        if isinstance(reply, web.Response):
            return reply
        try:
            return await self._stream(request, says(reply) if isinstance(reply, str) else reply)
        except (asyncio.CancelledError, ConnectionError):
            self.abandoned.set()
            raise

    async def _stream(self, request, steps):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        if steps[:1] != [DROP]:
            await response.prepare(request)
        for step in steps:
            if step is DROP:
                request.transport.close()
                break
            await (step.wait() if isinstance(step, asyncio.Event) else response.write(encode(step)))
        return response
