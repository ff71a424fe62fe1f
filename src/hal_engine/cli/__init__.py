"""The `hal` command. Each command imports the engine only when it runs, so that `--help` is quick."""

import sys
from io import TextIOWrapper
from typing import Annotated

import typer

from hal_engine.cli.chat import chat
from hal_engine.cli.check import check
from hal_engine.cli.eval import evaluate
from hal_engine.cli.failure import one_line_errors
from hal_engine.cli.serve import serve
from hal_engine.cli.sessions import sessions_app
from hal_engine.cli.users import users_app
from hal_engine.cli.webhooks import webhooks_app


def commands() -> typer.Typer:
    # Typer's own tracebacks can print local variables, and those hold credentials.
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_options)
    for command in (serve, chat, check):
        app.command()(command)
    app.command("eval")(evaluate)
    app.add_typer(sessions_app(), name="sessions")
    app.add_typer(users_app(), name="users")
    app.add_typer(webhooks_app(), name="webhooks")
    return app


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A pipe's encoding may lack a user's letters.
    with one_line_errors():
        commands()(prog_name="hal")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"hal {version('hal-engine')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """HAL Engine: a chat server whose conversations survive reloads, deploys and crashes."""
