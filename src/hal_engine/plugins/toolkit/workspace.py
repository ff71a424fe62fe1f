"""The folder in which a user's file tools and commands work."""

import asyncio
import hashlib
import os
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from hal_engine.core.errors import ConfigError, HalError
from hal_engine.core.hooks import ToolCallEvent
from hal_engine.core.text import JsonObject
from hal_engine.core.tool import ToolResult
from hal_engine.core.user import User
from hal_engine.host import Host
from hal_engine.orchestrator.storage.kinds import CONVERSATIONS
from hal_engine.plugin import Plugin
from hal_engine.plugins.toolkit.settings import ToolkitSettings


class Workspaces:
    """Finds, makes and removes workspaces. The methods that are not async block, so call them in a thread."""

    def __init__(self, settings: ToolkitSettings) -> None:
        self._root, self._shared = settings.root.expanduser().absolute(), settings.shared
        self._limits = settings.files

    def path_of(self, user: User) -> Path:
        """Return the user's own folder, or the shared one. It may not exist."""
        name = hashlib.sha256(user.owner.encode()).hexdigest()[:32]
        return self._root if self._shared else self._root / name

    def create(self, user: User) -> bool:
        """Make the user's folder. Return False if it was there already."""
        try:
            self.path_of(user).mkdir(mode=0o700, parents=True)
        except FileExistsError:
            return False
        return True

    def export(self, user: User) -> Iterator[JsonObject]:
        folder = self.path_of(user)
        if folder.exists():
            # The file tools need fcntl, which a system that uses only the other tools may lack.
            from hal_engine.plugins.toolkit.files.export import export_files

            yield from export_files(folder, self._limits)

    def erase(self, user: User) -> None:
        """Remove the user's folder. Raises HalError if it is still there afterwards."""
        folder = self.path_of(user)
        if not os.path.lexists(folder):
            return
        # A command can leave folders that are read-only, or too deep for shutil.rmtree. find follows no link.
        unlock = ["-type", "d", "!", "-perm", "-700", "-exec", "chmod", "u+rwx", "{}", ";"]
        for action in unlock, ["-delete"]:
            subprocess.run(["find", folder, "-xdev", *action], capture_output=True, check=False)
        if os.path.lexists(folder):
            raise HalError(
                "SERVER_ERROR",
                f"The workspace {folder.name} could not be removed. Something is still writing to it, or it "
                "holds a mount or another account's files.",
            )

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Make the root folder at start-up. Raises ConfigError if no workspace could be made in it."""
        await asyncio.to_thread(self._make_root)
        yield

    def _make_root(self) -> None:
        try:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"toolkit.root: {self._root} cannot be made a folder: {error.strerror}."
            ) from None
        if not self._shared and not os.access(self._root, os.W_OK):
            raise ConfigError(f"toolkit.root: {self._root} is not writable. Choose another folder.")


def workspace_plugin(settings: ToolkitSettings, host: Host, tool_names: Collection[str]) -> Plugin:
    """Return a plugin that makes a workspace before one of these tools runs, and exports and erases it.

    No tool makes the folder itself, so a tool that outlives its user's erasure has nowhere to write.
    """
    workspaces = Workspaces(settings)

    async def with_workspace(call: ToolCallEvent, proceed: Callable[[], Awaitable[ToolResult]]) -> ToolResult:
        if call.name in tool_names and await asyncio.to_thread(workspaces.create, call.user):
            # An erasure marks the sessions before it removes the folder. So if the session is not marked
            # now, the folder that was just made will still be removed.
            session = await host.kernel.storage.store.head(call.session_id)
            if session is None or session.kind not in CONVERSATIONS:
                with suppress(OSError):
                    await asyncio.to_thread(workspaces.path_of(call.user).rmdir)
                return ToolResult("Not run: this chat has been erased.", is_error=True)
        return await proceed()

    wrap_tool = with_workspace if tool_names else None
    if settings.shared:
        return Plugin("workspace", wrap_tool=wrap_tool)
    return Plugin(
        "workspace", wrap_tool=wrap_tool, export_user=workspaces.export, erase_user=workspaces.erase
    )
