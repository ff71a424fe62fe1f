"""The folder in which a user's file tools and commands work."""

import asyncio
import hashlib
import os
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from hal_engine.core.errors import ConfigError, HalError
from hal_engine.core.hooks import ToolCallEvent
from hal_engine.core.records import DEFAULT_AGENT
from hal_engine.core.text import JsonObject
from hal_engine.core.tool import ToolContext, ToolResult
from hal_engine.core.user import User
from hal_engine.host import Host
from hal_engine.orchestrator.storage.kinds import CONVERSATIONS
from hal_engine.plugin import Plugin
from hal_engine.plugins.toolkit.settings import AgentWorkspace, FileSettings, ToolkitSettings


class Root:
    """Finds, makes and removes the workspaces in one folder. Its methods block, so call them in a thread."""

    def __init__(self, settings: ToolkitSettings | AgentWorkspace, limits: FileSettings, key: str) -> None:
        self.path, self.is_shared = settings.root.expanduser().absolute(), settings.shared
        self._limits, self._key = limits, key

    def path_of(self, user: User) -> Path:
        """Return the user's own folder, or the shared one. It may not exist."""
        name = hashlib.sha256(user.owner.encode()).hexdigest()[:32]
        return self.path if self.is_shared else self.path / name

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

    def make(self) -> None:
        """Make the root folder. Raises ConfigError if no workspace could be made in it."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"{self._key}.root: {self.path} cannot be made a folder: {error.strerror}."
            ) from None
        if not self.is_shared and not os.access(self.path, os.W_OK):
            raise ConfigError(f"{self._key}.root: {self.path} is not writable. Choose another folder.")


class Workspaces:
    """The toolkit's root, and those of the agents that have their own."""

    def __init__(self, settings: ToolkitSettings) -> None:
        self._common = Root(settings, settings.files, "toolkit")
        self._own = {
            agent: Root(own, settings.files, f"toolkit.agents.{agent}")
            for agent, own in settings.agents.items()
        }
        self.roots = [self._common, *self._own.values()]

    def root_of(self, agent: str) -> Root:
        return self._own.get(agent, self._common)

    def path_of(self, call: ToolContext | ToolCallEvent) -> Path:
        """Return the folder in which a call works. It may not exist."""
        return self.root_of(call.agent).path_of(call.user)

    def export(self, user: User) -> Iterator[JsonObject]:
        if not self._common.is_shared:
            yield from self._common.export(user)
        for agent, root in self._own.items():
            if not root.is_shared:
                yield from (file | {"agent": agent} for file in root.export(user))

    def erase(self, user: User) -> None:
        for root in self.roots:
            if not root.is_shared:
                root.erase(user)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        for root in self.roots:
            await asyncio.to_thread(root.make)
        yield


def _check_privacy(settings: ToolkitSettings, roots: Sequence[Root]) -> None:
    """Refuse a folder that every user reaches, if it holds users' own workspaces."""
    open_to_all = [root.path for root in roots if root.is_shared]
    open_to_all += [root.path.expanduser() for root in settings.roots.values()]
    for folder in open_to_all:
        for root in roots:
            if not root.is_shared and root.path.resolve().is_relative_to(folder.resolve()):
                raise ConfigError(
                    f"toolkit: every user reaches {folder}, which holds the private workspaces in "
                    f"{root.path}. Move one of the two."
                )


def workspace_plugin(settings: ToolkitSettings, host: Host, tool_names: Collection[str]) -> Plugin:
    """Return a plugin that makes a workspace before one of these tools runs, and exports and erases it.

    No tool makes the folder itself, so a tool that outlives its user's erasure has nowhere to write.
    """
    workspaces = Workspaces(settings)
    _check_privacy(settings, workspaces.roots)
    for agent in settings.agents.keys() - {DEFAULT_AGENT, *host.kernel.settings.agents}:
        raise ConfigError(f"toolkit.agents: there is no agent {agent}. Add it to agents.")

    async def with_workspace(call: ToolCallEvent, proceed: Callable[[], Awaitable[ToolResult]]) -> ToolResult:
        if call.name in tool_names and await asyncio.to_thread(
            workspaces.root_of(call.agent).create, call.user
        ):
            # An erasure marks the sessions before it removes the folder. So if the session is not marked
            # now, the folder that was just made will still be removed.
            session = await host.kernel.storage.store.head(call.session_id)
            if session is None or session.kind not in CONVERSATIONS:
                with suppress(OSError):
                    await asyncio.to_thread(workspaces.path_of(call).rmdir)
                return ToolResult("Not run: this chat has been erased.", is_error=True)
        return await proceed()

    wrap_tool = with_workspace if tool_names else None
    if all(root.is_shared for root in workspaces.roots):
        return Plugin("workspace", wrap_tool=wrap_tool)
    return Plugin(
        "workspace", wrap_tool=wrap_tool, export_user=workspaces.export, erase_user=workspaces.erase
    )
