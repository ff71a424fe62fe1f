"""Decodes attachments as other protocols carry them."""

from base64 import b64decode

from hal_engine.core.attachments import Link
from hal_engine.core.errors import HalError


def from_url(url: str) -> bytes | Link:
    """Return the bytes of a data URL, or a link for any other address."""
    head, marker, data = url.partition(";base64,")
    return from_base64(data) if head.startswith("data:") and marker else Link(url=url)


def from_base64(data: str) -> bytes:
    try:
        return b64decode(data, validate=True)
    except ValueError:
        raise HalError("INVALID_MESSAGE", "An attachment is not valid base64.") from None
