"""How deliveries are stored. A delivery is one event on its way to one endpoint, and is a log of its own.

The log's name is the request's `webhook-id`, and its owner is the chat's. Its first record is the `Message`,
and each later one is a `Progress` that replaces the one before. It is deleted once the endpoint accepts it.
"""

import uuid
from dataclasses import dataclass, replace

import msgspec

from hal_engine.core import records as r
from hal_engine.core.messages import Value
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User
from hal_engine.orchestrator.storage.plugin_logs import Logs

KIND = "webhook"


class Message(Value, frozen=True):
    """What is sent, and to which endpoint. It holds neither the endpoint's address nor its secret."""

    endpoint: str
    event: JsonObject


class Progress(Value, frozen=True):
    attempts: int = 0
    cause: str = ""
    """Why the last attempt failed, in the engine's own words."""
    has_failed: bool = False
    """No further attempt is made unless an operator asks for one."""


@dataclass(frozen=True, slots=True)
class Delivery:
    """A delivery as it was when its log had `length` records."""

    id: str
    owner: User
    message: Message
    progress: Progress
    length: int
    due_at: float
    """When it is next attempted or, if it has failed, deleted."""


def outbox_item(message: Message, now: float) -> r.Emitted:
    """The record that becomes a new delivery. It fixes the id, which therefore outlasts any crash."""
    return r.Emitted(now, KIND, f"msg_{uuid.uuid4().hex}", msgspec.structs.asdict(message))


class Deliveries:
    def __init__(self, logs: Logs) -> None:
        self._logs = logs

    async def read(self, id: str) -> Delivery | None:
        first = await self._logs.read(id, 0, 1)
        if first is None:
            return None
        head, progress = first.head, Progress()
        if head.length > 1:
            last = await self._logs.read(id, head.length - 1, 1)
            if not (last and last.records):
                return None
            progress = msgspec.json.decode(last.records[0], type=Progress)
        message = msgspec.json.decode(first.records[0], type=Message)
        return Delivery(id, User.from_owner(head.owner), message, progress, head.length, head.wake_at or 0)

    async def update(self, delivery: Delivery, progress: Progress, due_at: float) -> Delivery | None:
        """Return the delivery as it now is, or None if someone else has changed or deleted it first."""
        records = [msgspec.json.encode(progress)]
        if await self._logs.append(
            delivery.id, delivery.owner, records, expected_length=delivery.length, wake_at=due_at
        ):
            return replace(delivery, progress=progress, length=delivery.length + 1, due_at=due_at)
        return None

    async def delete(self, delivery: Delivery) -> None:
        await self._logs.delete(delivery.id)
