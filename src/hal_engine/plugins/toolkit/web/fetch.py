"""Downloads the URL that a model asks for, from public addresses only."""

import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import ip_address

from aiohttp import ClientResponse
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from hal_engine.callbacks import call
from hal_engine.plugins.toolkit.web.addresses import Address, literal, may_reach
from hal_engine.plugins.toolkit.web.http import WebError, client, read_up_to
from hal_engine.plugins.toolkit.web.settings import WebSettings

MAX_URL_CHARS = 8_000
_REDIRECTS = (301, 302, 303, 307, 308)
_HTML = ("text/html", "application/xhtml+xml")
_TEXT = re.compile(r"text/.+|application/(.+\+|x-)?(json|ndjson|xml|yaml|toml|javascript|sh)")
_ACCEPT = {"Accept": "text/markdown, text/html;q=0.9, */*;q=0.8"}


@dataclass(frozen=True, slots=True)
class Download:
    url: str
    """The final URL, after any redirects."""
    content_type: str
    is_html: bool
    body: bytes
    is_cut: bool


async def download(address: str, settings: WebSettings, *, any_type: bool = False) -> Download:
    """Download a URL, following redirects. Without `any_type`, it must be text. Raises WebError.

    Each host is resolved once, and the connection goes only to addresses that passed the check.
    """
    url = URL()
    for _ in range(settings.max_redirects + 1):
        url = checked_url(address, base=url)
        resolver = _PinnedResolver(await reachable_addresses(url.raw_host or "", settings.allow_private))
        async with (
            client(resolver) as session,
            session.get(url, headers=None if any_type else _ACCEPT, allow_redirects=False) as response,
        ):
            if response.status not in _REDIRECTS or not (address := response.headers.get("Location", "")):
                return await _read(response, settings.max_download_bytes, any_type)
    raise WebError(f"The page redirects more than {settings.max_redirects} times.")


def checked_url(address: str, base: URL) -> URL:
    """Read an address that a model or a redirect gave. Raises WebError unless it is a plain web address."""
    if len(address) > MAX_URL_CHARS:
        raise WebError(f"Refused: a URL may have {MAX_URL_CHARS} characters.")
    try:
        url = base.join(URL(address.strip()))
    except ValueError:
        raise WebError("Refused: the URL is not valid.") from None
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise WebError("Refused: only URLs that start with http:// or https:// can be fetched.")
    if url.user or url.password:
        raise WebError("Refused: a URL may not hold a user name or a password.")
    return url


async def reachable_addresses(host: str, allow_private: Sequence[str]) -> list[Address]:
    """Look the host up, and return those of its addresses that may be reached. Raises WebError if none."""
    try:
        spelled = literal(host)
    except ValueError:
        raise WebError("Refused: an IP address must be written in its standard form.") from None
    found = [spelled] if spelled else await call(_look_up, host)
    if reachable := [address for address in found if may_reach(host, address, allow_private)]:
        return reachable
    # Both cases get the same error, so that a model cannot learn which internal names exist.
    raise WebError("Refused: the URL, or a redirect from it, names a host that is unknown or not public.")


def _look_up(host: str) -> list[Address]:
    try:
        return [ip_address(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, ValueError):
        return []


async def _read(response: ClientResponse, limit: int, any_type: bool) -> Download:
    if response.status >= 300:
        raise WebError(f"The server answered with status {response.status}.")
    is_html = response.content_type in _HTML
    if not (any_type or is_html or _TEXT.fullmatch(response.content_type)):
        raise WebError("This is not HTML, text or JSON, so it cannot be read. Look for a web page instead.")
    content_type = f"{response.content_type}; charset={response.charset or ''}"
    return Download(str(response.url), content_type, is_html, *await read_up_to(response, limit))


class _PinnedResolver(AbstractResolver):
    """A resolver that returns the addresses that were checked, whatever DNS says by now."""

    def __init__(self, addresses: Sequence[Address]) -> None:
        self._addresses = addresses

    async def resolve(self, host: str, port: int = 0, family: int = socket.AF_INET) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=str(address),
                port=port,
                family=socket.AF_INET if address.version == 4 else socket.AF_INET6,
                proto=0,
                flags=socket.AI_NUMERICHOST,
            )
            for address in self._addresses
        ]

    async def close(self) -> None:
        pass
