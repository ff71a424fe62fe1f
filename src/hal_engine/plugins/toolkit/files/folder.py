"""Reaches the files of a workspace, and no others.

A command may rearrange the workspace at any moment, so no path is checked first and opened later. The system
is only ever asked for one name inside a folder that is already open, and never to follow a link or `..`.
"""

import errno
import fcntl
import os
import secrets
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from hal_engine.plugins.toolkit.settings import FileSettings

MAX_DEPTH = 64
_MAX_LINKS = 40
_MOUNT = "workspace"
"""Commands see the workspace at /workspace, so models and links may use that absolute path."""
_OUTSIDE = "That leads outside the workspace. Use a relative path inside it, such as notes/todo.md."


class Refused(Exception):
    """A file operation is not allowed. The message is for the model, and names no path of the host."""


class Location(NamedTuple):
    """A name in an open folder. No file of that name need exist."""

    folder: int
    """The folder's file descriptor."""
    name: str
    path: str
    """The path from the top of the workspace."""

    def stat(self) -> os.stat_result:
        return os.stat(self.name, dir_fd=self.folder, follow_symlinks=False)

    def exists(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.stat())
        return False

    @contextmanager
    def opened(self, flags: int) -> Iterator[int]:
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        descriptor = os.open(self.name, flags, 0o666, dir_fd=self.folder)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


class Folder:
    """A workspace, open for one tool call."""

    def __init__(self, path: Path, limits: FileSettings, prefix: str = "") -> None:
        """`prefix`, such as "/manuals/", starts the paths in a root that is not the workspace."""
        self._limits, self._prefix = limits, prefix
        self._open = ExitStack()
        self._top = os.open(path, os.O_DIRECTORY)
        self._open.callback(os.close, self._top)
        self.is_partly_walked = False

    def close(self) -> None:
        self._open.close()

    def lock(self) -> None:
        """Keep out other calls that change files until this is closed, so that no edit undoes another."""
        fcntl.flock(self._top, fcntl.LOCK_EX)

    def find(self, path: str, *, follow: bool = True, make_folders: bool = False) -> Location:
        """Resolve a path, following links that stay inside the workspace.

        Without `follow`, a link at the end of the path is returned and not followed.
        """
        if self._prefix and f"{path}/".startswith(self._prefix):
            path = path[len(self._prefix) :]
        parents, remaining, links = [Location(self._top, "", self._prefix)], deque(_components(path)), 0
        with ExitStack() as opened_parents:
            while remaining:
                if (name := remaining.popleft()) in ("..", "/"):
                    if name == ".." and len(parents) == 1:
                        raise Refused(_OUTSIDE)
                    del parents[-1 if name == ".." else 1 :]
                    continue
                if len(parents) + len(remaining) > 2 * MAX_DEPTH or len(parents) > MAX_DEPTH:
                    raise Refused(f"A path may be {MAX_DEPTH} names deep. Use a shorter one.")
                location = Location(parents[-1].folder, name, parents[-1].path + name)
                if (remaining or follow) and (target := _link_target(location)):
                    if (links := links + 1) > _MAX_LINKS:
                        raise OSError(errno.ELOOP, "")
                    remaining.extendleft(reversed(_components(target)))
                elif not remaining:
                    break
                else:
                    if make_folders and ".." not in remaining:
                        with suppress(FileExistsError):
                            os.mkdir(name, dir_fd=location.folder)
                    parents.append(
                        Location(
                            opened_parents.enter_context(location.opened(os.O_DIRECTORY)),
                            "",
                            f"{location.path}/",
                        )
                    )
            else:
                location = Location(parents[-1].folder, ".", parents[-1].path.rstrip("/"))
            kept = os.dup(location.folder)
        self._open.callback(os.close, kept)
        return location._replace(folder=kept)

    def read(self, location: Location) -> bytes:
        self._check_file(location.stat())  # Merely opening a device or a pipe can have effects.
        with location.opened(os.O_RDONLY) as descriptor:
            self._check_file(status := os.fstat(descriptor))
            with open(descriptor, "rb", closefd=False) as file:
                return file.read(status.st_size)

    def write(self, path: str, data: bytes) -> None:
        """Write a file atomically: readers see the old bytes or the new, and a failure keeps the old."""
        self.check_size(len(data))
        old = None
        with suppress(FileNotFoundError):
            _check_is_regular_file(old := self.find(path).stat())
        if old is None or len(data) > old.st_size:
            self._check_quota(len(data) - (old.st_size if old else 0), is_new=old is None)
        location = self.find(path, make_folders=True)
        temporary = location._replace(name=f".hal-{secrets.token_hex(8)}")
        try:
            with temporary.opened(os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
                if old:
                    os.fchmod(descriptor, old.st_mode & 0o777)
                with open(descriptor, "wb", closefd=False) as file:
                    file.write(data)
                os.fsync(descriptor)
            rename(temporary, location)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary.name, dir_fd=temporary.folder)

    def children(self, location: Location) -> Iterator[tuple[Location, os.stat_result]]:
        """Yield a folder's entries in order of name. Each is valid only until the next is taken."""
        with location.opened(os.O_DIRECTORY) as descriptor:
            with os.scandir(descriptor) as entries:
                names = sorted(entry.name for entry in islice(entries, self._limits.max_entries + 1))
            for name in names:
                child = Location(descriptor, name, f"{location.path}/{name}" if location.path else name)
                with suppress(FileNotFoundError):
                    yield child, child.stat()

    def walk(self, location: Location, skip: str = "") -> Iterator[tuple[Location, os.stat_result]]:
        """Yield everything below a folder, without following links or entering folders named `skip`.

        A folder that cannot be entered sets `is_partly_walked`.
        """
        for child, status in self.children(location):
            yield child, status
            if stat.S_ISDIR(status.st_mode) and child.name != skip:
                try:
                    if child.path.count("/") >= MAX_DEPTH:
                        raise OSError(errno.ELOOP, "")
                    yield from self.walk(child, skip)
                except OSError:
                    self.is_partly_walked = True

    def check_size(self, size: int) -> None:
        if size > (limit := self._limits.max_file_bytes):
            raise Refused(f"The file tools take files of up to {limit} bytes. Use smaller files.")

    def _check_file(self, status: os.stat_result) -> None:
        _check_is_regular_file(status)
        self.check_size(status.st_size)

    def _check_quota(self, growth: int, is_new: bool) -> None:
        limits = self._limits
        walked = islice(self.walk(self.find(".")), limits.max_entries)
        sizes = [status.st_size if stat.S_ISREG(status.st_mode) else 0 for _, status in walked]
        if is_new and len(sizes) >= limits.max_entries:
            raise Refused(
                f"The workspace may hold {limits.max_entries} files and folders. Delete some first."
            )
        if sum(sizes) + growth > limits.max_workspace_bytes:
            raise Refused(
                f"The workspace may hold {limits.max_workspace_bytes} bytes. Delete some files first."
            )


def rename(source: Location, target: Location) -> None:
    os.rename(source.name, target.name, src_dir_fd=source.folder, dst_dir_fd=target.folder)


def _components(path: str) -> list[str]:
    """Split a path into its components. A leading `/` component stands for the top of the workspace."""
    if "\0" in path:
        raise Refused("A path cannot hold U+0000. Remove it.")
    names = [name for name in path.split("/") if name not in ("", ".")]
    if not path.startswith("/"):
        return names
    if names[:1] != [_MOUNT]:
        raise Refused(_OUTSIDE)
    return ["/", *names[1:]]


def _link_target(location: Location) -> str | None:
    try:
        return os.readlink(location.name, dir_fd=location.folder)
    except OSError:  # It is no link. Anything else that is wrong shows when it is used.
        return None


def _check_is_regular_file(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise Refused("That is a folder. Name a file.")
    if not stat.S_ISREG(status.st_mode):
        raise Refused("That is not a regular file. Pipes, sockets and devices cannot be read or written.")
