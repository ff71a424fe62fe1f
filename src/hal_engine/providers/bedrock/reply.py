"""Reads the frames of one ConverseStream as chunks."""

import base64
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Mapping

import aiohttp
from botocore.eventstream import ParserError

from hal_engine.core.errors import ProviderError, cut_short
from hal_engine.core.messages import Echo, FinishReason, Text, Thinking
from hal_engine.core.provider import Chunk, Finish
from hal_engine.core.text import JsonObject
from hal_engine.providers import failures
from hal_engine.providers.bedrock.events import Block, Reasoning, decode
from hal_engine.providers.bedrock.frames import FrameDecoder
from hal_engine.providers.openai.chat_calls import Calls
from hal_engine.providers.openai.chat_events import CallFragment, Function
from hal_engine.providers.stream import Pace

_MAX_SEAL_BYTES = 32_000_000
_STATUS_OF_EXCEPTION = {"throttlingException": 429, "validationException": 400, "modelTimeoutException": 408}
_REASONS: Mapping[str, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "guardrail_intervened": "refusal",
    "content_filtered": "refusal",
    "refusal": "refusal",
}


class ConverseReply:
    def __init__(self, vendor: str, prefix: str | None) -> None:
        self._vendor, self._prefix = vendor, prefix
        self._frames = FrameDecoder()
        self._started = False
        self._reason: FinishReason | None = None
        self._calls = Calls()
        self._open_calls: set[int] = set()
        self._has_calls = False
        self._chunks: list[Chunk] = []
        self._texts: list[str] = []
        self._kind: type[Text | Thinking] = Text
        self._signature, self._redacted, self._seal_bytes = "", b"", 0

    async def chunks(self, reads: AsyncIterator[bytes], pace: Pace) -> AsyncGenerator[Chunk]:
        """Deltas that arrive together become one chunk. The text before a failure is kept."""
        try:
            async for received in reads:
                failure = self._read(received)
                self._end_run()
                chunks, self._chunks = self._chunks, []
                # Without any, the model is writing a call or reasoning unseen.
                for chunk in chunks or [Text("")]:
                    yield chunk
                if failure:
                    raise failure
                if not self._reason:
                    await pace.after(received, chunks)
        except aiohttp.ClientError as error:
            if not self._reason:
                raise failures.connection_lost(error, replying=True) from None
        if not self._reason:
            raise cut_short("no terminal event") if self._started else failures.unreadable("no events")
        for call in self._calls.finish(self._vendor, self._reason == "length"):
            yield call
        yield Finish(self._reason)

    def _read(self, received: bytes) -> ProviderError | None:
        try:
            for headers, payload in self._frames.feed(received):
                self._read_frame(headers, payload)
        except ProviderError as error:
            return error
        except (ParserError, struct.error, ValueError, KeyError, RecursionError) as error:
            return failures.unreadable(type(error).__name__)
        return None

    def _read_frame(self, headers: JsonObject, payload: bytes) -> None:
        if headers[":message-type"] != "event":
            name = str(headers.get(":exception-type") or headers.get(":error-code"))
            status = _STATUS_OF_EXCEPTION.get(name, 500)
            raise failures.refused(status, {"type": name}, payload.decode(errors="replace"))
        self._started = True
        event = decode(payload)
        if block := event.delta or event.start:
            self._read_block(block, event.content_block_index)
        elif headers[":event-type"] == "contentBlockStop":
            self._open_calls.discard(event.content_block_index)
            self._close_thinking()
        elif event.stop_reason in ("malformed_tool_use", "malformed_model_output"):
            raise cut_short(f"stopReason={event.stop_reason}")
        elif event.stop_reason:
            self._reason = _REASONS.get(event.stop_reason, "stop")
        elif event.usage:
            self._emit(event.usage.as_usage())

    def _read_block(self, block: Block, index: int) -> None:
        if use := block.tool_use:
            self._calls.add(CallFragment(index, use.tool_use_id, Function(use.name, use.input)))
            self._open_calls.add(index)
            self._has_calls = True
            return
        if self._has_calls and not self._open_calls:
            # Signed thinking must keep its place among the calls. The last ones wait for the stop
            # reason, which tells a call without arguments from one that was cut off.
            self._emit(*self._calls.finish(self._vendor, cut_off=False))
            self._calls, self._has_calls = Calls(), False
        if block.text:
            self._add(Text, block.text)
        elif block.reasoning_content:
            self._read_reasoning(block.reasoning_content)

    def _read_reasoning(self, reasoning: Reasoning) -> None:
        if reasoning.text:
            self._add(Thinking, reasoning.text)
        self._signature += reasoning.signature
        self._redacted += reasoning.redacted_content
        self._seal_bytes += len(reasoning.signature) + len(reasoning.redacted_content)
        if self._seal_bytes > _MAX_SEAL_BYTES:
            raise failures.too_large(f"hidden reasoning of more than {_MAX_SEAL_BYTES} bytes")

    def _close_thinking(self) -> None:
        bound: JsonObject = {"prefix": self._prefix} if self._prefix else {}
        if self._signature:
            self._emit(Thinking("", Echo(self._vendor, {"signature": self._signature, **bound})))
        if self._redacted:
            redacted = base64.b64encode(self._redacted).decode()
            self._emit(Thinking("", Echo(self._vendor, {"redacted": redacted, **bound})))
        self._signature, self._redacted = "", b""

    def _add(self, kind: type[Text | Thinking], text: str) -> None:
        if kind is not self._kind:
            self._end_run()
            self._kind = kind
        self._texts.append(text)

    def _emit(self, *chunks: Chunk) -> None:
        self._end_run()
        self._chunks += chunks

    def _end_run(self) -> None:
        if self._texts:
            self._chunks.append(self._kind("".join(self._texts)))
            self._texts.clear()
