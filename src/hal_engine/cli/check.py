"""The `hal check` command, which validates a config without serving it."""

import asyncio
import sys
from typing import Annotated

import typer


def check(
    target: Annotated[str, typer.Argument(metavar="CONFIG", help="A config file, or module:engine.")],
    connect: Annotated[
        bool, typer.Option("--connect", help="Try each model, the store, the broker and each MCP server.")
    ] = False,
    user: Annotated[str, typer.Option(help="The user that api_key and token functions are given.")] = "local",
    timeout: Annotated[float, typer.Option(min=0.1, help="The seconds that each connection may take.")] = 60,
) -> None:
    """Validate a config file. Without --connect, nothing is started and no file is made."""
    from hal_engine.cli.target import load_engine

    # The config's imports would otherwise leave a __pycache__ behind.
    sys.dont_write_bytecode = True
    engine, _ = load_engine(target)
    if connect:
        from hal_engine.cli.connect import try_connections
        from hal_engine.core.user import User
        from hal_engine.engine import kernel_of

        if not asyncio.run(try_connections(kernel_of(engine), User(user), timeout)):
            raise typer.Exit(1)
    print(f"{target}: OK")
