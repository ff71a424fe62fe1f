"""Reads the events of one message as chunks."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby

from hal_engine.core.errors import ProviderError, cut_short
from hal_engine.core.messages import Echo, FinishReason, Text, Thinking, ToolCall, Usage
from hal_engine.core.provider import Chunk, Finish
from hal_engine.core.reply import MAX_REPLY_CHARS, MAX_REPLY_PARTS
from hal_engine.providers import failures
from hal_engine.providers.anthropic.events import Content, Event, decode
from hal_engine.providers.anthropic.prefix import Prefix
from hal_engine.providers.anthropic.request import blocks_of
from hal_engine.providers.sdk import vendor_error

_REASONS: Mapping[str, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "refusal",
}


@dataclass(slots=True)
class _Block:
    start: Content
    pieces: list[str] = field(default_factory=list)
    signature: str = ""
    has_stopped: bool = False


class MessageReply:
    def __init__(self, vendor: str, prefix: Prefix) -> None:
        self.done = False
        self.failure: ProviderError | None = None
        self._vendor, self._prefix = vendor, prefix
        self._started = False
        self._reason: FinishReason | None = None
        self._usage = Usage()
        self._blocks: dict[int, _Block] = {}
        self._chunks: list[Chunk] = []
        self._deltas: list[tuple[type[Text | Thinking], str]] = []
        self._chars = 0

    @property
    def complete(self) -> bool:
        return self._reason is not None

    def read(self, events: list[bytes]) -> list[Chunk]:
        usage, chars = self._usage, self._chars
        try:
            for data in events:
                if not self.done:
                    self._read(decode(data))
        except ProviderError as error:
            self.failure = error
        except (ValueError, KeyError, RecursionError) as error:
            self.failure = failures.unreadable(type(error).__name__)
        self._join_deltas()
        chunks, self._chunks = self._chunks, []
        if self._chars > chars and not chunks:
            chunks.append(Text(""))
        if self._usage is not usage:
            chunks.append(self._usage)
        return chunks

    def finish(self) -> list[Chunk]:
        if self._reason is None:
            raise (cut_short("no terminal event") if self._started else failures.unreadable("no events"))
        self._close_blocks()
        return [*self._chunks, Finish(self._reason)]

    def _read(self, event: Event) -> None:
        if event.type == "content_block_delta" and event.delta:
            self._extend(self._blocks[event.index], event.delta)
        elif event.type == "content_block_start" and event.content_block:
            self._start(event.index, event.content_block)
        elif event.type == "content_block_stop" and event.index in self._blocks:
            self._blocks[event.index].has_stopped = True
        elif event.type == "message_start":
            self._started = True
        elif event.type == "message_delta" and event.delta and event.delta.stop_reason:
            self._reason = _REASONS.get(event.delta.stop_reason, "stop")
        elif event.type == "message_stop":
            self.done = True
        elif event.error:
            raise vendor_error(event.error)
        if tokens := event.message.usage if event.message else event.usage:
            self._usage = tokens.update(self._usage)

    def _start(self, index: int, start: Content) -> None:
        # Only what follows a block tells whether the length limit cut it off.
        if all(block.has_stopped for block in self._blocks.values()):
            self._close_blocks()
        if len(self._blocks) >= MAX_REPLY_PARTS:
            raise failures.too_large(f"more than {MAX_REPLY_PARTS} blocks at once")
        block = self._blocks[index] = _Block(start)
        self._chars += len(start.type)
        self._extend(block, start)

    def _extend(self, block: _Block, delta: Content) -> None:
        if piece := delta.text or delta.thinking or delta.partial_json:
            block.pieces.append(piece)
            self._chars += len(piece)
            if not delta.partial_json:
                self._deltas.append((Text if delta.text else Thinking, piece))
        if delta.signature:
            self._chars += len(delta.signature)
            block.signature += delta.signature
        if self._chars > MAX_REPLY_CHARS:
            raise failures.too_large(f"a reply of more than {MAX_REPLY_CHARS} characters")

    def _join_deltas(self) -> None:
        for kind, run in groupby(self._deltas, lambda delta: delta[0]):
            self._chunks.append(kind("".join([text for _, text in run])))
        self._deltas.clear()

    def _close_blocks(self) -> None:
        self._join_deltas()
        blocks, self._blocks = list(self._blocks.values()), {}
        for block in blocks:
            start, text = block.start, "".join(block.pieces)
            if start.type == "tool_use":
                call = _call(start, text, cut_off=self._reason == "length" and block is blocks[-1])
                self._chunks.append(call)
                written = blocks_of(call, self._vendor)
            elif block.signature or start.data:
                proof = {"redacted": start.data} if start.data else {"signature": block.signature}
                echo = Echo(self._vendor, proof | {"prefix": self._prefix.digest})
                self._chunks.append(Thinking("", echo))
                written = blocks_of(Thinking(text, echo), self._vendor)
            else:
                # Also a block that we never send back, for the thinking after it cannot go back either.
                written = [{"type": start.type, "text": text}]
            self._prefix.add("assistant", written)


def _call(start: Content, arguments: str, cut_off: bool) -> ToolCall:
    if cut_off and not arguments:
        return ToolCall(start.name, {}, start.id, "the reply reached its length limit before them")
    return ToolCall.parse(start.name, arguments or json.dumps(start.input or {}), start.id)
