"""Makes a tool of each module in `toolkit.wasi`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from hal_engine.core.text import JsonObject
from hal_engine.core.tool import ToolContext, ToolResult
from hal_engine.extras import needs
from hal_engine.plugin import Plugin
from hal_engine.plugins.toolkit.settings import ToolkitSettings
from hal_engine.plugins.toolkit.slots import NoSlot, Slots
from hal_engine.plugins.toolkit.wasi.settings import WasiToolSettings
from hal_engine.plugins.toolkit.workspace import Workspaces
from hal_engine.tools.registry import ToolRegistry

_CLEAN_UP_SECONDS = 5


def wasi_plugin(toolkit: ToolkitSettings) -> Plugin:
    with needs("wasi", "toolkit.wasi"):
        from hal_engine.plugins.toolkit.wasi.module import WasiModule
    tools, workspaces = ToolRegistry(), Workspaces(toolkit)
    slots = Slots(toolkit.sandbox.max_concurrent, toolkit.sandbox.max_concurrent_per_user)

    def add(settings: WasiToolSettings) -> WasiModule:
        module = WasiModule(settings, toolkit.files.max_file_bytes)

        async def run(arguments: JsonObject, context: ToolContext) -> ToolResult:
            try:
                async with slots.held(context.user, settings.timeout_seconds):
                    return await module.run(arguments, workspaces.path_of(context))
            except NoSlot:
                return ToolResult("Not run: too many modules are running. Try again.", is_error=True)

        tools.register(
            name=settings.name,
            description=settings.description,
            input_schema=settings.input_schema,
            handler=run,
            danger=settings.workspace,
            idempotent=settings.workspace != "write",
            # A call may wait as long for a slot as it may run.
            timeout_seconds=2 * settings.timeout_seconds + _CLEAN_UP_SECONDS,
        )
        return module

    modules = [add(settings) for settings in toolkit.wasi]

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        for module in modules:
            await module.compile()
        yield

    return Plugin("wasi", lifespan=lifespan, tools=tools)
