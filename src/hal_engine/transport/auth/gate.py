"""What every request passes: the origin check, authentication and the per-user limits."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Literal

from starlette.requests import HTTPConnection

from hal_engine.callbacks import call
from hal_engine.config.auth import AuthSettings
from hal_engine.config.transport import TransportSettings
from hal_engine.core.broker import Broker, SharedRates
from hal_engine.core.errors import ContractError, HalError
from hal_engine.core.user import User
from hal_engine.diagnostics import log_failure, working_on
from hal_engine.orchestrator.credentials import Caller
from hal_engine.transport.auth.authenticators import authenticators
from hal_engine.transport.auth.tokens import offered_tokens
from hal_engine.transport.http.proxy import public_host
from hal_engine.transport.limits.admission import Admission
from hal_engine.transport.limits.rates import RateLimiter

Rate = Literal["messages", "requests", "renders"]

REQUESTS_PER_MESSAGE = 10
"""Whatever is not a message may come this many times as often."""
RENDERS_PER_MESSAGE = 40
"""The chat page asks for Markdown up to ten times a second in each tab."""


class Gate:
    def __init__(self, auth: AuthSettings | None, settings: TransportSettings, broker: Broker | None) -> None:
        self._authenticators = authenticators(auth) if auth else {}
        self._settings = settings
        self.admission = Admission(settings.rate_limit or None)
        self._connections, self._open_by_kind = Counter[str](), Counter[str]()
        self._limiters: dict[str, RateLimiter] = {}
        if limit := settings.rate_limit:
            shared = broker if isinstance(broker, SharedRates) else None
            factors = {"messages": 1, "requests": REQUESTS_PER_MESSAGE, "renders": RENDERS_PER_MESSAGE}
            for rate, factor in factors.items():
                self._limiters[rate] = RateLimiter(
                    limit.messages_per_minute * factor, limit.burst * factor, shared
                )

    async def admit(self, connection: HTTPConnection) -> Caller:
        if connection.scope.get("method") != "GET":  # CORS already keeps another site from reading a GET.
            self._check_origin(connection)
        user = await self.authenticate(connection)
        headers = connection.headers
        return Caller(
            user, {name.lower(): headers[name] for name in self._settings.forward_headers if name in headers}
        )

    async def authenticate(self, connection: HTTPConnection) -> User:
        if len(offered_tokens(connection)) > 1:
            raise HalError(
                "INVALID_MESSAGE", "The Authorization header and the subprotocols hold different tokens."
            )
        authenticator = self._authenticators.get(connection.scope["type"])
        try:
            with working_on(owner=None):  # A user whose threads all hang must still be checked again.
                user = await call(authenticator, connection) if authenticator else None
            if not isinstance(user, User | None):
                raise ContractError(f"It must return a User or None, not {type(user).__name__}.")
        except Exception as error:
            log_failure("The authenticator", error)
            raise HalError("SERVER_ERROR", "Authentication failed on the server.") from None
        if user is None or _seconds_left(user) <= 0:
            raise HalError("UNAUTHORIZED", "A valid credential is needed.")
        return user

    async def recheck(self, connection: HTTPConnection, user: User) -> AsyncIterator[User]:
        """The user after each periodic check. Ends once their credential has expired or been refused.

        Raises HalError if the check itself fails, which says nothing about the credential.
        """
        while True:
            await asyncio.sleep(min(_seconds_left(user), self._settings.recheck_seconds or _FOREVER_SECONDS))
            try:
                async with asyncio.timeout(_seconds_left(user)):  # A check that hangs extends no credential.
                    checked = (
                        await self.authenticate(connection)
                        if _seconds_left(user) > _TIMER_SLACK_SECONDS
                        else None
                    )
            except TimeoutError:
                return
            except HalError as error:
                if error.code == "SERVER_ERROR":
                    raise
                return
            if checked is None or checked.owner != user.owner:
                return
            yield (user := checked)

    async def count(self, user: User, rate: Rate) -> None:
        if self._limiters and (wait := await self._limiters[rate].take(f"{rate}:{user.owner}")):
            raise HalError("TOO_MANY_REQUESTS", f"Too many {rate}. Wait a moment.", retry_after=wait)

    @contextmanager
    def connection(self, user: User, kind: Literal["socket", "stream", "download"]) -> Iterator[None]:
        """Holds one of the user's places for a long-lived connection."""
        self.check_connections(user)
        self._connections[user.owner] += 1
        self._open_by_kind[kind] += 1
        try:
            yield
        finally:
            self._open_by_kind[kind] -= 1
            self._connections[user.owner] -= 1
            if not self._connections[user.owner]:
                del self._connections[user.owner]

    def open_connections(self, kind: str) -> int:
        return self._open_by_kind[kind]

    def check_connections(self, user: User) -> None:
        if (limit := self._settings.rate_limit) and self._connections[user.owner] >= limit.max_connections:
            raise HalError(
                "TOO_MANY_REQUESTS", f"A user may hold {limit.max_connections} connections at once."
            )

    def _check_origin(self, connection: HTTPConnection) -> None:
        """A browser sends cookies for any site that asks, and CORS guards neither sockets nor form posts."""
        origin, allowed = connection.headers.get("origin", "").lower(), self._settings.cors_origin
        is_same_origin = (
            origin.partition("://")[2] == public_host(connection, self._settings.trusted_proxies).lower()
        )
        if origin and not (is_same_origin or origin in allowed or "*" in allowed):
            raise HalError("FORBIDDEN", "This origin is not allowed. Add it to transport.cors_origin.")


_FOREVER_SECONDS = 1e9
_TIMER_SLACK_SECONDS = 0.01
"""How much sooner than asked a timer may fire."""


def _seconds_left(user: User) -> float:
    end = user.expires_at.timestamp() if isinstance(user.expires_at, datetime) else user.expires_at
    return _FOREVER_SECONDS if end is None else end - time.time()
