"""A loopback server that speaks OpenAI's chat completions, and refuses what OpenAI refuses.

    async with OpenAIChatServer([calls(("get_weather", {"city": "Berlin"})), says("It is sunny.")]) as vendor:
        engine = create_hal_engine(provider=vendor.settings())

`Loopback` says what a script may hold.
"""

import json
import re

from aiohttp import web

from hal_engine.core.messages import Text, Thinking, ToolCall
from tests.support.vendors.loopback import DROP as DROP
from tests.support.vendors.loopback import Loopback, pieces

DONE = b"data: [DONE]\n\n"
NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
IMAGE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[\w+/=]+")
PDF = re.compile(r"data:application/pdf;base64,[\w+/=]+")


def delta(**fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": None}]}


def fragment(index=0, id=None, name=None, arguments=None, **more):
    return delta(
        tool_calls=[{"index": index, "id": id, "function": {"name": name, "arguments": arguments}, **more}]
    )


def ending(reason="stop", **usage):
    return [
        {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]},
        {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5, **usage}},
        DONE,
    ]


def says(text):
    return [*(delta(content=word) for word in pieces(text)), *ending()]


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


def is_content(part):
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            return IMAGE.fullmatch(url)
        case {"type": "file", "file": {"filename": str(), "file_data": str(url)}}:
            return PDF.fullmatch(url)
    return False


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
        if isinstance(content := message.get("content"), list):
            is_allowed = message["role"] == "user" or all(part.get("type") == "text" for part in content)
            if not (is_allowed and content and all(map(is_content, content))):
                return "a content part is not valid"
        elif not isinstance(content, str) and not made:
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


class OpenAIChatServer(Loopback):
    route = "/v1/chat/completions"

    @property
    def url(self):
        return f"{self.origin}/v1"

    def settings(self, **more):
        key = self.api_key or "key"
        return {"type": "openai", "model": "test", "base_url": self.url, "api_key": key, "retries": 0, **more}

    def objection(self, body, request):
        return objection(body)

    def render(self, play, body):
        steps = []
        for part in play.parts:
            if isinstance(part, Text):
                steps += [delta(content=piece) for piece in pieces(part.text)]
            elif isinstance(part, Thinking):
                steps += [delta(reasoning_content=piece) for piece in pieces(part.text)]
        made = [(part.name, part.arguments) for part in play.parts if isinstance(part, ToolCall)]
        steps += calls(*made)[: -len(ending())]
        reasons = {"stop": "tool_calls" if made else "stop", "length": "length", "refusal": "content_filter"}
        return steps, ending(
            reasons[play.reason],
            prompt_tokens=play.usage.input_tokens,
            completion_tokens=play.usage.output_tokens,
            prompt_tokens_details={"cached_tokens": play.usage.cached_tokens},
            completion_tokens_details={"reasoning_tokens": play.usage.reasoning_tokens},
        )

    def overloaded(self, message):
        return {"error": {"type": "server_error", "message": message}}
