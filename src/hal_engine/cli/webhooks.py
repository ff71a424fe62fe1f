"""The `hal webhooks` commands, with which an operator sees and resends the deliveries in a store."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Annotated

import typer

from hal_engine.cli import archive
from hal_engine.cli.sessions import Config, Store
from hal_engine.cli.tables import print_json, print_table
from hal_engine.core.entries import iso
from hal_engine.core.errors import HalError
from hal_engine.core.text import JsonObject
from hal_engine.orchestrator.storage.log import Storage
from hal_engine.orchestrator.storage.plugin_logs import Logs, log_name
from hal_engine.plugins.webhooks.deliveries import KIND, Deliveries, Delivery, Progress

Ids = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="The ids of deliveries.")]
Endpoint = Annotated[str | None, typer.Option(metavar="NAME", help="Only this endpoint's.")]
Limit = Annotated[int, typer.Option(min=1, max=10_000, help="The most to list.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, with each event.")]

_COLUMNS = {
    "id": "Id",
    "endpoint": "Endpoint",
    "type": "Event",
    "timestamp": "Time",
    "attempts": "Attempts",
    "cause": "Cause",
}


def webhooks_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, help="List, resend or discard webhooks that have not arrived.")
    for command in failed, pending, retry, discard:
        app.command()(command)
    return app


def failed(
    config: Config = None,
    store: Store = None,
    endpoint: Endpoint = None,
    limit: Limit = 100,
    as_json: AsJson = False,
) -> None:
    """List the deliveries that were given up, latest first."""
    asyncio.run(_list(_Backlog(config, store, endpoint), limit, as_json, have_failed=True))


def pending(
    config: Config = None,
    store: Store = None,
    endpoint: Endpoint = None,
    limit: Limit = 100,
    as_json: AsJson = False,
) -> None:
    """List the deliveries that are still being tried, latest first."""
    asyncio.run(_list(_Backlog(config, store, endpoint), limit, as_json, have_failed=False))


def retry(
    ids: Ids = None,
    every: Annotated[bool, typer.Option("--all", help="Every failed delivery.")] = False,
    config: Config = None,
    store: Store = None,
    endpoint: Endpoint = None,
) -> None:
    """Have the servers send failed deliveries again, with the same ids and a new round of attempts."""
    _check_choice(ids, every)
    backlog = _Backlog(config, store, endpoint)

    async def run() -> None:
        async with backlog.opened() as deliveries:
            async for delivery in backlog.chosen(ids or ()):
                # One that is pending may be on its way now, and must not be sent twice at once.
                if delivery.progress.has_failed and await deliveries.update(
                    delivery, Progress(), time.time()
                ):
                    print(f"Queued {delivery.id}")
                elif ids:
                    print(f"Left {delivery.id}, which is still being tried")

    asyncio.run(run())


def discard(
    ids: Ids = None,
    every: Annotated[bool, typer.Option("--all", help="Every delivery, failed or pending.")] = False,
    config: Config = None,
    store: Store = None,
    endpoint: Endpoint = None,
) -> None:
    """Delete deliveries for good."""
    _check_choice(ids, every)
    backlog = _Backlog(config, store, endpoint)

    async def run() -> None:
        async with backlog.opened() as deliveries:
            async for delivery in backlog.chosen(ids or ()):
                await deliveries.delete(delivery)
                print(f"Discarded {delivery.id}")

    asyncio.run(run())


class _Backlog:
    """The deliveries in the store that the options name, for one endpoint or for all."""

    def __init__(self, config: str | None, url: str | None, endpoint: str | None) -> None:
        self._store, self._endpoint = archive.source_store(config, url), endpoint
        self._storage = Storage(self._store)
        self._deliveries = Deliveries(Logs(self._storage, KIND))

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Deliveries]:
        async with archive.opened(self._store):
            yield self._deliveries

    async def chosen(self, ids: Sequence[str]) -> AsyncIterator[Delivery]:
        """Yield the deliveries with these ids, or without ids all. If an id is unknown, none is yielded."""
        if ids:
            for named in [await self._require(id) for id in dict.fromkeys(ids)]:
                yield named
            return
        async for head in self._storage.store.heads(KIND, None):
            if delivery := await self._read(log_name(head)):
                yield delivery

    async def _read(self, id: str) -> Delivery | None:
        delivery = await self._deliveries.read(id)
        return delivery if delivery and self._endpoint in (None, delivery.message.endpoint) else None

    async def _require(self, id: str) -> Delivery:
        if delivery := await self._read(id):
            return delivery
        raise HalError("NOT_FOUND", f"There is no delivery {id!r}. It may have arrived, or have expired.")


async def _list(backlog: _Backlog, limit: int, as_json: bool, *, have_failed: bool) -> None:
    rows: list[JsonObject] = []
    async with backlog.opened():
        async for delivery in backlog.chosen(()):
            if delivery.progress.has_failed != have_failed:
                continue
            if len(rows) == limit:
                typer.echo("There are more: raise --limit, or add --endpoint.", err=True)
                break
            rows.append(_row(delivery))
    if as_json:
        print_json({"deliveries": rows})
    else:
        print_table(_COLUMNS, rows)


def _row(delivery: Delivery) -> JsonObject:
    message, progress = delivery.message, delivery.progress
    return {
        "id": delivery.id,
        "endpoint": message.endpoint,
        "attempts": progress.attempts,
        "cause": progress.cause,
        "keptUntil" if progress.has_failed else "nextAttemptAt": iso(delivery.due_at),
        **message.event,
    }


def _check_choice(ids: Sequence[str] | None, every: bool) -> None:
    if bool(ids) == every:
        raise typer.BadParameter("give either ids or --all.")
