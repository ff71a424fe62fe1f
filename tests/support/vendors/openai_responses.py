"""A loopback server that speaks OpenAI's Responses API, and refuses what OpenAI refuses."""

import json

from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from hal_engine.core.messages import Text, Thinking
from tests.support.vendors.loopback import pieces
from tests.support.vendors.openai_chat import IMAGE, NAME, PDF, OpenAIChatServer


def event(kind, **fields):
    return {"type": f"response.{kind}", **fields}


def added(type, **item):
    return event("output_item.added", item={"type": type, **item})


def done(type, **item):
    return event("output_item.done", item={"type": type, **item})


def completed(kind="completed", **response):
    return event(kind, response={"usage": {"input_tokens": 10, "output_tokens": 5}, **response})


def is_content(part):
    match part:
        case {"type": "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "input_image", "image_url": str(url)}:
            return IMAGE.fullmatch(url)
        case {"type": "input_file", "filename": str(), "file_data": str(url)}:
            return PDF.fullmatch(url)
    return False


class OpenAIResponsesServer(OpenAIChatServer):
    route = "/v1/responses"

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._count = 0
        self._after = {}
        """The id of the item that followed each reasoning item."""

    def settings(self, **more):
        return super().settings(**{"api": "responses", **more})

    def objection(self, body, request):
        if unknown := body.keys() - ResponseCreateParamsStreaming.__annotations__.keys():
            return f"unknown parameters: {sorted(unknown)}"
        if not all(
            NAME.fullmatch(t["name"]) and "properties" in t["parameters"] for t in body.get("tools", [])
        ):
            return "a tool is not valid"
        items, waiting = body["input"], set()
        for before, item, after in zip([{}, *items], items, [*items[1:], {}], strict=False):
            if problem := self._fault(before, item, after):
                return problem
            if item.get("type") == "function_call":
                waiting.add(item["call_id"])
            elif item.get("type") == "function_call_output":
                if item["call_id"] not in waiting:
                    return "an output answers no call"
                waiting.remove(item["call_id"])
        return "a call has no output" if waiting else None

    def _fault(self, before, item, after):
        if item.get("id") in self._after.values() and self._after.get(before.get("id")) != item["id"]:
            return "an item came without its reasoning item"
        match item.get("type", "message"):
            case "reasoning":
                if item.get("encrypted_content") != f"sealed {item['id']}" or "summary" not in item:
                    return "the reasoning could not be verified"
                if "id" not in after or after["id"] != self._after.get(item["id"]):
                    return "a reasoning item came without its following item"
            case "function_call" if not (NAME.fullmatch(item["name"]) and len(item["call_id"]) <= 64):
                return "a call's name or id is not valid"
            case "message" if isinstance(item["content"], list):
                is_output = item["role"] == "assistant"
                if not all(
                    is_content(p) and (p["type"] == "output_text") == is_output for p in item["content"]
                ):
                    return "a content part is not valid"
        return None

    def render(self, play, body):
        steps, reasoning = [event("created", response={})], None
        for part in play.parts:
            self._count += 1
            id = f"item_{self._count}"
            if reasoning:
                self._after[reasoning] = id
            reasoning = id if isinstance(part, Thinking) else None
            if isinstance(part, Thinking):
                kind, deltas, text = "reasoning", "reasoning_summary_text", part.text
                first, last = {"encrypted_content": "seal"}, {"encrypted_content": f"sealed {id}"}
            elif isinstance(part, Text):
                kind, deltas, text = "message", "output_text", part.text
                first = last = {"phase": "final_answer" if part is play.parts[-1] else "commentary"}
            else:
                kind, deltas, text = "function_call", "function_call_arguments", json.dumps(part.arguments)
                first = {"name": part.name, "call_id": f"call_{self._count}", "arguments": ""}
                last = first | {"arguments": text}
            streamed = [event(f"{deltas}.delta", item_id=id, delta=piece) for piece in pieces(text)]
            steps += [added(kind, id=id, **first), *streamed, done(kind, id=id, **last)]
        usage = {
            "input_tokens": play.usage.input_tokens,
            "output_tokens": play.usage.output_tokens,
            "input_tokens_details": {"cached_tokens": play.usage.cached_tokens},
            "output_tokens_details": {"reasoning_tokens": play.usage.reasoning_tokens},
        }
        if reason := {"length": "max_output_tokens", "refusal": "content_filter"}.get(play.reason):
            return steps, [completed("incomplete", usage=usage, incomplete_details={"reason": reason})]
        return steps, [completed(usage=usage)]

    def overloaded(self, message):
        return {"type": "error", "code": "server_error", "message": message, "param": None}
