"""Customers and staff of two tenants. A token is `id.tenant.scope.scope`."""

from hal_engine import User, bearer_token

ADA, SAM, KIM = "ada.acme", "sam.acme.staff.supervisor", "kim.acme.staff"
STRANGER = "sam.globex.staff.supervisor"


async def from_token(connection):
    if token := bearer_token(connection):
        id, tenant, *scopes = token.split(".")
        return User(id, tenant or None, scopes=scopes, claims={"name": id.title()})
    return None
