"""The API key for one model call."""

from collections.abc import Callable

from hal_engine.callbacks import call
from hal_engine.core.errors import HalError, ProviderError
from hal_engine.core.user import User
from hal_engine.diagnostics import log_failure

KEY_PER_REQUEST = "set on each request"
"""An SDK that is given this as its key looks for no other."""


async def key_for(source: str | Callable[..., object], user: User | None) -> str:
    """A function may refuse its user by raising HalError, whose message the client then sees."""
    if isinstance(source, str):
        return source
    try:
        key = await call(source, user)
    except HalError as error:
        raise ProviderError(error.code, error.message, retry_after=error.retry_after) from None
    except Exception as error:
        log_failure("The provider's credential function", error)
        raise ProviderError("SERVER_ERROR", "The model's API key could not be looked up.") from None
    if not (isinstance(key, str) and (key := key.strip()) and key.isascii() and key.isprintable()):
        raise ProviderError("FORBIDDEN", "There is no usable model API key for this user.")
    return key
