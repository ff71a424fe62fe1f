"""Runs commands in whichever sandbox is chosen, within limits on time, output and how many run at once."""

import asyncio
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from weakref import WeakValueDictionary

from hal_engine.core.errors import ConfigError
from hal_engine.core.text import one_line
from hal_engine.core.tool import ToolResult
from hal_engine.core.user import User
from hal_engine.plugins.toolkit.sandbox.bubblewrap import Bubblewrap
from hal_engine.plugins.toolkit.sandbox.docker import Docker
from hal_engine.plugins.toolkit.sandbox.host import refuse_folder_of_root
from hal_engine.plugins.toolkit.sandbox.settings import Sandbox, SandboxCommand
from hal_engine.plugins.toolkit.settings import ToolkitSettings
from hal_engine.plugins.toolkit.workspace import Workspaces

MAX_COMMAND_CHARS = 30_000  # As UTF-8, this fits the 128 KiB that Linux allows one argument.

_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8", "TERM": "dumb"}
_CLEAN_UP_SECONDS = 15
_TRIAL_SECONDS = 30


def _open_sandbox(toolkit: ToolkitSettings) -> Sandbox:
    settings = toolkit.sandbox
    if settings.custom:
        return settings.custom
    if toolkit.shared:
        refuse_folder_of_root(toolkit.root.expanduser())
    return Docker(settings) if settings.type == "docker" else Bubblewrap(settings)


class Commands:
    def __init__(self, toolkit: ToolkitSettings) -> None:
        self._toolkit, self._settings = toolkit, toolkit.sandbox
        self._sandbox, self._workspaces = _open_sandbox(toolkit), Workspaces(toolkit)
        self._places = asyncio.Semaphore(self._settings.max_concurrent)
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self.longest_seconds = 2 * self._settings.timeout_seconds + _CLEAN_UP_SECONDS
        """For a call to wait for a place, run, and be cleaned up."""

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Raises ConfigError unless the allowed tools' programs really run in the sandbox."""
        script = "git --version" if "git" in self._toolkit.allow else "true"
        said = bytearray()
        with TemporaryDirectory() as folder:
            # A shared folder changes owner now, before a file tool can put a file of root's in it.
            workspace = Path(folder)
            if self._toolkit.shared:
                await asyncio.to_thread(self._workspaces.create, User("anyone"))
                workspace = self._workspaces.path_of(User("anyone"))
            trial = SandboxCommand(["bash", "-c", script], _ENVIRONMENT, workspace, False, False)
            try:
                async with asyncio.timeout(_TRIAL_SECONDS):
                    status = await self._sandbox.run(trial, said.extend)
            except OSError as error:
                raise ConfigError(f"toolkit.sandbox: no command can run here: {error!r}") from error
        if status:
            cause = one_line(said.decode(errors="replace"), 1_000) or f"exit status {status}"
            raise ConfigError(f"toolkit.sandbox: no command can run here: {cause}")
        yield

    async def run(self, user: User, arguments: Sequence[str], *, read_only: bool = False) -> ToolResult:
        """A `read_only` command has no network either."""
        line, settings = " ".join(arguments), self._settings
        if "\0" in line:
            return refusal("a command cannot hold the character U+0000.")
        if len(line) > MAX_COMMAND_CHARS:
            return refusal(f"a command may have {MAX_COMMAND_CHARS} characters. Split it up.")
        share = self._shares.setdefault(user.owner, asyncio.Semaphore(settings.max_concurrent_per_user))
        async with AsyncExitStack() as held:
            try:
                async with asyncio.timeout(settings.timeout_seconds):
                    # In this order, one user's backlog never stands in everyone's queue.
                    await held.enter_async_context(share)
                    await held.enter_async_context(self._places)
            except TimeoutError:
                return refusal("too many commands are running. Try again, one at a time.")
            workspace = self._workspaces.path_of(user)
            network = settings.network and not read_only
            return await self._watch(
                SandboxCommand(arguments, _ENVIRONMENT, workspace, not read_only, network)
            )

    async def _watch(self, command: SandboxCommand) -> ToolResult:
        seconds, most = self._settings.timeout_seconds, self._settings.max_output_bytes
        output, limit = bytearray(), asyncio.timeout(seconds)

        def collect(data: bytes) -> None:
            if len(output) <= most:
                output.extend(data)
                if len(output) > most and not limit.expired():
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
        if len(output) > most:
            problem = f"Stopped after {most} bytes of output. Ask for less, or send the output to a file."
        text = output[:most].decode(errors="replace")
        # The problem goes first, where the cap on a result's length cannot cut it off.
        return ToolResult(f"[{problem}]\n{text}", is_error=True) if problem else ToolResult(text)

    def _explain(self, status: int, output: bytearray) -> str:
        """The kernel tells the command about a limit, not us, so its last words say which one it met."""
        if not status:
            return ""
        settings, last_words = self._settings, output[-2_000:].lower()
        signs = {
            f"Memory is limited to {settings.max_memory_bytes} bytes.": (
                status == 128 + signal.SIGKILL
                or any(
                    words in last_words for words in (b"cannot allocate", b"out of memory", b"memoryerror")
                )
            ),
            f"At most {settings.max_processes} processes and threads may run at once.": (
                b"temporarily unavailable" in last_words
            ),
            f"A file may have {settings.max_file_bytes} bytes.": (
                status == 128 + signal.SIGXFSZ or b"file too large" in last_words
            ),
            f"/tmp holds {settings.max_temp_bytes} bytes.": b"no space left" in last_words,
        }
        return " ".join([f"Exit status {status}.", *(hint for hint, seen in signs.items() if seen)])


def refusal(reason: str) -> ToolResult:
    return ToolResult(f"Not run: {reason}", is_error=True)
