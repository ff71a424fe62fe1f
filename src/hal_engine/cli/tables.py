"""Prints what the commands list, so that no stored text can act on the terminal."""

import json
import sys
from collections.abc import Mapping, Sequence

from hal_engine.core.text import JsonObject, printable


def print_json(value: JsonObject) -> None:
    print(json.dumps(value, indent=2))  # The output is ASCII, so it has no raw control characters.


def print_table(headings: Mapping[str, str], objects: Sequence[JsonObject]) -> None:
    """Print a column for each key of `headings`: as a table on a terminal, and otherwise with tabs."""
    rows = [[printable(each[key]) for key in headings] for each in objects]
    if not sys.stdout.isatty():
        for row in rows:
            print(*row, sep="\t")
        return
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    # People copy ids, so in a narrow window only the other columns wrap.
    columns = (Column(name, no_wrap=key == "id", overflow="fold") for key, name in headings.items())
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table)
