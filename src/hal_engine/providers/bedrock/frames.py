"""Splits AWS's binary event stream into frames. botocore's own buffer is slower, as it parses every header
anew.
"""

import struct
from collections.abc import Iterator
from functools import lru_cache
from zlib import crc32

from botocore.eventstream import EventStreamHeaderParser, ParserError

from hal_engine.core.text import JsonObject
from hal_engine.providers.wire.sse import MAX_EVENT_BYTES

_PRELUDE = struct.Struct(">III")
"""The frame's length, its headers' length, and the checksum of both."""
_CHECKSUM_BYTES = 4

Frame = tuple[JsonObject, bytes]
"""A frame's headers and its payload."""


class FrameDecoder:
    def __init__(self) -> None:
        self._pending = bytearray()
        # Nearly every frame repeats the headers of the one before it.
        self._headers = lru_cache(maxsize=8)(_parse_headers)

    def feed(self, received: bytes) -> Iterator[Frame]:
        """Yield the frames that these bytes complete. Raises ValueError for a damaged frame."""
        pending = self._pending
        pending += received
        while len(pending) >= _PRELUDE.size:
            length, header_length, checksum = _PRELUDE.unpack_from(pending)
            payload_at = _PRELUDE.size + header_length
            if (
                crc32(pending[:8]) != checksum
                or not payload_at + _CHECKSUM_BYTES <= length <= MAX_EVENT_BYTES
            ):
                raise ValueError("not a frame")
            if len(pending) < length:
                return
            frame = bytes(pending[: length - _CHECKSUM_BYTES])
            if crc32(frame) != int.from_bytes(pending[len(frame) : length]):
                raise ValueError("a damaged frame")
            del pending[:length]
            yield self._headers(frame[_PRELUDE.size : payload_at]), frame[payload_at:]


def _parse_headers(encoded: bytes) -> JsonObject:
    try:
        return EventStreamHeaderParser().parse(encoded)
    except (ParserError, struct.error, KeyError):
        raise ValueError("damaged headers") from None
