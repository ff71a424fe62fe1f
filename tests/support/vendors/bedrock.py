"""Bedrock's ConverseStream. An event is a dict with one key, its type."""

import base64
import hashlib
import json
import re
import struct
from zlib import crc32

from aiohttp import web
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from hal_engine import Text, Thinking
from tests.support.vendors.loopback import Loopback, pieces

KEY_ID, SECRET, REGION = "dummy-id", "dummy-secret", "eu-west-1"
BUDGETED = "eu.anthropic.claude-sonnet-4-5-20250929-v1:0"
BOUND = "global.anthropic.claude-opus-5-5"
NOVA = "arn:aws:bedrock:eu-west-1:123456789012:inference-profile/eu.amazon.nova-pro-v1:0"
LLAMA = "meta.llama3-3-70b-instruct-v1:0"
_ERRORS = {400: "ValidationException", 403: "AccessDeniedException", 429: "ThrottlingException"}


def frame(kind, payload):
    sort = "exception" if kind.endswith("Exception") else "event"
    fields = {f":{sort}-type": kind, ":content-type": "application/json", ":message-type": sort}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack(">I", crc32(prelude)) + headers + body
    return message + struct.pack(">I", crc32(message))


def block(index, *deltas, call=None):
    at = {"contentBlockIndex": index}
    start = [{"contentBlockStart": {**at, "start": {"toolUse": call}}}] if call else []
    return [*start, *({"contentBlockDelta": {**at, "delta": d}} for d in deltas), {"contentBlockStop": at}]


def stop(reason="end_turn"):
    return {"messageStop": {"stopReason": reason}}


def blocks(messages, kind):
    return [each[kind] for message in messages for each in message["content"] if kind in each]


class BedrockServer(Loopback):
    route = "/model/{model}/converse-stream"
    content_type = "application/vnd.amazon.eventstream"
    model = BUDGETED

    def settings(self, **more):
        self.model = more.get("model", self.model)
        own = {"type": "bedrock", "model": self.model, "region": REGION, "base_url": self.origin}
        return {**own, "retries": 0, **more}

    def encode(self, event):
        return frame(*next(iter(event.items())))

    def refusal(self, status, message, headers=None):
        status = 403 if status == 401 else status
        kind = {"x-amzn-ErrorType": _ERRORS.get(status, "InternalServerException") + ":http://internal/"}
        return web.json_response({"message": message}, status=status, headers=kind | (headers or {}))

    def overloaded(self, message):
        return {"serviceUnavailableException": {"message": message}}

    def render(self, play, body):
        steps, reason = [{"messageStart": {"role": "assistant"}}], "end_turn"
        for index, part in enumerate(play.parts):
            if isinstance(part, Text):
                steps += block(index, *({"text": piece} for piece in pieces(part.text)))
            elif isinstance(part, Thinking):
                deltas = [{"text": piece} for piece in pieces(part.text)]
                if "claude" in self.model:
                    deltas.append({"signature": self._signature(part.text, body, body["messages"])})
                steps += block(index, *({"reasoningContent": delta} for delta in deltas))
            else:
                written = ["", *pieces(json.dumps(part.arguments))] if part.arguments else [""]
                call = {"toolUseId": f"tooluse_{len(self.bodies)}_{index}", "name": part.name}
                steps += block(index, *({"toolUse": {"input": piece}} for piece in written), call=call)
                reason = "tool_use"
        used = play.usage
        usage = {
            "inputTokens": used.input_tokens - used.cached_tokens - used.cache_write_tokens,
            "outputTokens": used.output_tokens,
            "totalTokens": used.total_tokens,
            "cacheReadInputTokens": used.cached_tokens,
            "cacheWriteInputTokens": used.cache_write_tokens,
        }
        reason = {"length": "max_tokens", "refusal": "content_filtered"}.get(play.reason, reason)
        return steps, [stop(reason), {"metadata": {"usage": usage}}]

    def objection(self, body, request):
        if request.match_info["model"] != self.model:
            return "The provided model identifier is invalid"
        if not (self.api_key or self._is_signed(request)):
            return "The request signature does not match"
        rules = (self._turns(body), self._files(body), self._thinking(body), self._options(body))
        return next((problem for rule in rules for problem in rule), None)

    def _is_signed(self, request):
        given = re.search(r"SignedHeaders=(\S+), Signature=(\w+)", request.headers.get("Authorization", ""))
        if not given:
            return False
        headers = {name: request.headers[name] for name in given[1].split(";")}
        again = AWSRequest("POST", self.origin + request.raw_path, headers, self.bodies[-1].encode())
        again.context["timestamp"] = request.headers["X-Amz-Date"]
        auth = SigV4Auth(Credentials(KEY_ID, SECRET), "bedrock", REGION)
        return given[2] == auth.signature(auth.string_to_sign(again, auth.canonical_request(again)), again)

    def _signature(self, text, body, before):
        read = [body.get("system", []), *(message["content"] for message in before)]
        prefix = [[each for each in content if "cachePoint" not in each] for content in read]
        bound = [prefix, body.get("toolConfig", {}).get("tools")] if self.model == BOUND else None
        return hashlib.sha256(json.dumps([text, bound]).encode()).hexdigest()

    def _turns(self, body):
        messages, asked = body["messages"], []
        if [m["role"] for m in messages] != ["user", "assistant"] * (len(messages) // 2) + ["user"]:
            yield "Roles must alternate, from a user message to a user message"
        results = blocks(messages, "toolResult")
        texts = blocks([*messages, *results, {"content": body.get("system", [])}], "text")
        if not all(text.strip() for text in texts) or not all(m["content"] for m in [*messages, *results]):
            yield "A text or content field is blank"
        if results and "toolConfig" not in body:
            yield "toolConfig must be defined when using toolUse and toolResult"
        if self.model == LLAMA and any("status" in result for result in results):
            yield "This model doesn't support the status field"
        for message in messages:
            answered = [result["toolUseId"] for result in blocks([message], "toolResult")]
            if answered != asked:
                yield "Each toolUse needs its toolResult in the next message"
            if answered and any(each.keys() - {"toolResult", "cachePoint"} for each in message["content"]):
                yield "Conversation blocks and tool result blocks cannot share a turn"
            uses = blocks([message], "toolUse")
            asked = [use["toolUseId"] for use in uses]
            if not all(
                re.fullmatch(r"[\w.:-]{1,64} [\w-]{1,64}", f"{u['toolUseId']} {u['name']}") for u in uses
            ):
                yield "A toolUse has an invalid id or name"

    def _files(self, body):
        documents, images = (blocks(body["messages"], kind) for kind in ("document", "image"))
        names = [document["name"] for document in documents]
        if len(set(names)) < len(names):
            yield "Messages can't contain duplicate document names"
        if not all(re.fullmatch(r"( ?[A-Za-z0-9()\[\]-]){1,200}", name) for name in names):
            yield "A document name has a character that is not allowed"
        for files, most, size in (documents, 5, 4_500_000), (images, 20, 3_750_000):
            if len(files) > most or any(len(base64.b64decode(f["source"]["bytes"])) > size for f in files):
                yield "Too many files, or one is too large"

    def _thinking(self, body):
        messages, opening = body["messages"], None
        for number, message in enumerate(messages):
            for reasoning in blocks([message], "reasoningContent"):
                said = reasoning.get("reasoningText")
                if said and said.get("signature") != self._signature(said["text"], body, messages[:number]):
                    yield "Invalid signature in a thinking block"
            if message["role"] == "assistant":
                opening = opening or message["content"][0]
            elif not blocks([message], "toolResult"):
                opening = None
        if budget := body.get("additionalModelRequestFields", {}).get("thinking", {}).get("budget_tokens"):
            if self.model == BOUND or not 1024 <= budget < body["inferenceConfig"]["maxTokens"]:
                yield "Invalid thinking budget"
            if opening and "reasoningContent" not in opening:
                yield "The final assistant turn must start with a thinking block"

    def _options(self, body):
        fields = body.get("additionalModelRequestFields", {})
        if "tool_choice" in fields and ("claude" not in self.model or "toolChoice" in body["toolConfig"]):
            yield "The additional field tool_choice conflicts or is not known"
        if self.bodies[-1].count('"cachePoint"') > (0 if self.model == LLAMA else 4):
            yield "The request did not allow prompt caching"
        if output := body.get("outputConfig", {}).get("textFormat"):
            schema = output["structure"]["jsonSchema"]["schema"]
            is_closed = schema.count('"object"') == schema.count('"additionalProperties": false')
            if self.model != BUDGETED or not is_closed or re.search('"(minimum|maximum|maxItems)"', schema):
                yield "The output schema is not supported"
