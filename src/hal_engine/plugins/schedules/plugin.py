"""Sets up schedules."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec import to_builtins

from hal_engine.core.errors import HalError, StoreFull
from hal_engine.core.user import User
from hal_engine.diagnostics import log_failure
from hal_engine.host import Host, shared
from hal_engine.plugin import Plugin
from hal_engine.plugins.schedules.logs import SCHEDULE
from hal_engine.plugins.schedules.routes import known_schedule, schedule_routes
from hal_engine.plugins.schedules.schedules import Schedules
from hal_engine.plugins.schedules.settings import SchedulingSettings

_RECONCILE_EVERY_SECONDS = 60


def setup(settings: SchedulingSettings, host: Host) -> list[Plugin]:
    schedules = shared(host, Schedules)

    async def keep_reconciling() -> None:
        """Store the config's schedules again, since in a rolling deploy an old process may write last."""
        while True:
            await asyncio.sleep(_RECONCILE_EVERY_SECONDS)
            try:
                await schedules.reconcile()
            except Exception as error:
                if not isinstance(error, HalError):
                    log_failure("Reconciling the schedules", error)

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        with suppress(StoreFull):  # The engine must start on a full store, so that it can be emptied.
            await schedules.reconcile()
        async with schedules.handlers.running(keep_reconciling()):
            yield

    async def export_user(user: User) -> object:
        return [
            to_builtins(known_schedule(each)) | ({"checkpoint": each.checkpoint} if each.checkpoint else {})
            for each in await schedules.of(user)
        ]

    is_served = bool({"schedules", "scheduling"} & host.kernel.settings.model_fields_set)
    routes = schedule_routes(schedules) if is_served else None
    view = Path(__file__).with_name("view.js") if is_served else None
    # The lifespan stores the config's schedules. It is a plugin of its own, so that `hal users` skips it.
    return [
        Plugin("scheduling", lifespan=lifespan, on_due={SCHEDULE: schedules.wake}),
        Plugin("schedules", routes=routes, view=view, export_user=export_user),
    ]
