"""Who is calling."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from hal_engine.core.errors import ContractError

MAX_OWNER_CHARS = 2_000
"""An index of PostgreSQL holds little more."""
GUEST_PREFIX = "hal-guest-"


@dataclass(frozen=True)
class User:
    """A person, as your authenticator or your own code names them. Two tenants may use the same id."""

    id: str
    tenant: str | None = None
    scopes: Collection[str] = ()
    claims: Mapping[str, object] = field(default_factory=dict, repr=False)
    """Claims are never stored, so a turn that continues in another process finds them empty."""
    expires_at: float | datetime | None = None
    """When the credential ends, as a datetime or Unix seconds. Open sockets are closed then."""

    def __post_init__(self) -> None:
        if not isinstance(self.id, str) or not self.id:
            raise ContractError("User.id must be a non-empty string.")
        if len(self.owner) > MAX_OWNER_CHARS:
            raise ContractError(
                f"User.id and User.tenant may have {MAX_OWNER_CHARS} characters together, as JSON."
            )
        if isinstance(self.scopes, str):
            raise ContractError("User.scopes must be a list of strings, not one string.")

    @cached_property
    def owner(self) -> str:
        """Tenant and id as one ASCII key that no other user shares."""
        return json.dumps([self.tenant, self.id], separators=(",", ":"))

    @property
    def is_guest(self) -> bool:
        """Whether this is an anonymous visitor, whom `auth.guests` let in."""
        return self.id.startswith(GUEST_PREFIX)

    @classmethod
    def from_owner(cls, owner: str) -> "User":
        tenant, id = json.loads(owner)
        return cls(id, tenant)
