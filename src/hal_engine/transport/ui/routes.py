"""Routes that only the chat page and the widget use. They are not public API, and may change."""

from collections.abc import Collection

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.responses import FileResponse, RedirectResponse

from hal_engine.config.transport import TransportSettings
from hal_engine.config.ui import LOGO_TYPES, UiSettings
from hal_engine.core.entries import Wire
from hal_engine.core.errors import HalError
from hal_engine.transport.http.request import admitted
from hal_engine.transport.http.responses import respond
from hal_engine.transport.limits.rates import sender_of
from hal_engine.transport.service import Service
from hal_engine.transport.ui.files import SECURITY_HEADERS, STATIC
from hal_engine.transport.ui.look import check_look, look_of
from hal_engine.transport.ui.markdown.budget import MAX_CHARS
from hal_engine.transport.ui.search import search_chats

_MAX_BODY_BYTES = 6 * MAX_CHARS + 10_000
"""JSON may spend six bytes on a character."""
_CHARS_PER_RENDER = 2_000
"""A longer request counts as several against the user's rate."""


class _Info(Wire, frozen=True):
    """What the page needs to know about the server when it loads."""

    mock: bool
    staff: bool
    max_attachments: int
    max_attachment_bytes: int
    max_frame_bytes: int
    views: list[str]
    """The files under `ui/plugins` that the page loads."""


def page_routes(service: Service, views: Collection[str]) -> APIRouter:
    router = APIRouter(prefix="/ui/api", include_in_schema=False)
    ui = service.settings.ui if isinstance(service.settings.ui, UiSettings) else UiSettings()
    check_look(ui)

    @router.get("/look")
    async def look(preferred: str = "", plain: str = "") -> Response:
        """The staff console asks for the `plain` look, since its own texts are in English."""
        chosen = look_of(UiSettings() if plain else ui, preferred.split(","))
        return respond(chosen, 200, {"Cache-Control": "no-cache"})

    @router.get("/logo")
    async def logo() -> Response:
        path = ui.logo or STATIC / "icon.svg"
        headers = {**SECURITY_HEADERS, "Cache-Control": "max-age=300"}
        return FileResponse(path, media_type=LOGO_TYPES[path.suffix.lower()], headers=headers)

    @router.get("/search")
    async def search(request: Request, text: str = "") -> Response:
        caller = await service.admit(request)
        return respond(service.listed(await search_chats(service.sessions, caller.user, text)))

    @router.get("/info")
    async def info(request: Request) -> Response:
        caller = await service.admit(request, "renders")
        limits = service.sessions.runtime.settings
        may_attach = not caller.user.is_guest or service.sessions.runtime.guests_may_attach
        frame_bytes = service.settings.max_frame_bytes
        return respond(
            _Info(
                service.is_mock,
                service.has_staff,
                limits.max_attachments if may_attach else 0,
                limits.max_attachment_bytes,
                frame_bytes,
                [*views],
            )
        )

    @router.post("/markdown")
    async def markdown(raw: Request) -> Response:
        from hal_engine.transport.ui.markdown.batch import Batch, render_all  # Its parsers are slow to load.

        async with admitted(service, raw, "renders") as request:
            sources = (await request.body(Batch, _MAX_BODY_BYTES)).sources
            if (chars := sum(len(source.text) for source in sources)) > MAX_CHARS:
                raise HalError("TOO_LARGE", f"A request may hold {MAX_CHARS} characters of Markdown.")
            for _ in range(chars // _CHARS_PER_RENDER):
                await request.count("renders")
            return respond(
                await service.gate.admission.compute(sender_of(request.user), lambda: render_all(sources))
            )

    return router


def lead_to_page(app: FastAPI, settings: TransportSettings) -> None:
    """Redirect `/` to the page, unless the app has a route of its own there."""

    async def root() -> Response:
        return RedirectResponse(f".{settings.base_path}/ui/")

    app.add_api_route("/", root, include_in_schema=False)
