"""The host's side of the built-in sandboxes: their programs, and the account that commands run as."""

import asyncio
import os
import shutil
import signal
from asyncio.subprocess import Process
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT
from typing import NamedTuple

from hal_engine.core.errors import ConfigError

NOBODY = 65534


class Account(NamedTuple):
    user: int
    group: int

    def __str__(self) -> str:
        return f"{self.user}:{self.group}"


def find_program(name: str, package: str) -> str:
    if path := shutil.which(name):
        return path
    raise ConfigError(f"toolkit.sandbox: {name} is not on PATH, and bash and git need it. Install {package}.")


async def run_program(
    arguments: Sequence[str],
    output: Callable[[bytes], None] = lambda data: None,
    environment: Mapping[str, str] | None = None,
) -> int:
    """Run a program and return its exit status, as a shell would report it.

    The program gets a process group of its own, and cancelling the call kills the whole group.
    """
    # The start is shielded, because asyncio would kill only the first process and not its children.
    starting = asyncio.create_task(
        asyncio.create_subprocess_exec(
            *arguments,
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=STDOUT,
            env=environment,
            cwd="/",
            start_new_session=True,
        )
    )
    try:
        status = await _read_until_exit(await asyncio.shield(starting), output)
    except BaseException:
        await asyncio.shield(_kill(starting))
        raise
    return status if status >= 0 else 128 - status


async def _read_until_exit(process: Process, output: Callable[[bytes], None]) -> int:
    assert process.stdout
    while data := await process.stdout.read(65_536):
        output(data)
        await asyncio.sleep(0)  # Reading buffered output does not yield to the event loop.
    return await process.wait()


async def _kill(starting: Awaitable[Process]) -> None:
    process = await starting
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(TimeoutError):
        async with asyncio.timeout(5):
            await _read_until_exit(process, lambda data: None)


async def account_for(workspace: Path) -> Account:
    """Return the account that commands run as, which is the server's own unless that is root.

    If it is, commands run as the workspace's owner, who is given root's files in it. Even without
    capabilities, root has no process limit, owns the devices, and can leave a set-user-ID program behind.
    """
    if os.geteuid():
        return Account(os.geteuid(), os.getegid())
    folder = await asyncio.to_thread(workspace.stat)
    account = Account(folder.st_uid or NOBODY, folder.st_gid or NOBODY)
    # A file that vanishes meanwhile fails chown, and is no reason to refuse the command.
    chown = ["chown", "--recursive", "--no-dereference", "--preserve-root", "--from=0"]
    await run_program([*chown, str(account), f"{workspace}/"])
    return account


def refuse_folder_of_root(folder: Path) -> None:
    """Raise ConfigError for a shared folder that root owns, since `account_for` would give its files away."""
    if os.geteuid() == 0 and folder.is_dir() and folder.stat().st_uid == 0 and any(folder.iterdir()):
        raise ConfigError(
            f"toolkit.root: {folder} belongs to root, and commands never run as root. Run the server as "
            f"another user, or give the folder away: chown -R {NOBODY}:{NOBODY} {folder}"
        )
