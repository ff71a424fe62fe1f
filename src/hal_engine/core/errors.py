"""The errors that reach users. Their text is always safe to show: it never quotes another exception."""

from typing import Literal

ErrorCode = Literal[
    "INVALID_FORMAT",
    "INVALID_MESSAGE",
    "UNAUTHORIZED",
    "FORBIDDEN",
    "NOT_FOUND",
    "TOO_LARGE",
    "TOO_MANY_REQUESTS",
    "BUSY",
    "BUDGET_EXCEEDED",
    "RATE_LIMITED",
    "SERVICE_UNAVAILABLE",
    "TIMEOUT",
    "UPSTREAM_ERROR",
    "SERVER_ERROR",
]


class HalError(Exception):
    """A refusal or failure, with the code that the wire protocol gives it."""

    def __init__(self, code: ErrorCode, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.code: ErrorCode = code
        self.message = message
        self.retry_after = retry_after
        """Seconds after which trying again makes sense, if known."""


class ProviderError(HalError):
    """A model call failed. `message` goes to clients; `detail` goes only to the server's log."""

    def __init__(
        self,
        code: ErrorCode,
        message: str,
        *,
        retry_after: float | None = None,
        retryable: bool = False,
        detail: str = "",
        vendor_text: str = "",
    ) -> None:
        super().__init__(code, message, retry_after=retry_after)
        self.retryable = retryable
        self.detail = detail
        self.vendor_text = vendor_text
        """The vendor's own words. They may quote a key or a message, so only `log_error_text` logs them."""


class Filtered(ProviderError):
    """The vendor's content filter refused the request. What was new in it is not sent again."""


class Malformed(ProviderError):
    """The vendor could not read what its own model wrote. Asking again usually works."""


def cut_short(detail: str = "") -> ProviderError:
    message = "The model's reply ended before it was complete."
    return ProviderError("UPSTREAM_ERROR", message, retryable=True, detail=detail)


class OutcomeUnknown(HalError):
    """The store failed during a write, which may or may not have been kept.

    A tool raises it when it cannot tell whether its own work took effect.
    """

    def __init__(self) -> None:
        super().__init__(
            "SERVICE_UNAVAILABLE",
            "The session store did not confirm the write. It is safe to send it again with the same id.",
        )


class ChatLost(HalError):
    """The store still lists a session, but its records are missing or cannot be read."""

    def __init__(self) -> None:
        super().__init__("NOT_FOUND", "This chat is lost: its stored records are missing or damaged.")


class StoreFull(HalError):
    """The store has no room, and kept nothing of the write. Deleting logs still works.

    `cause` says what is full and what to do about it. It goes only to the server's log.
    """

    def __init__(self, cause: str) -> None:
        super().__init__("SERVICE_UNAVAILABLE", "The session store is full.", retry_after=30)
        self.cause = cause


class ContractError(ValueError):
    """The user's code gave the engine something unusable. The text quotes no value, so it is safe to log."""


class ConfigError(ValueError):
    """A setting or a tool's declaration is wrong. Raised at start-up, with the cause and the remedy."""
