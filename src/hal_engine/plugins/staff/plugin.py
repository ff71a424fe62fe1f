"""Sets up the staff plugin."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends
from pydantic import Field

from hal_engine.core.hooks import ToolCallEvent
from hal_engine.core.tool import Note, Ruling, ToolResult, is_among
from hal_engine.host import Host
from hal_engine.plugin import Plugin
from hal_engine.plugins.notes import HANDOFF, STAFF
from hal_engine.plugins.staff import console_files, feedback
from hal_engine.plugins.staff.access import Access
from hal_engine.plugins.staff.actions import action_routes
from hal_engine.plugins.staff.documents import document_routes
from hal_engine.plugins.staff.index.follower import Follower
from hal_engine.plugins.staff.index.location import database_for
from hal_engine.plugins.staff.lists import list_routes
from hal_engine.plugins.staff.settings import StaffSettings
from hal_engine.tools.registry import ToolRegistry


def setup(settings: StaffSettings, host: Host) -> Plugin:
    access = Access(settings, host.kernel.sessions)
    host.kernel.has_approvers = host.kernel.service.has_staff = True
    follower = Follower(database_for(settings.index, host.kernel.settings.session_store), host)

    for_staff = APIRouter(prefix="/staff", tags=["staff"], dependencies=[Depends(access.require_staff)])
    for_staff.include_router(action_routes(access))
    for_staff.include_router(list_routes(follower, access, host))
    for_staff.include_router(document_routes(host))
    routes = APIRouter()
    routes.include_router(for_staff)
    routes.include_router(feedback.router)

    async def policy(event: ToolCallEvent) -> Ruling | None:
        scopes = (scope for pattern, scope in settings.approvers.items() if is_among(event.name, [pattern]))
        return next((Ruling("ask", approver=scope) for scope in scopes), None)

    return Plugin(
        STAFF,
        routes=routes,
        # The console is made of the chat page's modules, so it comes and goes with the page.
        open_routes=console_files.router if host.kernel.service.settings.ui else None,
        view=Path(__file__).with_name("view.js"),
        lifespan=follower.running,
        observe=follower.observe,
        erase_user=follower.erase_user,
        tools=_hand_off_tool() if settings.hand_off else None,
        policy=policy if settings.approvers else None,
    )


def _hand_off_tool() -> ToolRegistry:
    tools = ToolRegistry()

    @tools.tool(idempotent=True)
    async def hand_off(reason: Annotated[str, Field(min_length=1, max_length=2_000)]) -> ToolResult:
        """Ask for a human to take over this chat. Use it when the user asks for one, or you cannot help.

        Args:
            reason: What the user needs, in a sentence or two for the person who takes over.
        """
        return ToolResult(
            "Staff have been asked to take over, which may take a while. Tell the user so.",
            notes=[Note(HANDOFF, {"reason": reason}, shown=True)],
        )

    return ToolRegistry(replace(tool, for_children=False) for tool in tools)
