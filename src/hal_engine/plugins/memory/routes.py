"""The routes with which users see and erase what is remembered about them."""

from collections.abc import Sequence

from fastapi import APIRouter, Response

from hal_engine.core.entries import Wire, iso
from hal_engine.core.errors import HalError
from hal_engine.core.user import User
from hal_engine.plugins.memory.facts import Facts
from hal_engine.transport.http.openapi import documented
from hal_engine.transport.http.request import Admitted
from hal_engine.transport.http.responses import respond


class KnownFact(Wire, frozen=True):
    id: str
    text: str
    created_at: str


class KnownFacts(Wire, frozen=True):
    facts: Sequence[KnownFact]


async def known_facts(memory: Facts, user: User) -> list[KnownFact]:
    return [KnownFact(fact.id, fact.text, iso(fact.created_at)) for fact in await memory.of(user)]


def memory_routes(memory: Facts) -> APIRouter:
    router = APIRouter(prefix="/memory", tags=["memory"])

    @router.get("", **documented({200: KnownFacts}))
    async def list_facts(request: Admitted) -> Response:
        """List the caller's facts, newest first."""
        return respond(KnownFacts(await known_facts(memory, request.user)))

    @router.delete("", **documented({204: None}))
    async def erase_facts(request: Admitted) -> Response:
        await memory.erase(request.user)
        return Response(status_code=204)

    # The id is matched as a path, so that an empty one is refused and not redirected to the route above.
    @router.delete("/{id:path}", **documented({204: None}))
    async def erase_fact(id: str, request: Admitted) -> Response:
        if not await memory.erase(request.user, id):
            raise HalError("NOT_FOUND", "You have no such fact.")
        return Response(status_code=204)

    return router
