"""Builds the functions that turn a connection into a user, from the `auth` settings."""

import hashlib
from collections.abc import Mapping

from starlette.requests import HTTPConnection

from hal_engine.config.auth import Authenticator, AuthSettings, TokenSettings
from hal_engine.core.user import User
from hal_engine.transport.auth.tokens import bearer_token


def authenticators(settings: AuthSettings) -> Mapping[str, Authenticator | None]:
    """One for each kind of ASGI connection."""
    if settings.jwt:
        from hal_engine.transport.auth.jwt import jwt_authenticator  # Its cryptography is slow to import.

        return dict.fromkeys(("websocket", "http"), jwt_authenticator(settings.jwt))
    if settings.tokens:
        return dict.fromkeys(("websocket", "http"), _token_authenticator(settings.tokens))
    return {"websocket": settings.ws, "http": settings.http}


def _token_authenticator(tokens: list[TokenSettings]) -> Authenticator:
    # Looked up by digest, so that the time taken says nothing about a token.
    users = {_digest(t.token): User(t.user.id, t.user.tenant, tuple(t.user.scopes)) for t in tokens}

    async def authenticate(connection: HTTPConnection) -> User | None:
        return users.get(_digest(bearer_token(connection) or ""))

    return authenticate


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
