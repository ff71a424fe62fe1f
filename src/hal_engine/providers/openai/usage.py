"""Token counts, as both APIs report them."""

import msgspec

from hal_engine.core.messages import Usage


class TokenDetails(msgspec.Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


def usage_of(
    input_tokens: int | None,
    output_tokens: int | None,
    input_details: TokenDetails | None,
    output_details: TokenDetails | None,
) -> Usage:
    input_details, output_details = input_details or TokenDetails(), output_details or TokenDetails()
    return Usage(
        input_tokens or 0,
        output_tokens or 0,
        input_details.cached_tokens or 0,
        input_details.cache_write_tokens or 0,
        output_details.reasoning_tokens or 0,
    )
