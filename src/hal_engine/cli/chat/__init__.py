"""The `hal chat` command."""

from typing import Annotated

import typer


def chat(
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="[CONFIG or URL]",
            help="A config file, module:engine, or a running server. Without one: the mock model.",
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="TYPE:MODEL", help="Use this model.")] = None,
    base_url: Annotated[str | None, typer.Option(metavar="URL", help="Where the model's API is.")] = None,
    session: Annotated[str | None, typer.Option(metavar="ID", help="Go on with this chat.")] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Chat with this agent.")] = None,
) -> None:
    """Chat in the terminal, or answer one message from standard input."""
    from hal_engine.cli.chat.run import run

    raise typer.Exit(run(target, model, base_url, session, agent))
