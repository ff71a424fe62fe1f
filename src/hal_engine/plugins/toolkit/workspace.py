"""The folder in which a user's file tools and commands work."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from hal_engine.core.errors import ConfigError
from hal_engine.core.user import User
from hal_engine.plugins.toolkit.settings import ToolkitSettings


class Workspaces:
    def __init__(self, settings: ToolkitSettings) -> None:
        self._root, self._shared = settings.root.expanduser().absolute(), settings.shared

    def of(self, user: User) -> Path:
        """The user's own folder, or the shared one, made on first use. Call it in a thread."""
        name = hashlib.sha256(user.owner.encode()).hexdigest()[:32]
        folder = self._root if self._shared else self._root / name
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Raises ConfigError for a root in which no workspace could be made."""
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
