"""Decodes attachments as other protocols carry them. The server never follows a link."""

from base64 import b64decode

from hal_engine.core.errors import HalError


def from_data_url(url: str) -> bytes:
    head, marker, data = url.partition(";base64,")
    if not (head.startswith("data:") and marker):
        raise not_inline()
    return from_base64(data)


def from_base64(data: str) -> bytes:
    try:
        return b64decode(data, validate=True)
    except ValueError:
        raise HalError("INVALID_MESSAGE", "An attachment is not valid base64.") from None


def not_inline() -> HalError:
    """Return the error for an attachment that is given as a link."""
    return HalError("INVALID_MESSAGE", "An attachment must hold its bytes in base64. Links are not fetched.")
