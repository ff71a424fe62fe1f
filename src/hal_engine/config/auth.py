"""The settings that say who a caller is."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from starlette.requests import HTTPConnection

from hal_engine.config.section import Section
from hal_engine.core.user import User

Authenticator = Callable[[HTTPConnection], User | Awaitable[User | None] | None]
_Text = Annotated[str, Field(min_length=1)]


class UserSettings(Section):
    """The user that a static token stands for. A bare id or a `User` may be given instead."""

    id: str = Field(min_length=1)
    tenant: str | None = None
    scopes: list[str] = []

    @classmethod
    def _expand(cls, value: object) -> object:
        if isinstance(value, User):
            if value.expires_at is not None or value.claims:
                raise ValueError("a static token's user has no claims or expires_at: use an authenticator")
            return {"id": value.id, "tenant": value.tenant, "scopes": list(value.scopes)}
        return {"id": value} if isinstance(value, str | int) else value


class TokenSettings(Section):
    """A static bearer token with its user."""

    token: str = Field(min_length=1, repr=False)
    user: UserSettings


class JwtSettings(Section):
    """How to verify JSON Web Tokens, and which claims name the user."""

    secret: _Text | Annotated[list[_Text], Field(min_length=1)] | None = Field(default=None, repr=False)
    """Give several while you rotate them."""
    jwks_url: str | None = Field(default=None, pattern=r"(?i)^https?://")
    jwks_refresh_seconds: PositiveFloat = 300
    leeway_seconds: NonNegativeFloat = 30
    """How far the issuer's clock may be ahead of this server's."""
    algorithms: list[str] = []
    audience: str | list[str] | None = None
    issuer: str | list[str] | None = None
    user_claim: str = "sub"
    tenant_claim: str | None = None
    scope_claim: str | list[str] = "scope"

    @model_validator(mode="after")
    def _has_one_key_source(self) -> Self:
        if (self.secret is None) == (self.jwks_url is None):
            raise ValueError("give either secret or jwks_url")
        return self


class GuestSettings(Section):
    """Anonymous visitors, who may come in beside the users of any other method."""

    tenants: list[str] = []
    """The tenants that a guest may ask to belong to. With none, guests have no tenant."""
    token_days: PositiveFloat = 30
    tokens_per_day: PositiveInt = 2_000_000
    """The model's tokens for all of one tenant's guests together."""
    new_per_hour: PositiveInt = 60
    """How many new guests may come from one address."""
    attachments: bool = False


class AuthSettings(Section):
    """The method of authentication. A bare function serves both WebSockets and HTTP."""

    ws: Authenticator | None = None
    http: Authenticator | None = None
    tokens: list[TokenSettings] = []
    jwt: JwtSettings | None = None
    guests: GuestSettings | Literal[False] = False

    @classmethod
    def _expand(cls, value: object) -> object:
        return {"ws": value, "http": value} if callable(value) else value

    @model_validator(mode="after")
    def _has_one_method(self) -> Self:
        methods = sum(map(bool, (self.ws or self.http, self.tokens, self.jwt)))
        if methods > 1 or not (methods or self.guests):
            raise ValueError("give exactly one of: tokens, jwt, or the callbacks ws and http")
        return self
