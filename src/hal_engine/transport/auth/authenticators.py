"""Builds the functions that turn a connection into a user, from the `auth` settings."""

import hashlib
from collections.abc import Mapping

from starlette.requests import HTTPConnection

from hal_engine.config.auth import Authenticator, AuthSettings, TokenSettings
from hal_engine.core.user import User
from hal_engine.transport.auth.tokens import bearer_token


def authenticators(settings: AuthSettings) -> Mapping[str, Authenticator | None]:
    """Return the authenticator for each type of ASGI connection: "websocket" and "http"."""
    if settings.jwt:
        # PyJWT is imported here because its cryptography library is slow to load.
        from hal_engine.transport.auth.jwt import jwt_authenticator

        return dict.fromkeys(("websocket", "http"), jwt_authenticator(settings.jwt))
    if settings.tokens:
        return dict.fromkeys(("websocket", "http"), _token_authenticator(settings.tokens))
    return {"websocket": settings.ws, "http": settings.http}


def _token_authenticator(tokens: list[TokenSettings]) -> Authenticator:
    # Users are looked up by digest, so that the time a lookup takes reveals nothing about a token.
    users = {_digest(t.token): User(t.user.id, t.user.tenant, tuple(t.user.scopes)) for t in tokens}

    async def authenticate(connection: HTTPConnection) -> User | None:
        return users.get(_digest(bearer_token(connection) or ""))

    return authenticate


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
