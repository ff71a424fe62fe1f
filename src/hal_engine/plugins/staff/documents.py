"""The routes with which staff manage the documents that were added at run time for their own tenant."""

from typing import TYPE_CHECKING, Annotated

from fastapi import APIRouter, Depends, Response

from hal_engine.core.entries import iso
from hal_engine.core.errors import HalError
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User
from hal_engine.host import Host, shared
from hal_engine.transport.http.openapi import documented
from hal_engine.transport.http.request import Admitted
from hal_engine.transport.http.responses import respond

if TYPE_CHECKING:
    from hal_engine.plugins.knowledge.documents.library import Document, Documents

MAX_QUERY_CHARS = 2_000


def has_documents(host: Host, staff: User) -> bool:
    """Staff without a tenant have none, since a document without a tenant is for every tenant."""
    return bool(host.kernel.settings.documents and staff.tenant)


def document_routes(host: Host) -> APIRouter:
    router, settings = APIRouter(), host.kernel.settings.documents

    def library() -> "Documents":
        from hal_engine.plugins.knowledge.documents.library import Documents

        return shared(host, Documents)

    async def audience_of(request: Admitted) -> dict[str, list[str]]:
        if not settings:
            raise HalError("NOT_FOUND", "This server keeps no documents.")
        if not request.user.tenant:
            raise HalError("FORBIDDEN", "Staff manage their own tenant's documents, and you have no tenant.")
        return {"tenants": [request.user.tenant]}

    OwnTenant = Annotated[dict[str, list[str]], Depends(audience_of)]

    @router.get("/documents", **documented({200: None}))
    async def list_documents(audience: OwnTenant) -> Response:
        return respond({"documents": [*map(_described, await library().list(audience=audience))]})

    @router.put("/documents/{name:path}", **documented({200: None}))
    async def put_document(audience: OwnTenant, request: Admitted, name: str) -> Response:
        """Add or replace a document. The body is the file's bytes, and the name gives its format."""
        assert settings
        data = bytes(await request.raw_body(settings.max_file_bytes))
        return respond(_described(await library().add(name, data, audience=audience)))

    @router.delete("/documents/{name:path}", **documented({204: None}))
    async def delete_document(audience: OwnTenant, name: str) -> Response:
        if not await library().remove(name, audience=audience):
            raise HalError("NOT_FOUND", "There is no such document.")
        return Response(status_code=204)

    @router.get("/documents-search", **documented({200: None}))
    async def search_documents(audience: OwnTenant, request: Admitted, q: str = "") -> Response:
        """The passages of the tenant's documents that best match a question."""
        if not q.strip() or len(q) > MAX_QUERY_CHARS:
            raise HalError("INVALID_MESSAGE", f"q must be a question of 1 to {MAX_QUERY_CHARS:,} characters.")
        found = await library().search(request.user, q, audience=audience)
        passages = [{"source": each.source, "heading": each.heading, "text": each.text} for each in found]
        return respond({"passages": passages})

    return router


def _described(document: "Document") -> JsonObject:
    return {"name": document.name, "size": document.size, "addedAt": iso(document.added_at)}
