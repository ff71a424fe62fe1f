"""Limits that depend on the user, as the plans of a product do."""

import asyncio
import math
from collections.abc import Awaitable, Callable

from pydantic import PositiveFloat, PositiveInt

from hal_engine.callbacks import call
from hal_engine.core.errors import ContractError, HalError
from hal_engine.core.user import User
from hal_engine.diagnostics import log_failure

LimitFunction = Callable[[User], float | Awaitable[float | None] | None]
"""Gives a user's limit. None means that they have no limit, and 0 that they may use nothing."""
CountLimit = PositiveInt | LimitFunction
RateLimit = PositiveFloat | LimitFunction

_FUNCTION_SECONDS = 5


async def limit_for(user: User, limit: float | LimitFunction | None, key: str) -> float | None:
    """The value of the setting `key` for this user. If its function fails, the user is refused."""
    if not callable(limit):
        return limit
    try:
        async with asyncio.timeout(_FUNCTION_SECONDS):
            given = await call(limit, user)
        if given is not None and (
            isinstance(given, bool) or not isinstance(given, int | float) or not given >= 0
        ):
            raise ContractError("It must return a number that is not negative, or None for no limit.")
    except Exception as error:
        log_failure(f"The function of {key}", error)
        raise HalError("SERVER_ERROR", "Your limits could not be checked.") from None
    return None if given == math.inf else given
