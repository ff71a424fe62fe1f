"""The `hal serve` command."""

import logging
import os
import re
import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hal_engine.cli.failure import one_line_errors
from hal_engine.cli.logs import set_up_logging
from hal_engine.core.errors import ConfigError

if TYPE_CHECKING:
    from hal_engine.cli.workers import Load
    from hal_engine.engine import Engine

# This is longer than the default shutdown grace, so that running turns can finish.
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
    workers: Annotated[int, typer.Option(min=1, max=256, help="How many processes share the port.")] = 1,
) -> None:
    """Serve chat over WebSocket and HTTP."""
    if reload and workers > 1:
        raise ConfigError(
            "--reload restarts a single process, for development. Leave out --workers or --reload."
        )
    token = _token()
    run = partial(_run, partial(_load, target, model, base_url, token), host, port, token, workers)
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


def _load(target: str | None, model: str | None, base_url: str | None, token: str) -> tuple["Engine", bool]:
    """Set up logging and build the engine, as each serving process must do for itself.

    The second result says whether the engine accepts `token`, which it does if it has no `auth` of its own.
    """
    from hal_engine.cli.target import load_engine
    from hal_engine.transport.ui.routes import lead_to_page

    set_up_logging()
    engine, uses_token = load_engine(target, model=model, base_url=base_url, token=token)
    if engine.settings.transport.ui:
        lead_to_page(engine.app, engine.settings.transport)
    return engine, uses_token


def _run(load: "Load", host: str | None, port: int | None, token: str, workers: int) -> None:
    """Serve until the process is stopped. With --reload, this is all that a child process does."""
    from hal_engine.cli.workers import run_workers

    with one_line_errors():
        engine, uses_token = load()
        transport = engine.settings.transport

        def announce(url: str) -> None:
            print(f"HAL Engine is serving at {url}", flush=True)
            if uses_token:
                print(f"{url}/ui/#token={token}" if transport.ui else f"Token: {token}", flush=True)

        if workers == 1:
            engine.run(host=host, port=port, on_listening=announce)
        else:
            run_workers(engine, load, workers, host, port, announce)


def _run_on_every_change(run: Callable[[], None], target: str | None) -> None:
    from watchfiles import PythonFilter, run_process

    from hal_engine.cli.target import directory_of

    set_up_logging()
    directory = directory_of(target)
    if not directory.is_dir():
        raise ConfigError(f"{target}: there is no directory {directory}.")
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    # The config is the only data file that is watched, so that a tool which writes JSON does not restart the
    # server.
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
