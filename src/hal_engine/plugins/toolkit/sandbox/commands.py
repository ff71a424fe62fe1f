"""Runs commands in whichever sandbox is chosen, within limits on time, output and how many run at once."""

import asyncio
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from hal_engine.core.errors import ConfigError
from hal_engine.core.text import one_line
from hal_engine.core.tool import ToolContext, ToolResult
from hal_engine.core.user import User
from hal_engine.plugins.toolkit.sandbox.bubblewrap import Bubblewrap
from hal_engine.plugins.toolkit.sandbox.docker import Docker
from hal_engine.plugins.toolkit.sandbox.host import refuse_folder_of_root
from hal_engine.plugins.toolkit.sandbox.settings import Sandbox, SandboxCommand
from hal_engine.plugins.toolkit.settings import ToolkitSettings
from hal_engine.plugins.toolkit.slots import NoSlot, Slots
from hal_engine.plugins.toolkit.workspace import Workspaces

MAX_COMMAND_CHARS = 30_000  # As UTF-8, this fits the 128 KiB that Linux allows one argument.

_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8", "TERM": "dumb"}
_CLEAN_UP_SECONDS = 15
_TRIAL_SECONDS = 30


def _open_sandbox(toolkit: ToolkitSettings) -> Sandbox:
    settings = toolkit.sandbox
    if settings.custom:
        return settings.custom
    for root in Workspaces(toolkit).roots:
        if root.is_shared:
            refuse_folder_of_root(root.path)
    return Docker(settings) if settings.type == "docker" else Bubblewrap(settings)


class Commands:
    def __init__(self, toolkit: ToolkitSettings) -> None:
        self._toolkit, self._settings = toolkit, toolkit.sandbox
        self._sandbox, self._workspaces = _open_sandbox(toolkit), Workspaces(toolkit)
        self._slots = Slots(self._settings.max_concurrent, self._settings.max_concurrent_per_user)
        self.longest_seconds = 2 * self._settings.timeout_seconds + _CLEAN_UP_SECONDS
        """The longest time that a call may take to wait for a free slot, run, and be cleaned up."""

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Run a trial command at start-up. Raises ConfigError if the allowed tools cannot run here."""
        # A shared folder changes owner now, before a file tool can put a file of root's in it.
        shared = [root for root in self._workspaces.roots if root.is_shared]
        for root in shared:
            await asyncio.to_thread(root.create, User("anyone"))
            await self._try_in(root.path)
        if not shared:
            with TemporaryDirectory() as folder:
                await self._try_in(Path(folder))
        yield

    async def _try_in(self, workspace: Path) -> None:
        script = "git --version" if "git" in self._toolkit.allow else "true"
        trial_output = bytearray()
        trial = SandboxCommand(["bash", "-c", script], _ENVIRONMENT, workspace, False, False)
        try:
            async with asyncio.timeout(_TRIAL_SECONDS):
                status = await self._sandbox.run(trial, trial_output.extend)
        except OSError as error:
            raise ConfigError(f"toolkit.sandbox: no command can run here: {error!r}") from error
        if status:
            cause = one_line(trial_output.decode(errors="replace"), 1_000) or f"exit status {status}"
            raise ConfigError(f"toolkit.sandbox: no command can run here: {cause}")

    async def run(
        self, context: ToolContext, arguments: Sequence[str], *, read_only: bool = False
    ) -> ToolResult:
        """Run a command in the user's workspace. A `read_only` command has no network either."""
        line, settings = " ".join(arguments), self._settings
        if "\0" in line:
            return refusal("a command cannot hold the character U+0000.")
        if len(line) > MAX_COMMAND_CHARS:
            return refusal(f"a command may have {MAX_COMMAND_CHARS} characters. Split it up.")
        workspace, network = self._workspaces.path_of(context), settings.network and not read_only
        try:
            async with self._slots.held(context.user, settings.timeout_seconds):
                return await self._run_within_limits(
                    SandboxCommand(arguments, _ENVIRONMENT, workspace, not read_only, network)
                )
        except NoSlot:
            return refusal("too many commands are running. Try again, one at a time.")

    async def _run_within_limits(self, command: SandboxCommand) -> ToolResult:
        seconds, max_bytes = self._settings.timeout_seconds, self._settings.max_output_bytes
        output, limit = bytearray(), asyncio.timeout(seconds)

        def collect(data: bytes) -> None:
            if len(output) <= max_bytes:
                output.extend(data)
                if len(output) > max_bytes and not limit.expired():
                    limit.reschedule(0)

        try:
            async with limit:
                problem = self._explain(await self._sandbox.run(command, collect), output)
        except TimeoutError:
            if not limit.expired():
                raise
            problem = (
                f"Stopped after {seconds:g} seconds. What it changed stays. Do the work in shorter steps."
            )
        if len(output) > max_bytes:
            problem = (
                f"Stopped after {max_bytes} bytes of output. Ask for less, or send the output to a file."
            )
        text = output[:max_bytes].decode(errors="replace")
        # The problem goes first, where the cap on a result's length cannot cut it off.
        return ToolResult(f"[{problem}]\n{text}", is_error=True) if problem else ToolResult(text)

    def _explain(self, status: int, output: bytearray) -> str:
        """Describe a failed exit, and the limit that may have caused it.

        The kernel reports a limit only to the command, so the end of its output is the only evidence.
        """
        if not status:
            return ""
        settings, tail = self._settings, output[-2_000:].lower()
        signs = {
            f"Memory is limited to {settings.max_memory_bytes} bytes.": (
                status == 128 + signal.SIGKILL
                or any(words in tail for words in (b"cannot allocate", b"out of memory", b"memoryerror"))
            ),
            f"At most {settings.max_processes} processes and threads may run at once.": (
                b"temporarily unavailable" in tail
            ),
            f"A file may have {settings.max_file_bytes} bytes.": (
                status == 128 + signal.SIGXFSZ or b"file too large" in tail
            ),
            f"/tmp holds {settings.max_temp_bytes} bytes.": b"no space left" in tail,
        }
        return " ".join([f"Exit status {status}.", *(hint for hint, seen in signs.items() if seen)])


def refusal(reason: str) -> ToolResult:
    return ToolResult(f"Not run: {reason}", is_error=True)
