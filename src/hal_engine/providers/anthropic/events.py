"""The events of a streamed message, with only the fields that we read."""

from msgspec import Struct

from hal_engine.core.messages import Usage
from hal_engine.core.text import JsonObject
from hal_engine.providers.wire.incoming import decoder


class Content(Struct, gc=False):
    """The start of a block, or a delta of a block or of the message."""

    type: str = ""
    text: str = ""
    thinking: str = ""
    partial_json: str = ""
    signature: str | None = None
    data: str = ""
    id: str = ""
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
        """Counts are totals so far, and any may be left out. The input's leaves out all that is cached."""
        uncached = self.input_tokens
        if uncached is None:
            uncached = before.input_tokens - before.cached_tokens - before.cache_write_tokens
        read = self.cache_read_input_tokens or before.cached_tokens
        written = self.cache_creation_input_tokens or before.cache_write_tokens
        reasoning = (self.output_tokens_details or OutputDetails()).thinking_tokens or before.reasoning_tokens
        output = self.output_tokens or before.output_tokens
        return Usage(uncached + read + written, output, read, written, reasoning)


class Opening(Struct):
    usage: Tokens | None = None


class Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: Content | None = None
    content_block: Content | None = None
    message: Opening | None = None
    usage: Tokens | None = None
    error: JsonObject | str | None = None


decode = decoder(Event)
