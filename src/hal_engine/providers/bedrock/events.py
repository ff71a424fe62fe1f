"""The payloads of a ConverseStream's frames, with only the fields that we read."""

from msgspec import Struct

from hal_engine.core.messages import Usage
from hal_engine.providers.wire.incoming import decoder


class _Shape(Struct, rename="camel", gc=False):
    pass


class ToolUse(_Shape):
    tool_use_id: str = ""
    name: str = ""
    input: str = ""


class Reasoning(_Shape):
    text: str = ""
    signature: str = ""
    redacted_content: bytes = b""


class Block(_Shape):
    text: str = ""
    tool_use: ToolUse | None = None
    reasoning_content: Reasoning | None = None


class Tokens(_Shape):
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_input_tokens: int | None = None
    cache_write_input_tokens: int | None = None

    def as_usage(self) -> Usage:
        read, written = self.cache_read_input_tokens or 0, self.cache_write_input_tokens or 0
        return Usage(self.input_tokens + read + written, self.output_tokens, read, written)


class Event(_Shape):
    content_block_index: int = 0
    start: Block | None = None
    delta: Block | None = None
    stop_reason: str = ""
    usage: Tokens | None = None


decode = decoder(Event)
