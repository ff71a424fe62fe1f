"""Gives anonymous visitors a token, and knows them again by it."""

import secrets
import time
from collections.abc import Callable
from ipaddress import ip_address, ip_network

import jwt
from starlette.requests import HTTPConnection

from hal_engine.config.auth import GuestSettings
from hal_engine.core.errors import HalError
from hal_engine.core.user import GUEST_PREFIX, User
from hal_engine.orchestrator.storage.plugin_logs import Logs

_TOKEN_PREFIX = "guest."
_DAY = 86_400


class Guests:
    """Tokens are signed with a key in the session store, so every replica knows them, also later."""

    def __init__(self, settings: GuestSettings, logs: Callable[[str], Logs]) -> None:
        self.settings, self._keys = settings, logs("guest_key")
        self._key: bytes | None = None

    def new(self, connection: HTTPConnection, tenant: str | None) -> User:
        """A guest that nobody has been before. With one tenant in the settings, it need not be named."""
        tenants = self.settings.tenants
        if tenant is None and len(tenants) == 1:
            tenant = tenants[0]
        if not self._admits(tenant):
            raise HalError("FORBIDDEN", "Guests must name a tenant of auth.guests.tenants, if there are any.")
        expires_at = int(time.time() + self.settings.token_days * _DAY)
        return _guest(connection, GUEST_PREFIX + secrets.token_hex(12), tenant, expires_at)

    async def token_of(self, guest: User) -> str:
        claims = {"sub": guest.id, "tenant": guest.tenant, "exp": guest.expires_at}
        return _TOKEN_PREFIX + jwt.encode(claims, await self._signing_key(), "HS256")

    def knows(self, token: str) -> bool:
        """Whether the token is meant as a guest's, and so is for no other authenticator."""
        return token.startswith(_TOKEN_PREFIX)

    async def authenticate(self, connection: HTTPConnection, token: str) -> User | None:
        try:
            claims = jwt.decode(token.removeprefix(_TOKEN_PREFIX), await self._signing_key(), ["HS256"])
        except (jwt.PyJWTError, RecursionError):
            return None
        if not self._admits(claims["tenant"]):
            return None
        return _guest(connection, claims["sub"], claims["tenant"], claims["exp"])

    def _admits(self, tenant: str | None) -> bool:
        return tenant in self.settings.tenants if self.settings.tenants else tenant is None

    async def _signing_key(self) -> bytes:
        while self._key is None:
            if page := await self._keys.last("key"):
                self._key = page.records[0]
            else:
                await self._keys.append("key", None, [secrets.token_hex(32).encode()])
        return self._key


def _guest(connection: HTTPConnection, id: str, tenant: str | None, expires_at: float) -> User:
    return User(id, tenant, claims={"address": _address(connection)}, expires_at=expires_at)


def _address(connection: HTTPConnection) -> str:
    """The client's IPv4 address, or its IPv6 /64, since one subscriber has all of such a network."""
    try:
        address = ip_address(connection.client.host if connection.client else "")
    except ValueError:
        return "unknown"
    address = getattr(address, "ipv4_mapped", None) or address
    return str(address if address.version == 4 else ip_network((int(address), 64), strict=False))
