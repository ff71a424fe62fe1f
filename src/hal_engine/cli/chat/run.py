"""Connects the parts of `hal chat`: a server, a client, and either a terminal or a pipe."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, redirect_stderr, redirect_stdout
from functools import partial
from io import TextIOWrapper
from typing import cast

from rich.console import Console

from hal_engine.cli.chat.client import Client
from hal_engine.cli.chat.keyboard import Keyboard
from hal_engine.cli.chat.piped import answer_once, read_message
from hal_engine.cli.chat.server import Address, server_of
from hal_engine.cli.chat.terminal import converse
from hal_engine.cli.chat.text import SideOutput, literal
from hal_engine.cli.logs import set_up_logging

Frontend = Callable[[Client], Awaitable[int]]


def run(
    target: str | None, model: str | None, base_url: str | None, session_id: str | None, agent: str | None
) -> int:
    """Run the chat, and return the exit status."""
    cast(TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")
    errors = Console(file=sys.stderr, soft_wrap=True)
    frontend: Frontend
    if sys.stdin.isatty() and sys.stdout.isatty():
        console = Console(file=sys.stdout)
        frontend = partial(converse, console, Keyboard(sys.stdout))
        side_output = SideOutput(console if errors.is_terminal else errors)
    else:
        frontend, side_output = (
            partial(answer_once, read_message(errors), sys.stdout, errors),
            SideOutput(errors),
        )
    os.environ.setdefault("LOG_LEVEL", "warning")
    # A config's tools run in this process, and what they print or log is no part of the answer.
    with redirect_stdout(side_output), redirect_stderr(side_output):
        set_up_logging()
        return asyncio.run(_chat(server_of(target, model, base_url), session_id, agent, frontend, errors))


async def _chat(
    server: AbstractAsyncContextManager[Address],
    session_id: str | None,
    agent: str | None,
    frontend: Frontend,
    errors: Console,
) -> int:
    async with server as address:
        client = Client(address, session_id, agent)
        try:
            async with client:
                return await frontend(client)
        finally:
            if client.chat.is_stored:
                errors.print(literal(f"To go on with this chat, add --session {client.session_id}", "dim"))
