"""Gives the model a user's facts before each turn, and the tools with which it keeps them."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path

from hal_engine.core.hooks import ContextEvent
from hal_engine.core.messages import FOLLOW_UP, Message, UserMessage, Value
from hal_engine.core.prompt import Overlay
from hal_engine.core.text import one_line
from hal_engine.core.tool import Note, ToolContext, ToolResult
from hal_engine.diagnostics import log_failure
from hal_engine.plugin import Plugin
from hal_engine.plugins.memory.facts import Fact, Facts
from hal_engine.plugins.memory.routes import known_facts, memory_routes
from hal_engine.plugins.notes import read_note
from hal_engine.plugins.quoting import Passage, quoted
from hal_engine.tasks import BackgroundTasks
from hal_engine.tools.registry import ToolRegistry

_NOTE = "facts"
_TITLE = "What you remember of this user, each fact under its id"
_OVERHEAD_BYTES_PER_FACT = 50
_SEARCH_SECONDS = 5
_SWEEP_SECONDS = 600


class _Recalled(Value, frozen=True):
    """The note that records which facts the model was given."""

    message: int
    """The number of the message that these facts were chosen for."""
    ids: list[str]


def recall_plugin(facts: Facts, window_tokens: Mapping[str, int]) -> Plugin:
    """Make the plugin for facts. `window_tokens` maps each agent's name to the size of its context window."""

    async def prompt(event: ContextEvent) -> list[Overlay | Note]:
        return await _recall(facts, 3 * (window_tokens[event.agent] // 5), event)

    def lifespan() -> AbstractAsyncContextManager[None]:
        return BackgroundTasks().running(facts.sweep_every(_SWEEP_SECONDS))

    return Plugin(
        "facts",
        lifespan=lifespan,
        tools=_tools(facts),
        prompt=prompt,
        routes=memory_routes(facts),
        view=Path(__file__).with_name("view.js"),
        export_user=partial(known_facts, facts),
        erase_user=facts.erase_user,
    )


async def _recall(facts: Facts, max_bytes: int, event: ContextEvent) -> list[Overlay | Note]:
    """Return the prompt section with the user's facts, and a note if they were chosen just now.

    The note holds only ids, so an erased fact is gone from the very next model call.
    """
    known = {fact.id: fact for fact in await facts.of(event.user)}
    last_message = max(at for at, m in enumerate(event.history, event.earlier) if isinstance(m, UserMessage))
    note, added = read_note(event.notes, _NOTE, _Recalled), list[Overlay | Note]()
    ids = note.ids if note and note.message == last_message else []
    if known and not ids and _is_first_call(event.history):
        ids = await _choose(facts, [*known.values()], max_bytes, event)
        added.append(Note(_NOTE, {"message": last_message, "ids": ids}))
    if passages := [Passage(id, known[id].text) for id in ids if id in known]:
        added.append(quoted(_TITLE, passages, 2 * max_bytes))
    return added


def _is_first_call(history: Sequence[Message]) -> bool:
    """Whether the model has yet to speak in this turn. An approved call comes between a notice and that."""
    is_after_notice = (
        len(history) >= 3 and isinstance(history[-3], UserMessage) and history[-3].id == FOLLOW_UP
    )
    return isinstance(history[-1], UserMessage) or is_after_notice


async def _choose(facts: Facts, known: Sequence[Fact], max_bytes: int, event: ContextEvent) -> list[str]:
    """Return the ids of the facts to give the model.

    If all the facts fit, all are chosen. Otherwise the relevant ones come first, and the newest fill the room
    that is left.
    """
    sizes = {fact.id: len(fact.text.encode()) + _OVERHEAD_BYTES_PER_FACT for fact in known}
    if len(known) <= facts.settings.top_k and sum(sizes.values()) <= max_bytes:
        return [*sizes]
    try:
        async with asyncio.timeout(_SEARCH_SECONDS):
            related = await facts.search(event.user, known, event.content)
    except Exception as error:
        log_failure("Searching facts", error)
        related = []
    chosen: list[str] = []
    for id in dict.fromkeys([*related, *sizes]):
        if id in sizes and sizes[id] <= max_bytes and len(chosen) < facts.settings.top_k:
            chosen.append(id)
            max_bytes -= sizes[id]
    return chosen


def _tools(facts: Facts) -> ToolRegistry:
    tools, limits = ToolRegistry(), facts.settings

    @tools.tool(idempotent=True)
    async def remember(fact: str, context: ToolContext) -> str | ToolResult:
        """Keep a lasting fact about the user for later conversations. If it replaces one, forget that one.

        Args:
            fact: One short sentence that stands alone, of something that the user said. Never a secret.
        """
        if not fact.replace("\0", "").strip() or len(fact) > limits.max_chars:
            return ToolResult(f"A fact must have 1 to {limits.max_chars} characters.", is_error=True)
        if id := await facts.add(context.user, context.redact(one_line(fact, limits.max_chars))):
            return f"Remembered, with the id {id}."
        return ToolResult(f"Only {limits.max_facts} facts can be kept. Forget one first.", is_error=True)

    @tools.tool(idempotent=True)
    async def forget(id: str, context: ToolContext) -> str:
        """Erase a remembered fact that is wrong or out of date, or that the user wants forgotten.

        Args:
            id: The fact's id.
        """
        return "Forgotten." if await facts.erase(context.user, id) else "No fact has that id now."

    return tools
