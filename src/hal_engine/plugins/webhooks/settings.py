"""Settings of the webhooks plugin."""

import base64
import hashlib
import re
from collections import Counter
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, Field, field_validator
from yarl import URL

from hal_engine.audience import Audience
from hal_engine.config.section import Section
from hal_engine.core.user import User

EventType = Literal["turn.ended", "approval.requested", "handoff.requested", "feedback.given"]

MAX_ENDPOINTS = 1_000
_MAX_SECRETS = 10
_MIN_SECRET_BYTES = 16
_MAKE_A_SECRET = "Make one with: echo whsec_$(openssl rand -base64 32)"


class WebhookSettings(Section):
    """One endpoint, and the events that it gets."""

    url: str = Field(repr=False)
    secret: str | list[str] = Field(repr=False)
    """Each secret of a list signs every request, so that the receiver can change over at any time."""
    events: list[EventType] = Field(default=list(get_args(EventType)), min_length=1)
    audience: Audience | None = None
    name: str | None = None
    timeout_seconds: float = Field(default=15, gt=0, le=60)

    @property
    def secrets(self) -> list[str]:
        return [self.secret] if isinstance(self.secret, str) else self.secret

    @property
    def label(self) -> str:
        """Stands for the endpoint in the store, the log and metrics, since its address may hold a secret."""
        url = URL(self.url).with_user(None)
        return self.name or f"{url.raw_host}-{hashlib.sha256(str(url).encode()).hexdigest()[:8]}"

    def wants(self, event_type: str, owner: User) -> bool:
        return event_type in self.events and (self.audience is None or self.audience.includes(owner))

    @field_validator("url")
    @classmethod
    def _check_url(cls, text: str) -> str:
        text = text.strip()
        try:
            url = URL(text)
            is_valid = url.scheme in ("http", "https") and url.host and url.port
        except ValueError:  # Its message may quote the address.
            is_valid = False
        if not is_valid or re.search(r"\s", text):
            raise ValueError("must be an http or https address, such as https://example.com/hooks")
        return text

    @field_validator("secret")
    @classmethod
    def _check_secrets(cls, given: str | list[str]) -> str | list[str]:
        if isinstance(given, str):
            return _checked_secret(given)
        if not 1 <= len(given) <= _MAX_SECRETS:
            raise ValueError(f"must be one secret, or a list of 1 to {_MAX_SECRETS}")
        return [*map(_checked_secret, given)]

    @field_validator("audience")
    @classmethod
    def _check_audience(cls, audience: Audience | None) -> Audience | None:
        if audience and audience.scopes:
            raise ValueError("takes only tenants, since a chat has an owner but no scopes")
        return audience

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
            raise ValueError("must have 1 to 64 letters, digits, dots, - or _")
        return name


def _checked_secret(secret: str) -> str:
    """Libraries disagree on text that is not base64, so a receiver might never match the signature."""
    secret = secret.strip()
    encoded = secret.removeprefix("whsec_").rstrip("=")
    try:
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        raise ValueError(f"must be whsec_ and then base64. {_MAKE_A_SECRET}") from None
    if len(key) < _MIN_SECRET_BYTES:
        raise ValueError(f"must hold at least {_MIN_SECRET_BYTES} bytes. {_MAKE_A_SECRET}")
    return secret


def _check_endpoints(endpoints: list[WebhookSettings]) -> list[WebhookSettings]:
    if len(endpoints) > MAX_ENDPOINTS:
        raise ValueError(f"may have {MAX_ENDPOINTS} endpoints")
    for label, count in Counter(endpoint.label for endpoint in endpoints).items():
        if count > 1:
            raise ValueError(f"has {count} endpoints called {label}. Give each a name of its own")
    return endpoints


Webhooks = Annotated[list[WebhookSettings], AfterValidator(_check_endpoints)]
