"""Reads the frames of one ConverseStream as chunks. The event types have only the fields that we read."""

import base64
from collections.abc import Mapping

from msgspec import Struct

from hal_engine.core.messages import Echo, FinishReason, Text, Thinking, Usage
from hal_engine.core.text import JsonObject
from hal_engine.providers.bedrock.frames import Frame
from hal_engine.providers.wire import failures
from hal_engine.providers.wire.calls import Calls
from hal_engine.providers.wire.incoming import Batch, decoder

_MAX_HIDDEN_BYTES = 32_000_000
_STATUS_OF_EXCEPTION = {"throttlingException": 429, "validationException": 400, "modelTimeoutException": 408}
_REASONS: Mapping[str, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "guardrail_intervened": "refusal",
    "content_filtered": "refusal",
    "refusal": "refusal",
}


class _Payload(Struct, rename="camel", gc=False):
    pass


class ToolUse(_Payload):
    tool_use_id: str = ""
    name: str = ""
    input: str = ""


class Reasoning(_Payload):
    text: str = ""
    signature: str = ""
    redacted_content: bytes = b""


class Block(_Payload):
    text: str = ""
    tool_use: ToolUse | None = None
    reasoning_content: Reasoning | None = None


class Tokens(_Payload):
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_input_tokens: int | None = None
    cache_write_input_tokens: int | None = None

    def as_usage(self) -> Usage:
        read, written = self.cache_read_input_tokens or 0, self.cache_write_input_tokens or 0
        return Usage(self.input_tokens + read + written, self.output_tokens, read, written)


class Event(_Payload):
    content_block_index: int = 0
    start: Block | None = None
    delta: Block | None = None
    stop_reason: str = ""
    usage: Tokens | None = None


decode = decoder(Event)


class ConverseReply:
    def __init__(self, vendor: str, prefix: str | None) -> None:
        self.batch = Batch()
        self.started = self.done = False
        self.reason: FinishReason | None = None
        self._vendor, self._prefix = vendor, prefix
        self._calls = Calls()
        self._is_guarded = self._has_output = False
        self._open_calls: set[int] = set()
        self._signature, self._redacted, self._hidden_bytes = "", b"", 0

    def read(self, frame: Frame) -> None:
        headers, payload = frame
        if headers[":message-type"] != "event":
            name = str(headers.get(":exception-type") or headers.get(":error-code"))
            status = _STATUS_OF_EXCEPTION.get(name, 500)
            raise failures.refused(status, {"type": name}, payload.decode(errors="replace"))
        self.started = self.batch.is_working = True
        event = decode(payload)
        if block := event.delta or event.start:
            self._read_block(block, event.content_block_index)
        elif headers[":event-type"] == "contentBlockStop":
            self._open_calls.discard(event.content_block_index)
            self._close_thinking()
        elif event.stop_reason in ("malformed_tool_use", "malformed_model_output"):
            raise failures.malformed(f"stopReason={event.stop_reason}")
        elif event.stop_reason:
            self.reason = _REASONS.get(event.stop_reason, "stop")
            self._is_guarded = event.stop_reason == "guardrail_intervened"
        elif event.usage:
            self._has_output = event.usage.output_tokens > 0
            self.batch.usage = event.usage.as_usage()

    def finish(self) -> None:
        if self._is_guarded and not self._has_output:  # The guardrail refused the input, and wrote the reply.
            self.batch.add(Text("", Echo(self._vendor, {"blocked": True})))
        self.batch.add(*self._calls.take(self._vendor, self.reason == "length"))

    def _read_block(self, block: Block, index: int) -> None:
        if use := block.tool_use:
            self._calls.add(index, use.tool_use_id, use.name, use.input)
            self._open_calls.add(index)
            return
        if self._calls and not self._open_calls:
            # Signed thinking must keep its place among the calls. The last ones wait for the stop
            # reason, which tells a call without arguments from one that was cut off.
            self.batch.add(*self._calls.take(self._vendor, cut_off=False))
        if block.text:
            self.batch.write(Text, block.text)
        elif block.reasoning_content:
            self._read_reasoning(block.reasoning_content)

    def _read_reasoning(self, reasoning: Reasoning) -> None:
        if reasoning.text:
            self.batch.write(Thinking, reasoning.text)
        self._signature += reasoning.signature
        self._redacted += reasoning.redacted_content
        self._hidden_bytes += len(reasoning.signature) + len(reasoning.redacted_content)
        if self._hidden_bytes > _MAX_HIDDEN_BYTES:
            raise failures.too_large(f"hidden reasoning of more than {_MAX_HIDDEN_BYTES} bytes")

    def _close_thinking(self) -> None:
        bound: JsonObject = {"prefix": self._prefix} if self._prefix else {}
        if self._signature:
            self.batch.add(Thinking("", Echo(self._vendor, {"signature": self._signature, **bound})))
        if self._redacted:
            redacted = base64.b64encode(self._redacted).decode()
            self.batch.add(Thinking("", Echo(self._vendor, {"redacted": redacted, **bound})))
        self._signature, self._redacted = "", b""
