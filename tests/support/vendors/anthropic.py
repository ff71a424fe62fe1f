"""A loopback server that speaks Anthropic's Messages API, and refuses what Anthropic refuses."""

import hashlib
import json
import re

from aiohttp import web

from hal_engine.core.messages import Text, Thinking
from tests.support.vendors.loopback import Loopback, pieces

REDACTED = Thinking("")
"""In a play, a block of redacted thinking."""

PLAIN = re.compile(r"[A-Za-z0-9_-]{1,64}")
THOUGHTS = ("thinking", "redacted_thinking")
FIELDS = {"model", "max_tokens", "stream", "system", "messages", "tools", "tool_choice", "thinking"}
FIELDS |= {"stop_sequences", "output_config", "metadata"}
REASONS = {"stop": "end_turn", "length": "max_tokens", "refusal": "refusal"}
# For each model, the kinds of thinking that it takes and whether it binds thinking to what came before.
MODELS = {
    "claude-haiku-4-5": (("enabled", "disabled"), False),
    "claude-opus-4-8": (("adaptive", "disabled"), False),
    "claude-sonnet-5-5": (("adaptive", "between_tools"), True),
}


def block(index, start, *deltas):
    return [
        {"type": "content_block_start", "index": index, "content_block": start},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index},
    ]


def ending(reason="end_turn", **usage):
    delta = {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    return [delta, {"type": "message_stop"}]


def flat(body):
    """Each block of a request with its role, in the order that the model reads them."""
    groups = [(role, body.get(role, [])) for role in ("tools", "system")]
    groups += [(message["role"], message["content"]) for message in body["messages"]]
    return [(role, each) for role, blocks in groups for each in blocks]


def seal(body, before, text):
    _, binds = MODELS[body["model"]]
    prefix = [(role, {**each, "cache_control": None}) for role, each in before] if binds else []
    return hashlib.sha256(json.dumps([prefix, text], sort_keys=True).encode()).hexdigest()


def block_objection(body):
    blocks = flat(body)
    for position, (_, each) in enumerate(blocks):
        kind = each.get("type")
        if kind == "text" and not each["text"].strip():
            return "text blocks must not be blank"
        if kind == "tool_result" and each.get("is_error") and not each.get("content"):
            return "an error result must not be empty"
        if not all(PLAIN.fullmatch(each[key]) for key in ("name", "id") if key in each):
            return "a tool's name or id is not valid"
        if kind == "image" and not each["source"]["media_type"].startswith("image/"):
            return "an image has the wrong type"
        if kind in THOUGHTS:
            expected = seal(body, blocks[:position], each.get("thinking"))
            if each.get("signature", each.get("data")) != expected:
                return "a thinking block is changed, unsigned or bound to a different conversation"
    return sum("cache_control" in each for _, each in blocks) > 4 and "too many cache marks"


def turn_objection(body):
    waiting, opening = [], None
    for message in body["messages"]:
        if not (content := message["content"]):
            return "a message has no content"
        answered = [each["tool_use_id"] for each in content if each["type"] == "tool_result"]
        if answered != waiting or any(each["type"] != "tool_result" for each in content[: len(waiting)]):
            return "each call needs its result at the start of the next message"
        waiting = [each["id"] for each in content if each["type"] == "tool_use"]
        if message["role"] == "assistant":
            opening = opening or content[0]["type"]
        elif not answered:
            opening = None
    if body["messages"][-1]["role"] != "user":
        return "the conversation must end with a user message"
    has_budget = body.get("thinking", {}).get("type") == "enabled"
    return has_budget and opening not in (None, *THOUGHTS) and "the turn must start with its thinking"


def settings_objection(body):
    if body.keys() - FIELDS or "max_tokens" not in body:
        return "a field is unknown or missing"
    (kinds, binds), thinking = MODELS[body["model"]], body.get("thinking", {})
    if thinking and thinking["type"] not in kinds:
        return "the model does not take this kind of thinking"
    if "budget_tokens" in thinking and not 1024 <= thinking["budget_tokens"] < body["max_tokens"]:
        return "the budget is out of range"
    choice = body.get("tool_choice", {})
    if choice and (not body.get("tools") or (choice["type"] == "none" and len(choice) > 1)):
        return "tool_choice is not valid"
    if choice.get("type") in ("any", "tool") and (binds or "budget_tokens" in thinking):
        return "a call cannot be forced"
    schema = json.dumps(body.get("output_config", {}).get("format"))
    is_open = schema.count('"type": "object"') != schema.count('"additionalProperties": false')
    return (is_open or '"minimum":' in schema) and "the schema is outside the subset"


class AnthropicServer(Loopback):
    route = "/v1/messages"

    def settings(self, **more):
        reach = {"base_url": self.origin, "api_key": self.api_key or "key", "retries": 0}
        return {"type": "anthropic", "model": "claude-sonnet-5-5", **reach, **more}

    def objection(self, body, request):
        if "anthropic-version" not in request.headers:
            return "anthropic-version is required"
        return settings_objection(body) or turn_objection(body) or block_objection(body)

    def refusal(self, status, message, headers=None):
        kind = {400: "invalid_request_error", 429: "rate_limit_error"}.get(status, "api_error")
        error = {"type": "error", "error": {"type": kind, "message": message}}
        return web.json_response(error, status=status, headers=headers)

    def overloaded(self, message):
        return {"type": "error", "error": {"type": "overloaded_error", "message": message}}

    def encode(self, event):
        return f"event: {event['type']}\n".encode() + super().encode(event)

    def render(self, play, body):
        usage, before = play.usage, flat(body)
        tokens = {
            "input_tokens": usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
            "output_tokens": 1,
        }
        steps = [{"type": "message_start", "message": {"usage": tokens}}, {"type": "ping"}]
        for index, part in enumerate(play.parts):
            whole, blank, deltas = self._block(part, index, body, before)
            steps += block(index, whole | blank, *deltas)
            before.append(("assistant", whole))
        called = play.reason == "stop" and before[-1][1]["type"] == "tool_use"
        return steps, ending(
            "tool_use" if called else REASONS[play.reason],
            output_tokens=usage.output_tokens,
            output_tokens_details={"thinking_tokens": usage.reasoning_tokens},
        )

    def _block(self, part, index, body, before):
        """The whole block, the fields that are blank at its start, and the deltas that fill them."""
        if part is REDACTED:
            return {"type": "redacted_thinking", "data": seal(body, before, None)}, {}, []
        if isinstance(part, Text):
            deltas = [{"type": "text_delta", "text": piece} for piece in pieces(part.text)]
            return {"type": "text", "text": part.text}, {"text": ""}, deltas
        if isinstance(part, Thinking):
            signature = seal(body, before, part.text)
            deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(part.text)]
            deltas.append({"type": "signature_delta", "signature": signature})
            whole = {"type": "thinking", "thinking": part.text, "signature": signature}
            return whole, {"thinking": "", "signature": ""}, deltas
        fragments = ["", *(pieces(json.dumps(part.arguments)) if part.arguments else ())]
        id = part.id or f"toolu_{len(self.requests)}_{index}"
        whole = {"type": "tool_use", "id": id, "name": part.name, "input": part.arguments}
        return whole, {"input": {}}, [{"type": "input_json_delta", "partial_json": f} for f in fragments]
