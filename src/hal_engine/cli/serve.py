"""`hal serve`"""

import logging
import os
import re
import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from hal_engine.cli.failure import one_line_errors
from hal_engine.cli.logs import set_up_logging
from hal_engine.core.errors import ConfigError

# Longer than the default shutdown grace, so that running turns finish.
_RELOAD_KILLS_AFTER_SECONDS = 30


def serve(
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="[CONFIG]", help="A config file, or module:engine. Without one: the mock model."
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="TYPE:MODEL", help="Use this model.")] = None,
    base_url: Annotated[str | None, typer.Option(metavar="URL", help="Where the model's API is.")] = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="The port. 0 picks a free one.")] = None,
    reload: Annotated[bool, typer.Option("--reload", help="Restart when code or config changes.")] = False,
) -> None:
    """Serve chat over WebSocket and HTTP."""
    run = partial(_run, target, model, base_url, host, port, _token())
    if reload:
        _run_on_every_change(run, target)
    else:
        run()


def _token() -> str:
    token = os.environ.get("HAL_TOKEN", "").strip() or secrets.token_urlsafe(24)
    if not re.fullmatch(r"[A-Za-z0-9._~-]+", token):
        raise ConfigError(
            "HAL_TOKEN goes in a link and a subprotocol, so use only letters, digits and . _ ~ -"
        )
    return token


def _run(
    target: str | None,
    model: str | None,
    base_url: str | None,
    host: str | None,
    port: int | None,
    token: str,
) -> None:
    """Under --reload this is the whole life of a child process, so it does its own set-up."""
    from hal_engine.cli.target import load_engine

    with one_line_errors():
        set_up_logging()
        engine, uses_token = load_engine(target, model=model, base_url=base_url, token=token)

        def announce(url: str) -> None:
            print(f"HAL Engine is serving at {url}", flush=True)
            if uses_token:
                print(f"{url}/ui/#token={token}", flush=True)

        engine.run(host=host, port=port, on_listening=announce)


def _run_on_every_change(run: Callable[[], None], target: str | None) -> None:
    from watchfiles import PythonFilter, run_process

    from hal_engine.cli.target import directory_of

    set_up_logging()
    directory = directory_of(target)
    if not directory.is_dir():
        raise ConfigError(f"{target}: there is no directory {directory}.")
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    # Only the config itself counts among data files: a tool that writes JSON must not restart the server.
    config = directory / Path(target or "").name
    is_code = PythonFilter()
    run_process(
        directory,
        target=run,
        target_type="function",
        watch_filter=lambda change, path: Path(path) == config or is_code(change, path),
        callback=lambda _: logging.getLogger(__name__).info("A file changed: restarting."),
        sigint_timeout=_RELOAD_KILLS_AFTER_SECONDS,
        ignore_permission_denied=True,
    )
