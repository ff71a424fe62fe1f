"""The events of a streamed chat completion, with only the fields that we read. Any may be null."""

from msgspec import Struct

from hal_engine.core.messages import Usage
from hal_engine.core.text import JsonObject
from hal_engine.providers.openai.usage import TokenDetails, usage_of
from hal_engine.providers.wire.incoming import decoder


class Function(Struct, frozen=True):
    name: str | None = None
    arguments: str | JsonObject | None = None


class CallFragment(Struct):
    index: int | None = None
    id: str | None = None
    function: Function | None = None
    extra_content: JsonObject | None = None


class Block(Struct):
    text: str | None = None
    thinking: "str | list[Block] | None" = None


class Delta(Struct, gc=False):
    content: str | list[Block] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[JsonObject] | None = None
    tool_calls: list[CallFragment] | None = None


class Choice(Struct, gc=False):
    index: int | None = None
    delta: Delta | None = None
    finish_reason: str | None = None


class Tokens(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None

    def as_usage(self) -> Usage:
        return usage_of(
            self.prompt_tokens,
            self.completion_tokens,
            self.prompt_tokens_details,
            self.completion_tokens_details,
        )


class Event(Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Tokens | None = None
    error: JsonObject | str | None = None


decode = decoder(Event)
