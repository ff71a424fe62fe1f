"""Authenticates users by JSON Web Token."""

from collections.abc import Sequence
from contextlib import suppress

import jwt
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from starlette.requests import HTTPConnection

from hal_engine.config.auth import Authenticator, JwtSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User
from hal_engine.diagnostics import logger
from hal_engine.transport.auth.jwks import PublishedKeys
from hal_engine.transport.auth.tokens import bearer_token

_SYMMETRIC_ALGORITHMS = ["HS256", "HS384", "HS512"]
_ASYMMETRIC_ALGORITHMS = [
    "RS256",
    "RS384",
    "RS512",
    "PS256",
    "PS384",
    "PS512",
    "ES256",
    "ES384",
    "ES512",
    "EdDSA",
]


def jwt_authenticator(settings: JwtSettings) -> Authenticator:
    """Build an authenticator that verifies bearer tokens with secrets, public keys or a JWKS URL."""
    published = PublishedKeys(settings.jwks_url, settings.jwks_refresh_seconds) if settings.jwks_url else None
    secrets = _as_list(settings.secret)
    are_public = {True} if published else {_is_public_key(secret) for secret in secrets}
    if len(are_public) > 1:
        raise ConfigError("auth.jwt.secret mixes public keys with shared secrets. Give only one kind.")
    known = _ASYMMETRIC_ALGORITHMS if True in are_public else _SYMMETRIC_ALGORITHMS
    if unknown := [name for name in settings.algorithms if name not in known]:
        raise ConfigError(
            f"auth.jwt.algorithms: {unknown[0]} does not fit this key. Use one of {', '.join(known)}."
        )

    async def authenticate(connection: HTTPConnection) -> User | None:
        if not (token := bearer_token(connection)):
            return None
        try:
            keys = (
                await published.named(jwt.get_unverified_header(token).get("kid")) if published else secrets
            )
            return _user(_claims(token, keys, settings.algorithms or known, settings), settings)
        except (jwt.PyJWTError, RecursionError) as error:
            logger.info("A token was refused: %s", type(error).__name__)
            return None

    return authenticate


def _claims(
    token: str, keys: Sequence[str | jwt.PyJWK], algorithms: list[str], settings: JwtSettings
) -> JsonObject:
    """The claims of a token that one of the keys has signed. Raises PyJWTError for any other token."""
    for key in keys:
        with suppress(jwt.InvalidSignatureError, jwt.InvalidKeyError, jwt.InvalidAlgorithmError, TypeError):
            return jwt.decode(
                token,
                key,
                algorithms,
                # An issuer's user ids may be numbers. The gate holds a token to its `exp`, with no leeway.
                options={"verify_iat": False, "verify_sub": False},
                audience=settings.audience,
                issuer=settings.issuer,
                leeway=settings.leeway_seconds,
            )
    raise jwt.InvalidSignatureError


def _is_public_key(secret: str) -> bool:
    """Whether the secret is a PEM public key. Raises ConfigError for any other PEM text."""
    if "-----BEGIN" not in secret:
        return False
    try:
        load_pem_public_key(secret.encode())
    except ValueError:
        raise ConfigError("auth.jwt.secret is PEM, but not a whole public key (BEGIN PUBLIC KEY).") from None
    return True


def _user(claims: JsonObject, settings: JwtSettings) -> User | None:
    """Build the user that verified claims describe, or return None if a required claim is missing."""
    names = [settings.user_claim, *filter(None, [settings.tenant_claim])]
    values = [_claim(claims, name) for name in names]
    if not all(type(value) in (str, int) and value != "" for value in values):
        logger.info("A token was refused: it needs the claims %s", names)
        return None
    scopes = [s for name in _as_list(settings.scope_claim) for s in _scopes(_claim(claims, name))]
    return User(
        id=str(values[0]),
        tenant=str(values[1]) if settings.tenant_claim else None,
        scopes=tuple(dict.fromkeys(scopes)),
        claims=claims,
        expires_at=float(claims["exp"]) if "exp" in claims else None,
    )


def _claim(claims: object, path: str) -> object:
    """The claim at a path such as `realm_access.roles`. A claim's own name may hold dots, as a URL does."""
    if not isinstance(claims, dict):
        return None
    if path in claims:
        return claims[path]
    nested = (_claim(claims[name], path[len(name) + 1 :]) for name in claims if path.startswith(f"{name}."))
    return next((value for value in nested if value is not None), None)


def _scopes(claim: object) -> list[str]:
    """Issuers write scopes as text with spaces, as a list, or as the keys of an object."""
    if isinstance(claim, dict):
        return [name for name, value in claim.items() if value]
    return claim.split() if isinstance(claim, str) else [*map(str, claim)] if isinstance(claim, list) else []


def _as_list(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []
