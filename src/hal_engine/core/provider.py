"""The contract of a model provider."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Protocol, runtime_checkable

from hal_engine.core.messages import FinishReason, Message, Text, Thinking, ToolCall, Usage, Value
from hal_engine.core.text import JsonObject
from hal_engine.core.user import User


class ToolSpec(Value, frozen=True):
    name: str
    description: str
    input_schema: JsonObject


class Request(Value, frozen=True):
    """All that a model is given for one reply."""

    messages: tuple[Message, ...]
    """The history starts with a user message. Two of them may be adjacent, as after a failed turn."""
    system: str = ""
    stable_chars: int = 0
    """How much of `system`, from its start, is the same on every call and so worth caching."""
    tools: tuple[ToolSpec, ...] = ()
    must_answer: bool = False
    """The model may not call tools now. They stay listed, because the history refers to them."""
    output_schema: JsonObject | None = None
    """Asks for a reply whose text is one JSON value that fits this JSON Schema."""
    route: str | None = None
    """The name of the route that the caller chose for this turn."""
    window_seconds: float = 0
    """Clients get deltas only this often, so reading the vendor more often gains nothing."""
    user: User | None = None
    session_id: str | None = None
    turn_id: str | None = None
    turn_sections: tuple[str, ...] = ()
    """The sections of `system` that change from turn to turn, such as passages. `system` includes them."""
    prompt_version: str = ""


class Finish(Value, frozen=True):
    reason: FinishReason = "stop"


Chunk = Text | Thinking | ToolCall | Usage | Finish
"""One piece of a streamed reply.

- `Text` and `Thinking` extend the open part of their kind. One with an `echo` also closes that part.
- A `ToolCall` arrives whole. While the model writes one, or reasons unseen, an empty `Text` shows that
  it is still at work.
- `Usage` is the total so far, and may come any number of times.
- `Finish` comes once, and only if the vendor said that the reply is complete.
"""


@runtime_checkable
class Provider(Protocol):
    """A model. One that holds connections may also have `async def aclose()`, called at shutdown."""

    def stream(self, request: Request) -> AbstractAsyncContextManager[AsyncIterator[Chunk]]:
        """Stream one reply. Leaving the context, also by cancellation, closes the vendor call.

        Fails with `ProviderError`. A stream that ends without a `Finish` counts as failed.
        """
        ...
