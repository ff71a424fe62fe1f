"""The events of the Responses API, with only the fields that we read. Any may be null."""

from msgspec import Struct

from hal_engine.core.messages import Usage
from hal_engine.core.text import JsonObject
from hal_engine.providers.openai.usage import TokenDetails, usage_of
from hal_engine.providers.wire.incoming import decoder


class Item(Struct):
    type: str | None = None
    id: str | None = None
    status: str | None = None
    phase: str | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | JsonObject | None = None


class Tokens(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None

    def as_usage(self) -> Usage:
        return usage_of(
            self.input_tokens, self.output_tokens, self.input_tokens_details, self.output_tokens_details
        )


class Response(Struct):
    usage: Tokens | None = None
    error: JsonObject | str | None = None
    incomplete_details: JsonObject | None = None


class Event(Struct, gc=False):
    type: str | None = None
    delta: str | JsonObject | None = None
    summary_index: int | None = None
    item: Item | None = None
    response: Response | None = None
    error: JsonObject | str | None = None
    code: str | int | None = None
    message: str | None = None
    param: str | None = None


decode = decoder(Event)
