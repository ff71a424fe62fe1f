"""Turns a vendor's failures into ProviderErrors with messages of our own.

A vendor's text may quote a key or a user's message, so no client sees it.
"""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime

from hal_engine.core.errors import ErrorCode, ProviderError, cut_short
from hal_engine.core.text import JsonObject

_MAX_RETRY_AFTER_SECONDS = 24 * 3600
_TOO_SLOW = "The model provider took too long."
_LABEL = re.compile(r"[A-Za-z_.]{1,64}|\d{1,6}")
_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|(prompt|input) is too long|input token count", re.IGNORECASE
)
_STATUS_OF_LABEL = {
    "invalid_request_error": 400,
    "billing_error": 402,
    "rate_limit_exceeded": 429,
    "rate_limit_error": 429,
    "timeout_error": 504,
}


def refused(
    status: int, labels: Mapping[str, object], vendor_message: str = "", retry_after: float | None = None
) -> ProviderError:
    """The error for an HTTP status. `labels` are the vendor's names for it, such as its type and code."""
    named = " ".join(
        f"{key}={value}" for key, value in labels.items() if value and _LABEL.fullmatch(str(value))
    )
    code: ErrorCode = "UPSTREAM_ERROR"
    if "insufficient_quota" in named or status == 402:
        message = "The account with the model provider is out of credit. Check its billing."
    elif status == 429:
        code, message = "RATE_LIMITED", "The model provider is limiting requests. Try again shortly."
    elif status in (401, 403):
        message = "The model provider refused the credentials. Check provider.api_key."
    elif status == 404:
        message = (
            "The model provider has no such model or address. Check provider.model and provider.base_url."
        )
    elif status == 413 or _OVERFLOW.search(f"{named} {vendor_message}"):
        message = (
            "The conversation does not fit the model's context window. "
            "Check provider.context_window, or send a shorter message."
        )
    elif status in (408, 504):
        code, message = "TIMEOUT", _TOO_SLOW
    elif status >= 500:
        code, message = (
            "SERVICE_UNAVAILABLE",
            "The model provider failed or is overloaded. Try again shortly.",
        )
    else:
        message = (
            "The model provider refused the request. Check that the model supports the provider settings."
        )
    return ProviderError(
        code,
        message,
        retry_after=retry_after,
        retryable=code != "UPSTREAM_ERROR",
        detail=f"status={status} {named}".rstrip(),
        vendor_text=vendor_message,
    )


def vendor_error(error: object, status: int | None = None) -> ProviderError:
    """The error for a vendor's error object.

    In mid-stream there is no status, so its code or type gives one.
    """
    fields: JsonObject = error if isinstance(error, dict) else {"message": error}
    if isinstance(fields.get("error"), dict):
        fields = fields["error"]
    labels = {name: fields.get(name) for name in ("type", "code", "param")}
    if status is None:
        code, kind = str(labels["code"]), str(labels["type"])
        named = _STATUS_OF_LABEL.get(code) or _STATUS_OF_LABEL.get(kind, 500)
        status = int(code) if len(code) == 3 and code.isdecimal() else named
    return refused(status, labels, str(fields.get("message") or ""))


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
        return ProviderError("TIMEOUT", _TOO_SLOW, retryable=True, detail=detail)
    if replying:
        return cut_short(detail)
    message = "The model provider could not be reached. Check provider.base_url, and that its server is up."
    return ProviderError("SERVICE_UNAVAILABLE", message, retryable=True, detail=detail)


def unreadable(detail: str) -> ProviderError:
    message = "The model provider's reply is not in the expected format. Check provider.base_url."
    return ProviderError("UPSTREAM_ERROR", message, detail=detail)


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
