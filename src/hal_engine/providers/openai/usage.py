"""Token counts, as both APIs report them."""

import msgspec

from hal_engine.core.messages import Usage


class TokenDetails(msgspec.Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


def usage_of(
    read: int | None, written: int | None, of_read: TokenDetails | None, of_written: TokenDetails | None
) -> Usage:
    of_read, of_written = of_read or TokenDetails(), of_written or TokenDetails()
    return Usage(
        read or 0,
        written or 0,
        of_read.cached_tokens or 0,
        of_read.cache_write_tokens or 0,
        of_written.reasoning_tokens or 0,
    )
