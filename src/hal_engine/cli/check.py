"""The `hal check` command, which validates a config without serving it."""

import sys
from typing import Annotated

import typer


def check(
    target: Annotated[str, typer.Argument(metavar="CONFIG", help="A config file, or module:engine.")],
) -> None:
    """Validate a config file. Nothing is started and no file is made."""
    from hal_engine.cli.target import load_engine

    # The config's imports would otherwise leave a __pycache__ behind.
    sys.dont_write_bytecode = True
    load_engine(target)
    print(f"{target}: OK")
