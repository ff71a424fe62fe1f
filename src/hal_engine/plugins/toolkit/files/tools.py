"""The tools that read, change and search the files of a user's workspace."""

import asyncio
import dataclasses
import errno
import os
import stat
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from functools import wraps
from typing import Annotated, ParamSpec

from msgspec.structs import replace
from pydantic import Field, PositiveInt

from hal_engine.core.errors import ConfigError, HalError
from hal_engine.core.text import fix_surrogates
from hal_engine.core.tool import ToolContext, ToolResult
from hal_engine.plugin import Plugin
from hal_engine.plugins.toolkit.files.folder import Folder, Refused, rename
from hal_engine.plugins.toolkit.files.search import Search
from hal_engine.plugins.toolkit.files.text import edit, excerpt, text_of
from hal_engine.plugins.toolkit.settings import ToolkitSettings
from hal_engine.plugins.toolkit.workspace import Workspaces
from hal_engine.tools.registry import Tool, ToolRegistry

P = ParamSpec("P")
_Path = Annotated[str, Field(max_length=4096)]
_Pattern = Annotated[str, Field(min_length=1, max_length=1000)]

_CAUSES = {
    errno.ENOENT: "There is no such file or folder. Check the path, which starts at the workspace.",
    errno.ENOTDIR: "A part of the path is not a folder. Check the path.",
    errno.ENOTEMPTY: "The folder is not empty. Delete what is in it first.",
    errno.ELOOP: "The path's links form a loop, or changed during the call. Use the file's own path.",
    errno.ENAMETOOLONG: "A name in the path is too long. Use a shorter one.",
    errno.EINVAL: "That is not possible. A folder cannot be moved into itself, for one.",
}


def files_plugin(settings: ToolkitSettings) -> Plugin:
    files, tools = _Files(settings), ToolRegistry()
    for reader in (files.read_file, files.list_dir, files.glob, files.grep, files.send_file):
        tools.tool(danger="read", idempotent=True)(reader)
    for writer in (files.write_file, files.edit_file, files.delete_file, files.move_file):
        tools.tool(danger="write")(writer)
    return Plugin("files", lifespan=files.lifespan, tools=ToolRegistry(map(files.described, tools)))


def _errors_as_results(tool: Callable[P, object]) -> Callable[P, object]:
    """Turn a tool's exceptions into error results, without an OSError's text, which may name a host path."""

    @wraps(tool)
    def run(*arguments: P.args, **named: P.kwargs) -> object:
        try:
            return tool(*arguments, **named)
        except Refused as refusal:
            return ToolResult(str(refusal), is_error=True)
        except HalError as withheld:
            return ToolResult(withheld.message, is_error=True)
        except OSError as error:
            code = error.errno or errno.EIO
            return ToolResult(_CAUSES.get(code, f"{os.strerror(code)}. Tell the user."), is_error=True)

    return run


class _Files:
    def __init__(self, settings: ToolkitSettings) -> None:
        self._workspaces, self._limits = Workspaces(settings), settings.files
        self._roots = {
            f"/{name}/": root.model_copy(update={"path": root.path.expanduser().absolute()})
            for name, root in settings.roots.items()
        }

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        for prefix, root in self._roots.items():
            if not await asyncio.to_thread(root.path.is_dir):
                raise ConfigError(f"toolkit.roots.{prefix.strip('/')}: {root.path} is not a folder.")
        async with self._workspaces.lifespan():
            yield

    def described(self, tool: Tool) -> Tool:
        """Tell the model of the other roots that the tool can work in."""
        usable = [prefix for prefix, root in self._roots.items() if root.writable or tool.danger == "read"]
        if not usable:
            return tool
        description = f"{tool.spec.description} It also works on paths in {', '.join(usable)}."
        return dataclasses.replace(tool, spec=replace(tool.spec, description=description))

    def _prefix_of(self, path: str) -> str:
        return next((prefix for prefix in self._roots if f"{path}/".startswith(prefix)), "")

    def _folder(self, context: ToolContext, path: str, *, writes: bool = False) -> closing[Folder]:
        """Open the root that a path starts with, or else the workspace."""
        if not (prefix := self._prefix_of(path)):
            return closing(Folder(self._workspaces.path_of(context), self._limits))
        if writes and not self._roots[prefix].writable:
            raise Refused(f"{prefix} is read-only. Write to the workspace instead.")
        return closing(Folder(self._roots[prefix].path, self._limits, prefix))

    @_errors_as_results
    def read_file(
        self,
        context: ToolContext,
        path: _Path,
        start_line: PositiveInt = 1,
        end_line: PositiveInt | None = None,
    ) -> str:
        """Read a text file in the workspace.

        Args:
            path: Relative to the workspace, such as notes/todo.md.
            start_line: The first line to read, counted from 1.
            end_line: The last line to read.
        """
        with self._folder(context, path) as folder:
            # The whole file is redacted, because an excerpt could cut a secret and so hide it from the check.
            text = context.redact(text_of(folder.read(folder.find(path))))
        return excerpt(text, start_line, end_line, self._limits.max_output_chars)

    @_errors_as_results
    def write_file(self, context: ToolContext, path: _Path, content: str) -> str:
        """Create or replace a text file in the workspace. Missing folders are made."""
        if path.endswith("/"):
            raise Refused("A path that ends in / is a folder. Name a file.")
        with self._folder(context, path, writes=True) as folder:
            folder.lock()
            folder.write(path, data := content.encode())
        return f"Wrote {len(data)} bytes to {path}."

    @_errors_as_results
    def edit_file(
        self,
        context: ToolContext,
        path: _Path,
        old_text: Annotated[str, Field(min_length=1)],
        new_text: str,
        replace_all: bool = False,
    ) -> str:
        """Replace a piece of text in a file of the workspace.

        Args:
            old_text: Exactly as it is in the file. It must occur once, unless replace_all is set.
        """
        with self._folder(context, path, writes=True) as folder:
            folder.lock()
            data, count = edit(
                folder.read(folder.find(path)), old_text, new_text, replace_all, folder.check_size
            )
            folder.write(path, data)
        return f"Replaced {count} {'match' if count == 1 else 'matches'} in {path}."

    @_errors_as_results
    def delete_file(self, context: ToolContext, path: _Path) -> str:
        """Delete a file, a link or an empty folder in the workspace."""
        with self._folder(context, path, writes=True) as folder:
            folder.lock()
            location = folder.find(path, follow=False)
            _check_is_named(location.name)
            (os.rmdir if stat.S_ISDIR(location.stat().st_mode) else os.unlink)(
                location.name, dir_fd=location.folder
            )
        return f"Deleted {path}."

    @_errors_as_results
    def move_file(self, context: ToolContext, source: _Path, destination: _Path) -> str:
        """Move or rename a file or folder in the workspace. Nothing is overwritten.

        Args:
            destination: The whole new path, with the name.
        """
        if self._prefix_of(source) != self._prefix_of(destination):
            raise Refused("A file cannot be moved to another root. Read it, and write a copy.")
        with self._folder(context, source, writes=True) as folder:
            folder.lock()
            origin = folder.find(source, follow=False)
            _check_is_named(origin.name)
            origin.stat()  # This raises for a missing source, before any folders are made.
            destination += origin.name if destination.endswith("/") else ""
            target = folder.find(destination, follow=False, make_folders=True)
            if target.exists():
                raise Refused(
                    "The destination exists. Give a new path with the name, or delete that one first."
                )
            rename(origin, target)
        return f"Moved {source} to {destination}."

    @_errors_as_results
    def list_dir(self, context: ToolContext, path: _Path = ".") -> str:
        """List a folder of the workspace."""
        with self._folder(context, path) as folder:
            return Search(folder, self._limits, context.redact).list_dir(path)

    @_errors_as_results
    def glob(self, context: ToolContext, pattern: _Pattern, path: _Path = ".") -> str:
        """Find files in the workspace by name.

        Args:
            pattern: Such as src/**/*.{py,md}, where ** stands for any number of folders.
            path: The folder at which the pattern starts.
        """
        with self._folder(context, path) as folder:
            return Search(folder, self._limits, context.redact).glob(pattern, path)

    @_errors_as_results
    def grep(
        self,
        context: ToolContext,
        pattern: _Pattern,
        path: _Path = ".",
        include: _Pattern = "*",
        ignore_case: bool = False,
    ) -> str:
        """Find lines in the workspace's text files. Gives path:number: line.

        Args:
            pattern: A regular expression.
            path: A folder or a file.
            include: Which files of the folder to search, such as *.py.
        """
        with self._folder(context, path) as folder:
            return Search(folder, self._limits, context.redact).grep(pattern, path, include, ignore_case)

    @_errors_as_results
    def send_file(self, context: ToolContext, path: _Path) -> ToolResult:
        """Give the user a file of the workspace to download. It may be of any type."""
        with self._folder(context, path) as folder:
            data = folder.read(location := folder.find(path))
        return ToolResult(f"Sent {path} ({len(data)} bytes).", files=[(fix_surrogates(location.name), data)])


def _check_is_named(name: str) -> None:
    if name == ".":
        raise Refused("Name a file or folder inside the workspace, with no '..' at the end.")
