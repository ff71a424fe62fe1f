"""The events of a streamed chat completion, with only the fields that we read. Any may be null."""

import json

import msgspec
from msgspec import Struct

from hal_engine.core.messages import Usage
from hal_engine.core.text import JsonObject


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


class TokenDetails(Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class Tokens(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None

    def as_usage(self) -> Usage:
        prompt = self.prompt_tokens_details or TokenDetails()
        completion = self.completion_tokens_details or TokenDetails()
        return Usage(
            self.prompt_tokens or 0,
            self.completion_tokens or 0,
            prompt.cached_tokens or 0,
            prompt.cache_write_tokens or 0,
            completion.reasoning_tokens or 0,
        )


class Event(Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Tokens | None = None
    error: JsonObject | str | None = None


_decode = msgspec.json.Decoder(Event).decode


def decode(data: bytes) -> Event:
    """Raises ValueError or RecursionError."""
    try:
        return _decode(data)
    except ValueError:
        # msgspec refuses half a surrogate pair, which a server sends when a token ends inside an emoji.
        return msgspec.convert(json.loads(data.decode(errors="replace")), Event)
