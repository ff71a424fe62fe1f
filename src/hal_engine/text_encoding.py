"""Finds the encoding of a text file, for documents, attachments and config files alike."""

import codecs
import re
from contextlib import suppress

# Rarer encodings are left out, because a short text in a common one is easily mistaken for them.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949)),
    *("gb18030", "big5hkscs", "euc-jp", "koi8-r", "koi8-u", "cp866", "iso8859-2"),
)
_SAMPLE_BYTES = 50_000
_NOT_ASCII = re.compile(rb"[\0\x80-\xff]")


def encoding_of(data: bytes, declared: str | None = None) -> str | None:
    """UTF-8, or `declared`, or else the encoding that chardet finds. None means that the data is no text."""
    if b"\0" not in data and not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        valid = data.decode(errors="ignore")
        stray_bytes = len(data) - len(valid.encode())
        if 2 * stray_bytes <= len(valid) - len(valid.encode("ascii", "ignore")):
            return "utf-8"  # A few stray bytes must not spoil the rest.
        with suppress(LookupError, ValueError):
            if declared and data.decode(declared):
                return declared
    import chardet

    # The sample starts near the first byte that tells encodings apart, which may come late in a long table.
    first = _NOT_ASCII.search(data)
    start = max((first.start() if first else 0) - 1_000, 0)
    sample = data[start : start + _SAMPLE_BYTES]
    return chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
