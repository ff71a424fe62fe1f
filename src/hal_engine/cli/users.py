"""The `hal users` commands, which export or erase all that is kept about one person."""

import asyncio
import json
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from hal_engine.cli import archive
from hal_engine.core.errors import ContractError
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User
from hal_engine.orchestrator.personal_data.export import MAX_EXPORT_BYTES

if TYPE_CHECKING:
    from hal_engine.engine import Engine

UserId = Annotated[str, typer.Argument(metavar="USER", help="The user's id.")]
Config = Annotated[
    str | None,
    typer.Option("--config", metavar="CONFIG", help="The config file or module:engine that the server runs."),
]
Tenant = Annotated[str | None, typer.Option(help="The user's tenant, if they have one.")]


def users_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, help="Export or erase all that is kept about one person.")
    app.command()(export)
    app.command()(erase)
    return app


def export(
    id: UserId,
    config: Config = None,
    tenant: Tenant = None,
    max_bytes: Annotated[int, typer.Option(min=1, help="Refuse if there is more data.")] = MAX_EXPORT_BYTES,
) -> None:
    """Print a user's chats, files and all that plugins keep about them, as JSON."""
    from hal_engine.engine import for_maintenance

    user, engine = _user(id, tenant), _engine(config)

    async def collect() -> JsonObject:
        async with for_maintenance(engine):
            return await engine.export_user(user, max_bytes=max_bytes)

    json.dump(asyncio.run(collect()), sys.stdout, indent=2)  # As ASCII, so no control character is printed.
    print()


def erase(
    id: UserId,
    config: Config = None,
    tenant: Tenant = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
) -> None:
    """Erase all that is kept about a user. It takes some seconds, in which running servers notice."""
    from hal_engine.engine import for_maintenance

    user, engine = _user(id, tenant), _engine(config)
    who = f"{id!r} (no tenant)" if tenant is None else f"{id!r} of the tenant {tenant!r}"
    if not yes:
        typer.confirm(f"Erase all that is kept about {who}? This cannot be undone.", abort=True, err=True)

    async def erase_and_count() -> int:
        async with for_maintenance(engine) as sessions:
            chats = await sessions.find(user, None, 1)
            await engine.erase_user(user)
            return len(chats)

    had_chats = asyncio.run(erase_and_count())
    print(f"Erased {who}")
    if not had_chats:
        print("This user had no chats. If you expected some, check the id and --tenant.", file=sys.stderr)


def _user(id: str, tenant: str | None) -> User:
    try:
        return User(id, tenant)
    except ContractError as error:
        raise typer.BadParameter(str(error), param_hint="USER") from None


def _engine(config: str | None) -> "Engine":
    from hal_engine.cli.target import load_engine

    engine, _ = load_engine(config)
    archive.existing(engine.settings.session_store)
    return engine
