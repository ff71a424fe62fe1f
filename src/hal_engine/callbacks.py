"""Calls the user's functions without letting them block the event loop."""

import asyncio
import inspect
import logging
import traceback
from collections.abc import Awaitable, Callable
from typing import TypeVar, cast

import anyio.to_thread

from hal_engine.core.errors import ContractError
from hal_engine.core.hooks import Callback

E = TypeVar("E")
R = TypeVar("R")

logger = logging.getLogger("hal_engine")


async def call(function: Callable[..., R | Awaitable[R]], *arguments: object) -> R:
    """Await an async function, or run a plain one in a thread, which cancellation leaves to finish."""
    try:
        if inspect.iscoroutinefunction(function):
            return cast(R, await function(*arguments))
        # No shared limiter: one user's blocked calls must not take the threads that another's need.
        result = await anyio.to_thread.run_sync(
            function, *arguments, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
        )
        return await result if inspect.isawaitable(result) else result
    except (SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError(f"The function raised {type(error).__name__}.") from error


async def notify(
    name: str, callback: Callback[E, R] | None, event: E, seconds: float | None = None
) -> R | None:
    """Call a function whose failure, or silence for `seconds`, must not matter to the caller."""
    if callback:
        try:
            async with asyncio.timeout(seconds):
                return await call(callback, event)
        except Exception as error:
            log_failure(name, error)
    return None


def log_failure(what: str, error: BaseException) -> None:
    """Log an exception's type and stack. Its text is left out: it may hold a credential or a message.

    So are the source lines, which may spell that text out, and which would be read from disk on the loop.
    """
    stack = "\n".join(
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for frame, line in traceback.walk_tb(error.__traceback__)
    )
    if isinstance(error, ContractError):
        logger.error("%s failed: %s\n%s", what, error, stack)
    else:
        logger.error("%s raised %s\n%s", what, type(error).__name__, stack)
