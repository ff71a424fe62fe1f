"""Turns a request as a reverse proxy passed it on into the request that the client made."""

import re
from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Network, ip_address
from urllib.parse import quote, unquote

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

Networks = Sequence[IPv4Network | IPv6Network]

_HOST = re.compile(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?", re.ASCII)
_PREFIX = re.compile(r"(/[\w.~%@:+=-]+)+", re.ASCII)


class BehindProxy:
    """Middleware that applies a trusted proxy's X-Forwarded-For, -Proto, -Host and -Prefix headers.

    It drops the X-Forwarded headers of any other peer.
    """

    def __init__(self, app: ASGIApp, trusted: Networks) -> None:
        self._app, self._trusted = app, trusted
        # A server that listens on both families reports an IPv4 peer in its IPv6 form.
        mapped = [f"::ffff:{n.network_address}/{96 + n.prefixlen}" for n in trusted if n.version == 4]
        self._with_client_and_scheme = ProxyHeadersMiddleware(app, [*map(str, trusted), *mapped])  # type: ignore[arg-type]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        if not _is_from(scope, self._trusted):
            scope["headers"] = [pair for pair in scope["headers"] if not pair[0].startswith(b"x-forwarded-")]
            _restore_prefix(scope, "")
            await self._app(scope, receive, send)
            return
        if host := _forwarded(scope, "host", _HOST):
            others = [pair for pair in scope["headers"] if pair[0] != b"host"]
            scope["headers"] = [(b"host", host.encode()), *others]
        _restore_prefix(scope, unquote(_forwarded(scope, "prefix", _PREFIX)))
        await self._with_client_and_scheme(scope, receive, send)  # type: ignore[arg-type]


def public_host(connection: HTTPConnection, trusted: Networks) -> str:
    """Return the host that the client asked for.

    This also works in a route of the host's own app, whose requests `BehindProxy` never sees.
    """
    forwarded = _is_from(connection.scope, trusted) and _forwarded(connection.scope, "host", _HOST)
    return forwarded or connection.headers.get("host", "")


def _is_from(scope: Scope, trusted: Networks) -> bool:
    """Whether the connection's direct peer is in one of the trusted networks."""
    try:
        peer = ip_address((scope.get("client") or [""])[0])
    except ValueError:
        return False
    return any((getattr(peer, "ipv4_mapped", None) or peer) in network for network in trusted)


def _forwarded(scope: Scope, name: str, form: re.Pattern[str]) -> str:
    """Return the last value of an X-Forwarded header, or "" if it is malformed.

    Earlier values are ignored because the client may have written them.
    """
    values = ",".join(Headers(scope=scope).getlist(f"x-forwarded-{name}"))
    value = values.rpartition(",")[2].strip().removesuffix("/")
    return value if form.fullmatch(value) else ""


def _restore_prefix(scope: Scope, forwarded: str) -> None:
    """Make `path` the whole public path, and `root_path` the part of it that leads to this app."""
    root = scope.get("root_path", "")
    if configured := scope.get("app_root_path", root):
        # FastAPI(root_path=...) leaves the path without its prefix, and then no mounted route matches.
        missing = "" if f"{scope['path']}/".startswith(f"{root.rstrip('/')}/") else configured
    else:
        missing = forwarded
        if forwarded:
            scope.update(root_path=forwarded + root, app_root_path=forwarded)
    scope["path"] = missing + scope["path"]
    if scope.get("raw_path"):
        scope["raw_path"] = quote(missing).encode() + scope["raw_path"]
