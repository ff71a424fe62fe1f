"""The `hal sessions` commands: their options, and what they print."""

import asyncio
import math
import sys
from collections import Counter
from typing import Annotated

import typer

from hal_engine.cli import archive
from hal_engine.cli.copy import Outcome
from hal_engine.cli.export import decoded, export_of, summary
from hal_engine.cli.tables import print_json, print_table
from hal_engine.core.store import Head
from hal_engine.core.text import printable
from hal_engine.core.user import User

Config = Annotated[
    str | None,
    typer.Option("--config", metavar="CONFIG", help="Use the store of this config file or module:engine."),
]
Store = Annotated[str | None, typer.Option(metavar="URL", help="Use this store. The default is ./hal.db.")]

_COLUMNS = {
    "id": "Id",
    "updatedAt": "Updated",
    "tenant": "Tenant",
    "user": "User",
    "entryCount": "Entries",
    "title": "Title",
}


def sessions_app() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True, help="List, export, delete or copy stored sessions, or make a case of one."
    )
    app.command("list")(list_sessions)
    app.command()(export)
    app.command()(case)
    app.command()(delete)
    app.command()(copy)
    return app


def list_sessions(
    config: Config = None,
    store: Store = None,
    user: Annotated[str | None, typer.Option(help="Only this user's. Add --tenant if they have one.")] = None,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="The size of a page.")] = 50,
    before: Annotated[str | None, typer.Option(metavar="CURSOR", help="Go on from an earlier page.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List sessions, latest first."""
    if user == "":
        raise typer.BadParameter("it is empty.", param_hint="--user")
    start = None if before is None else _parse_cursor(before)
    heads = asyncio.run(archive.find(archive.source_store(config, store), user, tenant, start, limit + 1))
    rows = [summary(head) for head in heads[:limit]]
    cursor = f"{heads[-2].updated_at}:{heads[-2].id}" if len(heads) > limit else None
    if as_json:
        print_json({"sessions": rows, "next": cursor})
        return
    print_table(_COLUMNS, rows)
    if cursor:
        print(f"There are more: add --before {printable(cursor)}", file=sys.stderr)


def export(
    id: Annotated[str, typer.Argument(metavar="ID")], config: Config = None, store: Store = None
) -> None:
    """Print a session's full trace as JSON."""
    print_json(export_of(*asyncio.run(archive.read(archive.source_store(config, store), id))))


def case(
    id: Annotated[str, typer.Argument(metavar="ID")], config: Config = None, store: Store = None
) -> None:
    """Print a session as a case for `hal eval`, with the results that its tools gave."""
    from hal_engine.evaluation.recorded import case_file

    head, log = asyncio.run(archive.read(archive.source_store(config, store), id))
    sys.stdout.buffer.write(case_file(id, User.from_owner(head.owner), decoded(head, log)))


def delete(
    ids: Annotated[list[str], typer.Argument(metavar="ID...")], config: Config = None, store: Store = None
) -> None:
    """Delete sessions for good. It takes some seconds, in which running servers notice."""
    ids = list(dict.fromkeys(ids))
    asyncio.run(archive.delete(archive.source_store(config, store), ids))
    for id in ids:
        print(f"Deleted {id}")


def copy(
    to: Annotated[str, typer.Option(metavar="URL", help="The store to copy to.")],
    config: Config = None,
    store: Store = None,
) -> None:
    """Copy all sessions, files and plugins' data to another store. Run it again to copy what is new."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    source, target = archive.source_store(config, store, whole=True), archive.destination_store(to)
    outcomes = Counter[Outcome]()
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        task = progress.add_task("Copying", total=None)

        def report(head: Head, outcome: Outcome) -> None:
            outcomes[outcome] += 1
            progress.advance(task)
            if outcome == "refused":
                print(
                    f"Refused {head.kind} {printable(head.id)}: the destination's differs.", file=sys.stderr
                )

        asyncio.run(archive.copy(source, target, lambda total: progress.update(task, total=total), report))
    print("Logs:", ", ".join(f"{n} {outcome}" for outcome, n in sorted(outcomes.items())) or "none")
    if outcomes["refused"]:
        raise typer.Exit(1)


def _parse_cursor(cursor: str) -> tuple[float, str]:
    time, _, id = cursor.partition(":")
    try:
        if id and id.isprintable() and math.isfinite(float(time)):
            return float(time), id
    except ValueError:
        pass
    raise typer.BadParameter("give the cursor that the last page printed.", param_hint="--before")
