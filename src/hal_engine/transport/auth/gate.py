"""The checks that every request passes: its origin, authentication and the per-user limits."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Literal

from starlette.requests import HTTPConnection

from hal_engine.callbacks import call
from hal_engine.config.settings import KernelSettings
from hal_engine.core.broker import Broker, SharedRates
from hal_engine.core.errors import ContractError, HalError
from hal_engine.core.user import User
from hal_engine.diagnostics import log_failure, working_on
from hal_engine.orchestrator.credentials import Caller
from hal_engine.orchestrator.storage.plugin_logs import Logs
from hal_engine.transport.auth.authenticators import authenticators
from hal_engine.transport.auth.tokens import bearer_token, offered_tokens
from hal_engine.transport.http.proxy import public_host
from hal_engine.transport.limits.admission import Admission
from hal_engine.transport.limits.rates import Pace, Rate, Rates, sender_of

if TYPE_CHECKING:
    from hal_engine.transport.auth.guests import Guests


class Gate:
    """Authenticates connections, and enforces the limits on rates and open connections."""

    def __init__(self, settings: KernelSettings, broker: Broker | None, logs: Callable[[str], Logs]) -> None:
        self.guests = _guests(settings, logs)
        self._authenticators = authenticators(settings.auth) if settings.auth else {}
        self._settings, limits = settings.transport, settings.transport.rate_limit or None
        self.admission = Admission(limits)
        self._rates = limits and Rates(
            limits, broker if isinstance(broker, SharedRates) else None, settings.name
        )
        self._by_user, self._by_tenant = Counter[str | None](), Counter[str | None]()
        self._by_kind = Counter[str | None]()
        """These three count the long-lived connections that are open."""

    async def admit(self, connection: HTTPConnection) -> Caller:
        """Check a connection's origin and credential, and return its user with the headers to forward."""
        if connection.scope.get("method") != "GET":  # CORS already keeps another site from reading a GET.
            self._check_origin(connection)
        user = await self.authenticate(connection)
        return Caller(user, self._forwarded_headers(connection))

    def _forwarded_headers(self, connection: HTTPConnection) -> dict[str, str]:
        names, headers = [name.lower() for name in self._settings.forward_headers], connection.headers
        forwarded = {name: headers[name] for name in names if name in headers}
        # A browser cannot set this header on a socket, but tools should get its token all the same.
        if "authorization" in names and (token := bearer_token(connection)):
            forwarded.setdefault("authorization", f"Bearer {token}")
        return forwarded

    async def authenticate(self, connection: HTTPConnection) -> User:
        """Return the connection's user. Raises HalError if it is refused or if the authenticator fails."""
        if len(offered_tokens(connection)) > 1:
            raise HalError(
                "INVALID_MESSAGE", "The Authorization header and the subprotocols hold different tokens."
            )
        if self.guests and (token := bearer_token(connection)) and self.guests.knows(token):
            user = await self.guests.authenticate(connection, token)
        else:
            user = await self._ask_authenticator(connection)
        if user is None or _seconds_left(user) <= 0:
            raise HalError("UNAUTHORIZED", "A valid credential is needed.")
        return user

    async def admit_guest(self, connection: HTTPConnection, tenant: str | None) -> str:
        """Return a new guest's token. Raises HalError if too many guests have come from this address."""
        assert self.guests is not None
        self._check_origin(connection)
        guest, per_hour = self.guests.new(connection, tenant), self.guests.settings.new_per_hour
        if self._rates:
            refusal = "Too many visitors have come from your address. Try again later."
            await self._rates.take("guests", sender_of(guest), Pace(per_hour / 60, per_hour), refusal)
        return await self.guests.token_of(guest)

    async def _ask_authenticator(self, connection: HTTPConnection) -> User | None:
        authenticator = self._authenticators.get(connection.scope["type"])
        try:
            # The call does not count against the user's threads, because a user whose threads all hang must
            # still be checked again.
            with working_on(owner=None):
                user = await call(authenticator, connection) if authenticator else None
            if not isinstance(user, User | None):
                raise ContractError(f"It must return a User or None, not {type(user).__name__}.")
        except Exception as error:
            log_failure("The authenticator", error)
            raise HalError("SERVER_ERROR", "Authentication failed on the server.") from None
        return user

    async def recheck(self, connection: HTTPConnection, user: User) -> AsyncIterator[User]:
        """Authenticate a long-lived connection periodically, and yield its user after each check.

        The iteration ends once the credential has expired or been refused. It raises HalError if the check
        itself fails, which says nothing about the credential.
        """
        while True:
            await asyncio.sleep(min(_seconds_left(user), self._settings.recheck_seconds or _FOREVER_SECONDS))
            try:
                # A check that hangs must not keep an expired credential alive.
                async with asyncio.timeout(_seconds_left(user)):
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
            user = checked
            yield user

    async def count(self, user: User, rate: Rate) -> None:
        """Count one use against a rate limit of the user. Raises HalError if they are over the limit."""
        if self._rates:
            await self._rates.count(user, rate)

    @contextmanager
    def connection(self, user: User, kind: Literal["socket", "stream", "download"]) -> Iterator[None]:
        """Take one of the user's slots for long-lived connections, or raise HalError if none is free."""
        self.check_connections(user)
        counted = (self._by_user, sender_of(user)), (self._by_tenant, user.tenant), (self._by_kind, kind)
        for counts, key in counted:
            counts[key] += 1
        try:
            yield
        finally:
            for counts, key in counted:
                counts[key] -= 1
                if not counts[key]:
                    del counts[key]

    def open_connections(self, kind: str) -> int:
        """Return how many connections of this kind are open, over all users."""
        return self._by_kind[kind]

    def check_connections(self, user: User) -> None:
        """Raise HalError if the user or their tenant has no free slot for another long-lived connection."""
        if not (limits := self._settings.rate_limit):
            return
        if self._by_user[sender_of(user)] >= (limit := limits.max_connections):
            raise HalError("TOO_MANY_REQUESTS", f"A user may hold {limit} connections at once.")
        most = limits.max_connections_per_tenant
        if most and user.tenant is not None and self._by_tenant[user.tenant] >= most:
            raise HalError("TOO_MANY_REQUESTS", f"An organisation may hold {most} connections at once.")

    def _check_origin(self, connection: HTTPConnection) -> None:
        """Refuse a request that a page of another site made, unless `cors_origin` allows that site.

        A browser sends its cookies for any site that asks, and CORS guards neither sockets nor form posts.
        """
        origin, allowed = connection.headers.get("origin", "").lower(), self._settings.cors_origin
        is_same_origin = (
            origin.partition("://")[2] == public_host(connection, self._settings.trusted_proxies).lower()
        )
        if origin and not (is_same_origin or origin in allowed or "*" in allowed):
            raise HalError("FORBIDDEN", "This origin is not allowed. Add it to transport.cors_origin.")


def _guests(settings: KernelSettings, logs: Callable[[str], Logs]) -> "Guests | None":
    if not (settings.auth and settings.auth.guests):
        return None
    from hal_engine.transport.auth.guests import Guests  # PyJWT is slow to load.

    return Guests(settings.auth.guests, logs)


_FOREVER_SECONDS = 1e9
_TIMER_SLACK_SECONDS = 0.01
"""A timer may fire this much early, so a credential with less time left counts as expired."""


def _seconds_left(user: User) -> float:
    """Return the time until the user's credential expires."""
    end = user.expires_at.timestamp() if isinstance(user.expires_at, datetime) else user.expires_at
    return _FOREVER_SECONDS if end is None else end - time.time()
