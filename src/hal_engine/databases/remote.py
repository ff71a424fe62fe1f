"""Starts, cancels and closes connections to a database server. No error from here quotes a password."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import unquote, unquote_plus, urlsplit

from hal_engine.core.errors import ConfigError

START_SECONDS = 10
_CLOSE_SECONDS = 1


@contextmanager
def keeping_cancellation() -> Iterator[None]:
    """Raises CancelledError if the task was cancelled within the block, and a driver swallowed that.

    Python 3.11's `asyncio.wait_for` does so when its result and the cancellation arrive together.
    """
    task = asyncio.current_task()
    assert task is not None
    before = task.cancelling()
    try:
        yield
    except Exception:
        if task.cancelling() <= before:
            raise
    if task.cancelling() > before:
        raise asyncio.CancelledError


async def close_promptly(*closings: Awaitable[object]) -> None:
    """Await a driver's closing calls, and cancel them after a second. The driver then drops its sockets."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_CLOSE_SECONDS):
            await asyncio.gather(*closings, return_exceptions=True)


@dataclass(frozen=True, slots=True)
class Remote:
    """A database server's checked URL.

    A URL is refused if a driver would take part of its password for the host, and so quote it in an error.
    """

    setting: str
    product: str
    url: str = field(repr=False)
    pool_size: int

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
        except ValueError:
            raise self.bad_url() from None
        if "#" in self.url or self.url.count("@") != min(1, parts.netloc.count("@")):
            raise self.bad_url()
        if self.pool_size < 1:
            raise ConfigError(f"{self.setting}: pool_size must be at least 1.")

    def bad_url(self) -> ConfigError:
        return ConfigError(
            f"{self.setting} is not a valid {self.product} URL. Check its port, database and options, "
            "and percent-encode any @ / ? # [ ] or & in the user name and password."
        )

    @asynccontextmanager
    async def starting(self) -> AsyncIterator[None]:
        """Turn any failure or timeout in the block into a ConfigError that gives the cause."""
        try:
            async with asyncio.timeout(START_SECONDS):
                yield
        except ConfigError:
            raise
        except Exception as error:
            if isinstance(error, ValueError | OverflowError) and not isinstance(error, OSError):
                raise self.bad_url() from None  # A parser quotes what it could not read.
            cause = "it did not answer in time" if isinstance(error, TimeoutError) else str(error)
            problem = f"{self._without_passwords(cause)} ({type(error).__name__})"
            raise ConfigError(f"{self.setting}: cannot use {self.product}: {problem}") from None

    def _without_passwords(self, text: str) -> str:
        passwords = [urlsplit(self.url).password, *re.findall("password=([^&]*)", self.url)]
        for password in filter(None, passwords):
            for spelling in password, unquote(password), unquote_plus(password):
                text = text.replace(spelling, "***")
        return text
