"""A sandbox that is a new Docker container for each command."""

import asyncio
import math
import secrets
from collections.abc import Callable
from contextlib import suppress

from hal_engine.plugins.toolkit.sandbox.host import account_for, find_program, run_program
from hal_engine.plugins.toolkit.sandbox.settings import SandboxCommand, SandboxSettings

_ISOLATION = (
    *("--rm", "--init", "--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"),
    *("--pull=never", "--log-driver=none", "--hostname=sandbox"),
)
# Docker's client copies these, passwords included, from its own config file into every container.
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY", "NO_PROXY")
_REMOVAL_SECONDS = 5


class Docker:
    def __init__(self, settings: SandboxSettings) -> None:
        self._settings = settings
        self._docker = find_program("docker", "Docker")

    async def run(self, command: SandboxCommand, output: Callable[[bytes], None]) -> int:
        name = f"hal-{secrets.token_hex(12)}"
        launch = [self._docker, "run", f"--name={name}", f"--user={await account_for(command.workspace)}"]
        launch += [*_ISOLATION, *self._limits(), *_access(command)]
        # A container outlives a server that is killed, so it enforces the time limit itself too.
        seconds = math.ceil(self._settings.timeout_seconds) + _REMOVAL_SECONDS
        launch += ["--entrypoint=timeout", str(self._settings.image), "-s", "KILL", str(seconds)]
        try:
            return await run_program([*launch, *command.arguments], output)
        except BaseException:
            await asyncio.shield(self._remove(name))
            raise

    async def _remove(self, name: str) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_REMOVAL_SECONDS):
                await run_program([self._docker, "rm", "--force", "--volumes", name])

    def _limits(self) -> list[str]:
        settings = self._settings
        return [
            f"--memory={settings.max_memory_bytes}",
            f"--memory-swap={settings.max_memory_bytes}",
            f"--pids-limit={settings.max_processes + 2}",  # init and timeout take two.
            f"--ulimit=fsize={settings.max_file_bytes}",
            "--ulimit=core=0",
            f"--tmpfs=/tmp:exec,mode=1777,size={settings.max_temp_bytes}",
            f"--shm-size={settings.max_temp_bytes}",
        ]


def _access(command: SandboxCommand) -> list[str]:
    source = str(command.workspace).replace('"', '""')  # --mount takes a line of CSV.
    variables = {name: "" for proxy in _PROXIES for name in (proxy, proxy.lower())} | {**command.environment}
    return [
        f"--network={'bridge' if command.network else 'none'}",
        f'--mount=type=bind,"source={source}",target=/workspace{"" if command.writable else ",readonly"}',
        "--workdir=/workspace",
        *(f"--env={name}={value}" for name, value in variables.items()),
    ]
