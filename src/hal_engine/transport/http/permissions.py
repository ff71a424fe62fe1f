"""The HTTP routes with which users see and revoke the tools that they have allowed for good."""

from collections.abc import Sequence

from fastapi import APIRouter, Response

from hal_engine.core.entries import Wire, iso
from hal_engine.transport.http.openapi import documented
from hal_engine.transport.http.request import GUARDS, Admitted
from hal_engine.transport.http.responses import respond


class KnownPermission(Wire, frozen=True):
    tool_name: str
    granted_at: str


class KnownPermissions(Wire, frozen=True):
    permissions: Sequence[KnownPermission]


router = APIRouter(prefix="/permissions", tags=["permissions"], dependencies=GUARDS)


@router.get("", **documented({200: KnownPermissions}))
async def list_permissions(request: Admitted) -> Response:
    granted = await request.service.sessions.runtime.permissions.of(request.user)
    return respond(KnownPermissions([KnownPermission(p.tool_name, iso(p.granted_at)) for p in granted]))


@router.delete("/{tool_name}", **documented({204: None}))
async def revoke_permission(tool_name: str, request: Admitted) -> Response:
    await request.service.sessions.runtime.permissions.revoke(request.user, tool_name)
    return Response(status_code=204)
