"""Turns a vendor's failures into ProviderErrors with messages of our own.

A vendor's text may quote a key or a user's message, so no client sees it.
"""

import re
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime

from hal_engine.core.errors import Malformed, ProviderError, cut_short
from hal_engine.core.text import JsonObject
from hal_engine.providers.wire.remedies import MALFORMED, TOO_SLOW, UNTRUSTED, remedy_for

_MAX_RETRY_AFTER_SECONDS = 24 * 3600
_MAX_SEARCHED_CHARS = 4096
_LABEL = re.compile(r"[A-Za-z_.]{1,64}|\d{1,6}")
_STATUS_OF_LABEL = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_exceeded": 429,
    "rate_limit_error": 429,
    "timeout_error": 504,
}


def refused(
    status: int,
    labels: Mapping[str, object],
    vendor_message: str = "",
    retry_after: float | None = None,
    *,
    credentials: str = "provider.api_key",
    address: str = "provider.base_url",
) -> ProviderError:
    """The error for an HTTP status. `labels` are the vendor's names for it, such as its type and code.

    `credentials` and `address` are what to check at this vendor, if it refuses the caller or lacks the model.
    """
    named = " ".join(
        f"{key}={value}" for key, value in labels.items() if value and _LABEL.fullmatch(str(value))
    )
    remedy = remedy_for(status, f"{named} {vendor_message[:_MAX_SEARCHED_CHARS]}")
    return remedy.error(
        remedy.code,
        remedy.message.format(credentials=credentials, address=address),
        retry_after=retry_after,
        retryable=remedy.code != "UPSTREAM_ERROR" or remedy.error is Malformed,
        detail=f"status={status} {named}".rstrip(),
        vendor_text=vendor_message,
    )


def vendor_error(error: object, status: int | None = None) -> ProviderError:
    """The error for a vendor's error object.

    In mid-stream there is no status, so its code or type gives one.
    """
    if isinstance(error, list) and error:  # Gemini's OpenAI endpoint puts the object in a list.
        error = error[0]
    fields: JsonObject = error if isinstance(error, dict) else {"message": error}
    if isinstance(fields.get("error"), dict):
        fields = fields["error"]
    labels = {name: fields.get(name) for name in ("type", "code", "param")}
    if status is None:
        code, kind = str(labels["code"]), str(labels["type"])
        named = _STATUS_OF_LABEL.get(code) or _STATUS_OF_LABEL.get(kind, 500)
        status = int(code) if len(code) == 3 and code.isdecimal() else named
    texts = [fields.get(name) for name in ("message", "error", "detail")]
    if isinstance(metadata := fields.get("metadata"), dict):
        texts.append(metadata.get("raw"))  # OpenRouter passes on the words of the vendor behind it here.
    return refused(status, labels, " ".join(str(text) for text in texts if text))


@contextmanager
def using_retry_headers(headers: Mapping[str, str]) -> Iterator[None]:
    """Apply a response's retry headers to any ProviderError in the block, even one in mid-stream."""
    try:
        yield
    except ProviderError as error:
        if error.retry_after is None:
            error.retry_after = retry_after(headers)
        if headers.get("x-should-retry") == "false":
            error.retryable = False
        raise


def first_cause(error: BaseException) -> BaseException:
    """The original cause of an error. The openai SDK reports even a refused connection as a timeout."""
    while error.__cause__ and not isinstance(error, TimeoutError):
        error = error.__cause__
    return error


def connection_lost(error: BaseException, *, replying: bool) -> ProviderError:
    error = first_cause(error)
    detail = type(error).__name__
    if isinstance(error, TimeoutError):
        return ProviderError("TIMEOUT", TOO_SLOW, retryable=True, detail=detail)
    if isinstance(error, ssl.SSLCertVerificationError):
        return ProviderError("SERVICE_UNAVAILABLE", UNTRUSTED, detail=detail, vendor_text=str(error))
    if replying:
        return cut_short(detail)
    message = "The model provider could not be reached. Check provider.base_url, and that its server is up."
    return ProviderError("SERVICE_UNAVAILABLE", message, retryable=True, detail=detail)


def unreadable(detail: str) -> ProviderError:
    message = "The model provider's reply is not in the expected format. Check provider.base_url."
    return ProviderError("UPSTREAM_ERROR", message, detail=detail)


def malformed(detail: str) -> ProviderError:
    return Malformed("UPSTREAM_ERROR", MALFORMED, retryable=True, detail=detail)


def too_large(what: str) -> ProviderError:
    return ProviderError("UPSTREAM_ERROR", f"The model sent {what}.")


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a response asks us to wait."""
    seconds = None
    with suppress(ValueError, OverflowError):
        if milliseconds := headers.get("retry-after-ms"):
            seconds = float(milliseconds) / 1000
        elif (value := headers.get("retry-after", "")).endswith("GMT"):
            seconds = max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
        else:
            seconds = float(value)
    return min(seconds, _MAX_RETRY_AFTER_SECONDS) if seconds is not None and seconds >= 0 else None
