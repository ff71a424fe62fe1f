"""Finds the server to chat with.

It is either a running one, or a private one that is started from a config.
"""

import os
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import parse_qs, urlsplit

from hal_engine.core.errors import ConfigError

if TYPE_CHECKING:
    from hal_engine.engine import Engine

_SHUTDOWN_GRACE_SECONDS = 2
_SCHEMES = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}


@dataclass(frozen=True, slots=True)
class Address:
    url: str
    """The URL of the WebSocket."""
    token: str = field(repr=False)


def server_of(
    target: str | None, model: str | None, base_url: str | None
) -> AbstractAsyncContextManager[Address]:
    """A context manager that gives the server's address.

    Raises ConfigError. The error never quotes a link, since a link may hold a token.
    """
    if target is None or not ("://" in target or "#token=" in target):
        token = secrets.token_urlsafe(24)
        return _serving(_private_engine(target, model, base_url, token), token)
    if model is not None or base_url is not None:
        raise ConfigError("A running server has its own model: --model and --base-url go with a config.")
    return nullcontext(parse_link(target, os.environ.get("HAL_TOKEN", "")))


def parse_link(link: str, default_token: str) -> Address:
    """Parse the address of an engine, of its page or of its socket. A bare host gets the default path."""
    try:
        parts = urlsplit(link.strip())
        is_valid = parts.scheme in _SCHEMES and parts.hostname and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ConfigError("Give the server's address as http://HOST:PORT/hal, or the link that it printed.")
    token = parse_qs(parts.fragment).get("token", [default_token])[0].strip()
    if not re.fullmatch(r"[ -~]*", token):
        raise ConfigError("The token must be printable ASCII.")
    path = re.sub(r"/(ui|ws)$", "", parts.path.rstrip("/") or "/hal")
    return Address(f"{_SCHEMES[parts.scheme]}://{parts.netloc}{path}/ws", token)


def _private_engine(target: str | None, model: str | None, base_url: str | None, token: str) -> "Engine":
    """Build an engine that accepts only `token`.

    The config's `auth` is ignored, since whoever runs this command can read the store anyway.
    """
    from hal_engine.cli.target import load_engine, local_auth
    from hal_engine.factory import build_engine

    settings = load_engine(target, model=model, base_url=base_url)[0].settings
    orchestrator = settings.orchestrator.model_copy(
        update={"shutdown_grace_seconds": _SHUTDOWN_GRACE_SECONDS}
    )
    return build_engine(settings.model_copy(update={"auth": local_auth(token), "orchestrator": orchestrator}))


@asynccontextmanager
async def _serving(engine: "Engine", token: str) -> AsyncIterator[Address]:
    async with engine:
        await engine.start(0, host="127.0.0.1")
        yield Address(f"ws{engine.url.removeprefix('http')}/ws", token)
