"""Reads the events of one streamed message as chunks. The event types have only the fields that we read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from hal_engine.core.messages import Echo, FinishReason, Text, Thinking, ToolCall, Usage
from hal_engine.core.reply import MAX_REPLY_CHARS, MAX_REPLY_PARTS
from hal_engine.core.text import JsonObject, clean_json, fix_surrogates
from hal_engine.providers.anthropic.request import blocks_of
from hal_engine.providers.wire import failures
from hal_engine.providers.wire.calls import CUT_OFF, as_text
from hal_engine.providers.wire.claude import PrefixDigest
from hal_engine.providers.wire.incoming import Batch, decoder

_REASONS: Mapping[str, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "refusal",
}


class Content(Struct, gc=False):
    """The start of a block, or a delta of a block or of the message."""

    type: str = ""
    text: str = ""
    thinking: str = ""
    partial_json: str = ""
    signature: str | None = None
    data: str = ""
    id: str | int = ""
    name: str = ""
    input: JsonObject | None = None
    stop_reason: str | None = None


class OutputDetails(Struct):
    thinking_tokens: int | None = None


class Tokens(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: OutputDetails | None = None

    def update(self, before: Usage) -> Usage:
        """Apply these counts to the usage so far.

        Each count is a running total, and may be missing. Anthropic's input count leaves out cached tokens.
        """
        uncached = self.input_tokens
        if uncached is None:
            uncached = before.input_tokens - before.cached_tokens - before.cache_write_tokens
        read = self.cache_read_input_tokens or before.cached_tokens
        written = self.cache_creation_input_tokens or before.cache_write_tokens
        reasoning = (self.output_tokens_details or OutputDetails()).thinking_tokens or before.reasoning_tokens
        output = self.output_tokens or before.output_tokens
        return Usage(uncached + read + written, output, read, written, reasoning)


class MessageStart(Struct):
    usage: Tokens | None = None


class Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: Content | None = None
    content_block: Content | None = None
    message: MessageStart | None = None
    usage: Tokens | None = None
    error: JsonObject | str | None = None


decode = decoder(Event)


@dataclass(slots=True)
class _Block:
    start: Content
    initial_arguments: str
    """A call's arguments, if they came whole with the block's start."""
    pieces: list[str] = field(default_factory=list)
    signature: str = ""
    has_stopped: bool = False


class MessageReply:
    def __init__(self, vendor: str, prefix: PrefixDigest) -> None:
        self.batch = Batch()
        self.started = self.done = False
        self.reason: FinishReason | None = None
        self._vendor, self._prefix = vendor, prefix
        self._usage = Usage()
        self._blocks: dict[int, _Block] = {}
        self._chars = 0

    def read(self, data: bytes) -> None:
        event = decode(data)
        if tokens := event.message.usage if event.message else event.usage:
            self.batch.usage = self._usage = tokens.update(self._usage)
        if event.type == "content_block_delta" and event.delta:
            self._extend(self._blocks[event.index], event.delta)
        elif event.type == "content_block_start" and event.content_block:
            self._start(event.index, event.content_block)
        elif event.type == "content_block_stop" and event.index in self._blocks:
            self._blocks[event.index].has_stopped = True
        elif event.type == "message_start":
            self.started = True
        elif event.type == "message_delta" and event.delta and event.delta.stop_reason:
            if event.delta.stop_reason == "schema_enforcement_failed":
                raise failures.malformed(f"stop_reason={event.delta.stop_reason}")
            self.reason = _REASONS.get(event.delta.stop_reason, "stop")
        elif event.type == "ping":
            # Pings are all that shows of a model that thinks unseen. Outside a block they prove no work.
            self.batch.is_working |= not all(block.has_stopped for block in self._blocks.values())
        elif event.type == "message_stop":
            self.done = True
        elif event.error:
            raise failures.vendor_error(event.error)

    def finish(self) -> None:
        self._close_blocks()

    def _start(self, index: int, start: Content) -> None:
        # Only what follows a block tells whether the length limit cut it off.
        if all(block.has_stopped for block in self._blocks.values()):
            self._close_blocks()
        if len(self._blocks) >= MAX_REPLY_PARTS:
            raise failures.too_large(f"more than {MAX_REPLY_PARTS} blocks at once")
        block = self._blocks[index] = _Block(start, as_text(start.input))
        self._chars += len(start.type)
        self._extend(block, start)

    def _extend(self, block: _Block, delta: Content) -> None:
        self.batch.is_working = True
        if piece := delta.text or delta.thinking or delta.partial_json:
            block.pieces.append(piece)
            self._chars += len(piece)
            if not delta.partial_json:
                self.batch.write(Text if delta.text else Thinking, piece)
        if delta.signature:
            self._chars += len(delta.signature)
            block.signature += delta.signature
        if self._chars > MAX_REPLY_CHARS:
            raise failures.too_large(f"a reply of more than {MAX_REPLY_CHARS} characters")

    def _close_blocks(self) -> None:
        blocks, self._blocks = list(self._blocks.values()), {}
        for block in blocks:
            start, text = block.start, fix_surrogates("".join(block.pieces))
            if start.type == "tool_use":
                call = _call(block, text, cut_off=self.reason == "length" and block is blocks[-1])
                self.batch.add(call)
                written = blocks_of(call, self._vendor)
            elif block.signature or start.data:
                signed = {"redacted": start.data} if start.data else {"signature": block.signature}
                echo = Echo(self._vendor, clean_json(signed) | {"prefix": self._prefix.digest})
                self.batch.add(Thinking("", echo))
                written = blocks_of(Thinking(text, echo), self._vendor)
            else:
                # A block that we never send back counts too, since the thinking after it cannot go back
                # either.
                written = [{"type": fix_surrogates(start.type), "text": text}]
            self._prefix.add("assistant", written)


def _call(block: _Block, arguments: str, cut_off: bool) -> ToolCall:
    name, id = fix_surrogates(block.start.name), fix_surrogates(str(block.start.id))
    if cut_off and not arguments:
        return ToolCall(name, {}, id, CUT_OFF)
    return ToolCall.parse(name, arguments or block.initial_arguments, id)
