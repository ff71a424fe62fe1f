"""The `hal sessions` commands: their options, and what they print."""

import asyncio
import json
import math
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Annotated

import typer

from hal_engine.cli import archive
from hal_engine.cli.copy import Outcome
from hal_engine.cli.export import export_of, summary
from hal_engine.core.store import Head
from hal_engine.core.text import JsonObject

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
# Python calls these unprintable, but they are harmless, and Persian words and emoji need them.
_ZERO_WIDTH_JOINERS = "\u200c\u200d"


def sessions_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, help="List, export, delete or copy stored sessions.")
    app.command("list")(list_sessions)
    app.command()(export)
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
        _print_json({"sessions": rows, "next": cursor})
        return
    _print_rows([[_printable(row[key]) for key in _COLUMNS] for row in rows])
    if cursor:
        print(f"There are more: add --before {_printable(cursor)}", file=sys.stderr)


def export(
    id: Annotated[str, typer.Argument(metavar="ID")], config: Config = None, store: Store = None
) -> None:
    """Print a session's full trace as JSON."""
    _print_json(export_of(*asyncio.run(archive.read(archive.source_store(config, store), id))))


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
                    f"Refused {head.kind} {_printable(head.id)}: the destination's differs.", file=sys.stderr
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


def _printable(value: object) -> str:
    """Escape the characters in a user's text that a terminal would treat as commands."""
    text = "" if value is None else str(value)
    return "".join(c if c.isprintable() or c in _ZERO_WIDTH_JOINERS else ascii(c)[1:-1] for c in text)


def _print_json(value: JsonObject) -> None:
    print(json.dumps(value, indent=2))  # The output is ASCII, so it has no raw control characters.


def _print_rows(rows: Sequence[Sequence[str]]) -> None:
    if not sys.stdout.isatty():
        for row in rows:
            print(*row, sep="\t")
        return
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    # People copy ids, so in a narrow window only the other columns wrap.
    columns = (Column(name, no_wrap=key == "id", overflow="fold") for key, name in _COLUMNS.items())
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table)
