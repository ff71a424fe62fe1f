"""The folder in which a user's file tools and commands work."""

import hashlib
from pathlib import Path

from hal_engine.config.toolkit import ToolkitSettings
from hal_engine.core.user import User


class Workspaces:
    def __init__(self, settings: ToolkitSettings) -> None:
        self._root, self._shared = settings.root.expanduser().absolute(), settings.shared

    def of(self, user: User) -> Path:
        """The user's own folder, or the shared one, made on first use. Call it in a thread."""
        name = hashlib.sha256(user.owner.encode()).hexdigest()[:32]
        folder = self._root if self._shared else self._root / name
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder
