"""Calls the user's functions without letting them block the event loop."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import TypeVar, cast

from hal_engine.core.hooks import Callback
from hal_engine.diagnostics import log_failure
from hal_engine.threads import run_in_thread

E = TypeVar("E")
R = TypeVar("R")


async def call(function: Callable[..., R | Awaitable[R]], *arguments: object) -> R:
    """Await an async function, or run a plain one in a thread, which cancellation leaves to finish."""
    try:
        if inspect.iscoroutinefunction(function):
            return cast(R, await function(*arguments))
        result = await run_in_thread(function, *arguments)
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
