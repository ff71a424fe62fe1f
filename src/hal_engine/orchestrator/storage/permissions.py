"""The tools that a user has allowed for good, so that no chat of theirs asks about them again."""

import hashlib
import json
from dataclasses import dataclass

from hal_engine.core.user import User
from hal_engine.orchestrator.storage.log import Storage
from hal_engine.orchestrator.storage.plugin_logs import Logs


@dataclass(frozen=True, slots=True)
class Permission:
    tool_name: str
    granted_at: float
    """In Unix seconds."""


class Permissions:
    """Each permission is a log of its own, so it is exported and erased with the rest of a user's data."""

    def __init__(self, storage: Storage) -> None:
        self._logs = Logs(storage, "tool_permission")

    async def of(self, user: User) -> list[Permission]:
        """The user's permissions, newest first."""
        return [Permission(head.title, head.created_at) for head in await self._logs.find(user)]

    async def grant(self, user: User, tool_name: str) -> None:
        record = json.dumps({"tool_name": tool_name}).encode()
        await self._logs.append(_log_name(user, tool_name), user, [record], title=tool_name)

    async def allows(self, user: User, tool_name: str) -> bool:
        return await self._logs.read(_log_name(user, tool_name), limit=0) is not None

    async def revoke(self, user: User, tool_name: str) -> None:
        """The tool asks again from its next call on. It is no error if the user had not allowed it."""
        await self._logs.delete(_log_name(user, tool_name))


def _log_name(user: User, tool_name: str) -> str:
    return hashlib.sha256(json.dumps([user.owner, tool_name]).encode()).hexdigest()[:32]
