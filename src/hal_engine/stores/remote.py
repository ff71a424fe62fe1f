"""Start-up errors of the stores that connect to a server. None of them quotes a password."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import unquote, unquote_plus, urlsplit

from hal_engine.core.errors import ConfigError

START_SECONDS = 10


def bad_url(product: str) -> ConfigError:
    return ConfigError(
        f"session_store is not a valid {product} URL. Check its port, database and options, "
        "and percent-encode any @ / ? # [ ] or & in the user name and password."
    )


def check_address(product: str, url: str, pool_size: int) -> None:
    """Refuses a URL in which a driver would take part of the password for a host, and quote it."""
    try:
        parts = urlsplit(url)
    except ValueError:
        raise bad_url(product) from None
    if "#" in url or url.count("@") != min(1, parts.netloc.count("@")):
        raise bad_url(product)
    if pool_size < 1:
        raise ConfigError("session_store: pool_size must be at least 1.")


@asynccontextmanager
async def starting(product: str, url: str) -> AsyncIterator[None]:
    """Turns any failure, and silence, into a ConfigError that gives the cause."""
    try:
        async with asyncio.timeout(START_SECONDS):
            yield
    except ConfigError:
        raise
    except Exception as error:
        if isinstance(error, ValueError | OverflowError) and not isinstance(error, OSError):
            raise bad_url(product) from None  # A parser quotes what it could not read.
        cause = "it did not answer in time" if isinstance(error, TimeoutError) else str(error)
        for password in filter(None, [urlsplit(url).password, *re.findall("password=([^&]*)", url)]):
            for spelling in password, unquote(password), unquote_plus(password):
                cause = cause.replace(spelling, "***")
        raise ConfigError(f"session_store: cannot use {product}: {cause} ({type(error).__name__})") from None


def check_format(product: str, found: int, supported: int) -> None:
    if found > supported:
        raise ConfigError(
            f"session_store: the sessions in {product} have format {found}, "
            f"and this release reads format {supported}. Upgrade HAL Engine."
        )
