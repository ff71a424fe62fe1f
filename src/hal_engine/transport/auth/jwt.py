"""Authenticates users by JSON Web Token."""

import jwt
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from starlette.requests import HTTPConnection

from hal_engine.callbacks import call
from hal_engine.config.auth import Authenticator, JwtSettings
from hal_engine.core.errors import ConfigError
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User
from hal_engine.diagnostics import logger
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
    """Build an authenticator that verifies bearer tokens with a secret, a public key or a JWKS URL."""
    keys = jwt.PyJWKClient(settings.jwks_url, timeout=5) if settings.jwks_url else None
    is_public = keys is not None or _is_public_key(settings.secret or "")
    known = _ASYMMETRIC_ALGORITHMS if is_public else _SYMMETRIC_ALGORITHMS
    if unknown := [name for name in settings.algorithms if name not in known]:
        raise ConfigError(
            f"auth.jwt.algorithms: {unknown[0]} does not fit this key. Use one of {', '.join(known)}."
        )

    async def authenticate(connection: HTTPConnection) -> User | None:
        if not (token := bearer_token(connection)):
            return None
        try:
            key = await call(keys.get_signing_key_from_jwt, token) if keys else settings.secret or ""
            claims = jwt.decode(
                token,
                key,
                settings.algorithms or known,
                # An issuer's clock may be ahead of ours, and its user ids may be numbers.
                options={"verify_iat": False, "verify_sub": False},
                audience=settings.audience,
                issuer=settings.issuer,
            )
        except (jwt.PyJWKClientConnectionError, jwt.PyJWKSetError):
            # The keys could not be fetched. That is the server's fault, so the client must not be told to
            # throw its token away.
            raise
        except (jwt.PyJWTError, RecursionError) as error:
            logger.info("A token was refused: %s", type(error).__name__)
            return None
        return _user(claims, settings)

    return authenticate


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
    values = [claims.get(name) for name in names]
    if not all(type(value) in (str, int) and value != "" for value in values):
        logger.info("A token was refused: it needs the claims %s", names)
        return None
    scopes = claims.get(settings.scope_claim)
    if isinstance(scopes, str):
        scopes = scopes.split()
    elif not isinstance(scopes, list):
        scopes = []
    return User(
        id=str(values[0]),
        tenant=str(values[1]) if settings.tenant_claim else None,
        scopes=tuple(map(str, scopes)),
        claims=claims,
        expires_at=float(claims["exp"]) if "exp" in claims else None,
    )
