"""Vertex's streamGenerateContent, refusing what Gemini 3 refuses."""

import base64
import json
import re

from aiohttp import web

from hal_engine import Thinking, ToolCall
from tests.support.vendors.anthropic import (
    AnthropicServer,
    block_objection,
    settings_objection,
    turn_objection,
)
from tests.support.vendors.loopback import Loopback, pieces

STAND_IN = base64.b64encode(b"skip_thought_signature_validator").decode()
FIELDS = {
    "contents",
    "systemInstruction",
    "tools",
    "toolConfig",
    "generationConfig",
    "safetySettings",
    "labels",
}
MEDIA = {"image/png", "image/jpeg", "image/webp", "application/pdf"}
NAME = re.compile(r"[A-Za-z_][\w.:-]{0,127}", re.ASCII)
REASONS = {"stop": "STOP", "length": "MAX_TOKENS", "refusal": "SAFETY"}


def event(*parts, reason=None, **fields):
    candidate = {"content": {"role": "model", "parts": list(parts)}}
    candidate |= {"finishReason": reason} if reason else {}
    return {"candidates": [candidate], "usageMetadata": {"trafficType": "ON_DEMAND"}, **fields}


def fault(code, message="", *details):
    return {"error": {"code": code, "message": message, "status": "FAILED", "details": list(details)}}


def of(kind, turn):
    return [part[kind] for part in turn["parts"] if kind in part]


class VertexServer(Loopback):
    route = "/v1beta1/{model:.+}:streamGenerateContent"

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.signed = {}

    def settings(self, **more):
        reach = {"base_url": self.origin, "project": "demo", "access_token": self.api_key or "dummy"}
        return {"type": "vertex", "model": "gemini-3.8-flash", "retries": 0, **reach, **more}

    def sign(self, part):
        signature = base64.b64encode(f"signature {len(self.signed)}".encode()).decode()
        self.signed[signature] = part
        return part | {"thoughtSignature": signature}

    def objection(self, body, request):
        turns = body["contents"]
        if unknown := body.keys() - FIELDS:
            return f"Unknown name {unknown}"
        if turns[0]["role"] != "user" or turns[-1]["role"] != "user":
            return "Requests start and end with a user turn"
        declared = [each for tool in body.get("tools", ()) for each in tool.get("functionDeclarations", ())]
        named = declared + [call for turn in turns for call in of("functionCall", turn)]
        if not all(NAME.fullmatch(each["name"]) for each in named):
            return "Invalid function name"
        if "toolConfig" in body and not declared:
            return "Function calling config is set without function declarations"
        return next(filter(None, map(self._turn_objection, [{"parts": []}, *turns], turns)), None)

    def _turn_objection(self, before, turn):
        calls, responses = of("functionCall", before), of("functionResponse", turn)
        if [(c["name"], c.get("id")) for c in calls] != [(r["name"], r.get("id")) for r in responses]:
            return "Each function call needs its response in the next turn"
        if responses and len(responses) != len(turn["parts"]):
            return "Function responses share a turn with other parts"
        if not all(isinstance(each["response"], dict) for each in responses):
            return "A function response is an object"
        if not turn["parts"] or {"text": ""} in turn["parts"]:
            return "A turn or a part is empty"
        if any(file["mimeType"] not in MEDIA for file in of("inlineData", turn)):
            return "Unsupported MIME type"
        first_call = next((part for part in turn["parts"] if "functionCall" in part), None)
        if first_call and "thoughtSignature" not in first_call:
            return "Function call is missing a thought_signature"
        for part in map(dict, turn["parts"]):
            signature = part.pop("thoughtSignature", None)
            if signature == STAND_IN and part in self.signed.values():
                # The real one takes this and answers worse, which no test would notice.
                return "A signature was lost"
            if signature not in (None, STAND_IN) and self.signed.get(signature) != part:
                return "Corrupted thought signature"
        return None

    def render(self, play, body):
        parts, calls = [], []
        for part in play.parts:
            if isinstance(part, ToolCall):
                call = {
                    "name": part.name,
                    "args": part.arguments,
                    "id": f"id-{len(self.bodies)}-{len(calls)}",
                }
                calls.append({"functionCall": call} if calls else self.sign({"functionCall": call}))
                parts.append(calls[-1])
            else:
                kind = {"thought": True} if isinstance(part, Thinking) else {}
                parts += [kind | {"text": piece} for piece in pieces(part.text)]
        tokens = {
            "promptTokenCount": play.usage.input_tokens,
            "cachedContentTokenCount": play.usage.cached_tokens,
            "candidatesTokenCount": play.usage.output_tokens - play.usage.reasoning_tokens,
            "thoughtsTokenCount": play.usage.reasoning_tokens,
        }
        last = {"text": ""} if calls else self.sign({"text": ""})
        return [*map(event, parts)], [event(last, reason=REASONS[play.reason], usageMetadata=tokens)]

    def refusal(self, status, message, headers=None):
        waits = [
            {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{seconds}s"}
            for seconds in (headers or {}).values()
        ]
        return web.json_response(fault(status, message, *waits), status=status)

    def overloaded(self, message):
        return json.dumps(fault(503, message), indent=2).encode()

    def encode(self, event):
        return f"data: {json.dumps(event)}\r\n\r\n".encode()


class GeminiServer(VertexServer):
    """The Gemini API, which has the same format at another address, and takes only a key."""

    route = "/v1beta/models/{model}:streamGenerateContent"

    def settings(self, **more):
        reach = {"base_url": self.origin, "api_key": self.api_key or "key"}
        return {"type": "gemini", "model": "gemini-3.8-flash", "retries": 0, **reach, **more}

    def is_authorised(self, request):
        return request.headers.get("x-goog-api-key") == self.api_key


class VertexClaudeServer(AnthropicServer):
    route = "/v1/projects/demo/locations/{location}/publishers/anthropic/models/{model}:streamRawPredict"

    def settings(self, **more):
        reach = {"base_url": self.origin, "project": "demo", "access_token": self.api_key or "dummy"}
        return {"type": "vertex", "model": "claude-sonnet-5-5", "retries": 0, **reach, **more}

    def objection(self, body, request):
        if "model" in body or not body.pop("anthropic_version", None):
            return "The body names the version, and not the model"
        body["model"] = request.match_info["model"].partition("@")[0]
        return settings_objection(body) or turn_objection(body) or block_objection(body)
