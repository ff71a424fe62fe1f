"""Finds the API key for a model call."""

from collections.abc import Callable

from hal_engine.callbacks import call
from hal_engine.core.errors import HalError, ProviderError
from hal_engine.core.user import User
from hal_engine.diagnostics import log_failure

KEY_PER_REQUEST = "set on each request"
"""A placeholder key. An SDK that is given it does not search the environment for another."""


async def key_for(source: str | Callable[..., object], user: User | None) -> str:
    """The key itself, or the one that a function returns for this user.

    The function may refuse the user by raising HalError, whose message the client then sees.
    """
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
